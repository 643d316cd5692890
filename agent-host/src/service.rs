//! The face that the replica calls. Each turn has a thread, so the kernel shares the CPUs between them.

use crate::{components::Components, isolate, line::Line, tool_loop};
use coppice_proto::{
    Code,
    agent::{Act, Component, Empty, Order, host_server::Host, order::Kind},
};
use std::{ffi::OsStr, os::unix::ffi::OsStrExt, sync::Arc, thread, time::Duration};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

/// How often a running component is asked to look at its limits.
const TICK: Duration = Duration::from_millis(50);

pub struct Service(pub Arc<Components>);

#[tonic::async_trait]
impl Host for Service {
    type RunStream = ReceiverStream<Result<Act, Status>>;

    async fn prepare(&self, request: Request<Component>) -> Result<Response<Empty>, Status> {
        let Component { digest, path } = request.into_inner();
        self.0.prepare(&digest, OsStr::from_bytes(&path).as_ref()).await?;
        Ok(Response::new(Empty {}))
    }

    async fn run(&self, request: Request<Streaming<Order>>) -> Result<Response<Self::RunStream>, Status> {
        let mut orders = request.into_inner();
        let Some(Order { kind: Some(Kind::Start(mut start)) }) = orders.message().await? else {
            return Err(Code::InvalidArgument.because("a turn begins with its start").into());
        };
        let brief = start.brief.take().unwrap_or_default();
        let component = brief.component.as_deref().map(|digest| self.0.load(digest)).transpose()?;
        let engine = component.as_ref().map(|it| it.engine().clone());
        let ((acts, sent), (given, outcomes)) = (mpsc::channel(1), mpsc::channel(1));
        let turn = move || {
            let line = Line { acts, outcomes };
            match component {
                Some(component) => isolate::run(&component, &start, brief, line),
                None => tool_loop::run(brief, line),
            }
        };
        thread::Builder::new()
            .name("turn".into())
            .spawn(turn)
            .map_err(|error| Code::Overloaded.because(error))?;
        tokio::spawn(async move {
            let closed = given.clone();
            let relay = async move {
                while let Ok(Some(Order { kind: Some(Kind::Outcome(outcome)) })) = orders.message().await
                    && given.send(outcome).await.is_ok()
                {}
            };
            let tick = async {
                loop {
                    tokio::time::sleep(TICK).await;
                    engine.iter().for_each(wasmtime::Engine::increment_epoch);
                }
            };
            tokio::select! { () = relay => {}, () = closed.closed() => {}, _ = tick => {} }
            drop(closed);
            // So that one which is computing sees that its replica has hung up.
            engine.iter().for_each(wasmtime::Engine::increment_epoch);
        });
        Ok(Response::new(ReceiverStream::new(sent)))
    }
}
