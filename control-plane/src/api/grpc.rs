//! The gRPC face.

use crate::{
    Service,
    service::{ByteStream, Caller},
};
use coppice_proto::{
    Code, Fault,
    api::{coppice_server::Coppice, *},
};
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use std::sync::Arc;
use tonic::{Request, Response, Status, Streaming};

pub struct Grpc(pub Arc<Service>);

type Answer<T> = Result<Response<T>, Status>;
type Answers<T> = BoxStream<'static, Result<T, Status>>;

impl Grpc {
    async fn open<T>(&self, request: Request<T>) -> Result<(Caller, T), Fault> {
        let (metadata, _, message) = request.into_parts();
        let header = |name| metadata.get(name).map(|value| value.as_encoded_bytes());
        Ok((self.0.authenticate(header("authorization"), header("idempotency-key")).await?, message))
    }
}

fn download(bytes: ByteStream) -> Answer<Answers<Bytes>> {
    Ok(Response::new(bytes.map_ok(|data| Bytes { data }).err_into().boxed()))
}

/// A cancelled call can look like a finished one, so an upload must say where it ends.
async fn upload(mut messages: Streaming<Upload>) -> Result<(FileRef, ByteStream), Fault> {
    let mut first = messages.message().await?.unwrap_or_default();
    let target = first
        .target
        .take()
        .ok_or_else(|| Code::InvalidArgument.because("an upload's first message names its target"))?;
    let body = stream::try_unfold(Some(stream::iter([Ok(first)]).chain(messages)), async |messages| {
        let Some(mut messages) = messages else { return Ok(None) };
        let message = messages
            .try_next()
            .await?
            .ok_or_else(|| Code::InvalidArgument.because("the upload has no end"))?;
        Ok(Some((message.data, (!message.end).then_some(messages))))
    });
    Ok((target, body.boxed()))
}

/// Each unary method is the service's call of the same name.
macro_rules! face {
    ($($method:ident($request:ty) -> $answer:ty;)* { $($streaming:tt)* }) => {
        #[tonic::async_trait]
        impl Coppice for Grpc {
            $(async fn $method(&self, request: Request<$request>) -> Answer<$answer> {
                let (caller, request) = self.open(request).await?;
                Ok(Response::new(caller.$method(request).await?))
            })*

            $($streaming)*
        }
    };
}

face! {
    create_sandbox(CreateSandboxRequest) -> Sandbox;
    list_sandboxes(ListSandboxesRequest) -> SandboxList;
    get_sandbox(SandboxRef) -> Sandbox;
    update_sandbox(UpdateSandboxRequest) -> Sandbox;
    delete_sandbox(SandboxRef) -> Empty;
    get_log(SandboxRef) -> Log;
    pause(SandboxRef) -> Sandbox;
    resume(ResumeRequest) -> Sandbox;
    fork(ForkRequest) -> ForkResult;
    rewind(RewindRequest) -> RewindResult;
    get_tree(SandboxRef) -> Tree;
    create_snapshot(CreateSnapshotRequest) -> Snapshot;
    list_snapshots(ListSnapshotsRequest) -> SnapshotList;
    get_snapshot(SnapshotRef) -> Snapshot;
    update_snapshot(UpdateSnapshotRequest) -> Snapshot;
    delete_snapshot(SnapshotRef) -> Empty;
    diff(DiffRequest) -> DiffResult;
    create_volume(CreateVolumeRequest) -> Volume;
    list_volumes(ListVolumesRequest) -> VolumeList;
    get_volume(VolumeRef) -> Volume;
    delete_volume(VolumeRef) -> Empty;
    get_store_stats(Empty) -> StoreStats;
    collect_store(Empty) -> Collection;
    verify_store(Empty) -> Verification;
    exec(ExecRequest) -> ExecResult;
    start_process(StartProcessRequest) -> Process;
    list_processes(SandboxRef) -> ProcessList;
    write_stdin(WriteStdinRequest) -> Empty;
    signal_process(SignalProcessRequest) -> Empty;
    resize_terminal(ResizeTerminalRequest) -> Empty;
    set_secret(SetSecretRequest) -> Secret;
    list_secrets(ListSecretsRequest) -> SecretList;
    delete_secret(SecretRef) -> Empty;
    list_decisions(ListDecisionsRequest) -> DecisionList;
    {
        type ReadOutputStream = Answers<ProcessEvent>;
        type ReadFileStream = Answers<Bytes>;
        type ReadArchiveStream = Answers<Bytes>;

        async fn read_output(&self, request: Request<ReadOutputRequest>) -> Answer<Answers<ProcessEvent>> {
            let (caller, request) = self.open(request).await?;
            Ok(Response::new(caller.read_output(request).await?.err_into().boxed()))
        }

        async fn read_file(&self, request: Request<FileRef>) -> Answer<Answers<Bytes>> {
            let (caller, file) = self.open(request).await?;
            download(caller.read_file(file).await?)
        }

        async fn read_archive(&self, request: Request<FileRef>) -> Answer<Answers<Bytes>> {
            let (caller, file) = self.open(request).await?;
            download(caller.read_archive(file).await?)
        }

        async fn write_file(&self, request: Request<Streaming<Upload>>) -> Answer<Empty> {
            let (caller, messages) = self.open(request).await?;
            let (file, body) = upload(messages).await?;
            Ok(Response::new(caller.write_file(file, body).await?))
        }

        async fn write_archive(&self, request: Request<Streaming<Upload>>) -> Answer<Empty> {
            let (caller, messages) = self.open(request).await?;
            let (file, body) = upload(messages).await?;
            Ok(Response::new(caller.write_archive(file, body).await?))
        }
    }
}
