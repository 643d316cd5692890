//! Tables, JSON and messages. Text from guests and users is never passed to the terminal as control codes.

use crate::{args::Format, progress};
use anyhow::Result;
use serde::Serialize;
use std::io::{self, IsTerminal, Write};

/// It can move the cursor or reorder the text around it. Lines and tabs do not count.
fn is_control(c: char) -> bool {
    (c.is_control() && c != '\n' && c != '\t')
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// It may leave no mark of its own. `escape_debug` knows all of those but Hangul's fillers.
fn is_hidden(c: char) -> bool {
    is_control(c)
        || (!c.is_ascii() && c.escape_debug().len() > 1)
        || matches!(c, '\u{115f}' | '\u{1160}' | '\u{3164}' | '\u{ffa0}')
}

fn spell(text: &str, which: impl Fn(char) -> bool, how: fn(char) -> String) -> String {
    let mut spelt = String::with_capacity(text.len());
    for c in text.chars() {
        if which(c) { spelt.push_str(&how(c)) } else { spelt.push(c) }
    }
    spelt
}

fn rust_escape(c: char) -> String {
    c.escape_default().collect()
}

/// TOML reads it too, for a character below U+10000.
fn json_escape(c: char) -> String {
    c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
}

/// Keeps lines and tabs, and spells out every other control character.
pub fn printable(text: &str) -> String {
    spell(&text.replace("\r\n", "\n"), is_control, rust_escape)
}

pub fn one_line(text: &str) -> String {
    printable(text).replace(['\n', '\t'], " ")
}

/// The same value, with no character in its strings that a reader could miss.
pub fn visible_json(json: &str) -> String {
    spell(json, is_hidden, json_escape)
}

/// JSON text, laid out for reading.
pub fn pretty(json: &str) -> String {
    let value = serde_json::from_str::<serde_json::Value>(json);
    visible_json(&value.map_or_else(|_| json.to_owned(), |value| format!("{value:#}")))
}

pub fn toml(value: &impl Serialize) -> Result<String> {
    Ok(spell(&toml::to_string(value)?, is_control, json_escape))
}

/// A reader that has gone, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    is_read(text).map(drop)
}

/// Prints, and says whether the reader is still there.
pub fn is_read(text: impl AsRef<[u8]>) -> Result<bool> {
    progress::clear();
    match io::stdout().write_all(text.as_ref()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        written => Ok(written.is_ok()),
    }
}

pub fn line(text: &str) -> Result<()> {
    print(&format!("{text}\n"))
}

pub fn hint(text: &str) {
    progress::clear();
    let _ = writeln!(io::stderr(), "coppice: {}", printable(text));
}

/// A hint that only someone who is watching has a use for.
pub fn aside(text: &str) {
    if io::stderr().is_terminal() {
        hint(text);
    }
}

pub fn complain(error: &anyhow::Error) {
    hint(&format!("{error:#}"));
}

/// Prints `value` as JSON if that was asked for, and otherwise as `plain` draws it.
pub fn show<T: Serialize>(format: Format, value: &T, plain: impl FnOnce(&T) -> String) -> Result<()> {
    if format.json {
        line(&visible_json(&serde_json::to_string_pretty(value)?))
    } else {
        print(&plain(value))
    }
}

/// The same for one item of a stream, whose JSON is one line.
pub fn show_item<T: Serialize>(format: Format, value: &T, plain: impl FnOnce(&T) -> String) -> Result<()> {
    if format.json { line(&visible_json(&serde_json::to_string(value)?)) } else { print(&plain(value)) }
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    columns([header.map(String::from)].into_iter().chain(rows))
}

pub fn columns<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| one_line(&cell))).collect();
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

/// One to a line, leaving out the empty ones.
pub fn facts<const N: usize>(facts: [(&str, Option<String>); N]) -> String {
    columns(
        facts
            .into_iter()
            .filter_map(|(name, text)| Some([name.to_owned(), text.filter(|it| !it.is_empty())?])),
    )
}

pub fn indent(text: &str) -> String {
    printable(text).lines().map(|line| format!("  {line}").trim_end().to_owned() + "\n").collect()
}

/// Nothing, if there is no text.
pub fn section(title: &str, text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("\n{}:\n{}", one_line(title), indent(text)) }
}

/// A section that shows every character, and whose margin keeps its lines from passing for ours.
pub fn exact(title: &str, text: &str) -> String {
    let (note, text) = if text.contains(is_hidden) {
        (
            ", with escapes for hidden characters and backslashes",
            spell(text, |c| c == '\\' || is_hidden(c), rust_escape),
        )
    } else {
        ("", text.to_owned())
    };
    format!("\n{title}{note}:\n{}", in_margin(text.split('\n')))
}

fn in_margin<'a>(lines: impl Iterator<Item = &'a str>) -> String {
    lines.map(|line| format!("  | {line}\n")).collect()
}

/// Someone else's text, with that margin.
pub fn quote(text: &str) -> String {
    in_margin(printable(text).lines())
}

/// What a caller says of itself, which nothing has checked.
pub fn claim(text: &str) -> String {
    format!("the caller says {text:?}")
}

/// At most this many characters.
pub fn clip(text: &str, most: usize) -> String {
    if text.chars().count() > most {
        text.chars().take(most - 1).chain(['…']).collect()
    } else {
        text.into()
    }
}

pub fn yes(is_so: bool) -> String {
    if is_so { "yes" } else { "-" }.into()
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

#[cfg(test)]
mod tests {
    use super::*;

    const SLY: &str = "a\x1b[2J\r\u{9b}\u{202e}\u{e0041}\\b";

    #[test]
    fn json_keeps_its_value_and_hides_nothing() {
        let shown = visible_json(&serde_json::to_string(SLY).unwrap());
        assert!(shown.chars().all(|c| c.is_ascii_graphic()), "{shown}");
        assert_eq!(serde_json::from_str::<String>(&shown).unwrap(), SLY);
    }

    #[test]
    fn an_exact_section_shows_every_character_inside_its_margin() {
        assert_eq!(exact("Body", "é\\n\ndigest  0"), "\nBody:\n  | é\\n\n  | digest  0\n");
        let escaped = r"backslashes:|  | a\u{1b}[2J\r\u{9b}\u{202e}\u{e0041}\\b|";
        assert!(exact("Body", SLY).replace('\n', "|").ends_with(escaped));
    }
}
