//! Image references, as `docker pull` reads them, and the digests in them.

use crate::{Error, Result};
use serde::Deserialize;
use std::{fmt, str::FromStr};

const HUB: &str = "docker.io";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: &[u8]) -> Digest {
        Digest::from(<sha2::Sha256 as sha2::Digest>::new_with_prefix(bytes))
    }

    pub fn hex(&self) -> &str {
        &self.0
    }
}

impl From<sha2::Sha256> for Digest {
    fn from(hash: sha2::Sha256) -> Digest {
        Digest(hex::encode(sha2::Digest::finalize(hash)))
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Digest> {
        let is_hex =
            |hex: &&str| hex.len() == 64 && hex.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'));
        let hex = text.strip_prefix("sha256:").filter(is_hex).map(|hex| Digest(hex.into()));
        hex.ok_or_else(|| {
            Error::Image(format!("{} is not `sha256:` and 64 lower-case hex digits", crate::quoted(text)))
        })
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Digest> {
        text.parse()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.0)
    }
}

/// It is shown in full, as `docker.io/library/python:3`.
#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    /// A host, with any port.
    pub registry: String,
    pub repository: String,
    pub tag: String,
    /// It wins over the tag.
    pub digest: Option<Digest>,
    /// It was written with `http://`.
    pub plain: bool,
}

pub fn is_tag(text: &str) -> bool {
    (1..=128).contains(&text.len())
        && !text.starts_with(['.', '-'])
        && text.bytes().all(|it| it.is_ascii_alphanumeric() || b"._-".contains(&it))
}

/// A colon before the last slash is a port's.
pub fn split_tag(name: &str) -> (&str, &str) {
    name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"))
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Reference> {
        let bad =
            |why: &str| Error::Image(format!("{} is not an image's reference: {why}", crate::quoted(text)));
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("", text.trim()));
        let (rest, digest) = rest.split_once('@').map_or((rest, None), |(rest, digest)| (rest, Some(digest)));
        let (name, tag) = split_tag(rest);
        let is_host =
            |first: &str| first.contains(['.', ':']) || first == "localhost" || scheme.starts_with("http");
        let (registry, repository) =
            name.split_once('/').filter(|(first, _)| is_host(first)).unwrap_or((HUB, name));
        let registry = match registry.to_ascii_lowercase() {
            hub if ["index.docker.io", "registry-1.docker.io"].contains(&&*hub) => HUB.into(),
            other => other,
        };
        let is_part = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part.bytes().all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'_' | b'-'))
        };
        let is_registry = registry.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '[')
            && registry.bytes().all(|it| it.is_ascii_alphanumeric() || b".-_:[]".contains(&it));
        if !["", "docker", "http", "https"].contains(&scheme) || !is_registry {
            return Err(bad("write [HOST[:PORT]/]NAME[:TAG]"));
        }
        if name.len() > 255 || !repository.split('/').all(is_part) {
            return Err(bad(
                "its name is at most 255 lower-case letters, digits, dots, dashes, underscores and slashes",
            ));
        }
        if !is_tag(tag) {
            return Err(bad("its tag is 1 to 128 letters, digits, dots, dashes and underscores"));
        }
        let library = if registry == HUB && !repository.contains('/') { "library/" } else { "" };
        Ok(Reference {
            repository: format!("{library}{repository}"),
            registry,
            tag: tag.into(),
            digest: digest.map(str::parse).transpose()?,
            plain: scheme == "http",
        })
    }
}

impl Reference {
    /// The host and port that serve its registry.
    pub fn server(&self) -> &str {
        if self.registry == HUB { "registry-1.docker.io" } else { &self.registry }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.digest {
            Some(digest) => write!(f, "{}/{}@{digest}", self.registry, self.repository),
            None => write!(f, "{}/{}:{}", self.registry, self.repository, self.tag),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn references_are_completed_as_docker_does() {
        let digest = Digest::of(b"");
        for (text, full) in [
            ("python", "docker.io/library/python:latest"),
            (" index.docker.io/python:3.12-slim\n", "docker.io/library/python:3.12-slim"),
            ("swebench/sweb.eval.x86_64.a__b-1", "docker.io/swebench/sweb.eval.x86_64.a__b-1:latest"),
            ("localhost:5000/a/b", "localhost:5000/a/b:latest"),
            ("http://registry/a:V1", "registry/a:V1"),
            ("[::1]:5000/a", "[::1]:5000/a:latest"),
            (&format!("GHCR.io/a/b:1@{digest}"), &format!("ghcr.io/a/b@{digest}")),
        ] {
            assert_eq!(text.parse::<Reference>().unwrap().to_string(), full);
        }
        for text in
            ["", "Python", "a:", "a b", "a/../b", "./a.tar", "a.io/b?c", "a.io#/b", "a@md5:0", "ftp://a.io/b"]
        {
            assert!(text.parse::<Reference>().is_err(), "{text}");
        }
    }
}
