//! Canonicalises a request's head: from what the guest sent to what the grant is asked.

use crate::destination::{Destination, Use};
use coppice_policy::{Denial, Host};
use hyper::{
    Method, Request, Version,
    header::{CONTENT_LENGTH, HOST, HeaderValue, TRANSFER_ENCODING},
    http::uri::Authority,
};

/// Frameworks and their proxies obey these in place of the method or path.
const OVERRIDES: [&str; 5] =
    ["x-http-method-override", "x-http-method", "x-method-override", "x-original-url", "x-rewrite-url"];

/// `tls` is the TLS server name. Also returns the host that the request names, which it now has in a
/// `Host` header or its target.
pub fn read<B>(
    request: &mut Request<B>,
    destination: &Destination,
    tls: Option<&Host>,
    upgrade: bool,
) -> Result<(Use, Host), Denial> {
    if request.version() == Version::HTTP_10 && request.uri().host().is_none() {
        let own = HeaderValue::from_str(&destination.host.with_port(destination.port));
        request.headers_mut().entry(HOST).or_insert(own.map_err(|_| Denial::Malformed)?);
    }
    let headers = request.headers();
    let mut hosts = headers.get_all(HOST).iter().map(|host| Authority::try_from(host.as_bytes()));
    let header = hosts.next().transpose().map_err(|_| Denial::Malformed)?;
    let is_smuggling = headers.contains_key(CONTENT_LENGTH) && headers.contains_key(TRANSFER_ENCODING);
    if hosts.next().is_some() || is_smuggling || request.method() == Method::CONNECT {
        return Err(Denial::Malformed);
    }
    let mut named = tls.filter(|name| matches!(name, Host::Name(_))).cloned();
    let mut authorities = header.iter().chain(request.uri().authority()).peekable();
    authorities.peek().ok_or(Denial::Malformed)?;
    for authority in authorities {
        let host: Host = authority.host().parse().map_err(|_| Denial::Malformed)?;
        // Anything else after the host, or before it, could be read as another host.
        let port = match authority.as_str().strip_prefix(authority.host()).ok_or(Denial::Malformed)? {
            "" => destination.port,
            _ => authority.port_u16().ok_or(Denial::Malformed)?,
        };
        if port != destination.port
            || !destination.goes_by(&host)
            || *named.get_or_insert_with(|| host.clone()) != host
        {
            return Err(Denial::HostMismatch);
        }
    }
    let named = named.ok_or(Denial::Malformed)?;
    // CGI makes underscores and dashes the same.
    let overridden = headers
        .keys()
        .map(|name| name.as_str())
        .filter(|name| name.starts_with('x'))
        .any(|name| OVERRIDES.contains(&name.replace('_', "-").as_str()));
    let (method, uri) = (request.method().clone(), request.uri().clone());
    Ok((Use::Request { named: named.clone(), method, uri, upgrade, overridden }, named))
}
