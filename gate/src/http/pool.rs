//! One sandbox's upstream HTTP connections. Servers tie logins to connections, so sandboxes share none.

use super::{BUFFER, Body, STREAM_WINDOW, whole, wire};
use crate::{Upstream, record::Cleared};
use coppice_policy::Host;
use hyper::{
    Request, Response,
    body::{Body as _, Incoming},
    client::conn::{TrySendError, http1, http2},
    header::{HeaderValue, PROXY_AUTHORIZATION, UPGRADE},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use std::{
    collections::VecDeque,
    error::Error,
    io,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    time::Duration,
};
use tokio::time::Instant;

const KEPT: usize = 128;
/// A connection is kept for one to two times this long after its last request.
const IDLE: Duration = Duration::from_secs(20);
/// Stalled streams must not use it up.
const CONNECTION_WINDOW: u32 = 128 * STREAM_WINDOW;

#[derive(Clone, PartialEq)]
pub(crate) struct Route {
    pub host: Host,
    pub port: u16,
    /// The name that the upstream must prove.
    pub tls: Option<Host>,
    /// Offered in TLS, and taken for granted without.
    pub http2: bool,
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    /// To a proxy, with what it wants for `Proxy-Authorization`.
    Proxied(http1::SendRequest<Body>, Option<HeaderValue>),
    Http2(http2::SendRequest<Body>),
}

struct Kept {
    route: Route,
    /// `None` through a proxy.
    address: Option<SocketAddr>,
    sender: Sender,
    used: Instant,
}

#[derive(Default)]
pub(crate) struct Pool {
    /// The latest is last. One that is still sending a reply is here too, and is not ready.
    kept: Arc<Mutex<VecDeque<Kept>>>,
    sweeper: OnceLock<()>,
}

impl Pool {
    /// Replies that are under way go on.
    pub fn clear(&self) {
        self.kept.lock().clear();
    }

    /// Takes a request from [`wire::as_http1`].
    pub async fn send(
        &self,
        upstream: &Upstream,
        cleared: &Cleared,
        route: Route,
        mut request: Request<Body>,
    ) -> io::Result<Response<Incoming>> {
        let upgrade = request.headers().contains_key(UPGRADE);
        if let Some(mut kept) = (!upgrade).then(|| self.take(&route, cleared)).flatten() {
            // A server can close an idle connection just as it is used. A request is sent again only if
            // it never left, or if it changes nothing.
            let spare =
                (request.method().is_safe() && request.body().is_end_stream()).then(|| copy(&request));
            request = match kept.send(request).await? {
                Ok(response) => return Ok(self.keep(kept, response)),
                Err(mut error) => {
                    error.take_message().or(spare).ok_or_else(|| described(error.into_error()))?
                }
            };
            wire::as_http1(&mut request);
            if matches!(kept.sender, Sender::Proxied(..)) {
                request.headers_mut().remove(PROXY_AUTHORIZATION);
            }
        }
        let mut fresh = Box::pin(connect(upstream, cleared, route, upgrade)).await?;
        if let Sender::Http2(sender) = &fresh.sender {
            self.put(Kept { route: fresh.route.clone(), sender: Sender::Http2(sender.clone()), ..fresh });
        }
        let response = fresh.send(request).await?.map_err(|error| described(error.into_error()))?;
        Ok(self.keep(fresh, response))
    }

    /// An HTTP/2 connection stays in the pool, to be shared.
    fn take(&self, route: &Route, cleared: &Cleared) -> Option<Kept> {
        let mut pool = self.kept.lock();
        let index = pool.iter().rposition(|kept| {
            let is_ready = match &kept.sender {
                Sender::Http1(sender) | Sender::Proxied(sender, _) => sender.is_ready(),
                Sender::Http2(sender) => !sender.is_closed(),
            };
            is_ready
                && kept.route == *route
                && kept.address.is_none_or(|it| cleared.permit().addresses().contains(&it))
        })?;
        let kept = &mut pool[index];
        let Sender::Http2(sender) = &kept.sender else { return pool.remove(index) };
        kept.used = Instant::now();
        Some(Kept { route: kept.route.clone(), sender: Sender::Http2(sender.clone()), ..*kept })
    }

    fn keep(&self, kept: Kept, response: Response<Incoming>) -> Response<Incoming> {
        if !matches!(kept.sender, Sender::Http2(_)) {
            self.put(Kept { used: Instant::now(), ..kept });
        }
        response
    }

    fn put(&self, kept: Kept) {
        self.sweeper.get_or_init(|| {
            let pool = Arc::downgrade(&self.kept);
            tokio::spawn(async move {
                while pool
                    .upgrade()
                    .map(|pool| pool.lock().retain(|kept| kept.used.elapsed() < IDLE))
                    .is_some()
                {
                    tokio::time::sleep(IDLE).await;
                }
            });
        });
        let mut pool = self.kept.lock();
        if pool.len() == KEPT {
            pool.pop_front();
        }
        pool.push_back(kept);
    }
}

impl Kept {
    async fn send(
        &mut self,
        mut request: Request<Body>,
    ) -> io::Result<Result<Response<Incoming>, TrySendError<Request<Body>>>> {
        Ok(match &mut self.sender {
            Sender::Http1(sender) => sender.try_send_request(request).await,
            Sender::Proxied(sender, authorization) => {
                wire::as_absolute(&mut request, false).map_err(io::Error::other)?;
                request.headers_mut().extend(authorization.clone().map(|value| (PROXY_AUTHORIZATION, value)));
                sender.try_send_request(request).await
            }
            Sender::Http2(sender) => {
                wire::as_http2(&mut request, self.route.tls.is_some()).map_err(io::Error::other)?;
                sender.try_send_request(request).await
            }
        })
    }
}

async fn connect(upstream: &Upstream, cleared: &Cleared, route: Route, upgrade: bool) -> io::Result<Kept> {
    // Most proxies tunnel only to port 443, and take plain requests themselves.
    if route.tls.is_none()
        && !route.http2
        && !upgrade
        && let Some((stream, authorization)) = upstream.dial_proxy(cleared, &route.host).await?
    {
        let sender = Sender::Proxied(handshake(stream).await?, authorization);
        return Ok(Kept { route, address: None, sender, used: Instant::now() });
    }
    let (mut stream, address) = upstream.dial(cleared, &route.host, route.port).await?;
    let mut http2 = route.http2;
    if let Some(name) = &route.tls {
        (stream, http2) = upstream.secure(stream, name, http2).await?;
    }
    let sender = if http2 {
        let mut client = http2::Builder::new(TokioExecutor::new());
        client.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
        client.max_header_list_size(BUFFER as u32).max_send_buf_size(BUFFER);
        let (sender, connection) = client.handshake(TokioIo::new(stream)).await.map_err(described)?;
        tokio::spawn(connection);
        Sender::Http2(sender)
    } else {
        Sender::Http1(handshake(stream).await?)
    };
    Ok(Kept { route, address, sender, used: Instant::now() })
}

async fn handshake(stream: Box<dyn crate::Duplex>) -> io::Result<http1::SendRequest<Body>> {
    let mut client = http1::Builder::new();
    client.max_buf_size(BUFFER).preserve_header_case(true).max_headers(256);
    let (sender, connection) = client.handshake(TokioIo::new(stream)).await.map_err(described)?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

fn copy(request: &Request<Body>) -> Request<Body> {
    let mut copy = Request::new(whole(""));
    (*copy.method_mut(), *copy.uri_mut()) = (request.method().clone(), request.uri().clone());
    *copy.headers_mut() = request.headers().clone();
    copy
}

/// Hyper's own message leaves out the cause. That of HTTP/2 is left out here, since it quotes the server.
fn described(error: hyper::Error) -> io::Error {
    match error.source().and_then(|cause| cause.downcast_ref::<io::Error>()) {
        Some(cause) => io::Error::other(format!("{error}: {cause}")),
        None => io::Error::other(error.to_string()),
    }
}
