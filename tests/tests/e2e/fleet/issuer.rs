//! An OIDC provider on loopback, which signs whatever it is asked to.

use super::web;
use coppice_tests::cluster::reserve;
use jsonwebtoken::{Algorithm, EncodingKey, Header, jwk::Jwk};
use serde_json::{Value, json};
use std::{sync::LazyLock, time::UNIX_EPOCH};

const AUDIENCE: &str = "coppice";
const KEY_ID: &str = "only";

pub struct Issuer {
    url: String,
    key: EncodingKey,
}

pub static ISSUER: LazyLock<Issuer> = LazyLock::new(|| {
    let address = reserve([127, 0, 0, 1].into());
    let issuer = Issuer::at(&format!("http://{address}"));
    let mut key = Jwk::from_encoding_key(&issuer.key, Algorithm::ES256).unwrap();
    key.common.key_id = Some(KEY_ID.into());
    let keys = json!({ "keys": [key] });
    let discovery = json!({ "issuer": issuer.url, "jwks_uri": format!("{}/keys", issuer.url) });
    web::serve(address, move |_, path| match path {
        "/.well-known/openid-configuration" => discovery.to_string(),
        "/keys" => keys.to_string(),
        _ => String::new(),
    });
    issuer
});

impl Issuer {
    fn at(url: &str) -> Issuer {
        Issuer {
            url: url.into(),
            key: EncodingKey::from_ec_der(&coppice_proto::tls::new_key().serialize_der()),
        }
    }

    /// The same but for its key.
    pub fn impostor(&self) -> Issuer {
        Issuer::at(&self.url)
    }

    pub fn settings(&self) -> String {
        format!("oidc.issuer = '{}'\noidc.audience = '{AUDIENCE}'", self.url)
    }

    /// `claims` add to, or replace, those of a good token.
    pub fn token(&self, mut claims: Value) -> String {
        let expiry = UNIX_EPOCH.elapsed().unwrap().as_secs() + 3600;
        let mut all = json!({ "iss": self.url, "aud": AUDIENCE, "sub": "someone", "exp": expiry });
        all.as_object_mut().unwrap().append(claims.as_object_mut().unwrap());
        let mut header = Header::new(Algorithm::ES256);
        header.kid = Some(KEY_ID.into());
        jsonwebtoken::encode(&header, &all, &self.key).unwrap()
    }
}
