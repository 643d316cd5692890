//! One sandbox's upstream HTTP connections. Servers tie logins to connections, so sandboxes share none.

use super::{BUFFER, Body, STREAM_WINDOW, Tasks, keeping, whole, wire};
use crate::{Upstream, record::Cleared, upstream::Login};
use coppice_policy::Host;
use hyper::{
    Request, Response,
    body::{Body as _, Incoming},
    client::conn::{TrySendError, http1, http2},
    header::{PROXY_AUTHORIZATION, UPGRADE},
    rt::Executor,
};
use hyper_util::rt::TokioIo;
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
use tokio_util::sync::DropGuard;

const KEPT: usize = 128;
/// A connection is kept for one to two times this long after its last request.
const IDLE: Duration = Duration::from_secs(20);
/// Stalled streams must not use it up.
const CONNECTION_WINDOW: u32 = 128 * STREAM_WINDOW;

#[derive(Clone, PartialEq)]
pub struct Route {
    pub host: Host,
    pub port: u16,
    /// The name that the upstream must prove.
    pub tls: Option<Host>,
    /// Offered in TLS, and taken for granted without.
    pub http2: bool,
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Proxied(http1::SendRequest<Body>, Option<Login>),
    Http2(http2::SendRequest<Body>),
}

struct Kept {
    route: Route,
    /// `None` if a proxy chose it.
    address: Option<SocketAddr>,
    sender: Sender,
    /// The connection closes, with whatever it has not sent, once neither the pool nor a reply has this.
    alive: Arc<DropGuard>,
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
    ) -> io::Result<Response<Body>> {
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
            self.put(Kept {
                route: fresh.route.clone(),
                sender: Sender::Http2(sender.clone()),
                alive: fresh.alive.clone(),
                ..fresh
            });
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
        Some(Kept {
            route: kept.route.clone(),
            sender: Sender::Http2(sender.clone()),
            alive: kept.alive.clone(),
            ..*kept
        })
    }

    fn keep(&self, kept: Kept, response: Response<Incoming>) -> Response<Body> {
        let mut response = response.map(|body| keeping(body, kept.alive.clone()));
        // A proxy's own pages can quote the request.
        if let Sender::Proxied(_, Some(login)) = &kept.sender {
            response = login.echoes.clone().hide_in(response);
        }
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
            Sender::Proxied(sender, login) => {
                wire::as_absolute(&mut request, false).map_err(io::Error::other)?;
                request.headers_mut().extend(login.clone().map(|login| (PROXY_AUTHORIZATION, login.header)));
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
    let tasks = Tasks::default();
    let alive = Arc::new(tasks.0.clone().drop_guard());
    // Most proxies tunnel only to port 443, and take plain requests themselves.
    let is_plain = route.tls.is_none() && !route.http2 && !upgrade;
    if is_plain && let Some(proxy) = upstream.proxy_by_name(cleared, &route.host) {
        let sender = Sender::Proxied(
            handshake(upstream.dial_proxy(cleared, proxy).await?, &tasks).await?,
            proxy.login.clone(),
        );
        return Ok(Kept { route, address: None, sender, alive, used: Instant::now() });
    }
    let (mut stream, address) = upstream.dial(cleared, &route.host, route.port).await?;
    let mut http2 = route.http2;
    if let Some(name) = &route.tls {
        (stream, http2) = upstream.secure(stream, name, http2).await?;
    }
    let sender = if http2 {
        let mut client = http2::Builder::new(tasks.clone());
        client.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
        client.max_header_list_size(BUFFER as u32).max_send_buf_size(BUFFER);
        let (sender, connection) = client.handshake(TokioIo::new(stream)).await.map_err(described)?;
        tasks.execute(connection);
        Sender::Http2(sender)
    } else {
        Sender::Http1(handshake(stream, &tasks).await?)
    };
    Ok(Kept { route, address, sender, alive, used: Instant::now() })
}

async fn handshake(stream: Box<dyn crate::Duplex>, tasks: &Tasks) -> io::Result<http1::SendRequest<Body>> {
    let mut client = http1::Builder::new();
    client.max_buf_size(BUFFER).preserve_header_case(true).max_headers(256);
    let (sender, connection) = client.handshake(TokioIo::new(stream)).await.map_err(described)?;
    tasks.execute(connection.with_upgrades());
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
