//! How a secret is put on a request.

use crate::Invalid;
use std::str::FromStr;

/// Headers that frame or route a request.
const RESERVED: [&str; 6] =
    ["host", "connection", "content-length", "transfer-encoding", "upgrade", "accept-encoding"];

#[derive(Clone, Debug, PartialEq)]
pub enum Scheme {
    Bearer,
    Basic { user: String },
    Header { name: String },
}

impl FromStr for Scheme {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Scheme, Invalid> {
        let is_header = |name: &str| {
            (1..=128).contains(&name.len())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
                && !RESERVED.iter().any(|reserved| reserved.eq_ignore_ascii_case(name))
        };
        match text.split_once(':') {
            None if text == "bearer" => Ok(Scheme::Bearer),
            Some(("basic", user)) if !user.contains(':') && user.len() <= 256 => {
                Ok(Scheme::Basic { user: user.into() })
            }
            Some(("header", name)) if is_header(name) => Ok(Scheme::Header { name: name.into() }),
            Some(("header", name)) => Err(Invalid(format!("a secret cannot go in a header called {name:?}"))),
            _ => Err(Invalid(format!("{text:?} is not bearer, basic:USER or header:NAME"))),
        }
    }
}
