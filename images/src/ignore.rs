//! `.dockerignore`. The last pattern that matches a path, or a directory above it, decides.

use crate::{Error, Result};
use coppice_proto::entries;
use regex_lite::Regex;

struct Pattern {
    regex: Regex,
    /// What comes before its first wildcard, and whether it has one.
    start: (String, bool),
    is_exception: bool,
}

#[derive(Default)]
pub struct Ignore(Vec<Pattern>);

fn translate(pattern: &str) -> String {
    let (mut regex, mut rest) = (String::from("(?s)^"), pattern.chars().peekable());
    while let Some(next) = rest.next() {
        match next {
            '*' if rest.next_if_eq(&'*').is_none() => regex += "[^/]*",
            '*' if rest.next_if_eq(&'/').is_some() => regex += "(.*/)?",
            '*' => regex += ".*",
            '?' => regex += "[^/]",
            '[' => {
                regex += &format!(
                    "[{}]",
                    rest.by_ref().take_while(|it| *it != ']').collect::<String>().replace('[', r"\[")
                )
            }
            '\\' => regex += &regex_lite::escape(&rest.next().unwrap_or('\\').to_string()),
            other => regex += &regex_lite::escape(&other.to_string()),
        }
    }
    regex + "(/|$)"
}

impl Ignore {
    pub fn parse(text: &str) -> Result<Ignore> {
        crate::check_line_ends(text)?;
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
        let pattern = |(number, line): (usize, &str)| {
            let (is_exception, line) =
                line.trim().strip_prefix('!').map_or((false, line), |rest| (true, rest));
            let cleaned = entries::clean(line.trim().as_ref()).0.to_string_lossy().into_owned();
            let regex = Regex::new(&translate(&cleaned))
                .map_err(|_| Error::Line(number, "the pattern is malformed".into()))?;
            let plain = cleaned.find(['*', '?', '[', '\\']);
            Ok(Pattern {
                regex,
                start: (cleaned[..plain.unwrap_or(cleaned.len())].into(), plain.is_some()),
                is_exception,
            })
        };
        lines
            .filter(|(_, line)| !line.starts_with('#') && !line.trim().is_empty())
            .map(pattern)
            .collect::<Result<_>>()
            .map(Ignore)
    }

    pub fn ignores(&self, path: &str) -> bool {
        self.0.iter().rfind(|it| it.regex.is_match(path)).is_some_and(|it| !it.is_exception)
    }

    /// Whether something inside an ignored directory could be wanted.
    pub fn may_spare_inside(&self, directory: &str) -> bool {
        let directory = format!("{directory}/");
        let reaches = |(start, is_wild): &(String, bool)| {
            start.starts_with(&directory) || (*is_wild && directory.starts_with(start))
        };
        self.0.iter().any(|it| it.is_exception && reaches(&it.start))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn patterns_start_at_the_top_and_the_last_wins() {
        let text = "\u{feff}*.md\r\n!README*.md\r\nREADME-secret.md\r\n# c\r\n\r\n /build/ \n**/*.py[co]\n./a+b\ndocs\n!docs/keep\n";
        let ignore = super::Ignore::parse(text).unwrap();
        for path in
            ["a.md", "README-secret.md", "build", "build/x/y", "x.pyc", "p/q/x.pyo", "a+b", "docs/other"]
        {
            assert!(ignore.ignores(path), "{path}");
        }
        for path in ["README.md", "p/a.md", "p/build", "builder", "x.py", "aab", "# c", "docs/keep/x"] {
            assert!(!ignore.ignores(path), "{path}");
        }
        assert!(super::Ignore::parse("# c\r.env\r").is_err());
        assert_eq!(["docs", "build"].map(|it| ignore.may_spare_inside(it)), [true, false]);
    }
}
