//! Holding a whole body in memory, within what one sandbox may have of that.

use crate::http::{Body, whole};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::{Body as _, Frame};
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::timeout,
};

/// The largest body that is held.
pub const MAX_HELD: usize = 32 << 20;
const BODY_WAIT: Duration = Duration::from_secs(120);

pub(crate) struct Room(Arc<Semaphore>);

impl Default for Room {
    fn default() -> Room {
        Room(Semaphore::new(2 * MAX_HELD).into())
    }
}

struct Counted {
    bytes: Vec<u8>,
    _room: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Room {
    /// `None` if it is longer than `most`, breaks off or is too slow. Either way `body` can still be sent.
    pub async fn gather(&self, body: &mut Body, most: usize) -> Option<Bytes> {
        let size = body.size_hint().exact().map_or(most, |it| it as usize);
        let mut room = timeout(
            BODY_WAIT,
            self.0.clone().acquire_many_owned(Some(size).filter(|it| *it <= most)? as u32),
        )
        .await
        .ok()?
        .ok()?;
        let (mut bytes, mut failure) = (Vec::new(), None);
        let reading = async {
            while bytes.len() <= size && failure.is_none() {
                match body.frame().await {
                    Some(Ok(frame)) => bytes.extend_from_slice(&frame.into_data().unwrap_or_default()),
                    Some(Err(error)) => failure = Some(error),
                    None => return true,
                }
            }
            false
        };
        let is_whole = timeout(BODY_WAIT, reading).await == Ok(true);
        let bytes = Bytes::from_owner(Counted { _room: room.split(bytes.len().min(size)), bytes });
        let rest = std::mem::replace(body, whole(bytes.clone()));
        if !is_whole {
            let read = stream::iter([Ok(Frame::data(bytes))].into_iter().chain(failure.map(Err)));
            *body = BodyExt::boxed_unsync(StreamBody::new(read.chain(BodyStream::new(rest))));
            return None;
        }
        Some(bytes)
    }
}
