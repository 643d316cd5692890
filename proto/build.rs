//! Generates Rust types from the `.proto` files, with no `protoc` on the machine.

use prost::Message;
use std::{env, error::Error, fs, path::PathBuf};

const API: &str = "coppice/v1/service.proto";

/// Public messages that hold raw bytes. REST carries those as bodies, not as JSON.
const BINARY: [&str; 6] = ["BlobPiece", "Bytes", "ProcessEvent", "Tunnel", "Upload", "WriteStdinRequest"];

/// Fields that REST takes from the URL.
const IN_PATH: &[&str] = &[
    "CheckGrantRequest.sandbox",
    "RevokeGrantRequest.sandbox",
    "ReviewRequest.approval",
    "SetToolServerRequest.name",
    "AcceptToolServerRequest.name",
    "CallToolRequest.tool",
    "SetQuotaRequest.team",
    "DrainNodeRequest.node",
    "RemoveNodeRequest.node",
    "ReadBuildRequest.build",
    "NameTemplateRequest.template",
    "SetPoolRequest.template",
    "PauseRequest.sandbox",
    "ResumeRequest.sandbox",
    "UpdateSnapshotRequest.snapshot",
    "UpdateSandboxRequest.sandbox",
    "ForkRequest.sandbox",
    "RewindRequest.sandbox",
    "CreateSnapshotRequest.sandbox",
    "ExecRequest.sandbox",
    "StartProcessRequest.sandbox",
    "ReadOutputRequest.sandbox",
    "ReadOutputRequest.process",
    "SignalProcessRequest.sandbox",
    "SignalProcessRequest.process",
    "ResizeTerminalRequest.sandbox",
    "ResizeTerminalRequest.process",
    "FileRef.sandbox",
    "SetSecretRequest.name",
    "BeginLoginRequest.name",
    "FinishLoginRequest.name",
    "SetGrantRequest.sandbox",
    "ExposeRequest.sandbox",
    "ReadResultsRequest.task",
    "CollectedRef.task",
    "ReplayRequest.recording",
    "DeployAgentRequest.name",
    "GetAgentRequest.agent",
    "SendRequest.agent",
    "AnswerRequest.agent",
    "ListTurnsRequest.agent",
    "MemoryRef.agent",
];

/// Messages that REST takes from the query string.
const IN_QUERY: &[&str] = &[
    "PolicyRef",
    "GetAgentRequest",
    "ListAgentsRequest",
    "ListTurnsRequest",
    "MemoryRef",
    "ListTasksRequest",
    "ReadResultsRequest",
    "CollectedRef",
    "ListRecordingsRequest",
    "ListApprovalsRequest",
    "ListToolsRequest",
    "ExportAuditRequest",
    "ListKeysRequest",
    "UsageRequest",
    "ReadEventsRequest",
    "RemoveNodeRequest",
    "Empty",
    "ListBuildsRequest",
    "ListTemplatesRequest",
    "ReadBuildRequest",
    "ListVolumesRequest",
    "ListSandboxesRequest",
    "ListSnapshotsRequest",
    "ListSecretsRequest",
    "ListDecisionsRequest",
    "ReadOutputRequest",
    "FileRef",
];

/// Fields whose text is JSON, which REST carries as it is.
const JSON: &str = "CheckGrantRequest.arguments CallToolRequest.arguments Decision.arguments HeldRequest.arguments \
    Tool.input_schema ToolChange.accepted ToolChange.offered ToolResult.result ToolServerSpec.grant ToolStep.args";

/// The parts of grants, tools' terms and manifests, which leave out of their JSON what has not been set.
const SPARSE: &str = "AgentLimits AgentModel AgentSandbox Bound Budget Condition Grant HistoryRule Limits Manifest MemoryTerms \
    Price Rule ToolServerSpec ToolStep ToolTerms Trigger";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=coppice");
    let mut builder = tonic_prost_build::configure().bytes(".").btree_map(".").emit_rerun_if_changed(false);
    if env::var_os("CARGO_FEATURE_HOST").is_none() {
        return Ok(builder.compile_fds(protox::compile(
            ["coppice/builder/v1/builder.proto", "coppice/guest/v1/guest.proto"],
            ["."],
        )?)?);
    }

    let api = protox::compile([API], ["."])?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("api.bin"), api.encode_to_vec())?;
    let messages = api.file.iter().flat_map(|file| &file.message_type).map(|message| message.name());
    for name in messages.filter(|name| !BINARY.contains(name)) {
        let path = format!(".coppice.v1.{name}");
        builder = builder
            .message_attribute(&path, "#[derive(serde::Serialize, serde::Deserialize, utoipa::ToSchema)]")
            .message_attribute(&path, "#[serde(default, deny_unknown_fields)]");
        if IN_QUERY.contains(&name) {
            builder = builder.message_attribute(
                &path,
                "#[derive(utoipa::IntoParams)] #[into_params(parameter_in = Query)]",
            );
        }
    }
    for field in IN_PATH {
        builder = builder.field_attribute(format!(".coppice.v1.{field}"), "#[serde(skip)]");
    }
    // An absent list means "all", so an empty one that a user wrote must not be read as absent.
    for field in ["ports", "methods", "paths"] {
        builder = builder.field_attribute(
            format!(".coppice.v1.Rule.{field}"),
            r#"#[serde(deserialize_with = "crate::not_empty")]"#,
        );
    }
    builder = builder
        .field_attribute(".coppice.v1.Bound.one_of", r#"#[serde(deserialize_with = "crate::not_empty")]"#);
    for field in JSON.split(' ') {
        let attribute = r#"#[serde(with = "crate::json_text")] #[schema(value_type = Option<Object>)]"#;
        builder = builder.field_attribute(format!(".coppice.v1.{field}"), attribute);
    }
    let messages = api.file.iter().flat_map(|file| &file.message_type);
    for message in messages.filter(|it| SPARSE.split(' ').any(|name| name == it.name())) {
        let path = format!(".coppice.v1.{}", message.name());
        builder = builder.message_attribute(path, r#"#[serde(expecting = "a table of fields")]"#);
        for field in message.field.iter().filter(|it| !["allow", "deny"].contains(&it.name())) {
            let path = format!(".coppice.v1.{}.{}", message.name(), field.name());
            builder = builder.field_attribute(path, r#"#[serde(skip_serializing_if = "crate::is_unset")]"#);
        }
    }
    let all = protox::compile(
        [API, "coppice/node/v1/node.proto", "coppice/pager/v1/pager.proto", "coppice/agent/v1/agent.proto"],
        ["."],
    )?;
    let secret = [
        ".coppice.v1.SetSecretRequest",
        ".coppice.v1.BeginLoginRequest",
        ".coppice.v1.CreateBuildRequest",
        ".coppice.v1.Recipe",
        ".coppice.v1.RegistryLogin",
        ".coppice.node.v1.Secret",
        ".coppice.node.v1.Authority",
        ".coppice.node.v1.JoinRequest",
        ".coppice.node.v1.Welcome",
        ".coppice.node.v1.Orders",
        ".coppice.v1.Key",
        ".coppice.v1.Webhook",
        ".coppice.v1.KeyList",
        ".coppice.v1.JoinToken",
        ".coppice.v1.Caller",
        ".coppice.pager.v1.Settings",
    ];
    Ok(builder.skip_debug(secret).compile_fds(all)?)
}
