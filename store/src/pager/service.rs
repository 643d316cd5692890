//! The pager's control socket.

use super::{
    machine::Capture,
    machines::{Attach, Machines, Slot},
};
use crate::{Error, Key, Overlay, format::name};
use bytes::Bytes;
use coppice_proto::{
    Code, Fault,
    pager::{self, pager_server::Pager, *},
};
use std::{
    fs::File,
    sync::{Arc, atomic::Ordering::Relaxed},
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
            cache: Some(self.machines.store.cache_stats()),
            build: super::build(),
        }))
    }

    async fn stop(&self, _: Request<Empty>) -> Answer<Empty> {
        self.machines.storing.close();
        self.machines.storing.wait().await;
        self.stop.cancel();
        done(Ok(()))
    }

    async fn begin_collection(&self, request: Request<CollectRequest>) -> Answer<Empty> {
        let CollectRequest { collection, forget, keep } = request.into_inner();
        let forget = forget.into_iter().map(Some).map(key).collect::<Result<Vec<_>, _>>()?;
        let begun = self.stop.run_until_cancelled(self.machines.begin_collection(collection, &forget, &keep));
        done(Ok(begun.await.ok_or_else(|| Code::Unavailable.because("the pager is stopping"))?))
    }

    async fn get_holdings(&self, request: Request<CollectionId>) -> Answer<Holdings> {
        Ok(Response::new(self.machines.store.holdings(request.get_ref().collection)?))
    }

    async fn condemn(&self, request: Request<Layers>) -> Answer<Layers> {
        let (Layers { collection, names }, store) = (request.into_inner(), self.machines.store.clone());
        // It goes through the whole index.
        let spared = tokio::task::spawn_blocking(move || store.condemn(collection, names)).await;
        answer(spared.map(|names| Layers { collection, names }).map_err(Into::into))
    }

    async fn refresh_index(&self, _: Request<Empty>) -> Answer<Empty> {
        self.machines.store.refresh_index();
        done(Ok(()))
    }
}
