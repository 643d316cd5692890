//! A multipart body in bounded memory. Left to itself, the parser buffers all that it is offered, so here it
//! is fed only when it has run dry.

use crate::{
    Result,
    service::{ByteStream, check},
};
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use std::{sync::Arc, task::Poll};

/// Of what may come between two pieces of content: a preamble, headers, or parts that are not files.
const MAX_BETWEEN: usize = 1 << 20;

#[derive(Default)]
struct Feeding {
    /// The parser has not yet tried what it has.
    has_enough: bool,
    since_content: usize,
}

pub struct Files {
    parts: multer::Multipart<'static>,
    feeding: Arc<Mutex<Feeding>>,
}

fn note_progress(feeding: &Mutex<Feeding>) {
    *feeding.lock() = Feeding { has_enough: true, since_content: 0 };
}

impl Files {
    pub fn new(mut body: ByteStream, boundary: String) -> Files {
        let feeding = Arc::<Mutex<Feeding>>::default();
        let shared = feeding.clone();
        let paced = stream::poll_fn(move |context| {
            let mut feeding = shared.lock();
            if std::mem::take(&mut feeding.has_enough) {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            if feeding.since_content > MAX_BETWEEN {
                return Poll::Ready(Some(Err(check::invalid("over 1 MiB of the upload is in no file"))));
            }
            body.poll_next_unpin(context).map_ok(|piece| {
                *feeding = Feeding { has_enough: true, since_content: feeding.since_content + piece.len() };
                piece
            })
        });
        Files { parts: multer::Multipart::new(paced, boundary), feeding }
    }

    /// The name and content of the next part that is called `file`.
    pub async fn next(&mut self) -> Result<Option<(String, ByteStream)>> {
        loop {
            self.feeding.lock().has_enough = true;
            let Some(part) = self.parts.next_field().await.map_err(refusal)? else { return Ok(None) };
            if part.name() == Some("file") {
                let (name, feeding) =
                    (part.file_name().unwrap_or_default().replace(r"\\", r"\"), self.feeding.clone());
                note_progress(&feeding);
                return Ok(Some((
                    name,
                    part.inspect_ok(move |_| note_progress(&feeding)).map_err(refusal).boxed(),
                )));
            }
        }
    }
}

fn refusal(error: multer::Error) -> coppice_proto::Fault {
    match error {
        multer::Error::StreamReadFailed(cause) => check::invalid(cause),
        error => check::invalid(format!("the multipart body: {error}")),
    }
}
