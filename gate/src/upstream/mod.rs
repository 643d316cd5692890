//! The only code that reaches the outside world. Each way to it takes a recorded allow.

mod proxy;

pub(crate) use proxy::Login;
pub use proxy::Proxy;

use crate::{Duplex, SetupError, names::Addresses, record::Cleared};
use coppice_policy::{Host, Lookup};
use futures_util::{StreamExt, stream::FuturesUnordered};
use rustix::net::sockopt;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use std::{
    collections::HashMap,
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};
use tokio::{net::TcpStream, sync::Semaphore, time::timeout};
use tokio_rustls::TlsConnector;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long one address is tried alone, so that a broken IPv6 route costs little.
const HEAD_START: Duration = Duration::from_millis(250);
const KEEPALIVE: Duration = Duration::from_secs(30);
/// How long a server may leave what it is sent unacknowledged or unread.
const UNACKNOWLEDGED_MS: u32 = 120_000;
/// Of each family.
const MAX_ADDRESSES: usize = 4;
/// Leaves most of the blocking pool to the rest of the node.
const MAX_LOOKUPS: usize = 128;

type Stream = Box<dyn Duplex>;

pub struct Upstream {
    fixed: HashMap<Host, IpAddr>,
    proxy: Option<Proxy>,
    /// Without HTTP/2, and with it.
    tls: [TlsConnector; 2],
    lookups: Semaphore,
}

impl Upstream {
    /// `fixed` answers come before DNS. `extra_ca` is PEM, trusted beside the system's roots.
    pub fn new(
        fixed: HashMap<Host, IpAddr>,
        extra_ca: Option<&[u8]>,
        proxy: Option<Proxy>,
    ) -> Result<Upstream, SetupError> {
        let mut roots = RootCertStore::empty();
        if let Some(pem) = extra_ca
            && roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).flatten()).0 == 0
        {
            return Err(SetupError::ExtraCa);
        }
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let config =
            ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
                .with_safe_default_protocol_versions()?
                .with_root_certificates(roots)
                .with_no_client_auth();
        let tls = [&["http/1.1"][..], &["h2", "http/1.1"]].map(|protocols| {
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().into()).collect();
            Arc::new(config).into()
        });
        Ok(Upstream { fixed, proxy, tls, lookups: Semaphore::new(MAX_LOOKUPS) })
    }

    /// What the operator has fixed for the host.
    pub fn fixed_address(&self, host: &Host) -> Option<IpAddr> {
        self.fixed.get(host).copied()
    }

    pub(crate) async fn resolve(&self, cleared: &Cleared<Lookup<'_>>) -> Addresses {
        let host = Host::Name(cleared.permit().name().into());
        let is_left = |proxy: &Proxy| proxy.resolves && proxy.carries(&host, &[]);
        if !self.fixed.contains_key(&host) && self.proxy.as_ref().is_some_and(is_left) {
            return None;
        }
        Some(self.addresses_of(&host).await)
    }

    async fn addresses_of(&self, host: &Host) -> Vec<IpAddr> {
        let name = match (host, self.fixed.get(host)) {
            (Host::Address(address), _) | (_, Some(address)) => return vec![*address],
            (Host::Name(name), None) => name.as_str(),
        };
        let _turn = self.lookups.acquire().await;
        let (found, mut counts) = (tokio::net::lookup_host((name, 0)).await.into_iter().flatten(), [0; 2]);
        let has_room = |address: &IpAddr| {
            counts[usize::from(address.is_ipv6())] += 1;
            counts[usize::from(address.is_ipv6())] <= MAX_ADDRESSES
        };
        found.map(|address| address.ip()).filter(has_room).collect()
    }

    /// Also returns the address that answered, unless a proxy chose it.
    pub(crate) async fn dial(
        &self,
        cleared: &Cleared,
        host: &Host,
        port: u16,
    ) -> io::Result<(Stream, Option<SocketAddr>)> {
        let addresses = cleared.permit().addresses();
        let Some(proxy) = self.proxy.as_ref().filter(|proxy| proxy.carries(host, addresses)) else {
            return connect(addresses).await.map(|(stream, address)| (stream, Some(address)));
        };
        let mut targets: Vec<_> =
            if proxy.resolves { vec![None] } else { addresses.iter().copied().map(Some).collect() };
        targets.sort_by_key(|target| target.is_some_and(|address| address.is_ipv6()));
        let mut failure = io::ErrorKind::AddrNotAvailable.into();
        for address in targets {
            let target = address.map_or_else(|| host.with_port(port), |address| address.to_string());
            let tunnel = proxy.tunnel(self.dial_proxy(cleared, proxy).await?, target);
            match timeout(CONNECT_TIMEOUT, tunnel).await.unwrap_or_else(|late| Err(late.into())) {
                Ok(stream) => return Ok((stream, address)),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// The proxy, if `host` is reached through it and the operator lets it resolve names.
    pub(crate) fn proxy_by_name(&self, cleared: &Cleared, host: &Host) -> Option<&Proxy> {
        self.proxy
            .as_ref()
            .filter(|proxy| proxy.resolves && proxy.carries(host, cleared.permit().addresses()))
    }

    pub(crate) async fn dial_proxy(&self, _: &Cleared, proxy: &Proxy) -> io::Result<Stream> {
        let dialled = async {
            let addresses =
                self.addresses_of(&proxy.host).await.into_iter().map(|it| (it, proxy.port).into());
            let (stream, _) = connect(&addresses.collect::<Vec<_>>()).await?;
            if proxy.tls { Ok(self.secure(stream, &proxy.host, false).await?.0) } else { Ok(stream) }
        };
        dialled.await.map_err(|error: io::Error| io::Error::other(format!("the proxy: {error}")))
    }

    /// Verifies that the server is `name`. Also returns whether it took the offer of HTTP/2.
    pub(crate) async fn secure(
        &self,
        stream: Stream,
        name: &Host,
        http2: bool,
    ) -> io::Result<(Stream, bool)> {
        let name = ServerName::try_from(name.to_string()).map_err(io::Error::other)?;
        let stream = timeout(CONNECT_TIMEOUT, self.tls[usize::from(http2)].connect(name, stream)).await??;
        let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok((Box::new(stream), http2))
    }
}

/// Starts on the next address when one fails or is slow, and keeps the first that answers.
async fn connect(addresses: &[SocketAddr]) -> io::Result<(Stream, SocketAddr)> {
    let (mut waiting, mut trying) = (addresses.iter().copied(), FuturesUnordered::new());
    let mut failure = io::ErrorKind::AddrNotAvailable.into();
    loop {
        trying.extend(waiting.next().map(async |address| {
            let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
            stream.set_nodelay(true)?;
            // A connection whose path has died must leave the pool.
            sockopt::set_socket_keepalive(&stream, true)?;
            sockopt::set_tcp_keepidle(&stream, KEEPALIVE)?;
            sockopt::set_tcp_keepintvl(&stream, KEEPALIVE)?;
            sockopt::set_tcp_user_timeout(&stream, UNACKNOWLEDGED_MS)?;
            io::Result::Ok((Box::new(stream) as Stream, address))
        }));
        match timeout(HEAD_START, trying.next()).await {
            Ok(Some(Ok(connected))) => return Ok(connected),
            Ok(Some(Err(error))) => failure = error,
            Ok(None) => return Err(failure),
            Err(_) => {}
        }
    }
}
