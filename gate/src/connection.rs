//! One connection from a guest: passed through, opened as HTTP, or refused.

use crate::{
    Duplex, Gate, Refusal,
    audit::cut,
    destination::{Destination, Held},
    http,
    limits::{Count, Paced},
    sniff::{HTTP_PORT, HTTPS_PORT, Protocol, Sniffer},
};
use coppice_policy::{Denial, Host};
use std::{
    io::{self, Cursor},
    pin::pin,
    sync::Arc,
    time::{Duration, SystemTime},
};
use tokio::{
    io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

/// How long a refused client has to show that it speaks HTTP, and then to hear why it was refused.
const REFUSAL_WAIT: Duration = Duration::from_millis(500);
const HANDSHAKE_WAIT: Duration = Duration::from_secs(60);
/// After this much silence, the client may be waiting for the server to speak first.
const FIRST_WORD_WAIT: Duration = Duration::from_millis(100);
/// The same, where a bare connection counts as an effect that a request would not be.
const FIRST_REQUEST_WAIT: Duration = Duration::from_secs(5);
const BUFFER: usize = 32 << 10;

type Guest = Box<dyn Duplex>;
type Dialled = (BufReader<Box<dyn Duplex>>, Held);

impl Gate {
    /// Serves a connection that the guest says is for `host` and `port`, until it ends or is no longer
    /// allowed. A refusal that cannot be explained drops the stream, which the guest sees as a reset.
    pub async fn serve(self: Arc<Self>, host: &str, port: u16, process: &str, stream: impl Duplex) {
        let process = Some(cut(process)).filter(|it| !it.is_empty());
        let Some(_slot) = self.meters.take(Count::Connections) else {
            self.shed(self.action_at("connect", host, port, &process));
            return;
        };
        let guest: Guest = Box::new(Paced::new(stream, self.meters.clone()));
        if self.serves_tools_at(host) && port == HTTP_PORT {
            return Box::pin(http::serve_tools(&self, process, guest)).await;
        }
        let Ok(host) = host.parse() else {
            self.refuse(self.action_at("connect", host, port, &process), Denial::Malformed).await;
            return;
        };
        if self.is_replay() {
            // The recording answers each request before this refusal would.
            let refusal = Refusal::new(coppice_proto::Id::random("d"), Denial::NotRecorded);
            let _ = Box::pin(explain(
                &Destination::new(self.clone(), host, port, process, Some(Vec::new())),
                guest,
                refusal,
            ))
            .await;
            return;
        }
        let resolved = self.addresses_of(&host).await;
        let destination =
            Destination::new(self.clone(), host, port, process, resolved.clone().unwrap_or(Some(Vec::new())));
        let refusal = match (resolved, destination.check_open(&self.basis(), SystemTime::now())) {
            (Err(refusal), _) => refusal,
            (_, Err(denial)) => self.refuse(destination.action("connect"), denial).await,
            (_, Ok(())) => {
                // Revocation comes first, so that no byte sent after a change of grant slips out.
                let denial = tokio::select! {
                    biased;
                    denial = destination.revoked() => denial,
                    _ = route(&destination, guest) => return,
                };
                self.refuse(destination.action("connect"), denial).await;
                return;
            }
        };
        let _ = timeout(HANDSHAKE_WAIT, explain(&destination, guest, refusal)).await;
    }
}

async fn route(destination: &Arc<Destination>, mut guest: Guest) -> io::Result<()> {
    let (mut opening, mut early) = (Vec::new(), None);
    let is_web = [HTTP_PORT, HTTPS_PORT].contains(&destination.port) || destination.needs_inspection(None);
    let (mut sniffer, is_curious) = (Sniffer::new(destination.port), destination.prefers_inspection());
    let protocol = {
        let mut sniffing = pin!(sniff(&mut sniffer, &mut guest, &mut opening));
        let wait = if is_curious { FIRST_REQUEST_WAIT } else { FIRST_WORD_WAIT };
        match timeout(if is_web { HANDSHAKE_WAIT } else { wait }, &mut sniffing).await {
            Ok(protocol) => protocol?,
            Err(late) if is_web => return Err(late.into()),
            Err(_) => {
                let (upstream, _) = early.insert(dial(destination, None).await?);
                tokio::select! { protocol = sniffing => protocol?, _ = upstream.fill_buf() => Protocol::Other }
            }
        }
    };
    let is_worth_opening = is_curious && sniffer.offers_http;
    let name = match &protocol {
        Protocol::Malformed => return Err(refuse(destination, Denial::Malformed).await),
        Protocol::Other if is_web && opening.is_empty() => return Ok(()),
        Protocol::Other => None,
        Protocol::Tls(Some(name)) if !destination.goes_by(name) => {
            return Err(refuse(destination, Denial::HostMismatch).await);
        }
        Protocol::Tls(name) if !is_worth_opening && !destination.needs_inspection(name.as_ref()) => {
            name.clone()
        }
        // Plain HTTP costs nothing to read. Its `Host` can then be checked, and its records say what was asked.
        Protocol::Tls(_) | Protocol::Http1 | Protocol::Http2 => {
            drop(early);
            return open(destination, guest, opening, protocol, None).await;
        }
    };
    let (mut upstream, _held) = match early {
        None => dial(destination, name).await?,
        Some((upstream, _)) => match destination.hold_bare(name, &mut destination.action("connect")) {
            Ok((_, held)) => (upstream, held),
            Err(denial) => return Err(refuse(destination, denial).await),
        },
    };
    upstream.write_all(&std::mem::take(&mut opening)).await?;
    guest.write_all(upstream.buffer()).await?;
    let ((from_guest, to_guest), (from_upstream, to_upstream)) =
        (tokio::io::split(guest), tokio::io::split(upstream.into_inner()));
    let [from_guest, from_upstream] =
        [from_guest, from_upstream].map(|it| BufReader::with_capacity(BUFFER, it));
    tokio::try_join!(forward(from_guest, to_upstream), forward(from_upstream, to_guest)).map(drop)
}

/// Reads into `opening` until it shows what the client speaks.
async fn sniff(sniffer: &mut Sniffer, guest: &mut Guest, opening: &mut Vec<u8>) -> io::Result<Protocol> {
    loop {
        opening.reserve(2048);
        if guest.read_buf(opening).await? == 0 {
            return Ok(sniffer.at_end());
        }
        if let Some(protocol) = sniffer.look(opening) {
            return Ok(protocol);
        }
    }
}

async fn refuse(destination: &Destination, denial: Denial) -> io::Error {
    destination.gate.refuse(destination.action("connect"), denial).await;
    io::ErrorKind::PermissionDenied.into()
}

async fn dial(destination: &Arc<Destination>, name: Option<Host>) -> io::Result<Dialled> {
    let (gate, mut action) = (&destination.gate, destination.action("connect"));
    let paid = match destination.hold_bare(name, &mut action) {
        Ok((permit, held)) => {
            let marks = permit.demands.marks.clone();
            gate.pay_and_clear(action, permit, marks, None).await.map(|paid| (paid, held))
        }
        Err(denial) => Err(gate.refuse(action, denial).await),
    };
    let ((cleared, charge), held) = paid.map_err(|refusal| io::Error::other(refusal.objection.denial))?;
    let dialled = gate.node.upstream.dial(&cleared, &destination.host, destination.port).await;
    gate.conclude(
        &cleared.decision,
        &*dialled.as_ref().map_or_else(io::Error::to_string, |_| "connected".into()),
    );
    if dialled.is_err() {
        gate.conduct.acted();
        charge.refund();
    }
    Ok((BufReader::with_capacity(1024, dialled?.0), held))
}

/// Tells a client that speaks HTTP why its connection was refused.
async fn explain(destination: &Arc<Destination>, mut guest: Guest, refusal: Refusal) -> io::Result<()> {
    let mut opening = Vec::new();
    // Under load, a client can be slow to start. On other ports it may be waiting for the server.
    let wait =
        if [HTTP_PORT, HTTPS_PORT].contains(&destination.port) { HANDSHAKE_WAIT } else { REFUSAL_WAIT };
    match timeout(wait, sniff(&mut Sniffer::new(destination.port), &mut guest, &mut opening)).await?? {
        Protocol::Other | Protocol::Malformed => Ok(()),
        protocol => open(destination, guest, opening, protocol, Some(refusal)).await,
    }
}

/// Answers as the destination, in TLS if the client starts it.
async fn open(
    destination: &Arc<Destination>,
    guest: Guest,
    opening: Vec<u8>,
    protocol: Protocol,
    refusal: Option<Refusal>,
) -> io::Result<()> {
    let (reader, writer) = tokio::io::split(guest);
    let stream = tokio::io::join(Cursor::new(opening).chain(reader), writer);
    let Protocol::Tls(name) = protocol else {
        return http::serve(destination, Box::new(stream), None, protocol == Protocol::Http2, refusal).await;
    };
    // A handshake costs the node more than a request does.
    destination.gate.meters.await_turn().await;
    let name = name.unwrap_or_else(|| destination.host.clone());
    let authority = destination.gate.node.authority.borrow().clone();
    let config = authority.server_for(&name).map_err(io::Error::other)?;
    let stream = timeout(HANDSHAKE_WAIT, Box::pin(TlsAcceptor::from(config).accept(stream))).await??;
    let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
    http::serve(destination, Box::new(stream), Some(name), http2, refusal).await
}

pub(crate) async fn forward(
    mut reader: impl AsyncBufRead + Unpin,
    mut writer: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    loop {
        let bytes = reader.fill_buf().await?;
        if bytes.is_empty() {
            return writer.shutdown().await;
        }
        let count = writer.write_all(bytes).await.map(|()| bytes.len())?;
        reader.consume(count);
        // TLS keeps what the socket did not take until it is asked again.
        writer.flush().await?;
    }
}
