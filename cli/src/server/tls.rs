//! The API's second port, which has TLS. Its certificate is read again when its files change.

use super::{config::Tls, listeners::bind};
use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use rustls::{
    ServerConfig,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};
use tokio::net::TcpListener;

type Times = [Option<SystemTime>; 2];

#[derive(Debug)]
struct Renewed {
    /// The certificate's, then the key's.
    paths: [PathBuf; 2],
    current: Mutex<(Times, Arc<CertifiedKey>)>,
}

fn times(paths: &[PathBuf; 2]) -> Times {
    paths.each_ref().map(|path| path.metadata().and_then(|it| it.modified()).ok())
}

fn read(setting: &str, path: &Path) -> Result<String> {
    let text = fs::read_to_string(path)
        .with_context(|| format!("{setting}: cannot read {} as PEM text", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

fn load([certificate, key]: &[PathBuf; 2]) -> Result<Arc<CertifiedKey>> {
    let chain = CertificateDer::pem_slice_iter(read("tls.certificate", certificate)?.as_bytes())
        .collect::<Result<Vec<_>, _>>();
    let chain = chain.with_context(|| format!("tls.certificate, {}", certificate.display()))?;
    ensure!(
        !chain.is_empty(),
        "tls.certificate: no line of {} starts with -----BEGIN CERTIFICATE",
        certificate.display()
    );
    let secret = PrivateKeyDer::from_pem_slice(read("tls.key", key)?.as_bytes()).with_context(|| {
        format!(
            "tls.key: in {}, the key has a passphrase, or its -----BEGIN does not start a line",
            key.display()
        )
    })?;
    let pair = CertifiedKey::from_der(chain, secret, &default_provider());
    Ok(pair.context("tls.key is not the key of the first certificate in tls.certificate")?.into())
}

impl ResolvesServerCert for Renewed {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let (now, mut current) = (times(&self.paths), self.current.lock());
        if std::mem::replace(&mut current.0, now) != now {
            match load(&self.paths) {
                Ok(pair) => current.1 = pair,
                Err(error) => tracing::warn!("keeping the old certificate: {error:#}"),
            }
        }
        Some(current.1.clone())
    }
}

pub async fn listen(settings: Tls) -> Result<Option<(TcpListener, Arc<ServerConfig>)>> {
    let (address, paths) = match settings {
        Tls { listen: Some(address), certificate: Some(certificate), key: Some(key) } => {
            (address, [certificate, key])
        }
        Tls { listen: None, certificate: None, key: None } => return Ok(None),
        _ => bail!("TLS needs all of tls.listen, tls.certificate and tls.key"),
    };
    let current = Mutex::new((times(&paths), load(&paths)?));
    let builder = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()?;
    let mut config = builder.with_no_client_auth().with_cert_resolver(Arc::new(Renewed { paths, current }));
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    let listener = bind(&address).await?;
    tracing::info!("TLS is on {address}");
    Ok(Some((listener, config.into())))
}
