//! Requests that E2B's clients address to a sandbox, by headers or by the daemon's host name.

use super::{
    envd,
    wire::{Answer, Failure},
};
use crate::{
    Service,
    api::ingress::{refuse_browsers, relay, take},
    service::Token,
};
use axum::{
    extract::Request,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use coppice_proto::{Code, Fault};
use std::sync::Arc;

pub const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
pub const ACCESS_TOKEN: &str = "x-access-token";
const SANDBOX: &str = "e2b-sandbox-id";
const PORT: &str = "e2b-sandbox-port";
const ENVD_PORT: u32 = 49_983;

pub struct Address {
    sandbox: String,
    port: u32,
}

/// The SDKs know a sandbox that is gone, and a closed port, by these words.
pub fn unreachable(fault: Fault) -> Failure {
    let words = match fault.code {
        Code::PortClosed => "The sandbox is running but port is not open",
        Code::SandboxNotFound | Code::SandboxPaused | Code::SandboxLost | Code::SandboxFailed => {
            "The sandbox was not found"
        }
        _ => return fault.into(),
    };
    Failure {
        status: StatusCode::BAD_GATEWAY,
        fault: fault.code.because(format!("{words}: {}", fault.message)),
    }
}

impl Address {
    /// `named` is what the host name says, which counts for more than the headers.
    pub fn of(request: &Request, named: Option<(String, u32)>) -> Option<Address> {
        let header = |name| request.headers().get(name)?.to_str().ok();
        let (sandbox, port) = match named {
            Some(named) if named.1 == ENVD_PORT || header(SANDBOX).is_some() => named,
            Some(_) => return None,
            None => {
                (header(SANDBOX)?.into(), header(PORT).map_or(ENVD_PORT, |port| port.parse().unwrap_or(0)))
            }
        };
        Some(Address { sandbox, port })
    }

    pub async fn answer(self, service: Arc<Service>, request: Request) -> Response {
        if self.port == ENVD_PORT {
            return envd::answer(&service, &self.sandbox, request).await;
        }
        self.visit(&service, request).await.into_response()
    }

    async fn visit(self, service: &Arc<Service>, mut request: Request) -> Answer {
        refuse_browsers(&request)?;
        let headers = request.headers_mut();
        let [_, _, token] = [SANDBOX, PORT, TRAFFIC_TOKEN].map(|name| take(headers, name));
        let access = headers.get(ACCESS_TOKEN).and_then(|it| it.to_str().ok());
        if access.is_some_and(|token| service.is_token(Token::Access, &self.sandbox, token)) {
            headers.remove(ACCESS_TOKEN);
        }
        let visitor = match service.admit(&self.sandbox, self.port, None, token.as_slice()).await {
            Err(_) if !service.has_sandbox(&self.sandbox).await? => {
                Err(Code::SandboxNotFound.because("it has been removed"))
            }
            Err(fault) if fault.code == Code::Unauthenticated => {
                Err(Code::PermissionDenied.because("this port is private; send `E2B-Traffic-Access-Token`"))
            }
            visitor => visitor,
        };
        let mut response = relay(visitor.map_err(unreachable)?, request).await.map_err(unreachable)?;
        let varies = HeaderValue::from_static("E2b-Sandbox-Id, E2b-Sandbox-Port, E2b-Traffic-Access-Token");
        response.headers_mut().append(header::VARY, varies);
        Ok(response)
    }
}
