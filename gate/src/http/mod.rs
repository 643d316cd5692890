//! Serves HTTP on an opened connection.

mod head;
mod held;
pub mod message;
mod pool;
mod reply;
mod request;
mod tools;
mod unread;
pub mod wire;

pub(crate) use pool::Pool;
pub use pool::Route;
pub use request::Failure;
pub(crate) use request::{Opened, refused};
pub(crate) use tools::serve_tools;

use crate::{Duplex, Refusal, destination::Destination};
use bytes::Bytes;
use coppice_policy::Host;
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::server::conn::{http1, http2};
use hyper_util::rt::TokioIo;
use std::{io, sync::Arc};
use tokio_util::sync::CancellationToken;

/// Bounds a message's head, and what each side of a stream buffers.
const BUFFER: usize = 128 << 10;
const STREAMS: u32 = 100;
const STREAM_WINDOW: u32 = 512 << 10;

pub type Body = UnsyncBoxBody<Bytes, hyper::Error>;

pub(crate) fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

/// A body that keeps `kept` for as long as it lasts.
fn keeping(
    body: impl hyper::body::Body<Data = Bytes, Error = hyper::Error> + Send + 'static,
    kept: impl Send + 'static,
) -> Body {
    body.map_err(move |error| {
        let _ = &kept;
        error
    })
    .boxed_unsync()
}

/// Runs the tasks of one connection, until its token is cancelled.
#[derive(Clone, Default)]
struct Tasks(CancellationToken);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Tasks {
    fn execute(&self, task: F) {
        tokio::spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}

pub(crate) async fn serve(
    destination: &Arc<Destination>,
    stream: Box<dyn Duplex>,
    tls: Option<Host>,
    http2: bool,
    refusal: Option<Refusal>,
) -> io::Result<()> {
    let opened =
        Arc::new(Opened { refusal, is_guests: true, ..Opened::new(destination.clone(), tls, http2) });
    let service = hyper::service::service_fn(|request| opened.clone().answer(request));
    if http2 {
        let tasks = Tasks::default();
        let _ending = tasks.0.clone().drop_guard();
        let mut server = http2::Builder::new(tasks);
        server.max_concurrent_streams(STREAMS).max_header_list_size(BUFFER as u32).max_send_buf_size(BUFFER);
        server.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(2 * STREAM_WINDOW);
        let serving =
            Box::pin(server.auto_date_header(false).serve_connection(TokioIo::new(stream), service));
        return serving.await.map_err(io::Error::other);
    }
    let mut server = http1::Builder::new();
    server.max_buf_size(BUFFER).preserve_header_case(true).auto_date_header(false).writev(false);
    server.serve_connection(TokioIo::new(stream), service).with_upgrades().await.map_err(io::Error::other)?;
    let tunnel = opened.tunnel.lock().take();
    if let Some(tunnel) = tunnel { tunnel.await } else { Ok(()) }
}
