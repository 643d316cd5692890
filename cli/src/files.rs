//! Reading the files that users write, whatever their editor did to them.

use anyhow::{Context, Result, anyhow, bail, ensure};
use std::{
    fs::File,
    io::{BufRead, BufReader, Read, stdin},
    os::fd::AsFd,
    path::Path,
};

const BOM: &str = "\u{feff}";
const MAX_SETTINGS_MIB: u64 = 1;
const MAX_ARGUMENTS_MIB: u64 = 4;

/// Past any byte order mark. `-` is stdin.
pub fn open(path: &Path) -> Result<BufReader<File>> {
    let file = if path == "-" { stdin().as_fd().try_clone_to_owned()?.into() } else { File::open(path)? };
    let mut reader = BufReader::new(file);
    let start = reader.fill_buf()?;
    ensure!(!matches!(start, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]), "it is UTF-16; save it as UTF-8");
    if start.starts_with(BOM.as_bytes()) {
        reader.consume(BOM.len());
    }
    Ok(reader)
}

pub fn text(path: &Path, most_mib: u64) -> Result<String> {
    let mut bytes = Vec::new();
    open(path)?.take((most_mib << 20) + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= most_mib << 20, "it is over the limit of {most_mib} MiB");
    let text = str::from_utf8(&bytes).map_err(|error| {
        let line = bytes[..error.valid_up_to()].split(|byte| *byte == b'\n').count();
        anyhow!("line {line} is not UTF-8; save the file as UTF-8")
    })?;
    // UTF-16 that has no BOM is valid UTF-8, apart from its NULs.
    if let Some(line) = text.lines().position(|line| line.contains('\0')) {
        bail!("line {} has a NUL, as UTF-16 does; save the file as UTF-8", line + 1);
    }
    Ok(text.replace("\r\n", "\n"))
}

/// `parse` gets the text with plain line endings. A failure names `what` and the file.
pub fn read<T>(what: &str, path: &Path, parse: impl FnOnce(String) -> Result<T>) -> Result<T> {
    let mut note = String::new();
    let parsed = text(path, MAX_SETTINGS_MIB).and_then(|text| {
        // Pasted from a page, it looks like any space, and a parser blames what follows it.
        if let Some(line) = text.lines().position(|line| line.contains('\u{a0}')) {
            note = format!(", whose line {} has a no-break space", line + 1);
        }
        parse(text)
    });
    parsed.with_context(|| format!("{what} in {}{note}", path.display()))
}

/// For what was pasted, or put on the command line by `$(cat FILE)`.
pub fn trimmed(text: &str) -> &str {
    text.trim_start_matches(BOM).trim()
}

/// A tool's arguments, from a JSON object or `@FILE`. They stay text, so that no number is rounded here.
pub fn arguments(given: &str) -> Result<String> {
    let object = |text: &str| -> Result<String> {
        let value: serde_json::Value = serde_json::from_str(text).context("they are not JSON")?;
        ensure!(value.is_object(), "{}", r#"write a JSON object, such as '{"path": "/repo"}'"#);
        Ok(text.into())
    };
    match given.strip_prefix('@') {
        Some(path) => text(Path::new(path), MAX_ARGUMENTS_MIB)
            .and_then(|text| object(&text))
            .with_context(|| format!("the tool's arguments in {path}")),
        None => object(trimmed(given)).context("the tool's arguments"),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_file_reads_as_a_clean_one_or_names_its_fault() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |bytes: &[u8]| {
            std::fs::write(file.path(), bytes).unwrap();
            super::read("the policy", file.path(), Ok).unwrap_or_else(|it| it.root_cause().to_string())
        };
        assert_eq!(read(b"\xef\xbb\xbfa\r\nb\r\n"), "a\nb\n");
        assert_eq!(read(b""), "");
        assert!(read(b"\xff\xfea\0").contains("UTF-16"));
        assert!(read(b"a\ncaf\xe9").starts_with("line 2 is not UTF-8"));
        assert!(read(&vec![b' '; 2 << 20]).contains("1 MiB"));
    }

    #[test]
    fn arguments_are_an_object() {
        assert_eq!(super::arguments("\u{feff}{\"a\": 1.10}\r").unwrap(), r#"{"a": 1.10}"#);
        for text in ["", "[]", "{a: 1}", "@/nonesuch"] {
            assert!(super::arguments(text).is_err(), "{text}");
        }
    }
}
