//! An HTTP request that is deferred: what identifies it, and running it once it is released.

use super::{Body, Failure, Opened, Route, message, whole};
use crate::{
    Action, Gate, MAX_DEFERRED, Refusal,
    defer::{Postponed, digest},
};
use coppice_policy::{Deferral, Denial, Permit};
use coppice_proto::{
    Id,
    node::{HeldCall, HttpMessage, ModelCall},
};
use hyper::{
    Request, Response,
    header::{CONTENT_ENCODING, CONTENT_TYPE, HOST, HeaderValue},
};
use std::{sync::Arc, time::Duration};

impl Opened {
    /// Takes a request from `as_http1`.
    pub(super) fn target(&self, request: &Request<Body>) -> String {
        let place = format!("{} {} {}", self.tls.is_some(), self.destination.host, self.destination.port);
        let named = request.headers().get(HOST).map_or(&[][..], HeaderValue::as_bytes);
        digest([
            place.as_bytes(),
            named,
            request.method().as_str().as_bytes(),
            request.uri().to_string().as_bytes(),
        ])
    }

    /// `None` if the request is allowed, and repeats no deferred one.
    pub(super) async fn postpone(
        &self,
        request: &mut Request<Body>,
        (action, permit, why): (&Action, &Permit, Option<Deferral>),
        model: Option<ModelCall>,
        wait: Duration,
    ) -> Result<Option<Response<Body>>, Refusal> {
        let (gate, target) = (&self.destination.gate, self.target(request));
        let body = match gate.room.gather(request.body_mut(), MAX_DEFERRED).await {
            Some(body) => body,
            None if why.is_none() => return Ok(None),
            None => return Err(gate.refuse(action.clone(), Denial::CannotDefer).await),
        };
        let mut head = Request::new(()).into_parts().0;
        (head.method, head.uri, head.headers) =
            (request.method().clone(), request.uri().clone(), request.headers().clone());
        let declared = permit.demands.declared_headers.iter().map(String::as_str);
        let (content_type, content_encoding) = (CONTENT_TYPE, CONTENT_ENCODING);
        let covered = [content_type.as_str(), content_encoding.as_str()].into_iter().chain(declared);
        let values = covered.flat_map(|name| {
            head.headers.get_all(name).iter().flat_map(|it| [name.as_bytes(), it.as_bytes()])
        });
        let digest = digest([target.as_bytes(), &body].into_iter().chain(values));
        let call = HeldCall {
            request: Some(message::of_request(&head, body)),
            host: self.destination.host.to_string(),
            port: self.destination.port.into(),
            server_name: self.tls.as_ref().map(ToString::to_string),
            http2: self.http2,
            ..HeldCall::default()
        };
        let answered =
            gate.defer(action.clone(), Postponed { why, target, digest, call, model, wait }).await?;
        let reply = |(decision, reply)| {
            message::to_reply(reply).map_err(|_| Refusal::new(decision, Denial::ReplyNotKept))
        };
        Ok(answered.map(reply).transpose()?.map(|reply| reply.map(whole)))
    }
}

impl Gate {
    /// Decides it again, and sends it. `approval_pending` or `effect_held` means that it must wait again.
    pub async fn release(self: &Arc<Self>, call: HeldCall) -> Result<HttpMessage, Refusal> {
        let read = || {
            let tls = call.server_name.as_deref().map(str::parse).transpose().ok()?;
            let route = Route {
                host: call.host.parse().ok()?,
                port: call.port.try_into().ok()?,
                tls,
                http2: call.http2,
            };
            Some((route, message::to_request(call.request.clone()?).ok()?))
        };
        let Some((route, request)) = read() else {
            return Err(self.refuse(self.action("http", &call.host), Denial::Malformed).await);
        };
        let (head, mut body) = match self.send(route, request).await {
            Ok(reply) => reply.into_parts(),
            Err(Failure::Refused(refusal)) => return Err(refusal),
            Err(failure) => failure.into_response().into_parts(),
        };
        let decision = head.extensions.get::<Id>().cloned().unwrap_or_else(|| Id::random("d"));
        let body = self.room.gather(&mut body, MAX_DEFERRED).await;
        Ok(message::of_reply(&head, body.ok_or_else(|| Refusal::new(decision, Denial::ReplyNotKept))?))
    }
}
