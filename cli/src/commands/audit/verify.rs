//! `audit verify`. Only the checkpoint goes to stdout, so that a script can keep it.

use crate::{args::Format, files, output};
use anyhow::{Context, Result};
use coppice_proto::api::AuditVerification;
use std::path::Path;

/// Returns the exit code.
pub fn verify_file(path: &Path, public_key: Option<&str>, format: Format) -> Result<i32> {
    let context = || format!("the export in {}", path.display());
    let reader = files::open(path).with_context(context)?;
    let has_crlf = reader.buffer().windows(2).any(|pair| pair == b"\r\n");
    let verification =
        coppice_control_plane::verify_export(reader, public_key.map(files::trimmed)).with_context(context)?;
    let code = report(&verification, format)?;
    if code != 0 && has_crlf {
        output::hint("its lines end in CRLF, which changes their hashes; convert them to LF");
    }
    if code == 0 && public_key.is_none() {
        output::hint("that key is the file's own word; give the server's with --public-key");
    }
    Ok(code)
}

/// Returns the exit code.
pub fn report(verification: &AuditVerification, format: Format) -> Result<i32> {
    let AuditVerification { records, problems, checkpoint, public_key } = verification;
    output::show(format, verification, |_| {
        if checkpoint.is_empty() || !problems.is_empty() {
            String::new()
        } else {
            output::one_line(checkpoint) + "\n"
        }
    })?;
    for problem in problems {
        output::hint(&output::one_line(problem));
    }
    if problems.is_empty() {
        output::hint(&format!("{records} records are intact, and signed by the key {public_key}"));
    }
    Ok(i32::from(!problems.is_empty()))
}
