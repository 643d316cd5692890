//! Request paths as upstreams may read them, and the patterns that match them.

use crate::Invalid;
use percent_encoding::percent_decode_str;
use std::{fmt, str::FromStr};

type Segments = Vec<Vec<u8>>;
type Same = fn(&[u8], &[u8]) -> bool;

/// Servers disagree on `%2f`, `//` and `;`. So a path is read both ways: an allow must match both
/// readings, and a deny need match only one.
pub struct Readings {
    literal: Segments,
    /// Decoded before it is split, with no empty segment and no parameters.
    loose: Segments,
}

impl Readings {
    /// `None` for a path that could climb, or that some server would decode once more.
    pub fn of(path: &str) -> Option<Readings> {
        let literal: Segments =
            path.strip_prefix('/')?.split('/').map(|segment| percent_decode_str(segment).collect()).collect();
        let pieces = literal.iter().flat_map(|segment| segment.split(|byte| *byte == b'/'));
        let loose: Segments = pieces
            .filter_map(|piece| {
                piece.split(|byte| b";?#".contains(byte)).next().filter(|bare| !bare.is_empty())
            })
            .map(Vec::from)
            .collect();
        let climbs = loose.iter().any(|segment| matches!(&segment[..], b"." | b".."));
        let odd = literal.iter().any(|segment| {
            segment.iter().any(|byte| byte.is_ascii_control() || *byte == b'\\')
                // Lax decoders read `%c0%ae` and `%u002e` as a dot.
                || str::from_utf8(segment).is_err()
                || segment.windows(4).any(|four| four[..2].eq_ignore_ascii_case(b"%u") && four[2..] == *b"00")
                || segment
                    .windows(3)
                    .any(|three| three[0] == b'%' && three[1..].iter().all(u8::is_ascii_hexdigit))
        });
        (!climbs && !odd).then_some(Readings { literal, loose })
    }

    /// The loose reading, as text.
    pub(crate) fn plain(&self) -> String {
        format!("/{}", String::from_utf8_lossy(&self.loose.join(&b'/')))
    }
}

/// `*` is one whole segment, and a final `**` is any number of them.
#[derive(Clone, Debug, PartialEq)]
pub struct PathPattern {
    text: String,
    /// `None` is `*`.
    segments: Vec<Option<Vec<u8>>>,
    any_depth: bool,
}

impl PathPattern {
    pub(crate) fn matches_every(&self, path: &Readings) -> bool {
        self.matches(&path.literal, false, <[u8]>::eq) && self.matches(&path.loose, true, <[u8]>::eq)
    }

    /// Some servers ignore case too.
    pub(crate) fn matches_any(&self, path: &Readings) -> bool {
        let same = <[u8]>::eq_ignore_ascii_case;
        self.matches(&path.literal, false, same) || self.matches(&path.loose, true, same)
    }

    fn matches(&self, path: &Segments, loose: bool, same: Same) -> bool {
        let mut path = path.iter();
        let mut wanted =
            self.segments.iter().filter(|wanted| !(loose && wanted.as_ref().is_some_and(Vec::is_empty)));
        wanted.all(|wanted| path.next().is_some_and(|found| accepts(wanted, found, same)))
            && (self.any_depth || path.next().is_none())
    }

    /// Whether it matches every path that `other` does.
    pub(crate) fn covers(&self, other: &PathPattern) -> bool {
        let (own, theirs) = (self.segments.len(), other.segments.len());
        let long_enough = if self.any_depth { theirs >= own } else { theirs == own && !other.any_depth };
        long_enough
            && self.segments.iter().zip(&other.segments).all(|(own, theirs)| match theirs {
                Some(segment) => accepts(own, segment, <[u8]>::eq),
                None => own.is_none(),
            })
    }

    pub(crate) fn overlaps(&self, other: &PathPattern) -> bool {
        let (short, long) =
            if self.segments.len() <= other.segments.len() { (self, other) } else { (other, self) };
        (short.any_depth || short.segments.len() == long.segments.len())
            && short.segments.iter().zip(&long.segments).all(|(a, b)| a.is_none() || b.is_none() || a == b)
    }
}

fn accepts(wanted: &Option<Vec<u8>>, found: &[u8], same: Same) -> bool {
    wanted.as_ref().map_or(!found.is_empty(), |wanted| same(wanted, found))
}

impl FromStr for PathPattern {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<PathPattern, Invalid> {
        let invalid = |why| Err(Invalid(format!("the path {text:?} {why}")));
        if !text.starts_with('/') {
            return invalid("must start with /");
        }
        let plain = |path: &Readings| path.literal.iter().flatten().all(|byte| !b"/;?#".contains(byte));
        let Some(Readings { literal: mut segments, .. }) = Readings::of(text).filter(plain) else {
            return invalid(
                "may not hold a query, a dot segment, a semicolon, a backslash or an encoded slash",
            );
        };
        let any_depth = segments.pop_if(|last| last == b"**").is_some();
        if segments.iter().any(|segment| segment.contains(&b'*') && segment != b"*") {
            return invalid("may use * only as a whole segment, and ** only at the end");
        }
        let segments = segments.into_iter().map(|segment| (segment != b"*").then_some(segment)).collect();
        Ok(PathPattern { text: text.into(), segments, any_depth })
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}
