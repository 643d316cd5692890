//! Objects in an S3 bucket.
//!
//! Once connected, every failure is retried for ever, refusals too: credentials expire and get renewed,
//! and a guest is better off waiting than with a failed read. The retries are ours rather than the
//! SDK's, which give up, and do not cover a body that breaks off.

use super::{Listed, Objects};
use crate::{Error, Result};
use aws_config::{BehaviorVersion, Region, meta::region::RegionProviderChain, retry::RetryConfig};
use aws_sdk_s3::{
    Client,
    config::{RequestChecksumCalculation, ResponseChecksumValidation, StalledStreamProtectionConfig},
    error::{ProvideErrorMetadata, SdkError},
};
use bytes::Bytes;
use parking_lot::Mutex;
use std::{
    ops::Range,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};
use tokio::{sync::Semaphore, time::timeout};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const MAX_PAUSE: Duration = Duration::from_secs(3);
/// For one attempt. It doubles each time that it runs out, so that a slow link still gets there.
const FIRST_PATIENCE: Duration = Duration::from_secs(15);
const MAX_PATIENCE: Duration = Duration::from_secs(480);
/// Failing for this long makes an outage.
const OUTAGE: Duration = Duration::from_secs(2);
const CONNECT_ATTEMPTS: u32 = 4;
const REQUESTS_AT_ONCE: usize = 256;

type Attempt<T> = std::result::Result<T, String>;

pub struct S3 {
    client: Client,
    bucket: String,
    /// Empty, or ends in a slash.
    prefix: String,
    requests: Semaphore,
    /// The requests that are waiting it out hold this.
    outage: Mutex<Weak<String>>,
}

fn causes(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ").replace('\n', " ")
}

fn explain<E: ProvideErrorMetadata + std::error::Error + 'static>(error: SdkError<E>) -> String {
    match (error.code(), error.raw_response()) {
        (Some(code), _) => format!("{code}: {}", error.message().unwrap_or_default()),
        (None, Some(response)) => format!("HTTP {}", response.status()),
        (None, None) => causes(&error),
    }
}

impl S3 {
    /// `location` is `BUCKET/PREFIX`. It fails, and soon, unless the bucket can be listed.
    pub async fn connect(location: &str, endpoint: Option<&str>) -> Result<S3> {
        let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
        let prefix = prefix.split('/').filter(|part| !part.is_empty()).map(|part| format!("{part}/"));
        // Other servers mostly ignore the region, and the default chain would go looking for EC2.
        let region = match endpoint {
            Some(_) => RegionProviderChain::first_try(
                aws_config::environment::EnvironmentVariableRegionProvider::new(),
            )
            .or_else(aws_config::profile::ProfileFileRegionProvider::new()),
            None => RegionProviderChain::default_provider(),
        };
        let shared = aws_config::defaults(BehaviorVersion::latest())
            .region(region.or_else(Region::from_static("us-east-1")))
            .load()
            .await;
        // Not every server knows the newer checksums. The signature covers the body, and chunks have hashes.
        let mut config = aws_sdk_s3::config::Builder::from(&shared)
            .retry_config(RetryConfig::disabled())
            .stalled_stream_protection(StalledStreamProtectionConfig::disabled())
            .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
            .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
        if let Some(endpoint) = endpoint {
            config = config.endpoint_url(endpoint.trim_end_matches('/')).force_path_style(true);
        }
        let s3 = S3 {
            client: Client::from_conf(config.build()),
            bucket: bucket.into(),
            prefix: prefix.collect(),
            requests: Semaphore::new(REQUESTS_AT_ONCE),
            outage: Mutex::default(),
        };
        let mut problem = String::new();
        for attempt in 0..CONNECT_ATTEMPTS {
            tokio::time::sleep(FIRST_PAUSE * attempt.pow(2)).await;
            let probe = s3.client.list_objects_v2().bucket(bucket).prefix(&s3.prefix).max_keys(1).send();
            problem = match timeout(FIRST_PATIENCE / 2, probe).await {
                Ok(Ok(_)) => return Ok(s3),
                Ok(Err(error)) => explain(error),
                Err(_) => "no answer".into(),
            };
        }
        let at = endpoint.map(|endpoint| format!(" at {endpoint}")).unwrap_or_default();
        Err(Error::Objects(format!(
            "cannot list s3://{location}{at}: {problem:.600}; check store.url and store.endpoint, then AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION"
        )))
    }

    fn join_outage(&self, cause: String) -> Arc<String> {
        let mut current = self.outage.lock();
        let outage = current.upgrade().unwrap_or_else(|| {
            tracing::warn!("{cause}; waiting");
            cause.into()
        });
        *current = Arc::downgrade(&outage);
        outage
    }

    async fn insist<T, F: Future<Output = Attempt<T>>>(
        &self,
        doing: &str,
        name: &str,
        attempt: impl Fn(String) -> F,
    ) -> Result<T> {
        let (started, mut pause, mut patience) = (Instant::now(), FIRST_PAUSE, FIRST_PATIENCE);
        let mut outage = None;
        loop {
            let turn = self.requests.acquire().await;
            let problem = match timeout(patience, attempt(format!("{}{name}", self.prefix))).await {
                Ok(Ok(value)) => return Ok(value),
                Ok(Err(problem)) => problem,
                Err(_) => {
                    patience = MAX_PATIENCE.min(patience * 2);
                    "no answer".into()
                }
            };
            drop(turn);
            if started.elapsed() > OUTAGE {
                outage.get_or_insert_with(|| {
                    self.join_outage(format!(
                        "cannot {doing} s3://{}/{}{name}: {problem:.600}",
                        self.bucket, self.prefix
                    ))
                });
            }
            tokio::time::sleep(pause / 2 + pause * u32::from(crate::random::<1>()[0]) / 512).await;
            pause = MAX_PAUSE.min(pause * 2);
        }
    }
}

#[tonic::async_trait]
impl Objects for S3 {
    async fn put(&self, name: &str, bytes: Bytes) -> Result<()> {
        self.insist("write", name, async |key| {
            let request = self.client.put_object().bucket(&self.bucket).key(key).body(bytes.clone().into());
            request.send().await.map(drop).map_err(explain)
        })
        .await
    }

    async fn get(&self, name: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        let range = range.map(|range| format!("bytes={}-{}", range.start, range.end.saturating_sub(1)));
        self.insist("read", name, async |key| {
            match self.client.get_object().bucket(&self.bucket).key(key).set_range(range.clone()).send().await
            {
                Ok(object) => {
                    Ok(Some(object.body.collect().await.map_err(|error| causes(&error))?.into_bytes()))
                }
                // A bare 404 could be a proxy's, and a lost bucket is an outage.
                Err(error) if error.code() == Some("NoSuchKey") => Ok(None),
                Err(error) if error.code() == Some("InvalidRange") => Ok(Some(Bytes::new())),
                Err(error) => Err(explain(error)),
            }
        })
        .await
    }

    async fn list(&self, folder: &str) -> Result<Vec<Listed>> {
        let (mut objects, mut token) = (Vec::new(), None);
        loop {
            let page = self.insist("list", folder, async |prefix| {
                let request = self.client.list_objects_v2().bucket(&self.bucket).prefix(prefix);
                request.set_continuation_token(token.clone()).send().await.map_err(explain)
            });
            let page = page.await?;
            objects.extend(page.contents().iter().filter_map(|object| {
                Some(Listed {
                    name: object.key()?.strip_prefix(&self.prefix)?.into(),
                    size: object.size().unwrap_or(0) as u64,
                    modified: object.last_modified().map_or(0, |time| time.secs()),
                })
            }));
            token = match (page.is_truncated, page.next_continuation_token) {
                (Some(true), Some(token)) => Some(token),
                // Collection would take the snapshots that it did not see for gone.
                (Some(true), None) => return Err(Error::Objects("S3 cut a listing short".into())),
                _ => return Ok(objects),
            };
        }
    }

    async fn delete(&self, name: &str) -> Result<()> {
        self.insist("delete", name, async |key| {
            match self.client.delete_object().bucket(&self.bucket).key(key).send().await {
                Err(error) if error.code() != Some("NoSuchKey") => Err(explain(error)),
                _ => Ok(()),
            }
        })
        .await
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn outage(&self) -> Option<String> {
        self.outage.lock().upgrade().as_deref().cloned()
    }
}
