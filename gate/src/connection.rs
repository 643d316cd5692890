//! One connection from a guest: passed through, opened as HTTP, or refused.

use crate::{Cleared, Gate, Refusal, audit::Action, http};
use coppice_policy::{Denial, Host, Request};
use rustls::server::Acceptor;
use std::{
    io::{self, Cursor},
    net::IpAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

/// How long a refused client has to show that it speaks HTTP, and so can be told why.
const REFUSAL_WAIT: Duration = Duration::from_millis(500);
const HANDSHAKE_WAIT: Duration = Duration::from_secs(60);
const MAX_HELLO: usize = 32 << 10;
const TLS_HANDSHAKE: u8 = 0x16;
const HTTP_PORT: u16 = 80;
const BUFFER: usize = 32 << 10;

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Duplex for T {}

pub(crate) struct Destination {
    pub host: Host,
    pub port: u16,
    pub addresses: Vec<IpAddr>,
}

impl Destination {
    pub fn request(&self) -> Request<'_> {
        Request { host: &self.host, alias: None, port: self.port, addresses: &self.addresses, http: None }
    }

    fn action(&self) -> Action {
        Action::connect(&self.host.to_string(), self.port)
    }

    /// A client that dialled an address may call it by any name.
    pub fn goes_by(&self, name: &str) -> bool {
        matches!(self.host, Host::Address(_)) || name.parse::<Host>().is_ok_and(|name| name == self.host)
    }
}

impl Gate {
    /// Serves a connection that the guest says is for `host` and `port`, until it ends or the grant does.
    /// A refusal that cannot be explained drops the stream, which the guest sees as a reset.
    pub async fn serve(
        self: Arc<Self>,
        host: &str,
        port: u16,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) {
        let Ok(host) = host.parse() else {
            self.refuse(Action::connect(host, port), Denial::Malformed).await;
            return;
        };
        let left = self.grant.expires_at().and_then(|expiry| expiry.duration_since(SystemTime::now()).ok());
        // The guest has nobody to tell about its own broken connections.
        let _ = timeout(left.unwrap_or(Duration::MAX), self.route(host, port, stream)).await;
    }

    async fn route(self: Arc<Self>, host: Host, port: u16, stream: impl Duplex) -> io::Result<()> {
        let (addresses, refusal) = match self.addresses_of(&host).await {
            Ok(addresses) => (addresses, None),
            Err(refusal) => (Vec::new(), Some(refusal)),
        };
        let destination = Destination { host, port, addresses };
        if refusal.is_some() {
            return self.open(destination, stream, refusal).await;
        }
        let verdict = self.grant.decide(&self.node.network, &destination.request(), SystemTime::now());
        // Plain HTTP costs nothing to read, and its records then say what was asked.
        if self.grant.needs_inspection(&destination.request()) || (port == HTTP_PORT && verdict.is_ok()) {
            return self.open(destination, stream, None).await;
        }
        match self.record(destination.action(), verdict).await {
            Ok(cleared) => self.pass_through(&destination, stream, cleared).await,
            Err(refusal) => self.open(destination, stream, Some(refusal)).await,
        }
    }

    /// Answers as the destination, in TLS if the client starts it.
    async fn open(
        self: Arc<Self>,
        destination: Destination,
        stream: impl Duplex,
        refusal: Option<Refusal>,
    ) -> io::Result<()> {
        let (mut reader, writer) = tokio::io::split(stream);
        let wait = if refusal.is_some() { REFUSAL_WAIT } else { HANDSHAKE_WAIT };
        let (opening, _) = timeout(wait, self.read_opening(&destination, &mut reader)).await??;
        let first = opening.first().copied();
        let stream = tokio::io::join(Cursor::new(opening).chain(reader), writer);
        match first {
            Some(TLS_HANDSHAKE) => {
                let config = self.node.authority.server_for(&destination.host).map_err(io::Error::other)?;
                let stream = timeout(HANDSHAKE_WAIT, TlsAcceptor::from(config).accept(stream)).await??;
                http::serve(self, destination, Box::new(stream), true, refusal).await
            }
            Some(b'A'..=b'Z') => http::serve(self, destination, Box::new(stream), false, refusal).await,
            Some(_) if refusal.is_none() => {
                self.refuse(destination.action(), Denial::RequestNotGranted).await;
                Ok(())
            }
            _ => Ok(()),
        }
    }

    async fn pass_through(
        &self,
        destination: &Destination,
        stream: impl Duplex,
        cleared: Cleared,
    ) -> io::Result<()> {
        let dialled = self.node.upstream.dial(&cleared).await;
        let outcome = dialled.as_ref().map_or_else(io::Error::to_string, |_| "connected".into());
        self.node.spool.outcome(&cleared.decision, &outcome);
        let (from_upstream, mut to_upstream) = dialled?.into_split();
        let (mut from_guest, mut to_guest) = tokio::io::split(stream);
        // Some servers speak first, so their side does not wait for the check.
        let outward = async {
            let (opening, name) = self.read_opening(destination, &mut from_guest).await?;
            let named = Request { alias: name.as_ref(), ..destination.request() };
            if let Err(denial) = self.grant.decide(&self.node.network, &named, SystemTime::now()) {
                self.refuse(destination.action(), denial).await;
                return Err(io::ErrorKind::PermissionDenied.into());
            }
            to_upstream.write_all(&opening).await?;
            forward(from_guest, &mut to_upstream).await
        };
        tokio::try_join!(outward, forward(from_upstream, &mut to_guest)).map(drop)
    }

    /// The client's first bytes. If they start TLS, they are its whole hello, and come with its server name.
    async fn read_opening(
        &self,
        destination: &Destination,
        reader: &mut (impl AsyncRead + Unpin),
    ) -> io::Result<(Vec<u8>, Option<Host>)> {
        let (mut opening, mut acceptor, mut fed) = (Vec::with_capacity(2048), Acceptor::default(), 0);
        reader.read_buf(&mut opening).await?;
        if opening.first() != Some(&TLS_HANDSHAKE) {
            return Ok((opening, None));
        }
        let denial = loop {
            if fed == opening.len()
                && (fed >= MAX_HELLO || timeout(HANDSHAKE_WAIT, reader.read_buf(&mut opening)).await?? == 0)
            {
                break Denial::Malformed;
            }
            // Only version 3 records are TLS. Other protocols may start with the same byte.
            if opening.get(1).is_some_and(|major| *major != 3) {
                return Ok((opening, None));
            }
            fed += acceptor.read_tls(&mut &opening[fed..])?;
            match acceptor.accept() {
                Ok(None) => {}
                Ok(Some(hello)) => match hello.client_hello().server_name() {
                    Some(name) if !destination.goes_by(name) => break Denial::HostMismatch,
                    name => return Ok((opening, name.and_then(|name| name.parse().ok()))),
                },
                Err(_) => break Denial::Malformed,
            }
        };
        self.refuse(destination.action(), denial).await;
        Err(io::ErrorKind::PermissionDenied.into())
    }
}

async fn forward(reader: impl AsyncRead + Unpin, writer: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    tokio::io::copy_buf(&mut tokio::io::BufReader::with_capacity(BUFFER, reader), writer).await?;
    writer.shutdown().await
}
