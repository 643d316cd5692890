//! The fleet's certificate authority: join tokens, and the certificates of nodes and replicas.

use super::{Fleet, Nodes, reports::removed};
use crate::{
    Result, SECOND, Service, now, rfc3339,
    service::{Caller, authority, check, keys::random_hex, sha256},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use coppice_proto::{
    Code, Fault, Id, api,
    node::{Certificate, JoinRequest},
    tls::{self, Credentials},
};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData,
};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use std::time::{Duration, SystemTime};

const NAME: &str = "fleet";
const DEFAULT_TOKEN_SECONDS: u64 = 3600;
/// For machines whose clock lags.
const BACKDATING: Duration = Duration::from_secs(3600);
const AUTHORITY_LIFETIME: Duration = Duration::from_secs(30 * 365 * 86_400);
const POINT_BYTES: usize = 65;

struct Point<'a>(&'a [u8]);

impl PublicKeyData for Point<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

fn failed(error: impl std::fmt::Display) -> Fault {
    Code::Internal.because(format!("the fleet's authority: {error}"))
}

fn parameters(names: Vec<String>, common_name: &str, lifetime: Duration) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(names).map_err(failed)?;
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters.not_before = (SystemTime::now() - BACKDATING).into();
    parameters.not_after = (SystemTime::now() + lifetime).into();
    Ok(parameters)
}

fn own_parameters() -> Result<CertificateParams> {
    let mut parameters = parameters(Vec::new(), "Coppice fleet authority", AUTHORITY_LIFETIME)?;
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    Ok(parameters)
}

impl Service {
    pub(in crate::service) fn fleet(&self) -> Result<&Fleet> {
        match &self.nodes {
            Nodes::Fleet(fleet) => Ok(fleet),
            Nodes::Local { .. } => {
                Err(Code::Unsupported.because("`coppice up` has one node; a cluster runs `coppice server`"))
            }
        }
    }

    /// Its key and its certificate. It is made the first time.
    async fn fleet_authority(&self) -> Result<(KeyPair, Vec<u8>)> {
        let generate = || {
            let key = tls::new_key();
            Ok(key.serialize_pem() + &own_parameters()?.self_signed(&key).map_err(failed)?.pem())
        };
        let pem = authority::load_or_make(&self.catalog, &self.vault, NAME, generate).await?.pem;
        Ok((
            KeyPair::from_pem(&pem).map_err(failed)?,
            CertificateDer::from_pem_slice(pem.as_bytes()).map_err(failed)?.to_vec(),
        ))
    }

    async fn sign(&self, name: &str, public_key: &[u8]) -> Result<Certificate> {
        let (lifetime, (key, _)) = (self.fleet()?.certificate_lifetime, self.fleet_authority().await?);
        let mut parameters = parameters(vec![name.into()], name, lifetime)?;
        parameters.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let signed =
            parameters.signed_by(&Point(public_key), &Issuer::new(own_parameters()?, key)).map_err(failed)?;
        let (now, lifetime) = ((now() / SECOND) as u64, lifetime.as_secs());
        Ok(Certificate {
            node: String::new(),
            der: signed.der().to_vec().into(),
            renew_at: now + lifetime / 2,
            expires_at: now + lifetime,
        })
    }

    /// Gives this replica a new key and certificate.
    pub(in crate::service) async fn renew_own_certificate(&self) -> Result<()> {
        let (key, fresh) = (tls::new_key(), Credentials::new(&self.fleet_authority().await?.1)?);
        let certificate = self.sign(tls::CONTROL_NAME, key.public_key_raw()).await?;
        self.credentials.get_or_init(|| fresh).install(certificate.der.into(), &key)
    }

    pub(crate) async fn join(&self, request: JoinRequest) -> Result<Certificate> {
        check::name(Some(&request.name))?;
        check::within("the length of the public key", request.public_key.len(), POINT_BYTES..=POINT_BYTES)?;
        let (token, key) = (sha256(request.secret.as_bytes()), sha256(&request.public_key));
        let node =
            self.catalog.join(&token, &key, &Id::random("nd"), &request.name).await?.ok_or_else(|| {
                Code::Unauthenticated.because(
                    "the join token has been used or has expired; `coppice nodes token` makes another",
                )
            })?;
        tracing::info!("node {} has joined as {node}", request.name);
        self.certify(&node, &request.public_key).await
    }

    pub(crate) async fn certify(&self, node: &str, public_key: &[u8]) -> Result<Certificate> {
        check::within("the length of the public key", public_key.len(), POINT_BYTES..=POINT_BYTES)?;
        self.catalog.find_node(node).await?.ok_or_else(|| removed(node))?;
        Ok(Certificate { node: node.into(), ..self.sign(&tls::node_name(node), public_key).await? })
    }
}

impl Caller {
    /// The token carries the authority's certificate, so that a node knows whom it is joining.
    pub async fn create_join_token(self, request: api::CreateJoinTokenRequest) -> Result<api::JoinToken> {
        self.need_operator()?;
        self.service.fleet()?;
        let expires_at = now() + check::ttl(request.ttl_seconds.unwrap_or(DEFAULT_TOKEN_SECONDS))?;
        let (secret, (_, authority)) = (random_hex(), self.service.fleet_authority().await?);
        self.service.catalog.insert_join_token(&sha256(secret.as_bytes()), expires_at).await?;
        Ok(api::JoinToken {
            token: format!("cpn_{secret}.{}", BASE64_URL_SAFE_NO_PAD.encode(authority)),
            expires_at: rfc3339(expires_at),
        })
    }
}
