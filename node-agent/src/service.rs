//! The node's gRPC face.

use crate::{
    Node, boot,
    driver::{MAX_DIALS, Request as Ask},
    failed, guest, pager,
    pool::Wish,
    room::Share,
    step, stock,
};
use coppice_link::Stream;
use coppice_proto::{
    Code, Fault, PUBLIC_SCOPE, api,
    guest::{Reply, request::Call},
    node::{self, call_input::Kind, *},
    pager as wire,
};
use std::{collections::HashSet, time::Duration};
use tokio::{io::AsyncWriteExt, sync::mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Streaming};
use tracing::Instrument;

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
    async fn start_from(&self, wish: Wish, has_volumes: bool, share: Share) -> Result<Ask, Fault> {
        let warm = (!has_volumes).then(|| self.runtime.pools.claim(&self.runtime, &wish)).flatten();
        let from = match warm {
            Some(_) => boot::key(&self.runtime, &wish.template, wish.shape),
            None => self.prepared(&wish).await?,
        };
        Ok(Ask::Start { from, cold_boot: false, warm: warm.map(Box::new), share })
    }

    /// How the ids start of the booted and public snapshots that this node has a use for.
    fn wanted(&self, templates: Vec<Template>) -> HashSet<String> {
        let (runtime, mut keep) =
            (&self.runtime, HashSet::from([pager::imported_id(&self.runtime.kernel.modules)]));
        for template in templates.into_iter().chain(stock::made(runtime)) {
            keep.insert(boot::prefix(runtime, &template));
            keep.extend(template.disk.filter(|disk| disk.scope == PUBLIC_SCOPE).map(|disk| disk.id));
        }
        keep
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

    async fn create(&self, request: Request<CreateRequest>) -> Answer<Started> {
        let CreateRequest { spec, source, cold_boot } = request.into_inner();
        let spec = spec.unwrap_or_default();
        let (status, shape) = (
            Status { id: spec.id.clone(), generation: 1, epoch: spec.epoch, ..Status::default() },
            self.check_shape(spec.shape)?,
        );
        if !self.runtime.contact.lease.is_held() {
            return Err(Code::NoRoom.because("the node has no word from the control plane").into());
        }
        let share = self.runtime.room.admit(&spec)?;
        self.runtime.room.await_start().await?;
        let start = match source.ok_or_else(|| Code::InvalidArgument.because("a create needs a source"))? {
            create_request::Source::Snapshot(from) => Ask::Start { from, cold_boot, warm: None, share },
            create_request::Source::Template(template) => {
                self.start_from(
                    Wish { team: spec.team.clone(), template, shape },
                    !spec.volumes.is_empty(),
                    share,
                )
                .await?
            }
        };
        let driver =
            self.take_on(Record { spec: Some(spec), status: Some(status), ..Record::default() }).await?;
        let status = driver.ask(start).await?.status;
        Ok(Response::new(Started { status, load: Some(self.runtime.room.load()) }))
    }

    async fn assign(&self, request: Request<Record>) -> Answer<Status> {
        Ok(Response::new(self.take_on(request.into_inner()).await?.status()))
    }

    async fn settle(&self, request: Request<SandboxId>) -> Answer<Status> {
        Ok(status_of(self.driver(&request.get_ref().id)?.ask(Ask::Settle).await?))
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
        let ResumeRequest { sandbox, cold_boot, revision } = request.into_inner();
        Ok(status_of(self.driver(&sandbox)?.ask(Ask::Resume { cold_boot, revision }).await?))
    }

    async fn rewind(&self, request: Request<RewindRequest>) -> Answer<Status> {
        let RewindRequest { sandbox, to, cold_boot, revision } = request.into_inner();
        Ok(status_of(
            self.driver(&sandbox)?
                .ask(Ask::Rewind { to: to.unwrap_or_default(), cold_boot, revision })
                .await?,
        ))
    }

    async fn delete(&self, request: Request<SandboxId>) -> Answer<Deleted> {
        let Ok(driver) = self.driver(&request.get_ref().id) else {
            return Ok(Response::new(Deleted::default()));
        };
        Ok(Response::new(self.remove(driver).await))
    }

    async fn set_grant(&self, request: Request<Grant>) -> Answer<Empty> {
        self.driver(&request.get_ref().sandbox)?.keeper.set(request.into_inner()).await?;
        Ok(Response::new(Empty {}))
    }

    async fn set_policy(&self, request: Request<TeamPolicy>) -> Answer<Empty> {
        self.runtime.gate.policies.take(request.into_inner()).await;
        Ok(Response::new(Empty {}))
    }

    async fn forget_secrets(&self, request: Request<Team>) -> Answer<Empty> {
        let drivers = self.drivers.lock();
        let keepers = drivers.values().map(|driver| &driver.keeper);
        keepers.filter(|it| it.gate.team() == request.get_ref().id).for_each(|it| it.forget_secrets());
        Ok(Response::new(Empty {}))
    }

    async fn set_authority(&self, request: Request<Authority>) -> Answer<Empty> {
        self.runtime.set_authority(request.get_ref())?;
        Ok(Response::new(Empty {}))
    }

    async fn persist(&self, request: Request<SnapshotKey>) -> Answer<Persisted> {
        Ok(Response::new(Persisted {
            stored_bytes: self.runtime.pager.get().await?.persist(request.get_ref()).await?,
        }))
    }

    type CallStream = ReceiverStream<Result<Reply, tonic::Status>>;

    async fn call(&self, request: Request<Streaming<CallInput>>) -> Answer<Self::CallStream> {
        let mut input = request.into_inner();
        let Some(CallInput { kind: Some(Kind::Head(mut head)) }) = input.message().await? else {
            return Err(Code::InvalidArgument.because("a call starts with its head").into());
        };
        let driver = self.driver(&head.sandbox)?;
        let call = head.request.as_ref().and_then(|it| it.call.as_ref());
        // A command that is followed by a Read has ended when that does.
        let acts = call.is_none_or(|call| call.could_change() || matches!(call, Call::Read(_)));
        // Or a sandbox that someone watches would never be waiting.
        let open = match call {
            Some(Call::Usage(_)) => None,
            _ => Some(driver.pulse.call(acts).await),
        };
        let (link, generation) = driver.link(head.generation).await?;
        let dials = head.request.as_ref().is_some_and(|request| matches!(request.call, Some(Call::Dial(_))));
        let place = dials.then(|| driver.dials.clone().try_acquire_owned()).transpose();
        let place = place.map_err(|_| {
            Code::Overloaded.because(format!("a sandbox takes {MAX_DIALS} inbound connections at once"))
        })?;
        let (replies, receiver) = mpsc::channel(2);
        let span = tracing::info_span!("guest", sandbox = head.sandbox);
        if let Some(Call::Start(start)) = head.request.as_mut().and_then(|it| it.call.as_mut()) {
            span.in_scope(|| driver.keeper.gate.join_trace());
            if let Some(traceparent) = span.in_scope(coppice_telemetry::traceparent) {
                start.env.entry("TRACEPARENT".into()).or_insert(traceparent);
            }
        }
        let relaying = async move {
            let _held = (place, open);
            let relayed = tokio::select! {
                relayed = relay(&link, head.request.unwrap_or_default(), input, &replies) => relayed,
                () = replies.closed() => Ok(()),
            };
            if let Err(fault) = relayed {
                // The driver knows better why a link ended.
                let cause = if link.is_ended() { driver.link(Some(generation)).await.err() } else { None };
                let _ = replies.send(Err(cause.unwrap_or(fault).into())).await;
            }
        };
        tokio::spawn(relaying.instrument(span));
        Ok(Response::new(ReceiverStream::new(receiver)))
    }

    async fn log(&self, request: Request<SandboxId>) -> Answer<LogText> {
        Ok(Response::new(LogText { text: self.driver(&request.get_ref().id)?.log.read().into() }))
    }

    async fn get_conduct(&self, request: Request<SandboxId>) -> Answer<Conduct> {
        Ok(Response::new(self.driver(&request.get_ref().id)?.keeper.gate.conduct.seen.lock().clone()))
    }

    async fn read_audit(&self, request: Request<AuditCursor>) -> Answer<AuditBatch> {
        let read = self.runtime.gate.spool.read(request.get_ref().offset).await;
        let (lines, next_offset) = read.map_err(failed(Code::StoreFailed, "the audit spool"))?;
        Ok(Response::new(AuditBatch { lines, next_offset }))
    }

    async fn info(&self, _: Request<Empty>) -> Answer<NodeInfo> {
        let wire::PagerStatus { fuse_requests, outage, cache, .. } =
            self.runtime.pager.get().await?.status().await?;
        Ok(Response::new(NodeInfo {
            platform: Some(self.vmm().clone()),
            fuse_requests,
            store_outage: outage,
            cache,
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

    async fn begin_collection(&self, request: Request<CollectRequest>) -> Answer<Empty> {
        let (CollectRequest { collection, forget, templates }, runtime) =
            (request.into_inner(), &self.runtime);
        let (keep, forget) = (self.wanted(templates), forget.iter().map(pager::key).collect());
        runtime.pools.retain(|template| keep.contains(&boot::prefix(runtime, template))).await;
        let request = wire::CollectRequest { collection, forget, keep: keep.into_iter().collect() };
        runtime.pager.get().await?.client().begin_collection(request).await?;
        Ok(Response::new(Empty {}))
    }

    async fn get_holdings(&self, request: Request<HoldingsRequest>) -> Answer<wire::Holdings> {
        let (HoldingsRequest { collection, templates }, pager) =
            (request.into_inner(), self.runtime.pager.get().await?);
        let mut holdings = pager.client().get_holdings(wire::CollectionId { collection }).await?.into_inner();
        holdings.keep.extend(self.wanted(templates));
        Ok(Response::new(holdings))
    }

    async fn condemn(&self, request: Request<wire::Layers>) -> Answer<wire::Layers> {
        self.runtime.pager.get().await?.client().condemn(request.into_inner()).await
    }

    async fn refresh_index(&self, _: Request<Empty>) -> Answer<Empty> {
        self.runtime.pager.get().await?.client().refresh_index(wire::Empty {}).await?;
        Ok(Response::new(Empty {}))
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
    let answer = async {
        let (mut reader, mut patience) =
            (&stream, if waits_for_body { Duration::MAX } else { ANSWER_TIMEOUT });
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
        // The end of a body that it does not read would only interrupt the guest.
        Err(fault) = send_body(input, &stream), if !matches!(request.call, Some(Call::Start(_))) => Err(fault),
    }
}

/// Fails only if the caller's body is cut short. If the guest stops reading, its reply says why.
async fn send_body(mut input: Streaming<CallInput>, mut writer: &Stream) -> Result<(), Fault> {
    loop {
        match input.message().await?.and_then(|input| input.kind) {
            Some(Kind::Body(bytes)) => {
                if writer.send_bytes(bytes).await.is_err() {
                    return Ok(());
                }
            }
            Some(Kind::End(_)) => return writer.shutdown().await.or(Ok(())),
            _ => return Err(Code::InvalidArgument.because("the upload was cut short")),
        }
    }
}
