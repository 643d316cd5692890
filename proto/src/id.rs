//! Identifiers that are safe in paths, host names and command lines.

use crate::{Code, Fault};
use std::{fmt, ops::Deref, path::Path, str::FromStr};

/// One to 64 characters of `[a-z0-9]`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(String);

impl Id {
    /// The prefix and 80 random bits.
    pub fn random(prefix: &'static str) -> Id {
        const DIGITS: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
        let bytes = crate::random::<16>();
        Id(prefix.chars().chain(bytes.iter().map(|byte| DIGITS[usize::from(byte % 32)] as char)).collect())
    }
}

impl FromStr for Id {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Id, Fault> {
        if (1..=64).contains(&text.len())
            && text.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit())
        {
            Ok(Id(text.into()))
        } else {
            Err(Code::InvalidArgument.because(format!("{text:?} is not an id")))
        }
    }
}

impl Deref for Id {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl AsRef<Path> for Id {
    fn as_ref(&self) -> &Path {
        self.0.as_ref()
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
