//! Reason codes: the one table of what can go wrong, and how each protocol says it.

use crate::guest;
use std::fmt;

macro_rules! codes {
    ($($variant:ident = $name:literal, $http:literal, $retryable:literal;)*) => {
        /// Why a call failed. A status of 500 or more is the platform's fault, the rest the request's.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Code { $($variant),* }

        impl Code {
            pub const ALL: &[Code] = &[$(Code::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $(Code::$variant => $name),* }
            }

            pub fn http_status(self) -> u16 {
                match self { $(Code::$variant => $http),* }
            }

            /// Whether the same call may succeed later with nothing else changed.
            pub fn retryable(self) -> bool {
                match self { $(Code::$variant => $retryable),* }
            }
        }
    };
}

codes! {
    InvalidArgument = "invalid_argument", 400, false;
    Unsupported = "unsupported", 400, false;
    InvalidGrant = "invalid_grant", 400, false;
    InvalidPolicy = "invalid_policy", 400, false;
    InvalidImage = "invalid_image", 400, false;
    InvalidDockerfile = "invalid_dockerfile", 400, false;
    InvalidComponent = "invalid_component", 400, false;
    UnknownUser = "unknown_user", 400, false;
    ProgramNotFound = "program_not_found", 400, false;
    NotExecutable = "not_executable", 400, false;
    IsADirectory = "is_a_directory", 400, false;
    Unauthenticated = "unauthenticated", 401, false;
    PermissionDenied = "permission_denied", 403, false;
    GrantTooWide = "grant_too_wide", 403, false;
    QuotaExceeded = "quota_exceeded", 403, false;
    TeamNotFound = "team_not_found", 404, false;
    KeyNotFound = "key_not_found", 404, false;
    NodeNotFound = "node_not_found", 404, false;
    PolicyNotFound = "policy_not_found", 404, false;
    ApprovalNotFound = "approval_not_found", 404, false;
    DecisionNotFound = "decision_not_found", 404, false;
    ToolServerNotFound = "tool_server_not_found", 404, false;
    TaskNotFound = "task_not_found", 404, false;
    RecordingNotFound = "recording_not_found", 404, false;
    AgentNotFound = "agent_not_found", 404, false;
    TurnNotFound = "turn_not_found", 404, false;
    RouteNotFound = "route_not_found", 404, false;
    SandboxNotFound = "sandbox_not_found", 404, false;
    SnapshotNotFound = "snapshot_not_found", 404, false;
    TemplateNotFound = "template_not_found", 404, false;
    ImageNotFound = "image_not_found", 404, false;
    BuildNotFound = "build_not_found", 404, false;
    BlobNotFound = "blob_not_found", 404, false;
    SecretNotFound = "secret_not_found", 404, false;
    VolumeNotFound = "volume_not_found", 404, false;
    ProcessNotFound = "process_not_found", 404, false;
    FileNotFound = "file_not_found", 404, false;
    MethodNotAllowed = "method_not_allowed", 405, false;
    FileExists = "file_exists", 409, false;
    NameTaken = "name_taken", 409, false;
    IdempotencyMismatch = "idempotency_mismatch", 409, false;
    SandboxStarting = "sandbox_starting", 409, true;
    SandboxPaused = "sandbox_paused", 409, false;
    SandboxLost = "sandbox_lost", 409, false;
    SandboxFailed = "sandbox_failed", 409, false;
    GenerationChanged = "generation_changed", 409, false;
    SnapshotInUse = "snapshot_in_use", 409, false;
    VolumeInUse = "volume_in_use", 409, false;
    TeamInUse = "team_in_use", 409, false;
    NodeInUse = "node_in_use", 409, false;
    Unschedulable = "unschedulable", 409, false;
    EventsExpired = "events_expired", 409, false;
    SnapshotIncompatible = "snapshot_incompatible", 409, false;
    AlreadyDecided = "already_decided", 409, false;
    DigestMismatch = "digest_mismatch", 409, false;
    NotSpeculative = "not_speculative", 409, false;
    BranchAbandoned = "branch_abandoned", 409, false;
    NotCompensatable = "not_compensatable", 409, false;
    ToolServerFailed = "tool_server_failed", 409, true;
    AgentStopped = "agent_stopped", 409, false;
    NoQuestion = "no_question", 409, false;
    StdinClosed = "stdin_closed", 409, false;
    PortClosed = "port_closed", 409, true;
    LoginPending = "login_pending", 409, true;
    LoginFailed = "login_failed", 409, false;
    PullFailed = "pull_failed", 409, true;
    TaskFailed = "task_failed", 409, false;
    BuildFailed = "build_failed", 409, false;
    BuildCancelled = "build_cancelled", 409, false;
    StartFailed = "start_failed", 409, false;
    DiskFull = "disk_full", 409, false;
    GuestError = "guest_error", 409, false;
    GuestPanicked = "guest_panicked", 409, false;
    GuestHalted = "guest_halted", 409, false;
    GuestProtocolError = "guest_protocol_error", 409, false;
    TooLarge = "too_large", 413, false;
    Overloaded = "overloaded", 429, true;
    NoRoom = "no_room", 429, true;
    RateLimited = "rate_limited", 429, true;
    Internal = "internal", 500, false;
    StoreFailed = "store_failed", 500, true;
    SnapshotDamaged = "snapshot_damaged", 500, false;
    VolumeNotSaved = "volume_not_saved", 500, false;
    VmmFailed = "vmm_failed", 500, true;
    VmmDied = "vmm_died", 500, false;
    PagerDied = "pager_died", 500, false;
    NodeLost = "node_lost", 500, false;
    Unavailable = "unavailable", 503, true;
    GuestUnresponsive = "guest_unresponsive", 504, true;
}

impl Code {
    pub fn named(name: &str) -> Option<Code> {
        Code::ALL.iter().copied().find(|code| code.name() == name)
    }

    pub fn because(self, message: impl fmt::Display) -> Fault {
        Fault { code: self, message: message.to_string() }
    }
}

/// A failure as callers see it: a code for programs and a sentence for people.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    pub code: Code,
    pub message: String,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{}]", self.message, self.code.name())
    }
}

impl std::error::Error for Fault {}

impl From<Fault> for guest::Fault {
    fn from(fault: Fault) -> Self {
        Self { code: fault.code.name().into(), message: fault.message }
    }
}

impl From<guest::Fault> for Fault {
    fn from(fault: guest::Fault) -> Self {
        Code::named(&fault.code).unwrap_or(Code::GuestError).because(fault.message)
    }
}

#[cfg(feature = "host")]
mod grpc {
    use super::{Code, Fault};
    use crate::CODE_KEY;
    use tonic::{Status, metadata::MetadataValue};

    /// The message travels percent-encoded in a header, and peers cap headers at about 8 KiB.
    const MAX_MESSAGE: usize = 2000;

    impl From<Fault> for Status {
        fn from(mut fault: Fault) -> Self {
            let kind = match fault.code.http_status() {
                400 | 413 => tonic::Code::InvalidArgument,
                401 => tonic::Code::Unauthenticated,
                403 => tonic::Code::PermissionDenied,
                404 => tonic::Code::NotFound,
                409 if fault.code == Code::NameTaken => tonic::Code::AlreadyExists,
                409 => tonic::Code::FailedPrecondition,
                429 => tonic::Code::ResourceExhausted,
                503 | 504 => tonic::Code::Unavailable,
                _ => tonic::Code::Internal,
            };
            fault.message.truncate(fault.message.floor_char_boundary(MAX_MESSAGE));
            let mut status = Status::new(kind, fault.message);
            status.metadata_mut().insert(CODE_KEY, MetadataValue::from_static(fault.code.name()));
            status
        }
    }

    impl From<Status> for Fault {
        fn from(status: Status) -> Self {
            let named = status.metadata().get(CODE_KEY).and_then(|value| Code::named(value.to_str().ok()?));
            // A status with no code of ours comes from the transport.
            let code = named.unwrap_or(match status.code() {
                tonic::Code::OutOfRange => Code::TooLarge,
                tonic::Code::Unimplemented => Code::RouteNotFound,
                _ => Code::Unavailable,
            });
            code.because(status.message())
        }
    }

    impl From<Fault> for crate::api::Error {
        fn from(fault: Fault) -> Self {
            Self { code: fault.code.name().into(), retryable: fault.code.retryable(), message: fault.message }
        }
    }
}
