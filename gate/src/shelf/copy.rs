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
use tokio::{sync::OwnedMutexGuard, time::timeout};

/// What one gate may put in the store.
const MAX_STORED: u64 = 16 << 30;

struct Copy {
    keeping: Arc<Keeping>,
    /// Until it is stored, or given up.
    packer: Option<Packer>,
    head: Bytes,
    length: Option<u64>,
    /// A download has it. That is kept only whole, and a recorded reply as far as the guest took it.
    filling: Option<Option<OwnedMutexGuard<()>>>,
}

impl Copy {
    async fn add(&mut self, bytes: &[u8]) {
        let has_room = self.keeping.stored_bytes.fetch_add(bytes.len() as u64, Relaxed) < MAX_STORED;
        if let Some(packer) = &mut self.packer
            && !(has_room && matches!(timeout(PATIENCE, packer.add(bytes)).await, Ok(Ok(()))))
        {
            (self.packer, self.filling) = (None, None);
        }
    }

    fn is_whole(&self) -> bool {
        self.packer.as_ref().is_some_and(|packer| Some(packer.length()) == self.length)
    }

    fn finish(&mut self) -> impl Future<Output = ()> + use<> {
        let is_wanted = self.filling.is_none() || self.is_whole();
        let (packer, head, filling) =
            (self.packer.take().filter(|_| is_wanted), self.head.clone(), self.filling.take());
        async move {
            if let Some(packer) = packer
                && let Ok(Err(error)) = timeout(PATIENCE, packer.finish(head)).await
            {
                tracing::warn!("cannot keep a reply: {error}");
            }
            drop(filling);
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
        let mut copy = Copy { keeping: self.clone(), packer: Some(place.pack()), head, length, filling };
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

/// `None` if there is none, or the store fails. If it does so later, the body is cut short and `on_damage` is called.
pub(super) async fn reply_at(place: &Place, on_damage: impl Fn() + Send + 'static) -> Option<Response<Body>> {
    let Parcel { label, body, .. } = timeout(PATIENCE, place.get()).await.ok()?.ok()??;
    let reply = message::to_reply(HttpMessage::decode(label).ok()?).ok()?;
    let frames = body.scan((), move |(), bytes| {
        let bytes = bytes.inspect_err(|error| tracing::warn!("cannot read a kept reply: {error}"));
        std::future::ready(bytes.inspect_err(|_| on_damage()).ok().map(|it| Ok(Frame::data(it))))
    });
    Some(reply.map(|_| BodyExt::boxed_unsync(StreamBody::new(frames))))
}
