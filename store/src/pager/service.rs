//! The pager's control socket.

use super::{
    machine::Capture,
    machines::{Attach, Machines, Slot},
};
use crate::{Error, Key, Overlay, format::name};
use bytes::Bytes;
use coppice_proto::{
    Code, Fault,
    api::{Collection, StoreStats, Verification},
    pager::{self, pager_server::Pager, *},
};
use std::{
    fs::File,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

type Answer<T> = Result<Response<T>, Status>;

pub struct Service {
    pub machines: Arc<Machines>,
    pub settings_digest: Bytes,
    pub stop: CancellationToken,
}

fn key(wire: Option<SnapshotKey>) -> Result<Key, Fault> {
    let wire = wire.unwrap_or_default();
    Ok(Key { scope: wire.scope.parse()?, id: wire.id.parse()? })
}

fn answer<T>(result: crate::Result<T>) -> Answer<T> {
    Ok(Response::new(result.map_err(Fault::from)?))
}

fn done(result: crate::Result<()>) -> Answer<Empty> {
    answer(result.map(|()| Empty {}))
}

fn open(path: &str) -> Result<File, Fault> {
    File::open(path).map_err(|error| Code::StoreFailed.because(format!("{path}: {error}")))
}

impl Service {
    /// Work on the whole store is better refused than left waiting.
    async fn check_reachable(&self) -> Result<(), Fault> {
        let objects = &self.machines.store.objects;
        let mut probe = objects.get(name::OWNER, None);
        loop {
            match tokio::time::timeout(Duration::from_millis(100), &mut probe).await {
                Ok(answer) => return Ok(answer.map(drop)?),
                Err(_) => objects.outage().map_or(Ok(()), |outage| Err(Code::Unavailable.because(outage)))?,
            }
        }
    }
}

#[tonic::async_trait]
impl Pager for Service {
    async fn import(&self, request: Request<ImportRequest>) -> Answer<Empty> {
        let request = request.into_inner();
        done(self.machines.import(key(request.snapshot)?, open(&request.path)?).await)
    }

    async fn attach(&self, request: Request<AttachRequest>) -> Answer<Attachment> {
        let AttachRequest { machine, snapshot, ram_bytes, disk_bytes, blank_ram, volumes, record } =
            request.into_inner();
        let slot = |it: pager::Slot| {
            Ok(Slot {
                source: key(it.source)?,
                bytes: it.bytes,
                write_back: it.write_back.map(Some).map(key).transpose()?,
            })
        };
        let volumes = volumes.into_iter().map(slot).collect::<Result<_, Fault>>()?;
        let attach = Attach { snapshot: key(snapshot)?, ram_bytes, disk_bytes, blank_ram, volumes, record };
        answer(self.machines.attach(machine.parse()?, attach).await)
    }

    async fn admit(&self, request: Request<Machine>) -> Answer<Empty> {
        done(self.machines.admit(&request.get_ref().id.parse()?).await)
    }

    async fn capture(&self, request: Request<CaptureRequest>) -> Answer<Empty> {
        let CaptureRequest { machine, snapshot, ram, state, needs, transient } = request.into_inner();
        let overlay = |ram: Ram| {
            open(&ram.path).map(|file| Overlay::new(file, ram.written.iter().map(|run| run.start..run.end)))
        };
        let (ram, key) = (ram.map(overlay).transpose()?, snapshot.map(Some).map(key).transpose()?);
        done(
            self.machines
                .capture(&machine.parse()?, key.map(|key| Capture { key, ram, state, needs, transient })),
        )
    }

    async fn save_recording(&self, request: Request<SaveRecordingRequest>) -> Answer<Empty> {
        let request = request.into_inner();
        done(self.machines.save_recording(&request.machine.parse()?, key(request.snapshot)?).await)
    }

    async fn persist(&self, request: Request<SnapshotKey>) -> Answer<Persisted> {
        let key = key(Some(request.into_inner()))?;
        let persisted = async {
            let snapshot = self.machines.open(&key).await?;
            let bytes = snapshot.persist().await?;
            if snapshot.is_forgotten() { Err(Error::NoSnapshot(name::manifest(&key))) } else { Ok(bytes) }
        };
        answer(persisted.await.map(|stored_bytes| Persisted { stored_bytes }))
    }

    async fn await_read_error(&self, request: Request<Machine>) -> Answer<ReadError> {
        let id = request.get_ref().id.parse()?;
        let message = self.stop.run_until_cancelled(self.machines.await_read_error(&id)).await.flatten();
        answer(Ok(ReadError { message }))
    }

    async fn detach(&self, request: Request<Machine>) -> Answer<ReadError> {
        let (machines, id) = (self.machines.clone(), request.get_ref().id.parse()?);
        // Closing a large unnamed file takes a while.
        let message = tokio::task::spawn_blocking(move || machines.detach(&id)).await;
        answer(message.map(|message| ReadError { message }).map_err(Into::into))
    }

    async fn status(&self, _: Request<Empty>) -> Answer<PagerStatus> {
        answer(Ok(PagerStatus {
            pid: std::process::id(),
            machines: self.machines.ids(),
            fuse_requests: self.machines.files.requests.load(Relaxed),
            settings_digest: self.settings_digest.clone(),
            outage: self.machines.store.objects.outage(),
        }))
    }

    async fn stop(&self, _: Request<Empty>) -> Answer<Empty> {
        self.machines.storing.close();
        self.machines.storing.wait().await;
        self.stop.cancel();
        done(Ok(()))
    }

    async fn collect(&self, request: Request<CollectRequest>) -> Answer<Collection> {
        self.check_reachable().await?;
        let (CollectRequest { forget, keep, expected }, machines) =
            (request.into_inner(), self.machines.clone());
        let keys = |wire: Vec<_>| wire.into_iter().map(Some).map(key).collect::<Result<_, _>>();
        let (forget, expected) = (keys(forget)?, keys(expected)?);
        // It goes on if the caller hangs up, so that the next one does not race with its last deletions.
        let collected = tokio::spawn(async move { machines.collect(forget, expected, &keep).await });
        let collected = self.stop.run_until_cancelled(collected).await;
        answer(
            collected
                .ok_or_else(|| Code::Unavailable.because("the pager is stopping"))?
                .unwrap_or_else(|panic| Err(panic.into())),
        )
    }

    async fn stats(&self, request: Request<Scope>) -> Answer<StoreStats> {
        self.check_reachable().await?;
        answer(self.machines.store.stats(&request.get_ref().scope.parse()?).await)
    }

    async fn verify(&self, request: Request<VerifyRequest>) -> Answer<Verification> {
        self.check_reachable().await?;
        let (scope, expected) = (request.get_ref().scope.parse()?, &request.get_ref().expected);
        let expected = expected.iter().map(|id| id.parse()).collect::<Result<_, _>>()?;
        let verified = self.stop.run_until_cancelled(self.machines.store.verify(&scope, expected)).await;
        answer(verified.ok_or_else(|| Code::Unavailable.because("the pager is stopping"))?)
    }
}
