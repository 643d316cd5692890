//! Calls to guest-init. Nothing that comes back is trusted.

use crate::{Result, random};
use coppice_link::{Link, Stream};
use coppice_proto::{
    Code, Fault, framing,
    guest::{self, Identity, Reply, Request, reply::Kind, request::Call},
    refusals,
};
use std::{
    io,
    time::{Duration, Instant, SystemTime},
};
use tokio::io::{AsyncRead, AsyncWriteExt};

/// If telling the guest the time took longer than this, it is told again.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(400);
const CLOCK_ATTEMPTS: usize = 4;
/// Two of these fit in a fault.
const KEPT_OUTPUT: usize = 800;
const MAX_FAULT_MESSAGE: usize = 1500;

pub fn link_fault(error: io::Error) -> Fault {
    match error.kind() {
        io::ErrorKind::InvalidData => {
            Code::GuestProtocolError.because(format!("the guest sent a malformed reply: {error}"))
        }
        io::ErrorKind::QuotaExceeded => Code::Overloaded
            .because(format!("a sandbox takes {} calls at once", coppice_link::MAX_HOST_STREAMS)),
        io::ErrorKind::ConnectionAborted => Code::Unavailable.because("the link to the guest was reset"),
        _ => Code::GuestError.because("the guest dropped the call, perhaps for lack of memory or threads"),
    }
}

pub async fn open(link: &Link, request: &Request) -> Result<Stream> {
    let mut stream = link.open().map_err(link_fault)?;
    framing::send(&mut stream, request).await.map_err(link_fault)?;
    Ok(stream)
}

/// `None` once the call is done.
pub async fn next_reply(reader: &mut (impl AsyncRead + Unpin)) -> Result<Option<Reply>> {
    match framing::receive::<Reply>(reader, framing::MAX_REPLY).await.map_err(link_fault)? {
        Reply { kind: Some(Kind::Done(_)) } => Ok(None),
        Reply { kind: Some(Kind::Fault(fault)) } => Err(distrust(fault)),
        reply => Ok(Some(reply)),
    }
}

/// A guest must not pass its own failure off as the platform's, or as the caller's key being wrong.
fn distrust(fault: guest::Fault) -> Fault {
    const PLAUSIBLE: [Code; 14] = [
        Code::InvalidArgument,
        Code::UnknownUser,
        Code::ProgramNotFound,
        Code::NotExecutable,
        Code::IsADirectory,
        Code::PermissionDenied,
        Code::ProcessNotFound,
        Code::FileNotFound,
        Code::FileExists,
        Code::StdinClosed,
        Code::DiskFull,
        Code::TooLarge,
        Code::Overloaded,
        Code::PortClosed,
    ];
    let code = Code::named(&fault.code).filter(|code| PLAUSIBLE.contains(code)).unwrap_or(Code::GuestError);
    code.because(
        fault.message[..fault.message.floor_char_boundary(MAX_FAULT_MESSAGE)].replace(char::is_control, " "),
    )
}

/// A call with no body, whose only reply is that it is done.
pub async fn command(link: &Link, call: Call) -> Result<()> {
    upload(link, call, &[]).await
}

pub async fn upload(link: &Link, call: Call, body: &[u8]) -> Result<()> {
    let mut stream = open(link, &Request { call: Some(call) }).await?;
    stream.write_all(body).await.map_err(link_fault)?;
    stream.shutdown().await.map_err(link_fault)?;
    match next_reply(&mut stream).await? {
        None => Ok(()),
        Some(_) => Err(Code::GuestProtocolError.because("the guest sent a reply that nobody asked for")),
    }
}

/// Runs a command to its end, and returns its exit code. `printed` keeps the end of its output.
pub async fn run(link: &Link, start: guest::Start, printed: &mut Vec<u8>) -> Result<i32> {
    let mut stream =
        open(link, &Request { call: Some(Call::Start(guest::Start { follow: true, ..start })) }).await?;
    while let Some(reply) = next_reply(&mut stream).await? {
        match reply.kind {
            Some(Kind::Output(output)) => printed.extend(output.data),
            Some(Kind::Exit(exit)) => return Ok(exit.code),
            _ => {}
        }
        printed.drain(..printed.len().saturating_sub(KEPT_OUTPUT));
    }
    Err(Code::GuestProtocolError.because("the guest did not say how a command ended"))
}

pub async fn vitals(link: &Link) -> Result<guest::Vitals> {
    let mut stream = open(link, &Request { call: Some(Call::Vitals(guest::Empty {})) }).await?;
    match next_reply(&mut stream).await?.and_then(|reply| reply.kind) {
        Some(Kind::Vitals(vitals)) => Ok(vitals),
        _ => Err(refusals::unexpected()),
    }
}

/// Gives the guest its identity, with fresh entropy and the time. Until then, `unix_nanos` is how far that is ahead of
/// the host's, modulo 2^64.
pub async fn identify(link: &Link, identity: &Identity) -> Result<()> {
    link.connected().await;
    for _ in 0..CLOCK_ATTEMPTS {
        let (started, now) =
            (Instant::now(), SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default());
        let fresh = Identity {
            unix_nanos: (now.as_nanos() as u64).wrapping_add(identity.unix_nanos),
            entropy: random::<32>().to_vec().into(),
            ..identity.clone()
        };
        command(link, Call::Identify(fresh)).await?;
        if started.elapsed() < CLOCK_TOLERANCE {
            break;
        }
    }
    Ok(())
}
