//! What changes in a message as it goes from one HTTP connection to the next. Ingress uses it too.

use hyper::{
    HeaderMap, Request, Response, StatusCode, Uri, Version,
    header::{CONNECTION, COOKIE, HOST, HeaderValue, UPGRADE},
    http::{self, uri::Scheme},
};

/// Removes what is about one connection alone. With `upgrade`, the offer or acceptance of one stays.
pub fn end_hop(headers: &mut HeaderMap, upgrade: bool) {
    for name in ["keep-alive", "proxy-connection", "http2-settings"] {
        headers.remove(name);
    }
    if upgrade {
        headers.insert(CONNECTION, HeaderValue::from_static("Upgrade"));
    } else {
        headers.remove(CONNECTION);
        headers.remove(UPGRADE);
    }
}

/// The protocol that the request asks to go on in. HTTP/2 is left out, since clients offer it unasked.
pub fn offered_upgrade<B>(request: &Request<B>) -> Option<&str> {
    let mut offers = request.headers().get_all(UPGRADE).iter();
    let offer = offers.next()?.to_str().ok()?;
    let is_plain = offers.next().is_none() && !offer.to_ascii_lowercase().contains("h2");
    (is_plain && request.version() == Version::HTTP_11).then_some(offer)
}

/// Leaves the request with a `Host` header, and a path for its target.
pub fn as_http1<B>(request: &mut Request<B>) {
    if let Some(authority) = request.uri().authority() {
        if let Ok(host) = HeaderValue::from_str(authority.as_str()) {
            request.headers_mut().entry(HOST).or_insert(host);
        }
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    }
    if std::mem::replace(request.version_mut(), Version::HTTP_11) == Version::HTTP_2 {
        // HTTP/2 clients may send each cookie in a header of its own.
        let cookies: Vec<_> = request.headers().get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if let (2.., Ok(joined)) = (cookies.len(), HeaderValue::from_bytes(&cookies.join(&b"; "[..]))) {
            request.headers_mut().insert(COOKIE, joined);
        }
    }
}

/// Gives a request from [`as_http1`] a whole URL for its target, as proxies want.
pub fn as_absolute<B>(request: &mut Request<B>, tls: bool) -> http::Result<()> {
    let host = request.headers().get(HOST).map(HeaderValue::as_bytes).unwrap_or_default();
    let uri = Uri::builder().scheme(if tls { Scheme::HTTPS } else { Scheme::HTTP }).authority(host);
    let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
    *request.uri_mut() = uri.path_and_query(path).build()?;
    Ok(())
}

/// Takes a request from [`as_http1`].
pub fn as_http2<B>(request: &mut Request<B>, tls: bool) -> http::Result<()> {
    as_absolute(request, tls)?;
    request.headers_mut().remove(HOST);
    *request.version_mut() = Version::HTTP_2;
    Ok(())
}

/// Readies a reply for the client's connection. Returns whether it accepts an upgrade.
pub fn pass_back<B>(response: &mut Response<B>) -> bool {
    let switches = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    end_hop(response.headers_mut(), switches);
    *response.version_mut() = Version::HTTP_11;
    switches
}
