//! The connection to a server.

use crate::{data_dir::DataDir, https};
use anyhow::{Context, Result, ensure};
use coppice_proto::{Code, Fault, MAX_MESSAGE, api::coppice_client::CoppiceClient, socket};
use std::{env, path::PathBuf, time::Duration};
use tonic::{
    Request, Response, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Endpoint},
};

pub type Client = CoppiceClient<InterceptedService<Channel, Caller>>;

/// A call that waits for a long time learns in this way that its server has gone.
const PING_INTERVAL: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Caller {
    key: AsciiMetadataValue,
    team: Option<AsciiMetadataValue>,
}

impl Interceptor for Caller {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.key.clone());
        if let Some(team) = &self.team {
            request.metadata_mut().insert("coppice-team", team.clone());
        }
        Ok(request)
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The team that the environment says to act for.
pub fn team() -> Option<String> {
    variable("COPPICE_TEAM")
}

pub async fn connect(url: &str, key: &str, team: Option<String>) -> Result<Client> {
    let has_tls = url.starts_with("https://");
    ensure!(
        has_tls || url.starts_with("http://"),
        "the server's URL must start with http:// or https://, and is {url:?}"
    );
    let key =
        format!("Bearer {}", key.trim()).parse().context("the API key has characters that no key has")?;
    let team = team.map(|team| team.trim().parse()).transpose();
    let caller = Caller { key, team: team.context("COPPICE_TEAM has characters that no team's name has")? };
    let endpoint = Endpoint::from_shared(url.to_owned())
        .with_context(|| format!("{url:?} is not a URL"))?
        .connect_timeout(Duration::from_secs(10))
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIMEOUT)
        .initial_stream_window_size(socket::STREAM_WINDOW);
    let channel = if has_tls {
        let ca = variable("COPPICE_CA_FILE").map(PathBuf::from);
        let tls = https::trusting(ca.as_deref()).context("COPPICE_CA_FILE")?;
        endpoint.connect_with_connector(https::connector(tls)).await
    } else {
        endpoint.connect().await
    };
    let channel = channel.map_err(|error| {
        let why = anyhow::Error::from(error).root_cause().to_string();
        let advice =
            if why.contains("UnknownIssuer") { "; name its authority in COPPICE_CA_FILE" } else { "" };
        Code::Unavailable.because(format!("no server answers at {url}: {why}{advice}"))
    })?;
    Ok(CoppiceClient::with_interceptor(channel, caller).max_decoding_message_size(MAX_MESSAGE * 16))
}

/// The server that the environment names, or else the local one if it is running.
pub async fn find(data: &DataDir) -> Result<Option<Client>> {
    let (url, key) = match (variable("COPPICE_URL"), variable("COPPICE_API_KEY")) {
        (Some(url), key) => (url, key.context("COPPICE_URL is set, so COPPICE_API_KEY must be too")?),
        (None, key) => match data.server().await? {
            Some(url) => (url, key.map_or_else(|| data.key(), Ok)?),
            None => return Ok(None),
        },
    };
    connect(&url, &key, team()).await.map(Some)
}

/// A call's answer, or the fault that the server gave.
pub trait Answer<T> {
    fn answer(self) -> Result<T, Fault>;
}

impl<T> Answer<T> for Result<Response<T>, Status> {
    fn answer(self) -> Result<T, Fault> {
        Ok(self?.into_inner())
    }
}
