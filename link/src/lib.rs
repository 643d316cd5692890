//! Resumable multiplexed streams over one byte channel.
//!
//! A [`Link`] is one end of a *session*. Channels come and go under it: Firecracker resets its vsock
//! connections at every snapshot, and a serial port has no connections at all. Each frame is kept
//! until the peer acknowledges it, so a session that moves to a new channel loses and repeats nothing.
//!
//! The host opens each channel with a greeting that names a session. If that is the guest's current
//! session, both sides resend what the other has not seen. If not, the guest resets every stream of
//! the old session and drops its unsent frames, so that a clone never replays its parent's traffic.
//!
//! [`frame`](crate::frame) gives the bytes.

mod channel;
mod frame;
mod session;
mod stream;

pub use channel::{Connection, Guest};
pub use frame::MARKER;
pub use session::{MAX_GUEST_STREAMS, MAX_HOST_STREAMS};
pub use stream::{Link, Stream};

/// The version that this end speaks. Each side learns the other's in the greeting.
pub const VERSION: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The channel ended. The session can go on over another.
    #[error("the channel ended: {0}")]
    Channel(#[from] std::io::Error),
    /// The peer broke the protocol. The session is over.
    #[error("{0}")]
    Protocol(&'static str),
}
