//! Who a node is to its cluster: the token that it joins with, and the certificate that it then keeps fresh.

use super::config;
use crate::{client::Answer, data_dir::DataDir};
use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use coppice_proto::{
    Code, Fault,
    node::{Certificate, Empty, JoinRequest, RenewRequest, Welcome, control_client::ControlClient},
    tls::{self, CONTROL_NAME, Credentials, KeyPair, NODE_HEADER},
};
use coppice_telemetry::Gauge;
use serde::{Deserialize, Serialize};
use std::{
    fs, io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant, SystemTime},
};
use tokio::time::{sleep, timeout};
use tonic::{Request, Response, Status, metadata::AsciiMetadataValue, transport::Channel};

const FILE: &str = "identity.json";
const RETRY: Duration = Duration::from_secs(1);
const CALL: Duration = Duration::from_secs(20);
/// A token of another cluster looks like an outage, so a join does not wait for ever.
const JOIN_PATIENCE: Duration = Duration::from_secs(60);
/// The clock can be set, or the machine suspended, during a sleep.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

static EXPIRY: Gauge =
    Gauge::new("coppice_node_certificate_expiry_timestamp_seconds", "When the node's certificate ends");

/// It holds the cluster's authority, so that the node knows whom it gives the secret to.
pub struct Token {
    secret: String,
    ca: Vec<u8>,
}

impl Token {
    pub fn read(config: &config::Node) -> Result<Token> {
        let text = match (&config.token, &config.token_file) {
            (Some(token), _) => token.clone(),
            (None, Some(path)) => crate::files::text(path, 1)
                .with_context(|| format!("node.token_file: cannot read {}", path.display()))?,
            (None, None) => {
                bail!(
                    "this node has not joined; put what `coppice nodes token` prints in node.token or node.token_file"
                )
            }
        };
        Token::parse(&text).context(
            "node.token or node.token_file must hold what `coppice nodes token` printed, whole and unquoted",
        )
    }

    fn parse(text: &str) -> Option<Token> {
        // It is long enough for an editor to wrap it.
        let text = String::from_iter(text.trim_start_matches('\u{feff}').split_whitespace());
        let (secret, ca) = text.strip_prefix("cpn_")?.rsplit_once('.')?;
        let ca = BASE64.decode(ca).ok().filter(|ca| Credentials::new(ca).is_ok())?;
        Some(Token { secret: secret.into(), ca })
    }
}

/// One file, so that a key and its certificate change together.
#[derive(Deserialize, Serialize)]
pub struct Saved {
    key: String,
    /// Absent until the join is answered.
    pub issued: Option<Issued>,
}

#[derive(Deserialize, Serialize)]
pub struct Issued {
    id: String,
    ca: String,
    certificate: String,
    renew_at: u64,
    expires_at: u64,
}

impl Saved {
    pub fn read(data: &DataDir) -> Result<Option<Saved>> {
        let path = data.join(FILE);
        let saved = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        saved.map(Some).with_context(|| format!("cannot read {}", path.display()))
    }

    fn new(key: &KeyPair, ca: &str, certificate: Certificate) -> Saved {
        let Certificate { node: id, der, renew_at, expires_at } = certificate;
        let issued = Issued { id, ca: ca.into(), certificate: BASE64.encode(der), renew_at, expires_at };
        Saved { key: key.serialize_pem(), issued: Some(issued) }
    }

    fn write(&self, data: &DataDir) -> Result<()> {
        data.write(FILE, &serde_json::to_string_pretty(self)?)
    }
}

/// `earlier` is what a join that was cut short left.
pub async fn join(
    data: &DataDir,
    config: &config::Node,
    token: Token,
    earlier: Option<Saved>,
) -> Result<Saved> {
    let key = earlier.map_or_else(|| Ok(tls::new_key()), |earlier| KeyPair::from_pem(&earlier.key))?;
    // If the answer is lost, the token is spent for every key but this one.
    Saved { key: key.serialize_pem(), issued: None }.write(data)?;
    let hostname = || rustix::system::uname().nodename().to_string_lossy().into();
    let name = config.name.clone().unwrap_or_else(hostname);
    let request =
        JoinRequest { secret: token.secret, name, public_key: key.public_key_raw().to_vec().into() };
    let channel = Credentials::new(&token.ca)?.channel(config.server.clone(), CONTROL_NAME);
    let (mut control, mut retries, start) = (ControlClient::new(channel), Retries::default(), Instant::now());
    let certificate = loop {
        match in_time(control.join(request.clone())).await {
            Ok(certificate) => break certificate,
            Err(fault) if fault.code.retryable() && start.elapsed() < JOIN_PATIENCE => {
                retries.pause("cannot join yet", fault).await
            }
            Err(fault) => return Err(fault).context("cannot join the cluster"),
        }
    };
    tracing::info!("joined as {}", certificate.node);
    let saved = Saved::new(&key, &BASE64.encode(token.ca), certificate);
    saved.write(data).map(|()| saved)
}

/// A node that has joined.
pub struct Identity {
    pub id: String,
    pub credentials: Arc<Credentials>,
    pub control: Channel,
    header: AsciiMetadataValue,
    ca: String,
    renew_at: AtomicU64,
    expires_at: AtomicU64,
    data: DataDir,
}

impl Identity {
    pub fn new(data: &DataDir, servers: Vec<String>, saved: Saved) -> Result<Arc<Identity>> {
        let open = || {
            let Issued { id, ca, .. } = saved.issued.as_ref().context("it has no certificate")?;
            let credentials = Credentials::new(&BASE64.decode(ca)?)?;
            let identity = Identity {
                id: id.clone(),
                control: credentials.channel(servers, CONTROL_NAME),
                credentials,
                header: id.parse()?,
                ca: ca.clone(),
                renew_at: AtomicU64::default(),
                expires_at: AtomicU64::default(),
                data: data.clone(),
            };
            identity.install(&saved).map(|()| Arc::new(identity))
        };
        open().with_context(|| format!("cannot use {}", data.join(FILE).display()))
    }

    fn install(&self, saved: &Saved) -> Result<()> {
        let issued = saved.issued.as_ref().context("it has no certificate")?;
        self.credentials.install(BASE64.decode(&issued.certificate)?, &KeyPair::from_pem(&saved.key)?)?;
        self.renew_at.store(issued.renew_at, Relaxed);
        self.expires_at.store(issued.expires_at, Relaxed);
        EXPIRY.set(issued.expires_at as f64);
        Ok(())
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.metadata_mut().insert(NODE_HEADER, self.header.clone());
        request
    }

    /// Waits out any outage. `None` if the cluster has removed this node.
    pub async fn enter(&self) -> Result<Option<Welcome>> {
        let (mut control, mut retries) = (ControlClient::new(self.control.clone()), Retries::default());
        loop {
            match in_time(control.enter(self.request(Empty {}))).await {
                Ok(welcome) => return Ok(Some(welcome)),
                Err(fault) if fault.code == Code::NodeNotFound => return Ok(None),
                Err(fault) if fault.code.retryable() || fault.code.http_status() >= 500 => {
                    ensure!(
                        !until(&self.expires_at).is_zero(),
                        "this node's certificate has expired; remove the node with `coppice nodes rm`. {}",
                        how_to_rejoin(&self.data)
                    );
                    retries.pause("waiting for the control plane", fault).await
                }
                Err(fault) => return Err(fault).context("the control plane refuses this node"),
            }
        }
    }

    /// Never returns.
    pub async fn keep_fresh(self: Arc<Self>) -> Result<()> {
        let mut retries = Retries::default();
        loop {
            while !until(&self.renew_at).is_zero() {
                sleep(until(&self.renew_at).min(LONGEST_SLEEP)).await;
            }
            match self.renew().await {
                Ok(()) => {
                    retries = Retries::default();
                    tracing::info!("renewed the node's certificate");
                    // With a clock that is ahead, the new one is due at once.
                    sleep(RETRY).await;
                }
                Err(error) => {
                    retries.pause("cannot renew the node's certificate yet", format!("{error:#}")).await
                }
            }
        }
    }

    async fn renew(&self) -> Result<()> {
        let (key, mut control) = (tls::new_key(), ControlClient::new(self.control.clone()));
        let request = self.request(RenewRequest { public_key: key.public_key_raw().to_vec().into() });
        let saved = Saved::new(&key, &self.ca, in_time(control.renew(request)).await?);
        saved.write(&self.data)?;
        self.install(&saved)
    }
}

pub fn how_to_rejoin(data: &DataDir) -> String {
    format!(
        "To join again, move {} away and start it with a new token from `coppice nodes token`",
        data.path().display()
    )
}

fn until(moment: &AtomicU64) -> Duration {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Duration::from_secs(moment.load(Relaxed)).saturating_sub(now)
}

async fn in_time<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, Fault> {
    timeout(CALL, call)
        .await
        .map_err(|_| Code::Unavailable.because("the control plane does not answer"))?
        .answer()
}

/// Logs a failure that goes on only now and then.
#[derive(Default)]
struct Retries(u64);

impl Retries {
    async fn pause(&mut self, doing: &str, why: impl std::fmt::Display) {
        if self.0.is_multiple_of(60) {
            tracing::warn!("{doing}: {why}");
        }
        self.0 += 1;
        sleep(RETRY).await;
    }
}
