//! An OAuth provider whose access tokens last two seconds, and whose refresh tokens work once.

use super::{Body, TOKEN, header, whole};
use aws_lc_rs::digest::{SHA256, digest};
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use hyper::{Response, http::request::Parts};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::collections::HashMap;

#[derive(Default)]
pub struct Provider(Mutex<State>);

#[derive(Default)]
struct State {
    issued: Vec<String>,
    unused: Vec<String>,
    device_polls: usize,
}

impl Provider {
    pub fn issued(&self) -> Vec<String> {
        self.0.lock().issued.clone()
    }

    /// The code that a browser would bring back is the login's own challenge. The client `once` cannot refresh.
    pub fn answer(&self, head: &Parts, body: &[u8]) -> Response<Body> {
        let form: HashMap<_, _> = form_urlencoded::parse(body).collect();
        let (field, mut state) = (|name: &str| form.get(name).map_or("", |value| value), self.0.lock());
        let reply = |status, body: Value| whole(Response::builder().status(status), body.to_string().into());
        if head.uri.path() == "/oauth/device" {
            let uri = "https://api.test/activate";
            return reply(
                200,
                json!({ "device_code": "device", "user_code": "WXYZ", "verification_uri": uri, "interval": 1 }),
            );
        }
        let login = format!("Basic {}", BASE64_STANDARD.encode(format!("app:{}", *TOKEN)));
        let error = match field("grant_type") {
            "urn:ietf:params:oauth:grant-type:device_code" if field("device_code") == "device" => {
                state.device_polls += 1;
                (state.device_polls == 1).then_some("authorization_pending")
            }
            "authorization_code"
                if BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, field("code_verifier").as_bytes()))
                    == field("code") =>
            {
                None
            }
            "client_credentials" => (header(head, "authorization") != login).then_some("invalid_client"),
            "refresh_token"
                if field("client_id") != "once"
                    && state.unused.extract_if(.., |it| it == field("refresh_token")).count() == 1 =>
            {
                None
            }
            _ => Some("invalid_grant"),
        };
        if let Some(error) = error {
            return reply(400, json!({ "error": error }));
        }
        let [access, refresh] = ["access", "refresh"]
            .map(|kind| crate::sha256(format!("{kind}{}{}", state.issued.len(), *TOKEN).as_bytes()));
        state.issued.extend([access.clone(), refresh.clone()]);
        state.unused.push(refresh.clone());
        reply(
            200,
            json!({ "access_token": access, "token_type": "Bearer", "expires_in": 2, "refresh_token": refresh }),
        )
    }
}
