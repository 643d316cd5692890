//! The pager's control socket.

use super::machines::Machines;
use crate::{Key, Overlay, Result};
use coppice_proto::{
    Code, Fault,
    pager::{
        AttachRequest, Attachment, CaptureRequest, Detached, Empty, ImportRequest, Machine, PagerStatus,
        Persisted, SnapshotKey, pager_server::Pager,
    },
};
use std::{
    fs::File,
    sync::{Arc, atomic::Ordering::Relaxed},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::{Request, Response, Status};

type Answer<T> = std::result::Result<Response<T>, Status>;

pub struct Service {
    machines: Arc<Machines>,
    storing: TaskTracker,
    stop: CancellationToken,
}

impl Service {
    pub fn new(machines: Arc<Machines>) -> Service {
        Service { machines, storing: TaskTracker::new(), stop: CancellationToken::new() }
    }

    pub fn stopped(&self) -> impl Future<Output = ()> + use<> {
        self.stop.clone().cancelled_owned()
    }

    async fn blocking<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Machines) -> Result<T> + Send + 'static,
    ) -> Answer<T> {
        let machines = self.machines.clone();
        let result = tokio::task::spawn_blocking(move || job(&machines)).await;
        Ok(Response::new(result.map_err(|error| Code::Internal.because(error))?.map_err(Fault::from)?))
    }
}

fn key(wire: Option<SnapshotKey>) -> std::result::Result<Key, Fault> {
    let wire = wire.unwrap_or_default();
    Ok(Key { scope: wire.scope.parse()?, id: wire.id.parse()? })
}

#[tonic::async_trait]
impl Pager for Service {
    async fn import(&self, request: Request<ImportRequest>) -> Answer<Empty> {
        let request = request.into_inner();
        let key = key(request.snapshot)?;
        self.blocking(move |machines| machines.import(key, File::open(request.path)?).map(|()| Empty {}))
            .await
    }

    async fn attach(&self, request: Request<AttachRequest>) -> Answer<Attachment> {
        let request = request.into_inner();
        let (id, key) = (request.machine.parse()?, key(request.snapshot)?);
        self.blocking(move |machines| machines.attach(id, key, request.ram_bytes, request.disk_bytes)).await
    }

    async fn capture(&self, request: Request<CaptureRequest>) -> Answer<Empty> {
        let request = request.into_inner();
        let (id, key, storing) = (request.machine.parse()?, key(request.snapshot)?, self.storing.clone());
        self.blocking(move |machines| {
            let ram = Overlay::new(
                File::open(request.ram_path)?,
                request.written.iter().map(|run| run.start..run.end),
            );
            let open = machines.capture(&id, key, ram, request.state)?;
            storing.spawn_blocking(move || {
                if let Err(error) = open.snapshot.persist() {
                    tracing::error!("cannot store snapshot {}: {error}", open.snapshot.key.id);
                }
            });
            Ok(Empty {})
        })
        .await
    }

    async fn persist(&self, request: Request<SnapshotKey>) -> Answer<Persisted> {
        let key = key(Some(request.into_inner()))?;
        self.blocking(move |machines| Ok(Persisted { stored_bytes: machines.open(key)?.snapshot.persist()? }))
            .await
    }

    async fn detach(&self, request: Request<Machine>) -> Answer<Detached> {
        let id = request.into_inner().id.parse()?;
        self.blocking(move |machines| Ok(Detached { read_error: machines.detach(&id) })).await
    }

    async fn status(&self, _: Request<Empty>) -> Answer<PagerStatus> {
        let fuse_requests = self.machines.files.requests.load(Relaxed);
        Ok(Response::new(PagerStatus {
            pid: std::process::id(),
            machines: self.machines.ids(),
            fuse_requests,
        }))
    }

    async fn stop(&self, _: Request<Empty>) -> Answer<Empty> {
        self.storing.close();
        self.storing.wait().await;
        self.stop.cancel();
        Ok(Response::new(Empty {}))
    }
}
