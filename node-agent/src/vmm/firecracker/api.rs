//! Firecracker's HTTP API, with one connection for each request so that any agent can make the next.

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Method, Request, header::CONTENT_TYPE};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use std::{error::Error, io, path::PathBuf};

const MAX_REPLY: usize = 16 << 10;

pub struct Api {
    socket: PathBuf,
}

impl Api {
    pub fn at(socket: PathBuf) -> Api {
        Api { socket }
    }

    pub async fn get(&self, path: &str) -> io::Result<serde_json::Value> {
        Ok(serde_json::from_slice(
            &self.send(Method::GET, path, Vec::new()).await.map_err(io::Error::other)?,
        )?)
    }

    pub async fn put(&self, path: &str, body: &(impl Serialize + Sync)) -> io::Result<()> {
        self.send(Method::PUT, path, serde_json::to_vec(body)?).await.map(drop).map_err(io::Error::other)
    }

    pub async fn patch(&self, path: &str, body: &(impl Serialize + Sync)) -> io::Result<()> {
        self.send(Method::PATCH, path, serde_json::to_vec(body)?).await.map(drop).map_err(io::Error::other)
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
    ) -> Result<Bytes, Box<dyn Error + Send + Sync>> {
        let request = Request::builder().method(method).uri(path).header(CONTENT_TYPE, "application/json");
        let stream = TokioIo::new(crate::vmm::connect(&self.socket).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        tokio::spawn(connection);
        let response = sender.send_request(request.body(Full::new(Bytes::from(body)))?).await?;
        let succeeded = response.status().is_success();
        let reply = Limited::new(response.into_body(), MAX_REPLY).collect().await?.to_bytes();
        if succeeded {
            return Ok(reply);
        }
        Err(format!("Firecracker refused {path}: {}", String::from_utf8_lossy(&reply)).into())
    }
}
