//! Why the gate says no, or not yet: each reason's code, and a sentence that an agent can act on.

macro_rules! reasons {
    ($name:ident: $($variant:ident = $code:literal, $message:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
        pub enum $name { $(#[error($message)] $variant),* }

        impl $name {
            pub const ALL: &[$name] = &[$($name::$variant),*];

            pub fn code(self) -> &'static str {
                match self { $($name::$variant => $code),* }
            }

            pub fn named(code: &str) -> Option<$name> {
                match code { $($code => Some($name::$variant),)* _ => None }
            }
        }
    };
}

reasons! {
    Deferral:
    Grant = "approval_required", "The grant, or the tool's terms, ask for an approval.";
    History = "history_defers", "The caller has read something after which this needs an approval.";
    Policy = "policy_defers", "The team's policy asks for an approval.";
    Speculative = "speculative_branch", "The sandbox is a speculative branch, so this waits until it is committed.";
}

reasons! {
    Denial:
    HostNotGranted = "host_not_granted", "This sandbox's grant does not list that host. Ask its owner to add it.";
    PortNotGranted = "port_not_granted", "This sandbox's grant does not list that port for the host. Ask its owner to add it.";
    RequestNotGranted = "request_not_granted", "This sandbox's grant allows the host, but not that method and path.";
    DeniedByRule = "denied_by_rule", "This sandbox's grant denies that explicitly.";
    GrantExpired = "grant_expired", "This sandbox's grant has expired.";
    AddressClosed = "address_closed", "The host's address is private or Coppice's own. The operator can open private ranges with gate.reachable_private.";
    AmbiguousPath = "ambiguous_path", "Servers could read that path in different ways. Send it without dot segments, backslashes or double encoding.";
    SecretNeedsTls = "secret_needs_tls", "The request would carry a secret, so it must use HTTPS.";
    SecretUnavailable = "secret_unavailable", "The secret that the grant names is missing, or its login has ended. Ask its owner to set it again.";
    SecretHostMismatch = "secret_host_mismatch", "The secret that the grant names does not list that host.";
    HostMismatch = "host_mismatch", "The TLS server name or Host header is not the host and port that were dialled.";
    Malformed = "malformed", "That is not a well-formed host or request.";
    NameNotFound = "name_not_found", "The host's name does not resolve.";
    AuditUnavailable = "audit_unavailable", "The request could not be recorded, so it was not sent. Try again later.";
    NodeCutOff = "node_cut_off", "This sandbox's node has lost touch with its cluster, so nothing may leave. Try again later.";
    AmbiguousRequest = "ambiguous_request", "A header such as X-HTTP-Method-Override could make the server read another method or path. Send the request without it.";
    SignatureUnsupported = "signature_unsupported", "The gate cannot sign this request again. Use AWS Signature Version 4 with chunk signing turned off, and a body of at most 32 MiB unless the request gives its hash.";
    SecretCouldMintKeys = "secret_could_mint_keys", "STS and IAM hand out keys, so the gate signs for them only if the secret lists that very host.";
    TooManyConnections = "too_many_connections", "This sandbox has as many connections or requests open as its limit allows. Try again when one ends.";
    PolicyForbids = "policy_forbids", "The team's policy forbids that.";
    PolicyNotPermitted = "policy_not_permitted", "No statement of the team's policy permits that.";
    PolicyError = "policy_error", "The team's policy could not be evaluated, so the answer is no. Ask an admin to look at the decision.";
    HistoryForbids = "history_forbids", "The caller has read something after which its grant denies that.";
    BranchAbandoned = "branch_abandoned", "A sibling of this speculative branch was committed, so it may only read.";
    CannotDefer = "cannot_defer", "That would have to wait for an approval or a commit, and only an HTTP request or tool call of at most 4 MiB can.";
    ApprovalPending = "approval_pending", "The call is waiting for an approver, and runs once when it is approved. Send the same call again later to get its reply.";
    EffectHeld = "effect_held", "The call is held until this speculative branch is committed, and then runs once. Send the same call again later to get its reply.";
    StillRunning = "still_running", "The call has been released and has not ended yet. Send the same call again to get its reply.";
    ApprovalDenied = "approval_denied", "An approver denied the call.";
    ApprovalExpired = "approval_expired", "The call was not released before its deadline, or was withdrawn. It has not run.";
    OutcomeUnknown = "outcome_unknown", "The call was sent, and cut off before its reply was kept. It may have run, so check before you repeat it.";
    ReplyNotKept = "reply_not_kept", "The call has run, and its reply was cut off or too large to keep.";
    TooManyDeferred = "too_many_deferred", "The caller has as many deferred calls waiting as it may. Try again when one has been decided.";
    BudgetExhausted = "budget_exhausted", "The budget cannot bear the call. For a model call, a lower limit on its output reserves less.";
    ModelNotPriced = "model_not_priced", "The budget limits money, and that model has no price. Ask the operator to add it to the price table.";
    CannotMeter = "cannot_meter", "The budget limits tokens or money, and the gate cannot tell what that call to a model API would use.";
    LedgerUnavailable = "ledger_unavailable", "The call needs a budget, an approval or a label, and the control plane does not answer. Try again later.";
    NotRecorded = "not_recorded", "This sandbox is a replay, and its recording has no answer to that request.";
    ToolNotGranted = "tool_not_granted", "The grant does not list that tool. Ask its owner to add it.";
    ToolNotFound = "tool_not_found", "No tool of that name is registered.";
    ToolHeld = "tool_held", "The tool's server has changed what it offers, and is held until an admin accepts that.";
    ToolUnavailable = "tool_unavailable", "The tool's server does not answer, so the call was not sent.";
    InvalidArguments = "invalid_arguments", "The arguments do not fit the tool's schema.";
    OutOfScope = "out_of_scope", "An argument names something outside the scope that the tool is granted for.";
    OutOfBounds = "out_of_bounds", "An argument is outside the bounds that the tool is granted for.";
    ToolRateLimited = "tool_rate_limited", "The team has called that tool as often as it may for now. Try again later.";
    PreconditionFailed = "precondition_failed", "A condition that must hold before the call does not, so it was not sent.";
    PostconditionFailed = "postcondition_failed", "The call has run, and a condition that must hold after it does not, so its result is withheld.";
    ToolFailed = "tool_failed", "The call was sent, and the tool's server gave no result. It may have run, so check before you repeat it.";
}
