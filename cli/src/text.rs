//! Files that users write.

use anyhow::{Context, Result};
use std::{fs, path::Path};

/// UTF-16 that has no BOM is valid UTF-8, apart from its NULs.
pub fn decode(bytes: Vec<u8>) -> Result<String> {
    String::from_utf8(bytes)
        .ok()
        .filter(|text| !text.contains('\0'))
        .context("it is not UTF-8 text; save it as that")
}

pub fn read(path: &Path) -> Result<String> {
    decode(fs::read(path)?)
}
