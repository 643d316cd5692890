//! Overwrites an echo of a secret with as many asterisks. It is a best effort: an upstream can encode
//! its echo in other ways.
//!
//! The end of each piece is held back, in case an echo starts there. How much must not depend on whether
//! it matches the secret, or a guest could have its guesses sent back and learn the secret a byte at a time.

use crate::http::Body;
use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::{
    HeaderMap, Response,
    body::{Body as _, Frame},
    ext::ReasonPhrase,
    header::{CONTENT_TYPE, HeaderValue},
};
use memchr::memmem::Finder;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use std::{sync::Arc, time::Duration};
use tokio::io::{AsyncBufRead, AsyncRead};
use tokio_util::io::{ReaderStream, StreamReader};

/// A shorter value would be found in honest replies.
const MIN_MASKED: usize = 8;
/// How long the end of a piece is held for the next: where a peer may be waiting for it, and in other
/// replies of unknown length.
const CONVERSATION_WAIT: Duration = Duration::from_millis(20);
const STREAM_WAIT: Duration = Duration::from_millis(500);
const ESCAPED_IN_URLS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// The forms in which a secret is looked for.
pub(crate) struct Echoes {
    forms: Vec<Finder<'static>>,
    /// None has a space, quote or bracket, so most messages end in a byte that need not be held.
    is_token: bool,
}

impl Echoes {
    /// `sent` as they are, and each of `values` also as a URL, JSON or base64 would hold it.
    pub fn of<'a>(sent: &[&str], values: impl IntoIterator<Item = &'a str>) -> Echoes {
        let mut forms: Vec<String> = sent.iter().map(|form| form.to_string()).collect();
        for value in values.into_iter().filter(|value| value.len() >= MIN_MASKED) {
            let json = value.replace('\\', r"\\").replace('"', "\\\"");
            forms.extend([
                value.into(),
                utf8_percent_encode(value, ESCAPED_IN_URLS).to_string(),
                json.replace('/', r"\/"),
                json,
            ]);
            // Inside a longer text the value can start at any of three places in a group.
            let groups = |skipped| value.as_bytes()[skipped..].as_chunks::<3>().0.as_flattened();
            forms.extend((0..3).map(|skipped| BASE64_STANDARD_NO_PAD.encode(groups(skipped))));
        }
        forms.retain(|form| form.len() >= MIN_MASKED);
        // The longest goes first.
        forms.sort_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
        forms.dedup();
        let is_token = forms.iter().all(|form| form.as_bytes().iter().all(is_token));
        Echoes { forms: forms.iter().map(|form| Finder::new(form).into_owned()).collect(), is_token }
    }

    pub fn hide_in(self: Arc<Self>, response: Response<Body>) -> Response<Body> {
        let (mut head, body) = response.into_parts();
        head.extensions.remove::<ReasonPhrase>();
        self.hide_in_headers(&mut head.headers);
        // A reply with no body must stay one: gRPC tells an error by that.
        if body.is_end_stream() {
            return Response::from_parts(head, body);
        }
        let is_grpc =
            head.headers.get(CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"));
        let wait = body.size_hint().exact().is_none().then_some(if is_grpc {
            CONVERSATION_WAIT
        } else {
            STREAM_WAIT
        });
        Response::from_parts(
            head,
            StreamBody::new(self.hide_in_frames(BodyStream::new(body), wait)).boxed_unsync(),
        )
    }

    /// For WebSocket, whose frames from the server hold their text as it is.
    pub fn hide_from(self: Arc<Self>, reader: impl AsyncRead + Unpin) -> impl AsyncBufRead {
        let frames = self.hide_in_frames(
            ReaderStream::with_capacity(reader, 16 << 10).map_ok(Frame::data),
            Some(CONVERSATION_WAIT),
        );
        StreamReader::new(frames.map_ok(|frame| frame.into_data().unwrap_or_default()))
    }

    fn hide_in_frames<E>(
        self: Arc<Self>,
        frames: impl Stream<Item = Result<Frame<Bytes>, E>> + Unpin,
        wait: Option<Duration>,
    ) -> impl Stream<Item = Result<Frame<Bytes>, E>> {
        let mask = Mask { echoes: self, wait, tail: Vec::new(), hidden_tail: Bytes::new(), released: 0 };
        stream::unfold((mask, frames.fuse(), None), async |(mut mask, mut frames, mut last)| {
            while last.is_none() && !frames.is_done() {
                let next = match mask.wait.filter(|_| mask.released < mask.tail.len()) {
                    Some(wait) => tokio::time::timeout(wait, frames.next()).await,
                    None => Ok(frames.next().await),
                };
                let data = match next.map(|next| next.map(|frame| frame.map(Frame::into_data))) {
                    Ok(Some(Ok(Ok(data)))) => mask.pass(data),
                    Ok(Some(Ok(Err(mut trailers)))) => {
                        trailers.trailers_mut().into_iter().for_each(|it| mask.echoes.hide_in_headers(it));
                        last = Some(trailers);
                        mask.release()
                    }
                    Ok(Some(Err(error))) => return Some((Err(error), (mask, frames, None))),
                    Ok(None) | Err(_) => mask.release(),
                };
                if !data.is_empty() {
                    return Some((Ok(Frame::data(data)), (mask, frames, last)));
                }
            }
            Some((Ok(last?), (mask, frames, None)))
        })
    }

    fn hide_in_headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            if let Some(hidden) = self.hidden(value.as_bytes()) {
                *value = HeaderValue::from_bytes(&hidden).unwrap_or(HeaderValue::from_static(""));
            }
        }
    }

    /// `None` if there is no echo in it.
    fn hidden(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        let mut hidden = None;
        for form in &self.forms {
            for at in form.find_iter(bytes) {
                hidden.get_or_insert_with(|| bytes.to_vec())[at..][..form.needle().len()].fill(b'*');
            }
        }
        hidden
    }

    /// How much of the end of `bytes` could be the start of an echo of any secret of this kind and length.
    fn unfinished(&self, bytes: &[u8]) -> usize {
        let longest = self.forms.first().map_or(0, |form| form.needle().len() - 1);
        let fits = |byte: &&u8| if self.is_token { is_token(byte) } else { !byte.is_ascii_control() };
        bytes.iter().rev().take(longest).take_while(fits).count()
    }
}

fn is_token(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_.~+/=%:\\".contains(byte)
}

struct Mask {
    echoes: Arc<Echoes>,
    /// `None` holds the tail for as long as it takes.
    wait: Option<Duration>,
    /// The end of the body so far, if that could be the start of an echo.
    tail: Vec<u8>,
    /// The same as the guest will get it. One form can lie inside another, so the search needs the original.
    hidden_tail: Bytes,
    /// How much of `tail` has been passed on all the same.
    released: usize,
}

impl Mask {
    fn pass(&mut self, data: Bytes) -> Bytes {
        let bytes = if self.tail.is_empty() { data } else { [&self.tail, &data[..]].concat().into() };
        let mut hidden = self.echoes.hidden(&bytes);
        // An echo that began in an earlier piece is not found again.
        for at in memchr::memchr_iter(b'*', &self.hidden_tail) {
            hidden.get_or_insert_with(|| bytes.to_vec())[at] = b'*';
        }
        let end = bytes.len() - self.echoes.unfinished(&bytes);
        let (start, hidden) = (self.released.min(end), hidden.map_or_else(|| bytes.clone(), Bytes::from));
        (self.tail, self.hidden_tail) = (bytes[end..].to_vec(), hidden.slice(end..));
        self.released -= start;
        hidden.slice(start..end)
    }

    fn release(&mut self) -> Bytes {
        self.hidden_tail.slice(std::mem::replace(&mut self.released, self.tail.len())..)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    fn echoes() -> Arc<Echoes> {
        Echoes::of(&["dTpodW50ZXIyL2h1bnRlcjI="], ["hunter2/hunter2"]).into()
    }

    #[tokio::test]
    async fn an_echo_is_masked_in_each_form_wherever_the_body_is_split() {
        let body = br"a hunter2/hunter2 dTpodW50ZXIyL2h1bnRlcjI= hunter2%2Fhunter2 hunter2\/hunter2 eGh1bnRlcjIvaHVudGVyMg== hunter";
        let stars = |count| "*".repeat(count);
        let expected =
            format!("a {} {} {} {} eGh1{}Mg== hunter", stars(15), stars(24), stars(17), stars(16), stars(16));
        for size in 1..=body.len() {
            let pieces = stream::iter(body.chunks(size).map(std::io::Result::Ok));
            let mut seen = String::new();
            Box::pin(echoes().hide_from(StreamReader::new(pieces))).read_to_string(&mut seen).await.unwrap();
            assert_eq!(seen, expected);
        }
    }

    #[test]
    fn a_right_guess_at_the_start_of_a_secret_is_passed_on_as_a_wrong_one_is() {
        let passed = |text: &str| {
            let mut mask = Mask {
                echoes: echoes(),
                wait: None,
                tail: Vec::new(),
                hidden_tail: Bytes::new(),
                released: 0,
            };
            mask.pass(text.to_owned().into()).len()
        };
        for (right, wrong) in [("a h", "a x"), ("a hunter2/h", "a hunter2/x"), ("a dTpodW", "a qqqqqq")] {
            assert_eq!(passed(right), passed(wrong));
        }
        assert_eq!((passed("data: hunter\n\n"), passed("{\"a\":1}")), (14, 7));
    }

    #[tokio::test(start_paused = true)]
    async fn a_message_that_ends_like_a_secret_arrives_and_the_rest_is_still_masked() {
        let (mut server, client) = tokio::io::duplex(100);
        let mut client = Box::pin(echoes().hide_from(client));
        for (sent, seen) in [("say hu", "say hu"), ("nter2/hunter2.", "*************.")] {
            server.write_all(sent.as_bytes()).await.unwrap();
            let mut bytes = vec![0; seen.len()];
            client.read_exact(&mut bytes).await.unwrap();
            assert_eq!(bytes, seen.as_bytes());
        }
    }
}
