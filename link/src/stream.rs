//! The handles that users of a session hold.

use crate::{
    frame::MAX_PAYLOAD,
    session::{Session, Side},
};
use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::SetOnce,
};

/// One end of a session.
#[derive(Clone)]
pub struct Link {
    pub(crate) id: u64,
    pub(crate) session: Arc<Mutex<Session>>,
    pub(crate) answered: Arc<SetOnce<()>>,
}

impl Link {
    /// The host's end of a new session. `id` must be random, so that no guest already has it.
    pub fn host(id: u64) -> Link {
        Link::new(id, Side::Host)
    }

    pub(crate) fn new(id: u64, side: Side) -> Link {
        Link { id, session: Arc::new(Mutex::new(Session::new(side))), answered: Arc::default() }
    }

    /// Returns once the guest has joined the session, or it is over. Streams can be opened before that.
    pub async fn connected(&self) {
        self.answered.wait().await;
    }

    /// Fails with `QuotaExceeded` at this side's limit of open streams.
    pub fn open(&self) -> io::Result<Stream> {
        let id = self.session.lock().open()?;
        Ok(Stream { id, link: self.clone() })
    }

    /// The next stream that the peer opened, or `None` once the session is over. For one task only.
    pub async fn accept(&self) -> Option<Stream> {
        let id = poll_fn(|cx| self.session.lock().poll_accept(cx)).await?;
        Some(Stream { id, link: self.clone() })
    }

    /// Ends the session. Its streams fail with `ConnectionAborted`.
    pub fn end(&self) {
        self.session.lock().end();
        let _ = self.answered.set(());
    }

    /// A number that changes whenever either end says anything.
    pub fn traffic(&self) -> u32 {
        self.session.lock().traffic()
    }

    /// For a session that has no channel. Returns once [`traffic`](Self::traffic) has changed.
    pub async fn stirred(&self, since: u32) {
        std::future::poll_fn(|cx| self.session.lock().poll_traffic(since, cx)).await
    }

    pub fn is_ended(&self) -> bool {
        self.session.lock().is_ended()
    }
}

/// Bytes both ways. `shutdown` ends this side cleanly. If it is dropped without that, the peer reads
/// what was written and then `ConnectionReset`.
pub struct Stream {
    id: u32,
    link: Link,
}

impl Stream {
    /// Returns once the peer has dropped the stream, or with an error once the session is over.
    /// It takes the writer's place, so it must not be awaited beside a write from another task.
    pub async fn closed(&self) -> io::Result<()> {
        poll_fn(|cx| self.link.session.lock().poll_closed(self.id, cx)).await
    }

    /// Reads without a copy. `None` at the end.
    pub async fn next_bytes(&self) -> io::Result<Option<Bytes>> {
        let bytes = poll_fn(|cx| self.link.session.lock().poll_read(self.id, cx, usize::MAX)).await?;
        Ok((!bytes.is_empty()).then(|| bytes.freeze()))
    }

    /// Writes all of it, and copies no whole frame.
    pub async fn send_bytes(&self, mut data: Bytes) -> io::Result<()> {
        while !data.is_empty() {
            // A slice keeps the whole buffer, and only its own length counts against the limit.
            let keep = |it: &[u8]| {
                if it.len() < MAX_PAYLOAD { Bytes::copy_from_slice(it) } else { data.slice_ref(it) }
            };
            let write = |cx: &mut Context<'_>| self.link.session.lock().poll_write(self.id, cx, &data, keep);
            data.advance(poll_fn(write).await?);
        }
        Ok(())
    }

    pub fn link(&self) -> &Link {
        &self.link
    }
}

/// A shared stream takes one reader and one writer at a time.
macro_rules! io_for {
    ($($stream:ty),*) => {$(
        impl AsyncRead for $stream {
            fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
                self.link.session.lock().poll_read(self.id, cx, buf.remaining()).map_ok(|bytes| buf.put_slice(&bytes))
            }
        }

        impl AsyncWrite for $stream {
            fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
                self.link.session.lock().poll_write(self.id, cx, data, Bytes::copy_from_slice)
            }

            fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(Ok(()))
            }

            fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(self.link.session.lock().finish(self.id))
            }
        }
    )*};
}

io_for!(Stream, &Stream);

impl Drop for Stream {
    fn drop(&mut self) {
        self.link.session.lock().close(self.id);
    }
}
