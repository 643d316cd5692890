//! Refusals that either the control plane or a node can make, whichever knows first.

use crate::{Code, Fault};

pub fn paused(id: &str) -> Fault {
    Code::SandboxPaused.because(format!("sandbox {id} is paused, on request or by its TTL; resume it first"))
}

pub fn stopped(code: Code, id: &str, why: &str) -> Fault {
    code.because(format!("sandbox {id} has stopped ({why}); rewind it to a snapshot, or remove it"))
}

pub fn starting(id: &str) -> Fault {
    Code::SandboxStarting.because(format!("sandbox {id} is still starting"))
}

pub fn deleted(id: &str) -> Fault {
    Code::SandboxNotFound.because(format!("sandbox {id} was deleted, on request or by its TTL"))
}

pub fn rewound() -> Fault {
    Code::GenerationChanged.because("the sandbox was rewound; list its processes for their new ids")
}

pub fn unexpected() -> Fault {
    Code::GuestProtocolError.because("the guest's reply does not fit the call")
}
