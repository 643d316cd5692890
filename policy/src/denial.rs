//! Why the gate says no: each reason's code, and a sentence that an agent can act on.

macro_rules! denials {
    ($($variant:ident = $code:literal, $message:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
        pub enum Denial { $(#[error($message)] $variant),* }

        impl Denial {
            pub fn code(self) -> &'static str {
                match self { $(Denial::$variant => $code),* }
            }
        }
    };
}

denials! {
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
}
