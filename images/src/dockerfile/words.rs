//! A Dockerfile's own words: splitting them, and taking out their quotes, escapes and variables.

use coppice_proto::wildcard;
use std::{
    collections::BTreeMap,
    iter::Peekable,
    str::Chars,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

/// Linux's limit on one argument or variable.
const MAX_WORD: usize = 128 << 10;
const MAX_DEPTH: usize = 16;
/// Of a value that a pattern is cut from, since each of its starts is tried.
const MAX_TRIMMED: usize = 1024;
const MAX_WORK: usize = 64 << 20;

pub type Variables = BTreeMap<String, String>;

/// Counts the bytes that reading one Dockerfile makes or scans, since a few words can stand for very many.
#[derive(Default)]
pub struct Budget(AtomicUsize);

impl Budget {
    pub fn spend(&self, bytes: usize) -> Result<(), String> {
        if self.0.fetch_add(bytes, Relaxed) + bytes > MAX_WORK {
            return Err(format!("the Dockerfile expands to over {} MiB", MAX_WORK >> 20));
        }
        Ok(())
    }
}

/// The first word as it is written, and the rest.
pub fn first(text: &str, escape: char) -> (&str, &str) {
    let (text, mut quote, mut escaped) = (text.trim_start(), None, false);
    let is_end = |next: char| {
        match (std::mem::take(&mut escaped), quote, next) {
            (true, ..) => {}
            (_, None | Some('"'), _) if next == escape => escaped = true,
            (_, None, '"' | '\'') => quote = Some(next),
            (_, None, _) => return next.is_whitespace(),
            (_, Some(open), _) => quote = quote.filter(|_| next != open),
        }
        false
    };
    let (word, rest) = text.split_at(text.find(is_end).unwrap_or(text.len()));
    (word, rest.trim_start())
}

pub fn split(mut text: &str, escape: char) -> Vec<&str> {
    let next = || {
        let word;
        (word, text) = first(text, escape);
        Some(word).filter(|word| !word.is_empty())
    };
    std::iter::from_fn(next).collect()
}

#[derive(Clone, Copy, PartialEq)]
pub enum Quoting {
    Outside,
    Inside,
    /// Quotes are text there.
    Heredoc,
}

pub fn expand(
    text: &str,
    escape: char,
    quoting: Quoting,
    variables: &Variables,
    budget: &Budget,
) -> Result<String, String> {
    Expander { rest: text.chars().peekable(), escape, variables, budget }.until(None, quoting, 0)
}

struct Expander<'a> {
    rest: Peekable<Chars<'a>>,
    escape: char,
    variables: &'a Variables,
    budget: &'a Budget,
}

impl Expander<'_> {
    fn until(&mut self, end: Option<char>, quoting: Quoting, depth: usize) -> Result<String, String> {
        let (mut word, escape) = (String::new(), self.escape);
        while word.len() <= MAX_WORD && depth <= MAX_DEPTH {
            match self.rest.next() {
                next if next == end => return Ok(word),
                None => return Err(format!("a closing {} is missing", end.unwrap_or_default())),
                Some('$') => word += &self.variable(quoting, depth)?,
                Some('"') if quoting == Quoting::Outside => {
                    word += &self.until(Some('"'), Quoting::Inside, depth + 1)?
                }
                Some('\'') if quoting == Quoting::Outside => {
                    word.extend(std::iter::from_fn(|| self.rest.next_if(|next| *next != '\'')));
                    self.rest.next().ok_or("a closing ' is missing")?;
                }
                Some(next) if next == escape => {
                    let is_special = |next: &char| match quoting {
                        Quoting::Outside => true,
                        Quoting::Inside => ['"', '$', escape].contains(next),
                        Quoting::Heredoc => ['$', escape].contains(next),
                    };
                    word.push(self.rest.next_if(is_special).unwrap_or(escape));
                }
                Some(next) => word.push(next),
            }
        }
        Err(format!("a word is over the limit of {} KiB, or of {MAX_DEPTH} levels of ${{}}", MAX_WORD >> 10))
    }

    fn variable(&mut self, quoting: Quoting, depth: usize) -> Result<String, String> {
        let braced = self.rest.next_if_eq(&'{').is_some();
        let name: String =
            std::iter::from_fn(|| self.rest.next_if(|it| it.is_alphanumeric() || *it == '_')).collect();
        let value = self.variables.get(&name).map(String::as_str);
        self.budget.spend(value.map_or(0, str::len))?;
        if !braced || (!name.is_empty() && self.rest.next_if_eq(&'}').is_some()) {
            return Ok(if name.is_empty() { "$" } else { value.unwrap_or_default() }.into());
        }
        let (colon, operator) = (self.rest.next_if_eq(&':').is_some(), self.rest.next().unwrap_or('}'));
        let longest = "#%".contains(operator) && self.rest.next_if_eq(&operator).is_some();
        let quoting = if quoting == Quoting::Heredoc { quoting } else { Quoting::Outside };
        let (word, value) =
            (self.until(Some('}'), quoting, depth + 1)?, value.filter(|it| !colon || !it.is_empty()));
        match operator {
            '-' => Ok(value.map_or(word, String::from)),
            '+' => Ok(value.map(|_| word).unwrap_or_default()),
            '?' => value.map(String::from).ok_or_else(|| format!("{name} is not set: {word:.200}")),
            '#' | '%' if !colon && value.unwrap_or_default().len().max(word.len()) <= MAX_TRIMMED => {
                self.budget.spend(value.map_or(0, str::len).pow(2) * (1 + word.len() / 8))?;
                Ok(trim(value.unwrap_or_default(), &word, operator == '#', longest).into())
            }
            _ => Err(format!("that form of ${{{name:.80}…}} is not supported")),
        }
    }
}

fn trim<'a>(value: &'a str, pattern: &str, from_start: bool, longest: bool) -> &'a str {
    let matches = wildcard::matcher(pattern);
    let cuts = (0..=value.len()).filter_map(|at| value.split_at_checked(at));
    let cuts = cuts.map(|(start, end)| if from_start { (start, end) } else { (end, start) });
    let kept = cuts.filter(|(cut, _)| matches(cut)).map(|(_, kept)| kept);
    if longest { kept.min_by_key(|it| it.len()) } else { kept.max_by_key(|it| it.len()) }.unwrap_or(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_expand_as_in_docker() {
        let variables = [("a", "1.2.3"), ("e", "")].map(|(name, value)| (name.into(), value.into())).into();
        let expanded = |text| expand(text, '\\', Quoting::Outside, &variables, &Budget::default());
        for (text, word) in [
            (r#"$a-${a}x$none"$a\"\n"'$a\'\$a\ $"#, r#"1.2.3-1.2.3x1.2.3"\n$a\$a $"#),
            ("${e:-x}|${e-x}|${none-${a}}|${a:+y}|${e:+y}|${e+y}", "x||1.2.3|y||y"),
            ("${a%.*} ${a%%.*} ${a#*.} ${a##*.} ${a#x}", "1.2 1 2.3 3 1.2.3"),
        ] {
            assert_eq!(expanded(text).as_deref(), Ok(word));
        }
        for text in ["${a", "\"a", "'a", "${}", "${e:?needed}", "${a/1/2}", &"${a:-".repeat(10_000)] {
            assert!(expanded(text).is_err(), "{text:.20}");
        }
        assert_eq!(split(r#" a="b c" d\ e  'f\' g"#, '\\'), [r#"a="b c""#, r"d\ e", r"'f\'", "g"]);
    }
}
