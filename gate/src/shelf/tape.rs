//! A recording's traffic. It is taken on the guest's side of the gate, so it has no secret, and it has the gate's own
//! answers too. A reply is found by the digest of its request and by how often that had been made before.

use super::{Keeping, PATIENCE};
use crate::{
    Action, Gate,
    audit::cut,
    buffer::MAX_HELD,
    defer::digest,
    http::{Body, refused, wire},
};
use coppice_policy::Denial;
use coppice_store::parcels::Place;
use hyper::{Request, Response, Version, body::Body as _};
use std::sync::{Arc, atomic::Ordering::Relaxed};
use tokio::time::timeout;

const MAX_REQUESTS: usize = 100_000;

impl Keeping {
    /// Where the next reply to this belongs. `None` if there have been too many.
    fn next(&self, tape: &str, what: &str) -> Option<Place> {
        if self.requests.fetch_add(1, Relaxed) >= MAX_REQUESTS {
            return None;
        }
        let mut counts = self.counts.lock();
        let count = counts.entry(what.into()).or_default();
        *count += 1;
        Some(self.shelf.parcels.place(&self.team, tape, &format!("{what} {count}")))
    }

    /// An earlier gate of the sandbox may have recorded some.
    async fn next_free(&self, tape: &str, what: &str) -> Option<Place> {
        loop {
            let place = self.next(tape, what)?;
            if timeout(PATIENCE, place.get()).await.ok()?.ok()?.is_none() {
                return Some(place);
            }
        }
    }
}

impl Gate {
    fn tape(&self) -> Option<(&Arc<Keeping>, &str)> {
        let keeping = self.keeping.as_ref()?;
        Some((keeping, keeping.tape.as_deref()?))
    }

    pub(crate) fn has_tape(&self) -> bool {
        self.tape().is_some()
    }

    /// Records that the name resolves.
    pub(crate) async fn tape_name(&self, name: &str) {
        if let Some((keeping, tape)) = self.tape()
            && !keeping.counts.lock().contains_key(name)
            && let Some(place) = keeping.next(tape, name)
        {
            let _ = timeout(PATIENCE, place.pack().finish(Default::default())).await;
        }
    }

    pub(crate) async fn has_taped_name(&self, name: &str) -> bool {
        let Some((keeping, tape)) = self.tape() else { return false };
        self.meters.await_turn().await;
        let place = keeping.shelf.parcels.place(&self.team, tape, &format!("{name} 1"));
        let Ok(Ok(found)) = timeout(PATIENCE, place.get()).await else {
            self.conduct.failed();
            return false;
        };
        found.is_some()
    }

    /// Records what `answer` gives, or in a replay gives what was recorded. `action` has the host and port.
    pub(crate) async fn through_tape<F: Future<Output = Response<Body>>>(
        &self,
        mut action: Action,
        mut request: Request<Body>,
        answer: impl FnOnce(Request<Body>) -> F,
    ) -> Response<Body> {
        let Some((keeping, tape)) = self.tape() else { return answer(request).await };
        let target = request.uri().path_and_query().map_or("/", |it| it.as_str());
        let asked = format!(
            "{} {}:{}{target}",
            request.method(),
            action.record.host,
            action.record.port.unwrap_or(0)
        );
        // Such a body may not end before the reply begins.
        let is_stream = request.version() == Version::HTTP_2 && request.body().size_hint().exact().is_none();
        let body = if is_stream { None } else { self.room.gather(request.body_mut(), MAX_HELD).await };
        let what = digest([asked.as_bytes(), &body.unwrap_or_default()]);
        if !keeping.is_replay {
            let is_upgrade = wire::offered_upgrade(&request).is_some();
            let place = if is_upgrade { None } else { keeping.next_free(tape, &what).await };
            return match (place, answer(request).await) {
                (Some(place), response) => keeping.copy(place, response, None).await,
                (None, response) => response,
            };
        }
        self.meters.await_turn().await;
        if let Some(place) = keeping.next(tape, &what) {
            let conduct = self.conduct.clone();
            match keeping.reply_at(&place, move || conduct.failed()).await {
                Some(Some(reply)) => return reply,
                Some(None) => {}
                None => self.conduct.failed(),
            }
        }
        self.conduct.seen.lock().unrecorded.get_or_insert_with(|| cut(&asked));
        (action.record.method, action.record.path) =
            (Some(cut(request.method().as_str())), Some(cut(request.uri().path())));
        refused(&self.refuse(action, Denial::NotRecorded).await)
    }
}
