//! Tables, JSON and messages. Text from guests and users is never passed to the terminal as control codes.

use crate::args::Format;
use anyhow::Result;
use serde::Serialize;
use std::io::{self, Write};

/// Keeps lines and tabs, and spells out every other control character.
pub fn printable(text: &str) -> String {
    let spell = |c: char| {
        if c.is_control() && c != '\n' && c != '\t' { c.escape_default().collect() } else { String::from(c) }
    };
    text.replace("\r\n", "\n").chars().map(spell).collect()
}

/// A reader that has gone, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    is_read(text).map(drop)
}

/// Prints, and says whether the reader is still there.
pub fn is_read(text: &str) -> Result<bool> {
    match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        written => Ok(written.is_ok()),
    }
}

pub fn line(text: &str) -> Result<()> {
    print(&format!("{text}\n"))
}

pub fn hint(text: &str) {
    let _ = writeln!(io::stderr(), "coppice: {}", printable(text));
}

pub fn complain(error: &anyhow::Error) {
    hint(&format!("{error:#}"));
}

/// Prints `value` as JSON if that was asked for, and otherwise as `plain` draws it.
pub fn show<T: Serialize>(format: Format, value: &T, plain: impl FnOnce(&T) -> String) -> Result<()> {
    if format.json { line(&serde_json::to_string_pretty(value)?) } else { print(&plain(value)) }
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    columns([header.map(String::from)].into_iter().chain(rows))
}

pub fn columns<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> =
        rows.into_iter().map(|row| row.map(|cell| printable(&cell).replace(['\n', '\t'], " "))).collect();
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let draw = |row: &[String; N]| {
        let padded = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width + 2 - cell.chars().count()));
        padded.collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(draw).collect()
}

/// One field of a message to a line, leaving out the empty ones.
pub fn fields(value: &impl Serialize) -> String {
    use serde_json::Value;
    let Ok(Value::Object(fields)) = serde_json::to_value(value) else { return String::new() };
    columns(fields.into_iter().filter_map(|(name, value)| match value {
        Value::Null => None,
        Value::Object(map) if map.is_empty() => None,
        Value::Array(list) if list.is_empty() => None,
        Value::String(text) => Some([name, text]),
        Value::Number(bytes) if name.ends_with("_bytes") => {
            Some([name.replace("_bytes", ""), crate::units::show_size(bytes.as_u64()?)])
        }
        other => Some([name, other.to_string()]),
    }))
}

pub fn or_dash(text: &Option<String>) -> String {
    text.clone().unwrap_or_else(|| "-".into())
}

pub fn filled(text: &str) -> String {
    if text.is_empty() { "-" } else { text }.into()
}

/// An RFC 3339 time without its fraction of a second.
pub fn time(time: &str) -> String {
    time.split_once('.').map_or_else(|| time.into(), |(seconds, _)| format!("{seconds}Z"))
}
