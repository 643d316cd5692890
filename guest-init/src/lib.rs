//! What guest-init shares with the builder, the other program that runs in guests.

pub mod ext4;
pub mod users;

/// Debian's, Alpine's and Arch's. Where the image has another, this is made a link to it.
pub const TRUST_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
