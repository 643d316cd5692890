//! The ingress face: HTTP to a sandbox's port, by host name or by header. It takes out only what is
//! Coppice's own, so `Authorization` and the rest are the application's.

mod relay;

pub use relay::relay;

use super::{e2b, observe::observe, rest::Failure};
use crate::{Result, Service, service::TOKEN_NAME};
use axum::{
    Router,
    extract::Request,
    response::{IntoResponse, Response},
};
use coppice_proto::{Code, Fault};
use hyper::{
    HeaderMap, Method, StatusCode, Uri,
    header::{self, HeaderValue},
    http::uri::Authority,
};
use std::sync::Arc;
use tower::ServiceExt;

const SANDBOX: &str = "coppice-sandbox";
const PORT: &str = "coppice-port";
const KEY: &str = "coppice-key";

/// Hands `api` the requests that are for no sandbox.
pub fn before(api: Router, service: Arc<Service>) -> Router {
    Router::new()
        .fallback(move |request| service.requests.clone().track_future(dispatch(api, service, request)))
}

async fn dispatch(api: Router, service: Arc<Service>, request: Request) -> Response {
    let named = authority(&request).and_then(|it| service.ingress_at(it.host()));
    if let Some(address) = e2b::Address::of(&request, named.clone()) {
        return observe("e2b sandbox".into(), request, |request| address.answer(service, request)).await;
    }
    let has_header = [SANDBOX, PORT].iter().any(|name| request.headers().contains_key(*name));
    if named.is_none() && !has_header {
        return api.oneshot(request).await.into_response();
    }
    let answer = |request| async move {
        let answer = match named {
            Some((sandbox, port)) => by_name(&service, &sandbox, port, request).await,
            None => by_header(&service, request).await,
        };
        answer.unwrap_or_else(refused)
    };
    observe("ingress".into(), request, answer).await
}

pub fn authority(request: &Request) -> Option<Authority> {
    request
        .uri()
        .authority()
        .cloned()
        .or_else(|| request.headers().get(header::HOST)?.as_bytes().try_into().ok())
}

pub fn take(headers: &mut HeaderMap, name: &str) -> Option<String> {
    Some(headers.remove(name)?.to_str().ok()?.into())
}

/// Here the reply comes from the API's own origin, so no browser may get it, nor any cache reuse it.
pub fn refuse_browsers(request: &Request) -> Result<()> {
    if ["sec-fetch-dest", "sec-fetch-site", "origin"].iter().any(|name| request.headers().contains_key(*name))
    {
        return Err(Code::PermissionDenied
            .because("a browser reaches a sandbox only by the URL that `coppice expose` prints"));
    }
    Ok(())
}

async fn by_header(service: &Arc<Service>, mut request: Request) -> Result<Response> {
    refuse_browsers(&request)?;
    let [sandbox, port, key] = [SANDBOX, PORT, KEY].map(|name| take(request.headers_mut(), name));
    let (sandbox, port) = sandbox.zip(port.and_then(|port| port.parse().ok())).ok_or_else(|| {
        Code::InvalidArgument.because("send both `Coppice-Sandbox: ID` and `Coppice-Port: NUMBER`")
    })?;
    let mut response = relay(service.admit(&sandbox, port, key.as_deref(), &[]).await?, request).await?;
    response
        .headers_mut()
        .append(header::VARY, HeaderValue::from_static("Coppice-Sandbox, Coppice-Port, Coppice-Key"));
    Ok(response)
}

async fn by_name(service: &Arc<Service>, sandbox: &str, port: u32, mut request: Request) -> Result<Response> {
    let (in_query, mut tokens) =
        (take_from_query(request.uri_mut()), take_from_cookies(request.headers_mut()));
    if is_from_another_site(&request) {
        tokens.clear();
    }
    tokens.splice(..0, in_query.clone());
    tokens.extend(take(request.headers_mut(), e2b::TRAFFIC_TOKEN));
    let key = take(request.headers_mut(), KEY);
    let visitor = service.admit(sandbox, port, key.as_deref(), &tokens).await?;

    let wants_page = request.method() == Method::GET
        && request
            .headers()
            .get(header::ACCEPT)
            .is_some_and(|accept| accept.as_bytes().starts_with(b"text/html"));
    match in_query.filter(|_| wants_page) {
        // The token leaves the address bar, where the page's scripts could read it.
        Some(token) => {
            let path =
                request.uri().path_and_query().map_or("/", |it| it.as_str()).trim_start_matches(['/', '\\']);
            let cookie = format!("{TOKEN_NAME}={token}; Path=/; HttpOnly; SameSite=Lax");
            Ok((
                StatusCode::SEE_OTHER,
                [(header::LOCATION, format!("/{path}")), (header::SET_COOKIE, cookie)],
            )
                .into_response())
        }
        None => relay(visitor, request).await,
    }
}

/// Browsers count all sandboxes as one site, and would send this one's cookie on another's behalf.
fn is_from_another_site(request: &Request) -> bool {
    let text = |name| request.headers().get(name).map(HeaderValue::as_bytes);
    match (text("sec-fetch-site"), text("origin")) {
        (Some(b"same-origin" | b"none"), _) | (None, None) => false,
        (Some(_), _) => request.method() != Method::GET || text("sec-fetch-dest") != Some(b"document"),
        (None, Some(origin)) => {
            !Uri::try_from(origin).is_ok_and(|it| it.authority() == authority(request).as_ref())
        }
    }
}

/// Splits the tokens from a list of `NAME=VALUE`. Another sandbox's page can add a cookie of that name.
fn split_tokens(list: &str, separator: &str) -> (Vec<String>, String) {
    let value_of =
        |pair: &str| Some(pair.trim_start().strip_prefix(TOKEN_NAME)?.strip_prefix('=')?.to_owned());
    let rest: Vec<_> = list.split(separator).filter(|pair| value_of(pair).is_none()).collect();
    (list.split(separator).filter_map(value_of).collect(), rest.join(separator).trim_start().into())
}

fn take_from_query(uri: &mut Uri) -> Option<String> {
    let (mut tokens, rest) = split_tokens(uri.query()?, "&");
    let (token, mut parts) = (tokens.pop()?, uri.clone().into_parts());
    parts.path_and_query =
        format!("{}{}{rest}", uri.path(), if rest.is_empty() { "" } else { "?" }).parse().ok();
    *uri = Uri::from_parts(parts).ok()?;
    // It may become a cookie.
    Some(token).filter(|token| token.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'.'))
}

fn take_from_cookies(headers: &mut HeaderMap) -> Vec<String> {
    let cookies: Vec<_> =
        headers.get_all(header::COOKIE).iter().map(|it| String::from_utf8_lossy(it.as_bytes())).collect();
    let (tokens, rest) = split_tokens(&cookies.join("; "), ";");
    if !tokens.is_empty() {
        headers.remove(header::COOKIE);
        headers.extend(
            HeaderValue::try_from(rest)
                .ok()
                .filter(|rest| !rest.is_empty())
                .map(|rest| (header::COOKIE, rest)),
        );
    }
    tokens
}

/// To an HTTP client, a server that is not there is a bad gateway. A 401 would ask for `Authorization`.
fn refused(fault: Fault) -> Response {
    let mut response = Failure(fault).into_response();
    response.headers_mut().remove(header::WWW_AUTHENTICATE);
    *response.status_mut() = match response.status() {
        StatusCode::CONFLICT => StatusCode::BAD_GATEWAY,
        StatusCode::UNAUTHORIZED => StatusCode::FORBIDDEN,
        status => status,
    };
    response
}
