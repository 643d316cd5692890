//! The download cache. It is asked only after a request has been allowed, paid for and recorded like any other.

use super::Keeping;
use crate::http::{Body, Route};
use coppice_policy::Permit;
use coppice_store::parcels::Place;
use coppice_telemetry::Counter;
use hyper::{
    Method, Request, Response, StatusCode,
    body::Body as _,
    header::{
        ACCEPT_ENCODING, AUTHORIZATION, CACHE_CONTROL, CONTENT_LENGTH, HOST, HeaderValue, SET_COOKIE,
        USER_AGENT,
    },
};
use std::{sync::Arc, time::Duration};
use tokio::{sync::OwnedMutexGuard, time::timeout};

/// How long a request waits for another sandbox's download of the same file.
const FILL_WAIT: Duration = Duration::from_secs(10);

static DOWNLOADS: Counter =
    Counter::new("coppice_gate_downloads_total", "Package files, by whether the cache had them");

/// Whether a registry for pip, npm, Cargo or apt, or a mirror of one, serves a file that never changes at such a path.
fn is_package(path: &str) -> bool {
    let ends = |ends: &str| ends.split(' ').any(|end| path.ends_with(end));
    (path.contains("/packages/") && ends(".whl .whl.metadata .tar.gz .zip"))
        || (path.contains("/-/") && ends(".tgz"))
        || (path.contains("/crates/") && ends(".crate /download"))
        || (path.contains("/pool/") && ends(".deb .udeb"))
        || path.contains("/by-hash/SHA")
}

/// Whether a package manager sends such a header, and gets the same file without it. Any other may be a login.
fn is_idle(header: &str) -> bool {
    let names =
        "host user-agent cache-control pragma referer te content-length priority traceparent tracestate";
    names.split(' ').any(|it| it == header)
        || "accept if- npm- pacote- cargo- sec-fetch-".split(' ').any(|it| header.starts_with(it))
}

pub(crate) enum Found {
    Hit(Response<Body>),
    Miss(Filling),
}

pub(crate) struct Filling {
    keeping: Arc<Keeping>,
    place: Place,
    alone: Option<OwnedMutexGuard<()>>,
}

impl Keeping {
    /// `None` for a request that is not the cache's. After a miss it has no header left by which one sandbox could
    /// choose what the others get.
    pub async fn find_download(
        self: &Arc<Self>,
        route: &Route,
        permit: &Permit,
        request: &mut Request<Body>,
    ) -> Option<Found> {
        let (headers, uri) = (request.headers(), request.uri());
        let is_plain =
            request.method() == Method::GET && uri.query().is_none() && request.body().is_end_stream();
        let is_bare = || {
            headers
                .keys()
                .all(|name| is_idle(name.as_str()) || (name == AUTHORIZATION && permit.secret.is_some()))
        };
        if !(self.has_downloads && is_plain && is_package(uri.path()) && is_bare()) {
            return None;
        }
        // A file that one secret has opened is not for those without it.
        let rule = permit.headers.as_ref().map(|it| serde_json::json!(it));
        let name = serde_json::json!([
            route.tls.is_some(),
            route.host.to_string(),
            route.port,
            headers.get(HOST)?.to_str().ok()?,
            uri.path(),
            permit.secret,
            rule,
        ]);
        let place = self.shelf.parcels.download(&self.team, &name.to_string());
        let alone = timeout(FILL_WAIT, self.shelf.filling.lock(place.object.clone())).await.ok();
        let damaged = place.clone();
        // A parcel with no label is no reply, so the next request fetches the file again.
        let void = move || drop(tokio::spawn(damaged.clone().pack().finish(Default::default())));
        let hit = self.reply_at(&place, void).await.flatten();
        DOWNLOADS.add(&[("result", if hit.is_some() { "hit" } else { "miss" })]);
        if let Some(mut reply) = hit {
            reply.headers_mut().insert("coppice-cache", HeaderValue::from_static("hit"));
            return Some(Found::Hit(reply));
        }
        let sent = std::mem::take(request.headers_mut());
        let kept =
            [HOST, USER_AGENT].into_iter().filter_map(|name| sent.get(&name).cloned().map(|it| (name, it)));
        request.headers_mut().extend(kept.chain([(ACCEPT_ENCODING, HeaderValue::from_static("identity"))]));
        Some(Found::Miss(Filling { keeping: self.clone(), place, alone }))
    }
}

impl Filling {
    pub async fn fill(self, mut response: Response<Body>) -> Response<Body> {
        let forbids = |value: &HeaderValue| {
            let value = String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase();
            ["no-store", "no-cache", "private"].iter().any(|word| value.contains(word))
        };
        let headers = response.headers();
        if response.status() != StatusCode::OK
            || !headers.contains_key(CONTENT_LENGTH)
            || headers.get_all(CACHE_CONTROL).iter().any(forbids)
        {
            return response;
        }
        response.headers_mut().remove(SET_COOKIE);
        self.keeping.copy(self.place, response, Some(self.alone)).await
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn files_are_cached_and_indexes_are_not() {
        let files = "/packages/ab/cd/six-1.17.0-py3-none-any.whl /packages/source/s/six/six-1.17.0.tar.gz /@a%2fb/-/b-1.0.0.tgz \
            /crates/log/log-0.4.0.crate /crates/log/0.4.0/download /debian/pool/main/j/jq/jq_1.6_amd64.deb \
            /debian/dists/stable/main/binary-amd64/by-hash/SHA256/00ff";
        let others =
            "/simple/six/ /left-pad /3/l/log /debian/dists/stable/InRelease /archive/main.tar.gz /latest.deb";
        assert_eq!(files.split(' ').find(|path| !super::is_package(path)), None);
        assert_eq!(others.split(' ').find(|path| super::is_package(path)), None);
    }
}
