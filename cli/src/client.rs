//! The connection to a server.

use crate::data_dir::DataDir;
use anyhow::{Context, Result, ensure};
use coppice_proto::{Code, Fault, MAX_MESSAGE, api::coppice_client::CoppiceClient, socket};
use std::{env, time::Duration};
use tonic::{
    Request, Response, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Endpoint},
};

pub type Client = CoppiceClient<InterceptedService<Channel, Key>>;

#[derive(Clone)]
pub struct Key(AsciiMetadataValue);

impl Interceptor for Key {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert("authorization", self.0.clone());
        Ok(request)
    }
}

pub async fn connect(url: &str, key: &str) -> Result<Client> {
    ensure!(url.starts_with("http://"), "the server's URL must start with http://, and is {url:?}");
    let key = Key(format!("Bearer {}", key.trim())
        .parse()
        .context("the API key has characters that no key has")?);
    let endpoint = Endpoint::from_shared(url.to_owned()).with_context(|| format!("{url:?} is not a URL"))?;
    let endpoint =
        endpoint.connect_timeout(Duration::from_secs(10)).initial_stream_window_size(socket::STREAM_WINDOW);
    let channel = endpoint.connect().await.map_err(|error| {
        Code::Unavailable
            .because(format!("no server answers at {url}: {}", anyhow::Error::from(error).root_cause()))
    })?;
    Ok(CoppiceClient::with_interceptor(channel, key).max_decoding_message_size(MAX_MESSAGE * 16))
}

/// The server that the environment names, or else the local one if it is running.
pub async fn find(data: &DataDir) -> Result<Option<Client>> {
    let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
    let (url, key) = match (variable("COPPICE_URL"), variable("COPPICE_API_KEY")) {
        (Some(url), key) => (url, key.context("COPPICE_URL is set, so COPPICE_API_KEY must be too")?),
        (None, key) => match data.server().await? {
            Some((url, own_key)) => (url, key.unwrap_or(own_key)),
            None => return Ok(None),
        },
    };
    connect(&url, &key).await.map(Some)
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
