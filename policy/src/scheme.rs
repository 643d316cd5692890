//! How a secret is put on a request, and on which requests its owner lets it go.

use crate::{Denial, Host, HostPattern, Invalid};
use std::str::FromStr;

/// Headers that frame or route a request.
const RESERVED: [&str; 6] =
    ["host", "connection", "content-length", "transfer-encoding", "upgrade", "accept-encoding"];

#[derive(Clone, Debug, PartialEq)]
pub enum Scheme {
    Bearer,
    Basic {
        user: String,
    },
    Header {
        name: String,
    },
    /// AWS Signature Version 4.
    SigV4,
    /// Only where a header rule names it.
    Rules,
}

pub(crate) fn is_settable(header: &str) -> bool {
    (1..=128).contains(&header.len())
        && header.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        && !RESERVED.iter().any(|reserved| reserved.eq_ignore_ascii_case(header))
}

impl FromStr for Scheme {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Scheme, Invalid> {
        match text.split_once(':') {
            None if text == "bearer" => Ok(Scheme::Bearer),
            None if text == "sigv4" => Ok(Scheme::SigV4),
            None if text == "rules" => Ok(Scheme::Rules),
            Some(("basic", user))
                if !user.contains(|c: char| c == ':' || c.is_control()) && user.len() <= 256 =>
            {
                Ok(Scheme::Basic { user: user.into() })
            }
            Some(("header", name)) if is_settable(name) => Ok(Scheme::Header { name: name.into() }),
            Some(("header", name)) => Err(Invalid(format!("a secret cannot go in a header called {name:?}"))),
            _ => Err(Invalid(format!("{text:?} is not bearer, basic:USER, header:NAME, sigv4 or rules"))),
        }
    }
}

pub struct Terms {
    pub hosts: Vec<HostPattern>,
    pub allow_plaintext: bool,
}

impl Terms {
    /// Whether the owner listed this very host, and not only a wildcard over it.
    pub fn names(&self, host: &Host) -> bool {
        self.hosts.iter().any(|pattern| !matches!(pattern, HostPattern::Under(_)) && pattern.matches(host))
    }

    /// `named` is the `Host` header. It counts too, since one address can serve many sites.
    pub fn check(&self, dialled: &Host, named: &Host, tls: bool) -> Result<(), Denial> {
        if ![dialled, named].iter().all(|host| self.hosts.iter().any(|pattern| pattern.matches(host))) {
            Err(Denial::SecretHostMismatch)
        } else if !tls && !self.allow_plaintext {
            Err(Denial::SecretNeedsTls)
        } else {
            Ok(())
        }
    }
}

/// The value of a `sigv4` secret.
pub struct AwsKey<'a> {
    pub id: &'a str,
    pub secret: &'a str,
    pub session_token: Option<&'a str>,
}

impl AwsKey<'_> {
    /// Takes `ID:SECRET[:TOKEN]`, or the named fields of a credentials file, of `export` lines or of JSON.
    pub fn parse(text: &str) -> Result<AwsKey<'_>, Invalid> {
        let field = |ending: &str| {
            let pairs = text.split(['\n', ',', '{']).filter_map(|line| line.split_once(['=', ':']));
            let is_named = |name: &str| {
                !name.trim_start().starts_with(['#', ';'])
                    && name.replace(|c: char| !c.is_ascii_alphabetic(), "").to_lowercase().ends_with(ending)
            };
            let values = pairs.filter(|(name, _)| is_named(name)).map(|(_, value)| value);
            values
                .map(|value| value.trim_matches(|c: char| c.is_whitespace() || "\"'}".contains(c)))
                .collect::<Vec<_>>()
        };
        let mut parts = ["accesskeyid", "secretaccesskey", "sessiontoken"].map(field);
        if parts.iter().any(|values| values.len() > 1) {
            return Err(Invalid("the value holds several AWS keys; give one".into()));
        }
        if parts.iter().all(Vec::is_empty) {
            parts[0] = text.split([':', '\n']).map(str::trim).filter(|part| !part.is_empty()).collect();
        } else if parts[..2].iter().any(Vec::is_empty) {
            parts = Default::default();
        }
        let mut parts = parts.concat();
        parts.retain(|part| !part.is_empty());
        let is_plain = |part: &&str| part.bytes().all(|byte| byte.is_ascii_graphic());
        match parts[..] {
            [id, secret, ref token @ ..]
                if token.len() <= 1 && parts.iter().all(is_plain) && !id.contains(['/', ',']) =>
            {
                Ok(AwsKey { id, secret, session_token: token.first().copied() })
            }
            _ => Err(Invalid(
                "a sigv4 value is ACCESS_KEY_ID:SECRET_ACCESS_KEY, with :SESSION_TOKEN if there is one, or \
                 one profile of an AWS credentials file"
                    .into(),
            )),
        }
    }
}
