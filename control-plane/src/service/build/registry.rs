//! One repository of an OCI registry: logging in, and fetching what its digests name.

use super::{
    download::{Pass, patiently},
    job::{Work, refusal},
};
use crate::{
    Result,
    service::{blobs::unwritable, check},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use coppice_gate::Body;
use coppice_images::{
    Digest, MAX_BLOB, Part, Reference,
    oci::{self, Descriptor, Manifest},
};
use coppice_policy::{Host, HostPattern, Scheme};
use coppice_proto::Code;
use hyper::{Response, StatusCode, header::WWW_AUTHENTICATE};
use parking_lot::Mutex;
use url::Url;

const MAX_TOKEN_REPLY: u64 = 64 << 10;

/// The build's own, or a team's `basic` secret that lists the registry.
struct Login {
    pass: Pass,
    hosts: Vec<HostPattern>,
    allow_plaintext: bool,
}

impl Login {
    fn may_go_to(&self, url: &Url) -> bool {
        host_of(url).is_some_and(|host| self.hosts.iter().any(|it| it.matches(&host)))
            && (url.scheme() == "https" || self.allow_plaintext)
    }
}

pub(super) struct Registry<'a> {
    work: &'a Work<'a>,
    reference: &'a Reference,
    /// That of the repository.
    url: Url,
    pass: Mutex<Option<Pass>>,
}

fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

fn host_of(url: &Url) -> Option<Host> {
    url.host_str()?.parse().ok()
}

/// One parameter of a challenge.
fn parameter<'a>(challenge: &'a str, name: &str) -> Option<&'a str> {
    let value = &challenge[challenge.to_ascii_lowercase().find(&format!("{name}="))? + name.len() + 1..];
    value.strip_prefix('"').map_or_else(|| value.split(',').next(), |quoted| quoted.split('"').next())
}

fn is_refusal(response: &Response<Body>) -> bool {
    matches!(response.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
}

impl<'a> Registry<'a> {
    pub async fn open(work: &'a Work<'a>, reference: &'a Reference) -> Result<Registry<'a>> {
        let at = |scheme| {
            Url::parse(&format!("{scheme}://{}/v2/{}/", reference.server(), reference.repository))
                .map_err(check::invalid)
        };
        let mut url = at(if reference.plain { "http" } else { "https" })?;
        // As in Docker, a registry on loopback need not have TLS.
        let is_local = host_of(&url).is_some_and(|host| match host {
            Host::Name(name) => name == "localhost",
            Host::Address(address) => address.is_loopback(),
        });
        if is_local && work.get(&url.join("/v2/").map_err(check::invalid)?, "*/*", None).await.is_err() {
            url = at("http")?;
        }
        Ok(Registry { work, reference, url, pass: Mutex::default() })
    }

    /// Returns the image's configuration and its layers.
    pub async fn manifest(&self) -> Result<(Vec<u8>, Vec<Descriptor>)> {
        let mut wanted = self.reference.digest.clone();
        for _ in 0..oci::MAX_NESTING {
            let path = format!(
                "manifests/{}",
                wanted.as_ref().map_or_else(|| self.reference.tag.clone(), Digest::to_string)
            );
            let manifest =
                self.fetch(&path, wanted.as_ref(), oci::MAX_DOCUMENT as u64, "its manifest").await?;
            match Manifest::parse(&manifest.document().map_err(unwritable)?).map_err(refusal)? {
                Manifest::Index(chosen) => wanted = Some(chosen.digest),
                Manifest::Image { config, layers } => {
                    if config.size > oci::MAX_DOCUMENT as u64
                        || layers.iter().map(|layer| layer.size).fold(0, u64::saturating_add) > MAX_BLOB
                    {
                        let limits = format!(
                            "{} MiB or its layers over {} GiB",
                            oci::MAX_DOCUMENT >> 20,
                            MAX_BLOB >> 30
                        );
                        return Err(Code::TooLarge.because(format!("its configuration is over {limits}")));
                    }
                    return Ok((self.blob(&config).await?.document().map_err(unwritable)?, layers));
                }
            }
        }
        Err(Code::InvalidImage.because("its indexes are nested too deeply"))
    }

    pub async fn blob(&self, blob: &Descriptor) -> Result<Part> {
        let what = format!("{:.12}, which has {} MiB", blob.digest.hex(), blob.size >> 20);
        self.fetch(&format!("blobs/{}", blob.digest), Some(&blob.digest), blob.size, &what).await.map_err(
            |fault| match fault.code {
                Code::TooLarge => Code::InvalidImage.because(format!(
                    "{} is longer than the {} bytes that its manifest gives",
                    blob.digest, blob.size
                )),
                _ => fault,
            },
        )
    }

    async fn fetch(&self, path: &str, wanted: Option<&Digest>, limit: u64, what: &str) -> Result<Part> {
        let url = &self.url.join(path).map_err(check::invalid)?;
        let (found, part) =
            patiently(|| async move { self.work.save(self.get(url).await?, limit, what).await }).await?;
        match wanted.filter(|wanted| **wanted != found) {
            Some(wanted) => Err(Code::InvalidImage
                .because(format!("what the registry sent for {wanted} has the digest {found}"))),
            None => Ok(part),
        }
    }

    /// When it is challenged, it tries each login and then none. A token that has expired is renewed that way too.
    async fn get(&self, url: &Url) -> Result<Response<Body>> {
        let known = self.pass.lock().clone();
        let response = self.work.get(url, oci::MANIFEST_TYPES, known.as_ref()).await?;
        if response.status() == StatusCode::NOT_FOUND {
            return Err(Code::ImageNotFound.because(format!(
                "the registry has no {:.200} in that repository",
                url.path().rsplit('/').next().unwrap_or_default()
            )));
        }
        if !is_refusal(&response) {
            return Ok(response);
        }
        let challenge = response
            .headers()
            .get(WWW_AUTHENTICATE)
            .and_then(|it| it.to_str().ok())
            .unwrap_or_default()
            .to_owned();
        let realm = Some(&challenge)
            .filter(|it| it.to_ascii_lowercase().starts_with("bearer"))
            .and_then(|it| self.token_url(it));
        let mut passes: Vec<_> = Vec::new();
        for login in self.logins().await? {
            // Both must be listed, or one registry could ask for a token that is good at another.
            passes.extend(
                [&self.url]
                    .into_iter()
                    .chain(&realm)
                    .all(|url| login.may_go_to(url))
                    .then_some(Some(login.pass)),
            );
        }
        let tried = passes.len();
        for pass in passes.into_iter().chain([None]) {
            let pass = match &realm {
                Some(realm) => self.token(realm, pass).await?,
                None => pass,
            };
            let Some(pass) = pass else { continue };
            let response = self.work.get(url, oci::MANIFEST_TYPES, Some(&pass)).await?;
            if !is_refusal(&response) {
                *self.pass.lock() = Some(pass);
                return Ok(response);
            }
        }
        let mut hosts: Vec<_> = [&self.url]
            .into_iter()
            .chain(&realm)
            .filter_map(Url::host_str)
            .map(|host| format!("--host {host:.200}"))
            .collect();
        hosts.dedup();
        let plaintext = if self.url.scheme() == "http" { " --allow-plaintext" } else { "" };
        Err(Code::ImageNotFound.because(match tried {
            0 => format!(
                "it does not exist, or needs a login: coppice secret set NAME {} --as basic:USER{plaintext}",
                hosts.join(" ")
            ),
            _ => "it does not exist, or the registry refuses each secret that lists it".into(),
        }))
    }

    fn token_url(&self, challenge: &str) -> Option<Url> {
        let mut url = Url::parse(parameter(challenge, "realm")?)
            .ok()
            .filter(|it| it.scheme() == "https" || self.url.scheme() == "http")?;
        let scope = format!("repository:{}:pull", self.reference.repository);
        url.query_pairs_mut()
            .extend_pairs(parameter(challenge, "service").map(|it| ("service", it)))
            .append_pair("scope", &scope);
        Some(url)
    }

    async fn token(&self, realm: &Url, login: Option<Pass>) -> Result<Option<Pass>> {
        let response = self.work.get(realm, "application/json", login.as_ref()).await?;
        if is_refusal(&response) {
            return Ok(None);
        }
        let reply =
            self.work.save(response, MAX_TOKEN_REPLY, "a token").await?.1.document().map_err(unwritable)?;
        let reply: serde_json::Value = serde_json::from_slice(&reply).unwrap_or_default();
        let token = ["token", "access_token"]
            .iter()
            .find_map(|field| reply[field].as_str().filter(|it| !it.is_empty()));
        Ok(token
            .map(|token| Pass { header: format!("Bearer {token}"), secret: login.and_then(|it| it.secret) }))
    }

    async fn logins(&self) -> Result<Vec<Login>> {
        let (service, team, mut logins) = (&self.work.caller.service, &self.work.build.team, Vec::new());
        // As in Docker, it goes wherever the registry has its tokens made.
        if let Some(own) = self.work.request.recipe.as_ref().and_then(|recipe| recipe.login.as_ref()) {
            let pass = Pass { header: basic(&own.user, &own.password), secret: None };
            logins.push(Login {
                pass,
                hosts: vec![HostPattern::Public],
                allow_plaintext: self.url.scheme() == "http",
            });
        }
        for row in service.catalog.list_secrets(team, "", i64::MAX).await? {
            let hosts: Vec<HostPattern> = row.hosts.split(' ').flat_map(str::parse).collect();
            if let Ok(Scheme::Basic { user }) = row.scheme.parse()
                && host_of(&self.url).is_some_and(|host| hosts.iter().any(|it| it.matches(&host)))
            {
                let value = service.open_secret(team, &row.name).await?.1.value;
                let pass =
                    Pass { header: basic(&user, &value), secret: Some((row.name, row.version as u64)) };
                logins.push(Login { pass, hosts, allow_plaintext: row.allow_plaintext == 1 });
            }
        }
        Ok(logins)
    }
}
