//! The guest's MCP endpoint. The control plane has the tools, so each request is only carried there.

use super::{BUFFER, Body, message, request::refused, whole};
use crate::{Duplex, Gate, MAX_TOOL_MESSAGE, Refusal, limits::Count};
use coppice_policy::Denial;
use coppice_proto::{TOOLS_HOST, node::question::Kind};
use http_body_util::BodyExt;
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use std::{convert::Infallible, time::Duration};

/// A call can wait for an approval, for its server to start, and for its result.
const PATIENCE: Duration = Duration::from_secs(1800);

pub(crate) async fn serve_tools(gate: &Gate, process: Option<String>, guest: Box<dyn Duplex>) {
    let carry =
        |request| async { gate.carry(request, &process).await.unwrap_or_else(|refusal| refused(&refusal)) };
    let answer = |request: Request<Incoming>| async {
        let action = gate.action_at("http", TOOLS_HOST, 80, &process);
        Ok::<_, Infallible>(gate.through_tape(action, request.map(BodyExt::boxed_unsync), carry).await)
    };
    let _ = http1::Builder::new()
        .max_buf_size(BUFFER)
        .serve_connection(TokioIo::new(guest), service_fn(answer))
        .await;
}

impl Gate {
    pub(crate) fn serves_tools_at(&self, name: &str) -> bool {
        self.ledger.is_some() && name.eq_ignore_ascii_case(TOOLS_HOST)
    }

    async fn carry(
        &self,
        request: Request<Body>,
        process: &Option<String>,
    ) -> Result<Response<Body>, Refusal> {
        let action = self.action_at("connect", TOOLS_HOST, 80, process);
        let Some(_slot) = self.meters.take(Count::Requests) else { return Err(self.shed(action)) };
        let (head, mut body) = request.into_parts();
        let _wait = self.conduct.wait();
        let carried = async {
            let body = self.room.gather(&mut body, MAX_TOOL_MESSAGE).await.ok_or(Denial::Malformed)?;
            self.meters.await_turn().await;
            if !self.lease.is_held() {
                return Err(Denial::NodeCutOff.into());
            }
            let asked = Kind::Tools(message::of_request(&head, body));
            let reply = self.consult(asked, process.as_deref().unwrap_or_default(), PATIENCE).await?.reply;
            let reply =
                message::to_reply(reply.unwrap_or_default()).map_err(|_| Denial::LedgerUnavailable)?;
            Ok::<_, coppice_policy::Objection>(reply.map(whole))
        };
        match carried.await {
            Ok(reply) => Ok(reply),
            Err(objection) => Err(self.refuse(action, objection).await),
        }
    }
}
