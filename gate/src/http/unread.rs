//! HTTP/2 resets a stream whose body is dropped unread, and curl then discards the reply, such as a refusal.

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

const LINGER: Duration = Duration::from_secs(2);

/// When it is dropped, the rest is read for a moment and thrown away.
pub(super) struct Lingering(pub Option<Incoming>);

impl Drop for Lingering {
    fn drop(&mut self) {
        if let Some(mut rest) = self.0.take().filter(|it| !it.is_end_stream()) {
            tokio::spawn(tokio::time::timeout(LINGER, async move {
                while let Some(Ok(_)) = rest.frame().await {}
            }));
        }
    }
}

impl Body for Lingering {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.0.as_mut().map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(cx))
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}
