//! A blocking HTTP client.

use crate::RUNTIME;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use std::{error::Error, time::Duration};
use tokio::{net::TcpStream, time::timeout};

const HANG: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub body: Bytes,
}

impl Reply {
    pub(crate) fn read(response: Response<Incoming>) -> Reply {
        let status = response.status().as_u16();
        Reply {
            status,
            body: RUNTIME
                .block_on(async { timeout(HANG, response.collect()).await })
                .unwrap()
                .unwrap()
                .to_bytes(),
        }
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    #[track_caller]
    pub fn ok(&self) -> Value {
        assert_eq!(self.status, 200, "{self:?}");
        self.json()
    }

    /// The reason code, or `ok`.
    pub fn code(&self) -> String {
        if self.status == 200 { "ok".into() } else { self.json()["error"]["code"].as_str().unwrap().into() }
    }
}

pub fn send(address: &str, request: Request<Full<Bytes>>) -> Result<Response<Incoming>, Box<dyn Error>> {
    RUNTIME.block_on(async {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(timeout(HANG, sender.send_request(request)).await??)
    })
}

pub fn next_bytes(body: &mut Incoming) -> Option<Bytes> {
    RUNTIME.block_on(async { timeout(HANG, body.frame()).await }).unwrap()?.unwrap().into_data().ok()
}
