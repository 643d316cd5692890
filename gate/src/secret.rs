//! Puts a secret on a request, and keeps an echo of it from reaching the guest.

use crate::http::Body;
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use coppice_policy::{Host, HostPattern, Scheme};
use http_body_util::{BodyExt, StreamBody};
use hyper::{
    HeaderMap, Response,
    body::{Frame, Incoming},
    ext::ReasonPhrase,
    header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderName, HeaderValue},
};

/// A shorter value would be found in honest replies.
const MIN_MASKED: usize = 8;

/// It has no `Debug`, so that it cannot be logged.
pub struct Secret {
    hosts: Vec<HostPattern>,
    header: (HeaderName, HeaderValue),
    mask: Mask,
}

impl Secret {
    /// `None` if the value cannot go in a header.
    pub fn new(hosts: Vec<HostPattern>, scheme: &Scheme, value: &[u8]) -> Option<Secret> {
        let mut forms = vec![value.to_vec()];
        let (name, text) = match scheme {
            Scheme::Bearer => (AUTHORIZATION, [b"Bearer ", value].concat()),
            Scheme::Header { name } => (name.parse().ok()?, value.to_vec()),
            Scheme::Basic { user } => {
                let encoded = BASE64_STANDARD.encode([user.as_bytes(), b":", value].concat());
                forms.push(encoded.clone().into());
                (AUTHORIZATION, format!("Basic {encoded}").into())
            }
        };
        forms.retain(|form| form.len() >= MIN_MASKED);
        let mut text = HeaderValue::from_bytes(&text).ok()?;
        text.set_sensitive(true);
        Some(Secret { hosts, header: (name, text), mask: Mask { forms, held: Vec::new() } })
    }

    pub(crate) fn is_for(&self, host: &Host) -> bool {
        self.hosts.iter().any(|pattern| pattern.matches(host))
    }

    /// It replaces whatever the guest put in the same header.
    pub(crate) fn add_to(self, headers: &mut HeaderMap) -> Mask {
        headers.insert(self.header.0, self.header.1);
        // An echo could not be found in a compressed reply.
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        self.mask
    }
}

/// Overwrites the secret with as many asterisks. It is a best effort: an upstream can encode an echo.
pub(crate) struct Mask {
    forms: Vec<Vec<u8>>,
    /// The end of the body so far, if that could be the start of an echo.
    held: Vec<u8>,
}

impl Mask {
    pub fn hide_in(self, response: Response<Incoming>) -> Response<Body> {
        let (mut head, body) = response.into_parts();
        head.extensions.remove::<ReasonPhrase>();
        for value in head.headers.values_mut() {
            let mut bytes = value.as_bytes().to_vec();
            self.overwrite(&mut bytes);
            *value = HeaderValue::from_bytes(&bytes).unwrap_or(HeaderValue::from_static(""));
        }
        let frames = futures_util::stream::unfold(Some((self, body)), async |state| {
            let (mut mask, mut body) = state?;
            Some(match body.frame().await {
                // Trailers are dropped.
                Some(Ok(frame)) => {
                    (Ok(Frame::data(mask.pass(&frame.into_data().unwrap_or_default()))), Some((mask, body)))
                }
                Some(Err(error)) => (Err(error), None),
                None => (Ok(Frame::data(mask.held.into())), None),
            })
        });
        Response::from_parts(head, StreamBody::new(frames).boxed_unsync())
    }

    fn pass(&mut self, data: &[u8]) -> Bytes {
        let mut bytes = std::mem::take(&mut self.held);
        bytes.extend(data);
        self.overwrite(&mut bytes);
        let partial = self
            .forms
            .iter()
            .filter_map(|form| (1..form.len()).rev().find(|length| bytes.ends_with(&form[..*length])));
        self.held = bytes.split_off(bytes.len() - partial.max().unwrap_or(0));
        bytes.into()
    }

    fn overwrite(&self, bytes: &mut [u8]) {
        for form in &self.forms {
            for at in memchr::memmem::find_iter(bytes, form).collect::<Vec<_>>() {
                bytes[at..][..form.len()].fill(b'*');
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_echo_is_masked_wherever_the_body_is_split() {
        let body = b"a hunter2hunter2 b dTpodW50ZXIyaHVudGVyMg== hunter";
        for size in 1..body.len() {
            let mut mask =
                Secret::new(Vec::new(), &"basic:u".parse().unwrap(), b"hunter2hunter2").unwrap().mask;
            let mut seen: Vec<u8> = body.chunks(size).flat_map(|piece| mask.pass(piece)).collect();
            seen.extend(mask.held);
            assert_eq!(
                String::from_utf8(seen).unwrap(),
                format!("a {} b {} hunter", "*".repeat(14), "*".repeat(24))
            );
        }
    }
}
