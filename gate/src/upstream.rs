//! The only code that reaches the outside world. Each entry point takes a recorded allow.

use crate::{Cleared, SetupError};
use coppice_policy::{Host, Lookup};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use std::{collections::HashMap, io, net::IpAddr, sync::Arc, time::Duration};
use tokio::{net::TcpStream, sync::Semaphore, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ADDRESSES: usize = 8;
/// Leaves most of the blocking pool to the rest of the node.
const MAX_LOOKUPS: usize = 128;

pub struct Upstream {
    fixed: HashMap<Host, IpAddr>,
    tls: TlsConnector,
    lookups: Semaphore,
}

impl Upstream {
    /// `fixed` answers come before DNS. `extra_ca` is PEM, trusted beside the system's roots.
    pub fn new(fixed: HashMap<Host, IpAddr>, extra_ca: Option<&[u8]>) -> Result<Upstream, SetupError> {
        let mut roots = RootCertStore::empty();
        if let Some(pem) = extra_ca
            && roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).flatten()).0 == 0
        {
            return Err(SetupError::ExtraCa);
        }
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let mut config =
            ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
                .with_safe_default_protocol_versions()?
                .with_root_certificates(roots)
                .with_no_client_auth();
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Upstream { fixed, tls: Arc::new(config).into(), lookups: Semaphore::new(MAX_LOOKUPS) })
    }

    pub(crate) async fn resolve(&self, cleared: &Cleared<Lookup<'_>>) -> Vec<IpAddr> {
        let name = cleared.permit.name();
        if let Some(address) = self.fixed.get(&Host::Name(name.into())) {
            return vec![*address];
        }
        let _turn = self.lookups.acquire().await;
        let found = tokio::net::lookup_host((name, 0)).await.into_iter().flatten();
        found.map(|address| address.ip()).take(MAX_ADDRESSES).collect()
    }

    pub(crate) async fn dial(&self, cleared: &Cleared) -> io::Result<TcpStream> {
        let mut failure = io::ErrorKind::AddrNotAvailable.into();
        for address in cleared.permit.addresses() {
            match timeout(CONNECT_TIMEOUT, TcpStream::connect(address))
                .await
                .unwrap_or_else(|late| Err(late.into()))
            {
                Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    pub(crate) async fn dial_tls(&self, cleared: &Cleared, host: &Host) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(host.to_string()).map_err(io::Error::other)?;
        timeout(CONNECT_TIMEOUT, self.tls.connect(name, self.dial(cleared).await?)).await?
    }
}
