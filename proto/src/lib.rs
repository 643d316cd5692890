//! Coppice's wire formats, and the few types that every side of them shares.

#[cfg(feature = "host")]
mod acts;
pub mod archive;
mod calls;
pub mod entries;
mod fault;
pub mod framing;
#[cfg(feature = "host")]
mod id;
#[cfg(feature = "host")]
mod json_text;
#[cfg(feature = "host")]
mod locks;
#[cfg(feature = "host")]
pub mod refusals;
pub mod size;
#[cfg(feature = "host")]
pub mod socket;
#[cfg(feature = "host")]
pub mod tls;
pub mod wildcard;

pub use fault::{Code, Fault};
#[cfg(feature = "host")]
pub use generated::{
    agent::v1 as agent, node::v1 as node, pager::v1 as pager, store::v1 as store, v1 as api,
};
pub use generated::{builder::v1 as builder, guest::v1 as guest};
#[cfg(feature = "host")]
pub use {id::Id, locks::Locks};

/// A node that is stopping puts this in the metadata of a call that it refuses untouched.
pub const UNTOUCHED: &str = "coppice-untouched";

/// Holds the reason code in the metadata of a gRPC call that failed.
pub const CODE_KEY: &str = "coppice-error-code";

/// The scope of what every team may read: stock templates and their booted snapshots.
pub const PUBLIC_SCOPE: &str = "public";

/// Starts the id of a template's booted snapshot, which is a cache in any scope.
pub const BOOTED_PREFIX: &str = "boot";

/// Where a step's VM has the builder.
pub const BUILDER_PATH: &str = "/run/coppice-builder";

/// The name at which a guest finds its gate's MCP endpoint.
pub const TOOLS_HOST: &str = "coppice.internal";
/// What the audit log's decisions can be about.
pub const DECISION_KINDS: [&str; 9] =
    ["resolve", "connect", "http", "upgrade", "tool", "condition", "api", "review", "grant"];
/// Of those that a rewind lists.
pub const MAX_EFFECTS: usize = 1000;

/// How many volumes a sandbox can have.
pub const MAX_VOLUMES: usize = 4;

/// The largest message of the public API, and so the limit for those that carry it further.
pub const MAX_MESSAGE: usize = 16 << 20;

/// What a node sets aside for a sandbox with this much memory, of which it requests a part.
pub fn reserved_bytes(memory_bytes: u64, request_bytes: u64, overcommit: f64) -> u64 {
    request_bytes.max((memory_bytes as f64 / overcommit) as u64)
}

#[cfg(feature = "host")]
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel has a random source");
    bytes
}

/// A snapshot resumes where this text is the same, and the catalog stores it.
#[cfg(feature = "host")]
impl std::fmt::Display for node::Platform {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {} on CPU {}", self.vmm, self.version, self.cpu)
    }
}

/// The public API's descriptor set, for gRPC reflection.
#[cfg(feature = "host")]
pub const API_DESCRIPTOR: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/api.bin"));

#[allow(clippy::large_enum_variant)]
mod generated {
    #[cfg(feature = "host")]
    pub mod agent {
        pub mod v1 {
            include!(concat!(env!("OUT_DIR"), "/coppice.agent.v1.rs"));
        }
    }
    pub mod builder {
        pub mod v1 {
            include!(concat!(env!("OUT_DIR"), "/coppice.builder.v1.rs"));
        }
    }
    pub mod guest {
        pub mod v1 {
            include!(concat!(env!("OUT_DIR"), "/coppice.guest.v1.rs"));
        }
    }
    #[cfg(feature = "host")]
    pub mod node {
        pub mod v1 {
            include!(concat!(env!("OUT_DIR"), "/coppice.node.v1.rs"));
        }
    }
    #[cfg(feature = "host")]
    pub mod pager {
        pub mod v1 {
            include!(concat!(env!("OUT_DIR"), "/coppice.pager.v1.rs"));
        }
    }
    #[cfg(feature = "host")]
    pub mod store {
        pub mod v1 {
            include!(concat!(env!("OUT_DIR"), "/coppice.store.v1.rs"));
        }
    }
    #[cfg(feature = "host")]
    pub mod v1 {
        include!(concat!(env!("OUT_DIR"), "/coppice.v1.rs"));

        impl std::fmt::Debug for BeginLoginRequest {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct("BeginLoginRequest").field("name", &self.name).finish_non_exhaustive()
            }
        }

        impl std::fmt::Debug for SetSecretRequest {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct("SetSecretRequest").field("name", &self.name).finish_non_exhaustive()
            }
        }
    }
}

#[cfg(feature = "host")]
fn not_empty<'de, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: serde::Deserializer<'de>,
    T: serde::Deserialize<'de>,
{
    let list = <Vec<T> as serde::Deserialize>::deserialize(deserializer)?;
    if list.is_empty() {
        return Err(serde::de::Error::custom("an empty list matches nothing; leave it out for the default"));
    }
    Ok(list)
}

#[cfg(feature = "host")]
fn is_unset<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
