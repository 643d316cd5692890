//! Idempotency keys: a repeated call waits for the first and gets its answer.

use super::{Caller, sha256};
use crate::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use coppice_proto::Code;
use prost::Message;
use std::time::Duration;
use tracing::Instrument;

const POLL: Duration = Duration::from_millis(100);

impl Caller {
    pub(super) async fn once<Q, A, F>(self, request: Q, call: impl FnOnce(Caller, Q) -> F) -> Result<A>
    where
        Q: Message,
        A: Message + Default + 'static,
        F: Future<Output = Result<A>> + Send + 'static,
    {
        let Some(key) = self.idempotency_key.clone() else { return call(self, request).await };
        // Requests of different calls can have the same bytes.
        let kind = std::any::type_name::<Q>().rsplit("::").next().unwrap_or_default();
        let digest = sha256(&[kind.as_bytes(), &request.encode_to_vec()].concat());
        // It goes on if its caller hangs up, since the retry will want the answer.
        let recorded = tokio::spawn(self.clone().record(key, digest, call(self, request)).in_current_span());
        recorded.await.map_err(|panic| Code::Internal.because(panic))?
    }

    async fn record<A: Message + Default>(
        self,
        key: String,
        digest: String,
        call: impl Future<Output = Result<A>>,
    ) -> Result<A> {
        let (catalog, team) = (&self.service.catalog, &self.team);
        // So a row of this replica's that has no response is this call's.
        let _alone = self.service.locks.lock(format!("call {team} {key}")).await;
        loop {
            match catalog.claim_call(team, &key, &digest).await {
                Ok(true) => break,
                Ok(false) => {}
                // The claim may have been stored all the same.
                Err(fault) => {
                    let service = self.service.clone();
                    tokio::spawn(async move {
                        (service.insist(|| service.catalog.finish_call(&self.team, &key, None)).await, _alone)
                            .0
                    });
                    return Err(fault);
                }
            }
            match catalog.find_call(team, &key).await? {
                Some((first, _)) if first != digest => {
                    return Err(Code::IdempotencyMismatch
                        .because("that idempotency key was used for a different request"));
                }
                Some((_, Some(response))) => {
                    let decoded =
                        BASE64_STANDARD.decode(response).ok().and_then(|bytes| A::decode(&*bytes).ok());
                    return decoded.ok_or_else(|| {
                        Code::Internal.because("the stored answer to that call cannot be read")
                    });
                }
                _ => tokio::time::sleep(POLL).await,
            }
        }
        let answer = call.await;
        let response = answer.as_ref().ok().map(|answer| BASE64_STANDARD.encode(answer.encode_to_vec()));
        // Until this is written, every repeat waits.
        while catalog.finish_call(team, &key, response.as_deref()).await.is_err() {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        answer
    }
}
