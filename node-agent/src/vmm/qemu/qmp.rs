//! QEMU's control socket: one JSON object a line.

use serde_json::{Value, json};
use std::{io, path::PathBuf};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
};

const MAX_LINE: u64 = 64 << 10;

pub struct Qmp {
    path: PathBuf,
    /// Only between commands, so that a command that was abandoned cannot answer the next.
    idle: Option<BufReader<UnixStream>>,
}

impl Qmp {
    pub fn at(path: PathBuf) -> Qmp {
        Qmp { path, idle: None }
    }

    pub async fn execute(&mut self, command: &str, arguments: Value) -> io::Result<()> {
        let mut socket = match self.idle.take() {
            Some(socket) => socket,
            None => {
                let mut socket = BufReader::new(crate::vmm::connect(&self.path).await?);
                exchange(&mut socket, "qmp_capabilities", json!({})).await?;
                socket
            }
        };
        exchange(&mut socket, command, arguments).await?;
        self.idle = Some(socket);
        Ok(())
    }
}

async fn exchange(socket: &mut BufReader<UnixStream>, command: &str, arguments: Value) -> io::Result<()> {
    let id = u32::from_le_bytes(crate::random());
    socket
        .write_all(
            format!("{}\n", json!({ "execute": command, "arguments": arguments, "id": id })).as_bytes(),
        )
        .await?;
    loop {
        let mut line = String::new();
        socket.take(MAX_LINE).read_line(&mut line).await?;
        let message: Value = serde_json::from_str(&line)?;
        // The greeting and events have no id.
        if message["id"] == id {
            return message.get("error").map_or(Ok(()), |error| {
                Err(io::Error::other(format!("QEMU refused {command}: {}", error["desc"])))
            });
        }
    }
}
