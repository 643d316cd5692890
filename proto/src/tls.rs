//! Mutual TLS between the control plane and its nodes. Both trust only the cluster's authority, and know a peer by
//! the name in its certificate, never by its address.

pub use rcgen::KeyPair;

use crate::{
    Code, Fault,
    socket::{CONNECTION_WINDOW, STREAM_WINDOW},
};
use futures_util::{Stream, StreamExt};
use hyper_util::rt::TokioIo;
use parking_lot::{Mutex, RwLock};
use rustls::{
    ClientConfig, RootCertStore, ServerConfig, SignatureScheme,
    client::{ResolvesClientCert, Resumption, verify_server_name},
    crypto::aws_lc_rs,
    pki_types::{PrivatePkcs8KeyDer, ServerName},
    server::{
        ClientHello, NoServerSessionStorage, ParsedCertificate, ResolvesServerCert, WebPkiClientVerifier,
    },
    sign::CertifiedKey,
    version::TLS13,
};
use std::{fmt, io, net::SocketAddr, sync::Arc, time::Duration};
use tokio::{
    net::{TcpListener, TcpStream, lookup_host},
    time::{Instant, sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server::TlsStream};
use tonic::transport::{
    Channel, Endpoint,
    server::{Connected, TcpIncoming},
};

/// The name in the certificate of every replica of the control plane.
pub const CONTROL_NAME: &str = "control.coppice";
/// In it, a node says which one it is.
pub const NODE_HEADER: &str = "coppice-node";

/// For one address, with its handshake.
const ATTEMPT: Duration = Duration::from_secs(3);
/// Callers queue behind each attempt, so after all addresses have failed, those that waited fail at once.
const REST: Duration = Duration::from_secs(1);
const PING_INTERVAL: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
const HANDSHAKE: Duration = Duration::from_secs(5);
const MAX_HANDSHAKES: usize = 4096;
/// An accept fails for lack of descriptors, and would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The name in a node's certificate.
pub fn node_name(id: impl fmt::Display) -> String {
    format!("{id}.node.coppice")
}

pub fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).expect("the system has randomness")
}

/// Whether the caller has shown a certificate of the cluster's for `name`.
pub fn is_from<T>(request: &tonic::Request<T>, name: &str) -> bool {
    // tonic gives this type a name only with its own TLS, which cannot swap certificates.
    type Peer = <TlsStream<TcpStream> as Connected>::ConnectInfo;
    let check = || {
        let chain = request.extensions().get::<Peer>()?.peer_certs()?;
        let certificate = ParsedCertificate::try_from(chain.first()?).ok()?;
        verify_server_name(&certificate, &ServerName::try_from(name).ok()?).ok()
    };
    check().is_some()
}

/// What a process trusts, and what it shows.
pub struct Credentials {
    own: Arc<Own>,
    connector: TlsConnector,
    acceptor: TlsAcceptor,
}

impl Credentials {
    /// Until [`install`](Self::install), it is a client with no certificate.
    pub fn new(ca_der: &[u8]) -> Result<Arc<Credentials>, Fault> {
        let mut roots = RootCertStore::empty();
        roots.add(ca_der.into()).map_err(unusable)?;
        let (roots, own) = (Arc::new(roots), Arc::new(Own::default()));
        let provider = Arc::new(aws_lc_rs::default_provider());

        // A resumed session would keep the certificate of the first, however old.
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])
            .map_err(unusable)?
            .with_root_certificates(roots.clone())
            .with_client_cert_resolver(own.clone());
        client.resumption = Resumption::disabled();
        client.alpn_protocols = vec![b"h2".into()];

        // A node that joins has no certificate yet.
        let peers = WebPkiClientVerifier::builder_with_provider(roots, provider.clone());
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])
            .map_err(unusable)?
            .with_client_cert_verifier(peers.allow_unauthenticated().build().map_err(unusable)?)
            .with_cert_resolver(own.clone());
        server.session_storage = Arc::new(NoServerSessionStorage {});
        server.send_tls13_tickets = 0;
        server.alpn_protocols = vec![b"h2".into()];

        Ok(Arc::new(Credentials {
            own,
            connector: Arc::new(client).into(),
            acceptor: Arc::new(server).into(),
        }))
    }

    /// For later handshakes. Connections that are open keep what they were made with.
    pub fn install(&self, certificate_der: Vec<u8>, key: &KeyPair) -> Result<(), Fault> {
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let pair = CertifiedKey::from_der(vec![certificate_der.into()], key, &aws_lc_rs::default_provider());
        *self.own.0.write() = Some(Arc::new(pair.map_err(unusable)?));
        Ok(())
    }

    /// A channel to whichever of `addresses`, each HOST:PORT, has a certificate for `name`. It connects when it is
    /// used, and again when the connection is lost.
    pub fn channel(self: &Arc<Self>, addresses: Vec<String>, name: &str) -> Channel {
        let connector = self.connector.clone();
        let dialer = Arc::new(Dialer { connector, addresses, name: name.into(), failure: Mutex::default() });
        // A node has other replicas to turn to, and a lease to keep.
        let haste = if name == CONTROL_NAME { 2 } else { 1 };
        Endpoint::from_static("http://coppice")
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(STREAM_WINDOW)
            .http2_keep_alive_interval(PING_INTERVAL / haste)
            .keep_alive_timeout(PING_TIMEOUT / haste)
            .keep_alive_while_idle(true)
            .connect_with_connector_lazy(tower::service_fn(move |_| {
                let dialer = dialer.clone();
                async move { dialer.dial().await.map(TokioIo::new) }
            }))
    }

    /// The connections that finish their handshake. It gives no error, as one would end the server.
    pub fn incoming(
        self: &Arc<Self>,
        listener: TcpListener,
    ) -> impl Stream<Item = io::Result<TlsStream<TcpStream>>> + Send + use<> {
        let acceptor = self.acceptor.clone();
        TcpIncoming::from(listener)
            .with_nodelay(Some(true))
            .with_keepalive(Some(PING_TIMEOUT))
            .with_keepalive_interval(Some(PING_INTERVAL))
            .with_keepalive_retries(Some(3))
            .filter_map(|accepted| async {
                if accepted.is_err() {
                    sleep(ACCEPT_PAUSE).await;
                }
                accepted.ok()
            })
            .map(move |stream| timeout(HANDSHAKE, acceptor.accept(stream)))
            .buffer_unordered(MAX_HANDSHAKES)
            .filter_map(|shaken| async { shaken.ok()?.ok().map(Ok) })
    }
}

fn unusable(error: impl fmt::Display) -> Fault {
    Code::InvalidArgument.because(format_args!("cannot use the cluster's certificate: {error}"))
}

#[derive(Default)]
struct Own(RwLock<Option<Arc<CertifiedKey>>>);

impl fmt::Debug for Own {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Own").finish_non_exhaustive()
    }
}

impl ResolvesClientCert for Own {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.0.read().clone()
    }

    fn has_certs(&self) -> bool {
        self.0.read().is_some()
    }
}

impl ResolvesServerCert for Own {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.read().clone()
    }
}

struct Dialer {
    connector: TlsConnector,
    addresses: Vec<String>,
    name: String,
    /// When all addresses last failed, and why.
    failure: Mutex<Option<(Instant, String)>>,
}

impl Dialer {
    async fn dial(&self) -> io::Result<client::TlsStream<TcpStream>> {
        if let Some((_, why)) = self.failure.lock().as_ref().filter(|(when, _)| when.elapsed() < REST) {
            return Err(io::Error::other(why.clone()));
        }
        let mut failures = Vec::new();
        for address in from_any(self.addresses.clone()) {
            let found = within_attempt(lookup_host(&address)).await.map(Iterator::collect);
            let found = found.inspect_err(|error| failures.push(format!("{address}: {error}")));
            for socket in from_any(found.unwrap_or_default()) {
                match within_attempt(self.connect(socket)).await {
                    Ok(stream) => return Ok(stream),
                    Err(error) => failures.push(format!("{socket}: {error}")),
                }
            }
        }
        let why = format!("cannot reach {} ({})", self.name, failures.join("; "));
        *self.failure.lock() = Some((Instant::now(), why.clone()));
        Err(io::Error::other(why))
    }

    async fn connect(&self, socket: SocketAddr) -> io::Result<client::TlsStream<TcpStream>> {
        let name = ServerName::try_from(self.name.clone()).map_err(io::Error::other)?;
        let stream = TcpStream::connect(socket).await?;
        stream.set_nodelay(true)?;
        self.connector.connect(name, stream).await
    }
}

async fn within_attempt<T>(step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(ATTEMPT, step).await.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
}

/// Starts at a random one, which spreads the nodes over the replicas.
fn from_any<T>(mut all: Vec<T>) -> Vec<T> {
    let first = getrandom::u32().unwrap_or_default() as usize % all.len().max(1);
    all.rotate_left(first);
    all
}

#[cfg(test)]
mod tests {
    use super::*;
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa};
    use std::convert::Infallible;
    use tonic::{body::Body, codegen::http};
    use tower::ServiceExt;

    struct Authority(CertifiedIssuer<'static, KeyPair>);

    impl Authority {
        fn new() -> Authority {
            let mut params = CertificateParams::default();
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            Authority(CertifiedIssuer::self_signed(params, new_key()).unwrap())
        }

        fn trusted(&self) -> Arc<Credentials> {
            Credentials::new(self.0.der()).unwrap()
        }

        fn certify(&self, credentials: &Credentials, name: &str) {
            let key = new_key();
            let certificate =
                CertificateParams::new([name.into()]).unwrap().signed_by(&key, &self.0).unwrap();
            credentials.install(certificate.der().to_vec(), &key).unwrap();
        }

        fn member(&self, name: &str) -> Arc<Credentials> {
            let credentials = self.trusted();
            self.certify(&credentials, name);
            credentials
        }
    }

    /// Its answer says whether the caller is the node `a`.
    async fn serve(credentials: &Arc<Credentials>) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let service = tower::service_fn(|request: http::Request<Body>| async {
            let known = is_from(&tonic::Request::from_http(request), &node_name("a"));
            let answer = http::Response::builder().header("known", known.to_string());
            Ok::<_, Infallible>(answer.body(Body::empty()).unwrap())
        });
        tokio::spawn(crate::socket::server().serve_with_incoming(service, credentials.incoming(listener)));
        address
    }

    async fn is_known(channel: Channel) -> Option<bool> {
        let answer = channel.oneshot(http::Request::new(Body::empty())).await.ok()?;
        Some(answer.headers()["known"] == "true")
    }

    async fn ask(client: &Arc<Credentials>, address: &str) -> Option<bool> {
        is_known(client.channel(vec![address.into()], CONTROL_NAME)).await
    }

    #[tokio::test]
    async fn a_caller_is_known_only_by_its_own_name() {
        let authority = Authority::new();
        let address = serve(&authority.member(CONTROL_NAME)).await;
        assert_eq!(ask(&authority.member(&node_name("a")), &address).await, Some(true));
        assert_eq!(ask(&authority.member(&node_name("b")), &address).await, Some(false));
        assert_eq!(ask(&authority.trusted(), &address).await, Some(false));
    }

    #[tokio::test]
    async fn another_authority_is_refused_on_either_side() {
        let (ours, theirs) = (Authority::new(), Authority::new());
        let address = serve(&ours.member(CONTROL_NAME)).await;
        assert_eq!(ask(&theirs.trusted(), &address).await, None);
        let stranger = ours.trusted();
        theirs.certify(&stranger, &node_name("a"));
        assert_eq!(ask(&stranger, &address).await, None);
    }

    #[tokio::test]
    async fn a_new_certificate_serves_later_handshakes() {
        let authority = Authority::new();
        let (server, client) = (authority.member(&node_name("b")), authority.trusted());
        let address = serve(&server).await;
        assert_eq!(ask(&client, &address).await, None, "a node is not the control plane");
        authority.certify(&server, CONTROL_NAME);
        assert_eq!(ask(&client, &address).await, Some(false));
        authority.certify(&client, &node_name("a"));
        assert_eq!(ask(&client, &address).await, Some(true));
    }

    #[tokio::test]
    async fn a_bad_address_or_a_silent_caller_holds_up_no_other() {
        let authority = Authority::new();
        let (wrong, right) =
            (serve(&authority.trusted()).await, serve(&authority.member(CONTROL_NAME)).await);
        let _silent = TcpStream::connect(&right).await.unwrap();
        let addresses = vec![wrong, "no port".into(), right];
        for _ in 0..10 {
            let channel = authority.trusted().channel(addresses.clone(), CONTROL_NAME);
            assert_eq!(is_known(channel).await, Some(false));
        }
    }

    #[test]
    fn a_certificate_needs_its_own_key() {
        let authority = Authority::new();
        assert!(authority.trusted().install(authority.0.der().to_vec(), &new_key()).is_err());
    }
}
