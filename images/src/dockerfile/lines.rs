//! From a Dockerfile's text to its instructions, with continuations joined and heredocs gathered.

use super::words;
use crate::{Error, Result};

pub const MAX_DOCKERFILE: usize = 1 << 20;
const MAX_INSTRUCTIONS: usize = 1000;

pub struct Heredoc {
    pub name: String,
    pub content: String,
    /// Its name was not quoted.
    pub expands: bool,
}

pub struct Instruction {
    pub line: usize,
    /// In upper case.
    pub keyword: String,
    /// Each as its name and its value, which is still quoted.
    pub flags: Vec<(String, String)>,
    pub arguments: String,
    pub heredocs: Vec<Heredoc>,
    /// For the log.
    pub text: String,
}

impl Instruction {
    pub fn error(&self, message: impl std::fmt::Display) -> Error {
        Error::Line(self.line, message.to_string())
    }

    /// Its arguments, if they are a JSON array.
    pub fn json(&self) -> Option<Vec<String>> {
        serde_json::from_str(&self.arguments).ok()
    }

    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flags.iter().rfind(|it| it.0 == name).map(|it| it.1.as_str())
    }
}

/// Directives are the comments at the very top that have the form `# name=value`.
fn escape_of(text: &str) -> Result<char> {
    let directives = text.lines().map_while(|line| line.trim_start().strip_prefix('#')?.split_once('='));
    match (1..).zip(directives).find(|(_, (name, _))| name.trim().eq_ignore_ascii_case("escape")) {
        None => Ok('\\'),
        Some((line, (_, value))) => value
            .trim()
            .parse()
            .ok()
            .filter(|it| "\\`".contains(*it))
            .ok_or(Error::Line(line, "the escape is \\ or `".into())),
    }
}

/// The name of each heredoc that a line opens, as it is written, and whether its tabs are stripped.
fn openings(arguments: &str, escape: char) -> Vec<(&str, bool)> {
    let (mut found, mut arithmetic, all) = (Vec::new(), 0, words::split(arguments, escape));
    for (index, word) in all.iter().enumerate() {
        if let Some(rest) = word.trim_start_matches(|it: char| it.is_ascii_digit()).strip_prefix("<<") {
            let name = rest.strip_prefix('-').unwrap_or(rest);
            let name = if name.is_empty() { all.get(index + 1).unwrap_or(&name) } else { name };
            let name = name.split([';', '|', '&', '>', ')']).next().unwrap_or_default();
            if arithmetic <= 0 && !name.is_empty() && !name.contains('<') {
                found.push((name, rest.starts_with('-')));
            }
        }
        arithmetic += word.matches("((").count() as i64 - word.matches("))").count() as i64;
    }
    found
}

fn heredoc<'a>(
    (name, strips): (&str, bool),
    lines: &mut impl Iterator<Item = (usize, &'a str)>,
) -> Option<Heredoc> {
    let plain = name.replace(['"', '\'', '\\'], "");
    let mut content = String::new();
    for (_, line) in lines {
        let line = if strips { line.trim_start_matches('\t') } else { line };
        if line == plain {
            return Some(Heredoc { expands: plain == name, name: plain, content });
        }
        content.extend([line, "\n"]);
    }
    None
}

/// Also returns the escape character.
pub fn read(text: &str) -> Result<(Vec<Instruction>, char)> {
    if text.len() > MAX_DOCKERFILE {
        return Err(Error::Line(
            1,
            format!("the Dockerfile is over the limit of {} MiB", MAX_DOCKERFILE >> 20),
        ));
    }
    if let Some(line) = text.lines().position(|line| line.contains('\0')) {
        return Err(Error::Line(line + 1, "it has a NUL; save the Dockerfile as UTF-8".into()));
    }
    let text = text.trim_start_matches('\u{feff}');
    crate::check_line_ends(text)?;
    let (escape, mut lines, mut instructions) = (escape_of(text)?, (1..).zip(text.lines()), Vec::new());
    let is_code = |(_, line): &(usize, &str)| !line.trim().is_empty() && !line.trim_start().starts_with('#');
    while let Some((line, mut piece)) = lines.find(is_code) {
        let mut joined = String::new();
        while let Some(start) = piece.trim_end().strip_suffix(escape).filter(|it| !it.ends_with(escape)) {
            joined += start;
            piece = lines.find(is_code).map_or("", |(_, next)| next);
        }
        joined += piece;
        let (keyword, mut arguments) = words::first(joined.trim(), escape);
        let (keyword, mut flags) = (keyword.to_ascii_uppercase(), Vec::new());
        while let (word, rest) = words::first(arguments, escape)
            && let Some(flag) = word.strip_prefix("--")
        {
            let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
            flags.push((name.into(), value.into()));
            arguments = rest;
        }
        let text = format!("{:.160}", joined.split_whitespace().collect::<Vec<_>>().join(" "));
        let mut instruction =
            Instruction { line, keyword, flags, arguments: arguments.into(), heredocs: Vec::new(), text };
        if ["RUN", "COPY", "ADD"].contains(&&*instruction.keyword) && instruction.json().is_none() {
            for opening in openings(arguments, escape) {
                let unclosed = || {
                    Error::Line(
                        line,
                        format!(
                            "no line closes the heredoc {:.80}; that line can have nothing else, not even spaces",
                            opening.0
                        ),
                    )
                };
                instruction.heredocs.push(heredoc(opening, &mut lines).ok_or_else(unclosed)?);
            }
        }
        if instructions.len() == MAX_INSTRUCTIONS {
            return Err(
                instruction.error(format!("a Dockerfile has at most {MAX_INSTRUCTIONS} instructions"))
            );
        }
        instructions.push(instruction);
    }
    Ok((instructions, escape))
}
