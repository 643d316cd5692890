//! The stored bytes, with no I/O. `docs/formats.md` describes each format.

pub mod cipher;
pub mod envelope;
pub mod layer;
pub mod name;
pub mod node;

use crate::{Error, Result};

pub type Digest = [u8; 32];

/// A magic number is six letters and a two-digit version.
fn check_magic(found: &[u8], wanted: &[u8; 8], object: &str) -> Result<()> {
    match found.strip_prefix(&wanted[..6]) {
        Some(version) if *version == wanted[6..] => Ok(()),
        Some(version) if version.iter().all(u8::is_ascii_digit) => {
            Err(Error::Format { object: object.into(), format: String::from_utf8_lossy(found).into() })
        }
        _ => Err(Error::damaged(object, "is cut short or overwritten")),
    }
}
