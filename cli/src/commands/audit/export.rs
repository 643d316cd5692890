//! `audit export`.

use crate::{
    client::{Answer, Client},
    output,
};
use anyhow::{Context, Result};
use coppice_proto::{Fault, api::ExportAuditRequest};
use std::io::{self, IsTerminal};

/// The hashes cover every byte, so only a terminal gets hidden characters spelt out.
pub async fn run(mut client: Client, after: Option<u64>) -> Result<()> {
    let mut stream = client.export_audit(ExportAuditRequest { after }).await.answer()?;
    let is_terminal = io::stdout().is_terminal();
    let mut pending: Vec<u8> = Vec::new();
    while let Some(piece) = stream.message().await.map_err(Fault::from).context("the export was cut short")? {
        let is_read = if is_terminal {
            // A piece can end inside a character.
            pending.extend_from_slice(&piece.data);
            let whole = pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
            let lines: Vec<u8> = pending.drain(..whole).collect();
            output::is_read(output::visible_json(&String::from_utf8_lossy(&lines)))?
        } else {
            output::is_read(&piece.data)?
        };
        if !is_read {
            break;
        }
    }
    Ok(())
}
