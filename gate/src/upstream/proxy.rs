//! A company's HTTP proxy, through which the gate itself goes.

use super::Stream;
use crate::{SetupError, http::whole, secret::Echoes};
use base64::{Engine, prelude::BASE64_STANDARD};
use coppice_policy::{Host, HostPattern};
use hyper::{
    Request, Uri,
    client::conn::http1,
    header::{HOST, HeaderValue, PROXY_AUTHORIZATION},
};
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use std::{io, net::SocketAddr, sync::Arc};
use tokio_util::task::AbortOnDropHandle;

pub struct Proxy {
    pub host: Host,
    pub port: u16,
    pub(super) tls: bool,
    pub(crate) login: Option<Login>,
    /// It is given names. Otherwise it gets only the addresses that the gate has checked.
    pub(super) resolves: bool,
    bypass: Vec<HostPattern>,
}

#[derive(Clone)]
pub(crate) struct Login {
    pub header: HeaderValue,
    pub echoes: Arc<Echoes>,
}

impl Proxy {
    pub fn new(url: &str, bypass: Vec<HostPattern>, resolves: bool) -> Result<Proxy, SetupError> {
        let url: Uri = url.trim().parse().map_err(|_| SetupError::Proxy)?;
        let (Some(scheme @ ("http" | "https")), Some(authority), "/") =
            (url.scheme_str(), url.authority(), url.path())
        else {
            return Err(SetupError::Proxy);
        };
        let login = authority.as_str().rsplit_once('@').and_then(|(login, _)| {
            let login = BASE64_STANDARD.encode(percent_decode_str(login).collect::<Vec<_>>());
            let header = HeaderValue::from_str(&format!("Basic {login}")).ok()?;
            Some(Login { header, echoes: Echoes::of(&[&login], []).into() })
        });
        let (host, tls) = (authority.host().parse().map_err(|_| SetupError::Proxy)?, scheme == "https");
        let port = authority.port_u16().ok_or(SetupError::Proxy)?;
        Ok(Proxy { host, port, tls, login, resolves, bypass })
    }

    /// A range in the bypass list also catches the names that resolve into it.
    pub(super) fn carries(&self, host: &Host, addresses: &[SocketAddr]) -> bool {
        !self.bypass.iter().any(|pattern| {
            pattern.matches(host) || addresses.iter().any(|it| pattern.matches(&Host::Address(it.ip())))
        })
    }

    pub(super) async fn tunnel(&self, stream: Stream, target: String) -> io::Result<Stream> {
        let mut request =
            Request::connect(&target).header(HOST, &target).body(whole("")).map_err(io::Error::other)?;
        request.headers_mut().extend(self.login.clone().map(|login| (PROXY_AUTHORIZATION, login.header)));
        let (mut sender, connection) =
            http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        let _carrying = AbortOnDropHandle::new(tokio::spawn(connection.with_upgrades()));
        let response = sender.send_request(request).await.map_err(io::Error::other)?;
        if !response.status().is_success() {
            return Err(io::Error::other(format!("the proxy answered {}", response.status())));
        }
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await.map_err(io::Error::other)?)))
    }
}
