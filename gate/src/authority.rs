//! The certificate authority that guests trust, and the certificates that it signs for the gate.

use crate::SetupError;
use coppice_policy::Host;
use lru::LruCache;
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use std::{
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

const DAY: Duration = Duration::from_secs(86_400);
const CACHED_HOSTS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
    leaves: Mutex<LruCache<Host, (Instant, Arc<ServerConfig>)>>,
}

/// Valid from yesterday, for clients whose clock lags.
fn parameters(names: Vec<String>, common_name: &str, days: u32) -> Result<CertificateParams, rcgen::Error> {
    let mut parameters = CertificateParams::new(names)?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters.not_before = (SystemTime::now() - DAY).into();
    parameters.not_after = (SystemTime::now() + DAY * days).into();
    Ok(parameters)
}

fn own_parameters() -> Result<CertificateParams, rcgen::Error> {
    let mut parameters = parameters(Vec::new(), "Coppice gate authority", 20 * 365)?;
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(parameters)
}

impl Authority {
    /// A new authority as PEM: its key, then its certificate.
    pub fn generate() -> Result<String, SetupError> {
        let key = KeyPair::generate()?;
        Ok(key.serialize_pem() + &own_parameters()?.self_signed(&key)?.pem())
    }

    pub fn from_pem(pem: &str) -> Result<Authority, SetupError> {
        let start = pem.find("-----BEGIN CERTIFICATE").ok_or(rcgen::Error::CouldNotParseCertificate)?;
        let (key, certificate) = pem.split_at(start);
        let issuer = Issuer::new(own_parameters()?, KeyPair::from_pem(key)?);
        Ok(Authority { certificate: certificate.into(), issuer, leaves: LruCache::new(CACHED_HOSTS).into() })
    }

    /// The certificate alone, as PEM.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// Settings for a TLS server that answers as `host`.
    pub fn server_for(&self, host: &Host) -> Result<Arc<ServerConfig>, SetupError> {
        if let Some((_, config)) = self.leaves.lock().get(host).filter(|(made, _)| made.elapsed() < DAY) {
            return Ok(config.clone());
        }
        // Strict verifiers, Python 3.13's among them, want the key usages and identifiers.
        let mut parameters = parameters(vec![host.to_string()], "Coppice gate", 30)?;
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        parameters.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let chain = vec![parameters.signed_by(&key, &self.issuer)?.into()];
        let mut config =
            ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        let config = Arc::new(config);
        self.leaves.lock().put(host.clone(), (Instant::now(), config.clone()));
        Ok(config)
    }
}
