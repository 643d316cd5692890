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
        let (caller, message) = self.open_for_tools(request).await?;
        Ok((caller.unless_agent()?, message))
    }

    async fn open_for_tools<T>(&self, request: Request<T>) -> Result<(Caller, T), Fault> {
        let (metadata, _, message) = request.into_parts();
        let headers = metadata.into_headers();
        Ok((
            self.0
                .authenticate_for_tools(headers.get("authorization").map(|it| it.as_bytes()), &headers)
                .await?,
            message,
        ))
    }
}

fn download(bytes: ByteStream) -> Answer<Answers<Bytes>> {
    Ok(Response::new(bytes.map_ok(|data| Bytes { data }).err_into().boxed()))
}

async fn upload(mut messages: Streaming<Upload>) -> Result<(FileRef, ByteStream), Fault> {
    let mut first = messages.message().await?.unwrap_or_default();
    let target = first
        .target
        .take()
        .ok_or_else(|| Code::InvalidArgument.because("an upload's first message names its target"))?;
    Ok((target, until_end(first, messages, |it| (it.data, it.end))))
}

/// A cancelled call can look like a finished one, so a caller's bytes must say where they end.
fn until_end<T: Send + 'static>(
    first: T,
    rest: Streaming<T>,
    read: fn(T) -> (bytes::Bytes, bool),
) -> ByteStream {
    let body =
        stream::try_unfold(Some(stream::iter([Ok(first)]).chain(rest).map_ok(read)), async |messages| {
            let Some(mut messages) = messages else { return Ok(None) };
            let (data, end) = messages
                .try_next()
                .await?
                .ok_or_else(|| Code::InvalidArgument.because("the upload has no end"))?;
            Ok(Some((data, (!end).then_some(messages))))
        });
    body.boxed()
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
    pause(PauseRequest) -> Sandbox;
    resume(ResumeRequest) -> Sandbox;
    fork(ForkRequest) -> ForkResult;
    rewind(RewindRequest) -> RewindResult;
    get_tree(SandboxRef) -> Tree;
    list_tree_effects(SandboxRef) -> DecisionList;
    get_metrics(SandboxRef) -> Metrics;
    list_directory(FileRef) -> Directory;
    get_caller(Empty) -> coppice_proto::api::Caller;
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
    create_build(CreateBuildRequest) -> Build;
    list_builds(ListBuildsRequest) -> BuildList;
    get_build(BuildRef) -> Build;
    cancel_build(BuildRef) -> Build;
    get_blob(BlobRef) -> Blob;
    list_templates(ListTemplatesRequest) -> TemplateList;
    get_template(TemplateRef) -> Template;
    name_template(NameTemplateRequest) -> Template;
    delete_template(TemplateRef) -> Empty;
    prune_steps(Empty) -> Collection;
    set_pool(SetPoolRequest) -> Empty;
    list_pools(Empty) -> PoolList;
    hint(HintRequest) -> Empty;
    get_store_stats(Empty) -> StoreStats;
    collect_store(Empty) -> Collection;
    verify_store(Empty) -> Verification;
    exec(ExecRequest) -> ExecResult;
    start_process(StartProcessRequest) -> Process;
    list_processes(SandboxRef) -> ProcessList;
    write_stdin(WriteStdinRequest) -> Empty;
    signal_process(SignalProcessRequest) -> Empty;
    resize_terminal(ResizeTerminalRequest) -> Empty;
    set_grant(SetGrantRequest) -> Grant;
    get_grant(SandboxRef) -> Grant;
    get_authority(Empty) -> Authority;
    rotate_authority(RotateAuthorityRequest) -> Authority;
    get_team(Empty) -> Team;
    update_team(TeamSettings) -> Team;
    create_team(CreateTeamRequest) -> Team;
    list_teams(Empty) -> TeamList;
    set_quota(SetQuotaRequest) -> Team;
    delete_team(TeamRef) -> Empty;
    create_key(CreateKeyRequest) -> Key;
    list_keys(ListKeysRequest) -> KeyList;
    revoke_key(KeyRef) -> Empty;
    get_usage(UsageRequest) -> Usage;
    list_nodes(Empty) -> NodeList;
    create_join_token(CreateJoinTokenRequest) -> JoinToken;
    drain_node(DrainNodeRequest) -> Node;
    remove_node(RemoveNodeRequest) -> Empty;
    expose(ExposeRequest) -> Exposure;
    begin_login(BeginLoginRequest) -> Login;
    finish_login(FinishLoginRequest) -> Secret;
    set_secret(SetSecretRequest) -> Secret;
    list_secrets(ListSecretsRequest) -> SecretList;
    delete_secret(SecretRef) -> Empty;
    check_grant(CheckGrantRequest) -> Verdict;
    list_grant_changes(SandboxRef) -> GrantChangeList;
    revoke_grant(RevokeGrantRequest) -> Grant;
    get_spending(SandboxRef) -> Spending;
    clear_history(ClearHistoryRequest) -> Empty;
    commit(SandboxRef) -> CommitResult;
    get_policy(PolicyRef) -> Policy;
    set_policy(SetPolicyRequest) -> Policy;
    list_policies(Empty) -> PolicyList;
    revoke_policy(PolicyRef) -> Policy;
    test_policy(TestPolicyRequest) -> PolicyTest;
    get_prices(Empty) -> Prices;
    set_prices(Prices) -> Prices;
    list_approvals(ListApprovalsRequest) -> ApprovalList;
    get_approval(ApprovalRef) -> Approval;
    approve(ReviewRequest) -> Approval;
    deny(ReviewRequest) -> Approval;
    get_webhook(Empty) -> Webhook;
    set_webhook(SetWebhookRequest) -> Webhook;
    set_tool_server(SetToolServerRequest) -> ToolServer;
    list_tool_servers(Empty) -> ToolServerList;
    get_tool_server(ToolServerRef) -> ToolServer;
    accept_tool_server(AcceptToolServerRequest) -> ToolServer;
    delete_tool_server(ToolServerRef) -> Empty;
    list_decisions(ListDecisionsRequest) -> DecisionList;
    explain_decision(DecisionRef) -> Explanation;
    compensate(DecisionRef) -> ToolResult;
    verify_audit(VerifyAuditRequest) -> AuditVerification;
    create_task(CreateTaskRequest) -> Task;
    list_tasks(ListTasksRequest) -> TaskList;
    get_task(TaskRef) -> Task;
    cancel_task(TaskRef) -> Task;
    list_recordings(ListRecordingsRequest) -> RecordingList;
    get_recording(RecordingRef) -> Recording;
    delete_recording(RecordingRef) -> Empty;
    deploy_agent(DeployAgentRequest) -> Agent;
    list_agents(ListAgentsRequest) -> AgentList;
    get_agent(GetAgentRequest) -> Agent;
    stop_agent(AgentRef) -> StopResult;
    delete_agent(AgentRef) -> Empty;
    send_to_agent(SendRequest) -> Turn;
    answer_agent(AnswerRequest) -> Empty;
    list_turns(ListTurnsRequest) -> TurnList;
    get_turn(TurnRef) -> Turn;
    list_memory(MemoryRef) -> MemoryList;
    delete_memory(MemoryRef) -> Empty;
    {
        type ReadOutputStream = Answers<ProcessEvent>;
        type ReadFileStream = Answers<Bytes>;
        type ReadArchiveStream = Answers<Bytes>;
        type ForwardStream = Answers<Bytes>;
        type ReadBuildStream = Answers<BuildEvent>;
        type ReadEventsStream = Answers<Event>;
        type ExportAuditStream = Answers<Bytes>;
        type ReadResultsStream = Answers<Rollout>;
        type ReadCollectedStream = Answers<Bytes>;
        type ReplayStream = Answers<ReplayRun>;

        async fn read_results(&self, request: Request<ReadResultsRequest>) -> Answer<Answers<Rollout>> {
            let (caller, request) = self.open(request).await?;
            Ok(Response::new(caller.read_results(request).await?.err_into().boxed()))
        }

        async fn read_collected(&self, request: Request<CollectedRef>) -> Answer<Answers<Bytes>> {
            let (caller, request) = self.open(request).await?;
            download(caller.read_collected(request).await?)
        }

        async fn replay(&self, request: Request<ReplayRequest>) -> Answer<Answers<ReplayRun>> {
            let (caller, request) = self.open(request).await?;
            Ok(Response::new(caller.replay(request).await?.err_into().boxed()))
        }

        async fn list_tools(&self, request: Request<ListToolsRequest>) -> Answer<ToolList> {
            let (caller, request) = self.open_for_tools(request).await?;
            Ok(Response::new(caller.list_tools(request).await?))
        }

        async fn call_tool(&self, request: Request<CallToolRequest>) -> Answer<ToolResult> {
            let (caller, request) = self.open_for_tools(request).await?;
            Ok(Response::new(caller.call_tool(request).await?))
        }

        async fn export_audit(&self, request: Request<ExportAuditRequest>) -> Answer<Answers<Bytes>> {
            let (caller, request) = self.open(request).await?;
            download(caller.export_audit(request).await?)
        }

        async fn read_events(&self, request: Request<ReadEventsRequest>) -> Answer<Answers<Event>> {
            let (caller, request) = self.open(request).await?;
            Ok(Response::new(caller.read_events(request).await?.err_into().boxed()))
        }

        async fn read_build(&self, request: Request<ReadBuildRequest>) -> Answer<Answers<BuildEvent>> {
            let (caller, request) = self.open(request).await?;
            Ok(Response::new(caller.read_build(request).await?.err_into().boxed()))
        }

        async fn put_blob(&self, request: Request<Streaming<BlobPiece>>) -> Answer<Blob> {
            let (caller, mut messages) = self.open(request).await?;
            let first = messages.message().await?.unwrap_or_default();
            let blob = BlobRef { digest: first.digest.clone() };
            Ok(Response::new(caller.put_blob(blob, until_end(first, messages, |it| (it.data, it.end))).await?))
        }

        async fn forward(&self, request: Request<Streaming<Tunnel>>) -> Answer<Answers<Bytes>> {
            let (caller, mut messages) = self.open(request).await?;
            let mut first = messages.message().await?.unwrap_or_default();
            let (sandbox, port) = (std::mem::take(&mut first.sandbox), first.port);
            let input = until_end(first, messages, |it| (it.data, it.end));
            download(caller.forward(&sandbox, port, input).await?)
        }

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
