//! Copying a reply into a parcel as it passes, and making a reply of a parcel.

use super::{Keeping, PATIENCE};
use crate::http::{Body, message};
use bytes::Bytes;
use coppice_proto::node::{Header, HttpMessage};
use coppice_store::parcels::{Packer, Parcel, Place};
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::{
    Response,
    body::{Body as _, Frame},
    header::CONTENT_LENGTH,
};
use prost::Message;
use std::sync::{Arc, atomic::Ordering::Relaxed};
use tokio::{
    sync::{OwnedMutexGuard, OwnedSemaphorePermit},
    time::timeout,
};

/// What one gate may put in the store.
const MAX_STORED: u64 = 16 << 30;
/// A reply counts for this much more, and up to this length it needs no turn.
const SHORT: u64 = 64 << 10;

struct Copy {
    keeping: Arc<Keeping>,
    /// Until it is stored, or given up.
    packer: Option<Packer>,
    head: Bytes,
    length: Option<u64>,
    /// A download has it. That is kept only whole, and a recorded reply as far as the guest took it.
    filling: Option<Option<OwnedMutexGuard<()>>>,
    turn: Option<OwnedSemaphorePermit>,
}

impl Copy {
    async fn add(&mut self, bytes: &[u8]) {
        let Some(packer) = &mut self.packer else { return };
        let add = async {
            if self.turn.is_none() && packer.length() + bytes.len() as u64 > SHORT {
                self.turn = self.keeping.long.clone().acquire_owned().await.ok();
            }
            packer.add(bytes).await
        };
        let is_added = matches!(timeout(PATIENCE, add).await, Ok(Ok(())));
        if !(is_added && self.keeping.has_room_for(bytes.len() as u64)) {
            (self.packer, self.filling, self.turn) = (None, None, None);
        }
    }

    fn is_whole(&self) -> bool {
        self.packer.as_ref().is_some_and(|packer| Some(packer.length()) == self.length)
    }

    fn finish(&mut self) -> impl Future<Output = ()> + use<> {
        let is_wanted = self.filling.is_none() || self.is_whole();
        let (packer, head, held) = (
            self.packer.take().filter(|_| is_wanted),
            self.head.clone(),
            (self.filling.take(), self.turn.take()),
        );
        async move {
            if let Some(packer) = packer
                && let Ok(Err(error)) = timeout(PATIENCE, packer.finish(head)).await
            {
                tracing::warn!("cannot keep a reply: {error}");
            }
            drop(held);
        }
    }
}

impl Drop for Copy {
    fn drop(&mut self) {
        if self.packer.is_some() {
            tokio::spawn(self.finish());
        }
    }
}

impl Keeping {
    fn has_room_for(&self, bytes: u64) -> bool {
        self.stored_bytes.fetch_add(bytes, Relaxed) < MAX_STORED
    }

    /// The outer `None` is a failure of the store. If that comes later, the body is cut short and `on_damage` is called.
    pub(super) async fn reply_at(
        &self,
        place: &Place,
        on_damage: impl Fn() + Send + 'static,
    ) -> Option<Option<Response<Body>>> {
        let get = async { (self.long.clone().acquire_owned().await.ok(), place.get().await) };
        let (turn, found) = timeout(PATIENCE, get).await.ok()?;
        let Some(Parcel { label, length, body }) = found.ok()? else { return Some(None) };
        let reply = message::to_reply(HttpMessage::decode(label).ok()?).ok()?;
        let frames = body.scan(turn.filter(|_| length > SHORT), move |_, bytes| {
            let bytes = bytes.inspect_err(|error| tracing::warn!("cannot read a kept reply: {error}"));
            std::future::ready(bytes.inspect_err(|_| on_damage()).ok().map(|it| Ok(Frame::data(it))))
        });
        Some(Some(reply.map(|_| BodyExt::boxed_unsync(StreamBody::new(frames)))))
    }

    /// The guest gets the last bytes only once the parcel is stored.
    pub(super) async fn copy(
        self: &Arc<Self>,
        place: Place,
        response: Response<Body>,
        filling: Option<Option<OwnedMutexGuard<()>>>,
    ) -> Response<Body> {
        let (parts, body) = response.into_parts();
        let (mut head, stated) = (message::of_reply(&parts, Bytes::new()), parts.headers.get(CONTENT_LENGTH));
        head.headers.extend(
            stated
                .map(|it| Header { name: CONTENT_LENGTH.to_string(), value: it.as_bytes().to_vec().into() }),
        );
        let (head, length) =
            (head.encode_to_vec().into(), stated.and_then(|it| it.to_str().ok()?.parse().ok()));
        let packer = self.has_room_for(SHORT).then(|| place.pack());
        let mut copy = Copy { keeping: self.clone(), packer, head, length, filling, turn: None };
        if body.is_end_stream() {
            copy.finish().await;
            return Response::from_parts(parts, body);
        }
        let frames = stream::unfold((body, copy), async |(mut body, mut copy)| {
            let frame = body.frame().await;
            if let Some(bytes) = frame.as_ref().and_then(|it| it.as_ref().ok()?.data_ref()) {
                copy.add(bytes).await;
            }
            if frame.is_none() || body.is_end_stream() || copy.is_whole() {
                copy.finish().await;
            }
            Some((frame?, (body, copy)))
        });
        Response::from_parts(parts, BodyExt::boxed_unsync(StreamBody::new(frames)))
    }
}
