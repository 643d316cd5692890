//! Connections into a sandbox's ports, and who may make them.

use super::{
    Caller, Service, Token, check,
    guest::{ByteStream, Target, unexpected},
    json::from_json,
};
use crate::service::access::Role;
use crate::{Result, SECOND, catalog::SandboxRow, now};
use coppice_proto::{
    Code, api,
    guest::{reply::Kind, request::Call},
};
use futures_util::{StreamExt, TryStreamExt};
use std::sync::Arc;

/// Of the query parameter and the cookie that carry a port's token.
pub const TOKEN_NAME: &str = "coppice_token";
const DEFAULT_TOKEN_SECONDS: u64 = 86_400;

/// Someone who may reach one port.
pub struct Visitor {
    service: Arc<Service>,
    row: SandboxRow,
    port: u16,
}

fn traffic(row: &SandboxRow) -> api::Traffic {
    from_json(&row.spec.traffic)
}

fn is_public(row: &SandboxRow, port: u16) -> bool {
    traffic(row).public || row.public_ports().contains(&port.into())
}

fn check_port(port: u32) -> Result<u16> {
    Ok(check::within("the port", port, 1..=65_535)? as u16)
}

/// What a token's signature covers.
fn token_text(sandbox: &str, port: u16, until: &str) -> String {
    format!("ingress {sandbox} {port} {until}")
}

impl Caller {
    pub async fn expose(self, request: api::ExposeRequest) -> Result<api::Exposure> {
        self.need(Role::Member)?;
        let (row, service) = (self.sandbox(&request.sandbox).await?, &self.service);
        self.need_control(row.spec.name.as_deref(), &row.spec.grant_json)?;
        let (port, ttl) =
            (check_port(request.port)?, check::ttl(request.ttl_seconds.unwrap_or(DEFAULT_TOKEN_SECONDS))?);
        if request.public == Some(false) && traffic(&row).public {
            return Err(check::invalid("this sandbox was created with every port public"));
        }
        if let Some(public) = request.public {
            service.catalog.set_public(&row.spec.id, port, public).await?;
        }
        let public = request.public.unwrap_or(is_public(&row, port));
        let scheme = if service.domain_has_tls { "https" } else { "http" };
        let until = ((now() + ttl) / SECOND + 1).to_string();
        let token = (!public)
            .then(|| format!("{until}.{}", service.vault.sign(&token_text(&row.spec.id, port, &until))));
        let query = token.as_ref().map(|token| format!("?{TOKEN_NAME}={token}")).unwrap_or_default();
        Ok(api::Exposure {
            url: format!("{scheme}://{port}-{}.{}/{query}", row.spec.id, service.domain),
            public,
            token,
        })
    }

    /// An empty piece of the answer ends the sandbox's side.
    pub async fn forward(self, sandbox: &str, port: u32, input: ByteStream) -> Result<ByteStream> {
        let row = self.started_sandbox(sandbox).await?;
        Visitor { service: self.service, row, port: check_port(port)? }.connect(input).await
    }
}

impl Service {
    /// An id has 80 random bits, so whoever has one was given it.
    pub(crate) async fn has_sandbox(&self, id: &str) -> Result<bool> {
        Ok(check::is_id(id) && self.catalog.sandbox_of_any_team(id).await?.is_some())
    }

    /// The sandbox and port in `PORT-ID.DOMAIN`.
    pub(crate) fn ingress_at(&self, host: &str) -> Option<(String, u32)> {
        let host = host.trim_end_matches('.').to_ascii_lowercase();
        let (label, domain) = host.split_once('.')?;
        let (port, sandbox) =
            label.split_once('-').filter(|_| Some(domain) == self.domain.split(':').next())?;
        Some((sandbox.into(), port.parse().ok()?))
    }

    /// `key` is an API key or one more token, and a token is the port's or the sandbox's. Without the right one, a private port looks like that of no sandbox.
    pub(crate) async fn admit(
        self: &Arc<Self>,
        sandbox: &str,
        port: u32,
        key: Option<&str>,
        tokens: &[String],
    ) -> Result<Visitor> {
        let port = check_port(port)?;
        if let Some(key) = key.filter(|key| !key.contains('.')) {
            let caller =
                self.authenticate(Some(format!("Bearer {key}").as_bytes()), &Default::default()).await?;
            return Ok(Visitor { service: self.clone(), row: caller.started_sandbox(sandbox).await?, port });
        }
        if !check::is_id(sandbox) {
            return Err(check::invalid(
                "without an API key, name the sandbox by its id; `coppice expose` prints the URL",
            ));
        }
        let is_offered = key.is_some() || !tokens.is_empty();
        let opens_all = tokens.iter().any(|token| self.is_token(Token::Traffic, sandbox, token));
        let mut tokens =
            key.into_iter().chain(tokens.iter().map(String::as_str)).filter_map(|it| it.split_once('.'));
        let has_token = opens_all
            || tokens.any(|(until, signature)| {
                until.parse().is_ok_and(|until: i64| now() / SECOND < until)
                    && self.vault.has_signed(&token_text(sandbox, port, until), signature)
            });
        match self.catalog.sandbox_of_any_team(sandbox).await? {
            Some(row) if has_token || is_public(&row, port) => Ok(Visitor { service: self.clone(), row, port }),
            None if has_token => Err(Code::SandboxNotFound.because(format!("sandbox {sandbox} was not found"))),
            _ if is_offered => Err(Code::Unauthenticated.because("the token has expired, or is not this port's; `coppice expose` prints a new one")),
            _ => Err(Code::Unauthenticated.because("this port is private; open the URL that `coppice expose` prints, or send a key as `Coppice-Key: KEY`")),
        }
    }
}

impl Visitor {
    /// What the port's server is to see as the `Host`, if not the visitor's own.
    pub(crate) fn host(&self) -> Option<String> {
        Some(traffic(&self.row).host?.replace("${PORT}", &self.port.to_string()))
    }

    pub(crate) fn has_tls(&self) -> bool {
        traffic(&self.row).tls_ports.contains(&self.port.into())
    }

    /// Returns once the sandbox has accepted. An empty piece of the answer ends its side.
    pub(crate) async fn connect(self, input: ByteStream) -> Result<ByteStream> {
        self.row.spec.check_enterable()?;
        self.service.wake(&self.row).await?;
        let target = Target::of(&self.service.catch_up_with_steps(self.row).await?);
        let replies = self.service.call(target, Call::Dial(self.port.into()), Some(input)).await?;
        let mut output =
            replies.map(|reply| if let Kind::Data(data) = reply? { Ok(data) } else { Err(unexpected()) });
        output.try_next().await?.ok_or_else(unexpected)?;
        Ok(output.boxed())
    }
}
