//! The certificate authority that guests trust, and the certificates that it signs for the gate.
//!
//! A running program has read its roots, and so has every snapshot of it. So at a rotation the old
//! authority signs the new one, and the gate sends that *bridge* with each certificate.

use crate::SetupError;
use coppice_policy::Host;
use lru::LruCache;
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, pem::PemObject},
};
use std::{
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

const DAY: Duration = Duration::from_secs(86_400);
const CACHED_HOSTS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

/// Verifiers limit the length of a chain.
const MAX_BRIDGES: usize = 4;
const BEGIN: &str = "-----BEGIN CERTIFICATE";

pub struct Authority {
    certificate: String,
    /// As PEM, newest first.
    bridges: Vec<String>,
    issuer: Issuer<'static, KeyPair>,
    leaves: Mutex<LruCache<Host, (Instant, Arc<ServerConfig>)>>,
}

/// Valid since 2000, for guests whose clock is pinned.
fn parameters(names: Vec<String>, common_name: &str, days: u32) -> Result<CertificateParams, rcgen::Error> {
    let mut parameters = CertificateParams::new(names)?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters.not_before = rcgen::date_time_ymd(2000, 1, 1);
    parameters.not_after = (SystemTime::now() + DAY * days).into();
    Ok(parameters)
}

/// Each authority has a name of its own, so that no verifier takes one for another.
fn own_parameters(key: &KeyPair) -> Result<CertificateParams, rcgen::Error> {
    let name = format!("Coppice gate authority {}", &blake3::hash(key.public_key_raw()).to_hex()[..12]);
    let mut parameters = parameters(Vec::new(), &name, 20 * 365)?;
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters.use_authority_key_identifier_extension = true;
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(parameters)
}

impl Authority {
    /// A new authority as PEM: its key, then its certificate.
    pub fn generate() -> Result<String, SetupError> {
        let key = KeyPair::generate()?;
        Ok([key.serialize_pem(), own_parameters(&key)?.self_signed(&key)?.pem()].concat())
    }

    /// A new authority that programs which trust this one accept too. Its bridges follow its certificate.
    pub fn successor(&self) -> Result<String, SetupError> {
        let pem = Authority::generate()?;
        let next = Authority::from_pem(&pem)?;
        let bridge = own_parameters(next.issuer.key())?.signed_by(next.issuer.key(), &self.issuer)?.pem();
        Ok([pem, bridge, self.bridges[..self.bridges.len().min(MAX_BRIDGES - 1)].concat()].concat())
    }

    pub fn from_pem(pem: &str) -> Result<Authority, SetupError> {
        let mut parts = pem.split(BEGIN);
        let key = KeyPair::from_pem(parts.next().unwrap_or_default())?;
        let mut certificates = parts.map(|rest| format!("{BEGIN}{rest}"));
        Ok(Authority {
            certificate: certificates.next().ok_or(rcgen::Error::CouldNotParseCertificate)?,
            bridges: certificates.collect(),
            issuer: Issuer::new(own_parameters(&key)?, key),
            leaves: LruCache::new(CACHED_HOSTS).into(),
        })
    }

    /// How many earlier authorities still lead to this one.
    pub fn bridges(&self) -> usize {
        self.bridges.len()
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
        let mut chain = vec![parameters.signed_by(&key, &self.issuer)?.into()];
        chain.extend(self.bridges.iter().flat_map(|pem| CertificateDer::from_pem_slice(pem.as_bytes())));
        let mut config =
            ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(chain, PrivatePkcs8KeyDer::from(key.serialize_der()).into())?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        let config = Arc::new(config);
        self.leaves.lock().put(host.clone(), (Instant::now(), config.clone()));
        Ok(config)
    }
}
