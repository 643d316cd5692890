//! The node's gRPC face.

use crate::{
    Node, boot,
    driver::{Handle, MAX_DIALS, Request as Ask},
    failed, guest, pager,
    pool::Wish,
    step, stock,
};
use coppice_link::Stream;
use coppice_proto::{
    Code, Fault, PUBLIC_SCOPE, api,
    guest::{Reply, request::Call},
    node::{self, call_input::Kind, *},
    pager as wire,
};
use futures_util::{StreamExt, stream::BoxStream};
use std::{collections::HashSet, time::Duration};
use tokio::{
    io::{AsyncWriteExt, BufReader, WriteHalf},
    sync::mpsc,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Streaming};

/// How long a guest has to start answering a call that it could answer at once.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);

type Answer<T> = Result<Response<T>, tonic::Status>;

fn status_of(captured: Captured) -> Response<Status> {
    Response::new(captured.status.unwrap_or_default())
}

impl Node {
    fn check_shape(&self, shape: Option<Shape>) -> Result<Shape, Fault> {
        let (shape, most) = (shape.unwrap_or_default(), self.runtime.max_memory());
        if shape.memory_bytes > most {
            return Err(Code::InvalidArgument
                .because(format!("this node runs sandboxes of at most {} MiB of memory", most >> 20)));
        }
        Ok(shape)
    }

    async fn prepared(&self, wish: &Wish) -> Result<SnapshotKey, Fault> {
        boot::prepare(&self.runtime, &wish.template, self.check_shape(Some(wish.shape))?).await
    }

    /// Volumes are given to a VM as it is restored, so a warm one cannot take any.
    async fn start_from(&self, wish: Wish, has_volumes: bool) -> Result<Ask, Fault> {
        let warm = (!has_volumes).then(|| self.runtime.pools.claim(&self.runtime, &wish)).flatten();
        let from = match warm {
            Some(_) => boot::key(&self.runtime, &wish.template, wish.shape),
            None => self.prepared(&wish).await?,
        };
        Ok(Ask::Start { from, cold_boot: false, warm: warm.map(Box::new) })
    }
}

#[tonic::async_trait]
impl node::node_server::Node for Node {
    async fn prepare(&self, request: Request<Shaped>) -> Answer<Empty> {
        self.prepared(&request.into_inner().into()).await?;
        Ok(Response::new(Empty {}))
    }

    async fn get_stock(&self, request: Request<StockName>) -> Answer<Template> {
        Ok(Response::new(stock::get(&self.runtime, &request.get_ref().name).await?))
    }

    type RunStepStream = ReceiverStream<Result<StepOutput, tonic::Status>>;

    async fn run_step(&self, request: Request<Streaming<StepInput>>) -> Answer<Self::RunStepStream> {
        let mut input = request.into_inner();
        let Some(StepInput { kind: Some(step_input::Kind::Head(head)) }) = input.message().await? else {
            return Err(Code::InvalidArgument.because("a step starts with its head").into());
        };
        let (runtime, (outputs, receiver)) = (self.runtime.clone(), mpsc::channel(2));
        self.runtime.background.spawn(async move {
            let outcome = tokio::select! {
                outcome = step::run(&runtime, head, input, &outputs) => outcome,
                () = outputs.closed() => return,
            };
            let last = outcome.map(|it| StepOutput { kind: Some(step_output::Kind::Outcome(it)) });
            let _ = outputs.send(last.map_err(Into::into)).await;
        });
        Ok(Response::new(ReceiverStream::new(receiver)))
    }

    async fn set_pools(&self, request: Request<Pools>) -> Answer<Empty> {
        self.runtime.pools.set(&self.runtime, request.into_inner().pools);
        Ok(Response::new(Empty {}))
    }

    async fn list_pools(&self, request: Request<Team>) -> Answer<Pools> {
        Ok(Response::new(Pools { pools: self.runtime.pools.list(&request.get_ref().id) }))
    }

    async fn warm_template(&self, request: Request<TemplateHint>) -> Answer<Empty> {
        let (TemplateHint { of, count, ttl_seconds, wait }, runtime) = (request.into_inner(), &self.runtime);
        let wish = of.unwrap_or_default().into();
        self.prepared(&wish).await?;
        runtime.pools.hint(runtime, &wish, count, Duration::from_secs(ttl_seconds));
        if wait {
            runtime.pools.await_warm(runtime, &wish, count).await?;
        }
        Ok(Response::new(Empty {}))
    }

    async fn warm_sandbox(&self, request: Request<SandboxId>) -> Answer<Empty> {
        self.prefetch(&request.get_ref().id).await?;
        Ok(Response::new(Empty {}))
    }

    async fn create(&self, request: Request<CreateRequest>) -> Answer<Status> {
        let CreateRequest { spec, source, cold_boot } = request.into_inner();
        let spec = spec.unwrap_or_default();
        let (status, shape) = (
            Status { id: spec.id.clone(), generation: 1, ..Status::default() },
            self.check_shape(spec.shape)?,
        );
        let start = match source.ok_or_else(|| Code::InvalidArgument.because("a create needs a source"))? {
            create_request::Source::Snapshot(from) => Ask::Start { from, cold_boot, warm: None },
            create_request::Source::Template(template) => {
                self.start_from(Wish { team: spec.team.clone(), template, shape }, !spec.volumes.is_empty())
                    .await?
            }
        };
        Ok(status_of(self.add(spec, status, None)?.ask(start).await?))
    }

    async fn assign(&self, request: Request<Record>) -> Answer<Status> {
        let record = request.into_inner();
        Ok(Response::new(
            self.add(record.spec.unwrap_or_default(), record.status.unwrap_or_default(), None)?.status(),
        ))
    }

    async fn snapshot(&self, request: Request<SnapshotRequest>) -> Answer<Captured> {
        let request = request.get_ref();
        let snapshot = Ask::Snapshot { id: request.snapshot.parse()?, disk_only: request.disk_only };
        Ok(Response::new(self.driver(&request.sandbox)?.ask(snapshot).await?))
    }

    async fn pause(&self, request: Request<SnapshotRequest>) -> Answer<Captured> {
        let request = request.get_ref();
        let pause = Ask::Pause { id: request.snapshot.parse()?, disk_only: request.disk_only };
        Ok(Response::new(self.driver(&request.sandbox)?.ask(pause).await?))
    }

    async fn resume(&self, request: Request<ResumeRequest>) -> Answer<Status> {
        let ResumeRequest { sandbox, cold_boot } = request.into_inner();
        Ok(status_of(self.driver(&sandbox)?.ask(Ask::Resume { cold_boot }).await?))
    }

    async fn rewind(&self, request: Request<RewindRequest>) -> Answer<Status> {
        let RewindRequest { sandbox, to, cold_boot } = request.into_inner();
        Ok(status_of(
            self.driver(&sandbox)?.ask(Ask::Rewind { to: to.unwrap_or_default(), cold_boot }).await?,
        ))
    }

    async fn delete(&self, request: Request<SandboxId>) -> Answer<Deleted> {
        let Ok(driver) = self.driver(&request.get_ref().id) else {
            return Ok(Response::new(Deleted::default()));
        };
        let deleted = driver.delete().await;
        self.drivers.lock().remove(&request.get_ref().id);
        Ok(Response::new(deleted))
    }

    async fn set_grant(&self, request: Request<Grant>) -> Answer<Empty> {
        self.driver(&request.get_ref().sandbox)?.keeper.set(request.into_inner()).await?;
        Ok(Response::new(Empty {}))
    }

    async fn forget_secrets(&self, request: Request<Team>) -> Answer<Empty> {
        let drivers = self.drivers.lock();
        let gates = drivers.values().map(|driver| &driver.keeper.gate);
        gates.filter(|gate| gate.team() == request.get_ref().id).for_each(|gate| gate.forget_secrets());
        Ok(Response::new(Empty {}))
    }

    async fn set_authority(&self, request: Request<Authority>) -> Answer<Empty> {
        let authority = coppice_gate::Authority::from_pem(&request.get_ref().pem);
        self.runtime
            .gate
            .authority
            .send_replace(authority.map_err(|it| Code::InvalidArgument.because(it))?.into());
        Ok(Response::new(Empty {}))
    }

    async fn persist(&self, request: Request<SnapshotKey>) -> Answer<Persisted> {
        Ok(Response::new(Persisted {
            stored_bytes: self.runtime.pager.get().await?.persist(request.get_ref()).await?,
        }))
    }

    type WatchStream = BoxStream<'static, Result<Statuses, tonic::Status>>;

    /// A watcher that falls behind is cut off, and starts again from the whole list.
    async fn watch(&self, _: Request<Empty>) -> Answer<Self::WatchStream> {
        let changes = futures_util::stream::unfold(self.runtime.changes.subscribe(), async |mut changes| {
            Some((vec![changes.recv().await.ok()?], changes))
        });
        let all = self.drivers.lock().values().map(Handle::status).collect();
        Ok(Response::new(
            futures_util::stream::iter([all])
                .chain(changes)
                .map(|statuses| Ok(Statuses { statuses }))
                .boxed(),
        ))
    }

    type CallStream = ReceiverStream<Result<Reply, tonic::Status>>;

    async fn call(&self, request: Request<Streaming<CallInput>>) -> Answer<Self::CallStream> {
        let mut input = request.into_inner();
        let Some(CallInput { kind: Some(Kind::Head(head)) }) = input.message().await? else {
            return Err(Code::InvalidArgument.because("a call starts with its head").into());
        };
        let driver = self.driver(&head.sandbox)?;
        let (link, generation) = driver.link(head.generation).await?;
        let dials = head.request.as_ref().is_some_and(|request| matches!(request.call, Some(Call::Dial(_))));
        let place = dials.then(|| driver.dials.clone().try_acquire_owned()).transpose();
        let place = place.map_err(|_| {
            Code::Overloaded.because(format!("a sandbox takes {MAX_DIALS} inbound connections at once"))
        })?;
        let (replies, receiver) = mpsc::channel(2);
        tokio::spawn(async move {
            let _place = place;
            let relayed = tokio::select! {
                relayed = relay(&link, head.request.unwrap_or_default(), input, &replies) => relayed,
                () = replies.closed() => Ok(()),
            };
            if let Err(fault) = relayed {
                // The driver knows better why a link ended.
                let cause = if link.is_ended() { driver.link(Some(generation)).await.err() } else { None };
                let _ = replies.send(Err(cause.unwrap_or(fault).into())).await;
            }
        });
        Ok(Response::new(ReceiverStream::new(receiver)))
    }

    async fn log(&self, request: Request<SandboxId>) -> Answer<LogText> {
        Ok(Response::new(LogText { text: self.driver(&request.get_ref().id)?.log.read().into() }))
    }

    async fn read_audit(&self, request: Request<AuditCursor>) -> Answer<AuditBatch> {
        let read = self.runtime.gate.spool.read(request.get_ref().offset).await;
        let (lines, next_offset) = read.map_err(failed(Code::StoreFailed, "the audit spool"))?;
        Ok(Response::new(AuditBatch { lines, next_offset }))
    }

    async fn info(&self, _: Request<Empty>) -> Answer<NodeInfo> {
        let wire::PagerStatus { fuse_requests, outage, .. } =
            self.runtime.pager.get().await?.status().await?;
        Ok(Response::new(NodeInfo {
            platform: Some(self.vmm().clone()),
            fuse_requests,
            store_outage: outage,
        }))
    }

    async fn diff(&self, request: Request<DiffRequest>) -> Answer<api::DiffResult> {
        Ok(Response::new(self.compare(request.into_inner()).await?))
    }

    async fn format_volume(&self, request: Request<FormatRequest>) -> Answer<Empty> {
        let (FormatRequest { volume, bytes }, folder) = (request.into_inner(), self.runtime.folder.clone());
        let image =
            tokio::task::spawn_blocking(move || coppice_images::empty_filesystem(&folder, bytes)).await;
        let image = image.map_err(|panic| Code::Internal.because(panic))?;
        let image = image.map_err(failed(Code::StoreFailed, "cannot format the volume"))?;
        self.runtime.pager.get().await?.import_as(&volume.unwrap_or_default(), &image).await?;
        Ok(Response::new(Empty {}))
    }

    async fn collect_store(&self, request: Request<CollectRequest>) -> Answer<api::Collection> {
        let CollectRequest { forget, templates, expected } = request.into_inner();
        let (runtime, mut keep) =
            (&self.runtime, HashSet::from([pager::imported_id(&self.runtime.kernel.modules)]));
        for template in templates.into_iter().chain(stock::made(runtime)) {
            keep.insert(boot::prefix(runtime, &template));
            keep.extend(template.disk.filter(|disk| disk.scope == PUBLIC_SCOPE).map(|disk| disk.id));
        }
        runtime.pools.retain(|template| keep.contains(&boot::prefix(runtime, template))).await;
        let [forget, expected] = [forget, expected].map(|keys| keys.iter().map(pager::key).collect());
        let request = wire::CollectRequest { forget, keep: keep.into_iter().collect(), expected };
        self.runtime.pager.get().await?.client().collect(request).await
    }

    async fn store_stats(&self, request: Request<Team>) -> Answer<api::StoreStats> {
        self.runtime.pager.get().await?.client().stats(wire::Scope { scope: request.into_inner().id }).await
    }

    async fn verify_store(&self, request: Request<VerifyRequest>) -> Answer<api::Verification> {
        let VerifyRequest { team, expected } = request.into_inner();
        self.runtime.pager.get().await?.client().verify(wire::VerifyRequest { scope: team, expected }).await
    }
}

/// Passes a call's body to the guest and its replies back, until it is done.
async fn relay(
    link: &coppice_link::Link,
    request: coppice_proto::guest::Request,
    input: Streaming<CallInput>,
    replies: &mpsc::Sender<Result<Reply, tonic::Status>>,
) -> Result<(), Fault> {
    let waits_for_body =
        matches!(request.call, Some(Call::Stdin(_) | Call::WriteFile(_) | Call::WriteArchive(_)));
    let silent = |_| {
        Code::GuestUnresponsive.because(format!(
            "the guest did not answer in {} s; rewind it if this goes on",
            ANSWER_TIMEOUT.as_secs()
        ))
    };
    let stream =
        tokio::time::timeout(ANSWER_TIMEOUT, guest::open(link, &request)).await.map_err(silent)??;
    let (reader, writer) = tokio::io::split(stream);
    let answer = async {
        let (mut reader, mut patience) =
            (BufReader::new(reader), if waits_for_body { Duration::MAX } else { ANSWER_TIMEOUT });
        while let Some(reply) =
            tokio::time::timeout(patience, guest::next_reply(&mut reader)).await.map_err(silent)??
        {
            patience = Duration::MAX;
            let _ = replies.send(Ok(reply)).await;
        }
        Ok(())
    };
    tokio::select! {
        answered = answer => answered,
        Err(fault) = send_body(input, writer) => Err(fault),
    }
}

/// Fails only if the caller's body is cut short. If the guest stops reading, its reply says why.
async fn send_body(mut input: Streaming<CallInput>, mut writer: WriteHalf<Stream>) -> Result<(), Fault> {
    loop {
        match input.message().await?.and_then(|input| input.kind) {
            Some(Kind::Body(bytes)) if writer.write_all(&bytes).await.is_ok() => {}
            Some(Kind::Body(_)) => return Ok(()),
            Some(Kind::End(_)) => return writer.shutdown().await.or(Ok(())),
            _ => return Err(Code::InvalidArgument.because("the upload was cut short")),
        }
    }
}
