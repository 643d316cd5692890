//! A build's own requests, which pass the gate: redirects, retries and bodies.

use super::job::Work;
use crate::{
    Result,
    service::{ByteStream, blobs::unwritable},
};
use coppice_gate::{Body, Errand, FetchError};
use coppice_images::{Digest, Part};
use coppice_policy::Denial;
use coppice_proto::{Code, Fault};
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::{
    Request, Response, StatusCode,
    header::{ACCEPT, AUTHORIZATION, LOCATION, USER_AGENT},
};
use std::time::{Duration, Instant};
use url::Url;

const MAX_REDIRECTS: usize = 10;
/// Before each retry.
const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(4)];
const STALL: Duration = Duration::from_secs(60);
const REPORT: Duration = Duration::from_secs(3);

/// An `Authorization` header. It has no `Debug`, so that it cannot be logged.
#[derive(Clone)]
pub(super) struct Pass {
    pub header: String,
    /// The name and version of the secret that it came from.
    pub secret: Option<(String, u64)>,
}

fn failed(why: impl std::fmt::Display) -> Fault {
    Code::PullFailed.because(why)
}

/// Tries again after a failure that may pass.
pub(super) async fn patiently<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    for pause in PAUSES {
        match attempt().await {
            Err(fault) if fault.code == Code::PullFailed => tokio::time::sleep(pause).await,
            done => return done,
        }
    }
    attempt().await
}

/// The body of a reply that succeeded. Another's is not quoted, since it could echo a secret.
fn body(response: Response<Body>) -> Result<ByteStream> {
    match response.status() {
        status if status.is_success() => {}
        status if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
            return Err(failed(format!("the server answered {status}")));
        }
        status => return Err(Code::ImageNotFound.because(format!("the server answered {status}"))),
    }
    let next = async |mut body: Body| match tokio::time::timeout(STALL, body.frame()).await {
        Ok(Some(Ok(frame))) => Ok(Some((frame.into_data().unwrap_or_default(), body))),
        Ok(None) => Ok(None),
        Ok(Some(Err(error))) => Err(failed(format!("the download broke off: {error}"))),
        Err(_) => Err(failed(format!("the download stalled for {} s", STALL.as_secs()))),
    };
    Ok(stream::try_unfold(response.into_body(), next).boxed())
}

impl Work<'_> {
    /// It follows redirects, but none from HTTPS to HTTP, and takes the pass to no other origin.
    pub async fn get(&self, first: &Url, accept: &str, pass: Option<&Pass>) -> Result<Response<Body>> {
        let mut url = first.clone();
        for _ in 0..MAX_REDIRECTS {
            let (pass, host) = (
                pass.filter(|_| url.origin() == first.origin()),
                format!("{:.200}", url.host_str().unwrap_or_default()),
            );
            let request = Request::get(url.as_str()).header(ACCEPT, accept).header(USER_AGENT, "coppice");
            let request =
                pass.iter().fold(request, |request, pass| request.header(AUTHORIZATION, &pass.header));
            let request = request
                .body(Default::default())
                .map_err(|_| Code::InvalidImage.because(format!("a URL or token for {host} is malformed")))?;
            let secret =
                pass.and_then(|pass| pass.secret.as_ref()).map(|(name, version)| (name.as_str(), *version));
            let errand = Errand {
                hides_path: false,
                team: &self.build.team,
                build: &self.build.id,
                secret,
                allow_plaintext: first.scheme() == "http",
            };
            let response = self.caller.service.gate.open(errand, request).await.map_err(|error| {
                let code = match error {
                    FetchError::Failed(_) | FetchError::Denied(Denial::NameNotFound) => Code::PullFailed,
                    _ => Code::PermissionDenied,
                };
                code.because(format!("cannot reach {host}: {error}"))
            })?;
            let location = response.headers().get(LOCATION).filter(|_| response.status().is_redirection());
            match location.and_then(|location| url.join(location.to_str().ok()?).ok()) {
                Some(next) => url = next,
                None => return Ok(response),
            }
        }
        Err(failed(format!("it is redirected more than {MAX_REDIRECTS} times")))
    }

    /// Into a file that has no name. A long download reports its progress.
    pub async fn save(&self, response: Response<Body>, limit: u64, what: &str) -> Result<(Digest, Part)> {
        let mut reported = Instant::now();
        let progress = |bytes: u64| {
            if reported.elapsed() > REPORT {
                reported = Instant::now();
                self.build.say(format!("downloaded {} MiB of {what}", bytes >> 20));
            }
        };
        let (file, digest) = self.caller.service.receive(body(response)?, limit, progress).await?;
        Ok((digest, Part::whole(file.into_file()).map_err(unwritable)?))
    }
}
