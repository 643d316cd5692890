//! Secrets. E2B's have no hosts of their own: each goes wherever a header rule names it.

use super::{
    network::SECRET_OPENING,
    wire::{Answer, Call, Json, Paging, Query, done, ok, page, reply, unsupported},
};
use crate::service::check;
use axum::http::StatusCode;
use coppice_proto::{Code, api};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;

const ID_PREFIX: &str = "sec_";

fn name_of(call: &Call) -> String {
    call.id.strip_prefix(ID_PREFIX).map_or_else(|| call.id.to_lowercase(), String::from)
}

fn describe(secret: api::Secret) -> Value {
    json!({
        "secretID": format!("{ID_PREFIX}{}", secret.name),
        "placeholder": format!("{SECRET_OPENING}{}}}", secret.name),
        "randomizedPlaceholder": false,
        "name": secret.name,
        "currentVersion": secret.version,
        "metadata": secret.labels,
        "createdAt": secret.created_at,
        "updatedAt": secret.updated_at,
    })
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct NewSecret {
    name: String,
    value: String,
    metadata: Option<BTreeMap<String, String>>,
    randomized_placeholder: Option<bool>,
}

pub async fn create(call: Call, Json(new): Json<NewSecret>) -> Answer {
    let name = new.name.to_lowercase();
    if new.randomized_placeholder == Some(true) {
        return Err(unsupported("randomized placeholders", "use the secret by its name"));
    }
    if name.starts_with(ID_PREFIX) {
        return Err(check::invalid(format!("only the id of a secret starts with {ID_PREFIX}")).into());
    }
    let request = api::SetSecretRequest {
        name,
        hosts: vec!["public".into()],
        scheme: "rules".into(),
        value: new.value.trim().into(),
        labels: new.metadata.unwrap_or_default(),
        ..Default::default()
    };
    match call.caller().get_secret(&request.name).await {
        Ok(_) => {
            Err(Code::NameTaken.because(format!("there is already a secret called {}", request.name)).into())
        }
        Err(fault) if fault.code != Code::SecretNotFound => Err(fault.into()),
        Err(_) => reply(StatusCode::CREATED, describe(call.caller().set_secret(request).await?)),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Update {
    value: String,
    metadata: Option<BTreeMap<String, String>>,
}

pub async fn update(call: Call, Json(Update { value, metadata }): Json<Update>) -> Answer {
    let api::Secret { name, hosts, scheme, env, allow_plaintext, labels, .. } =
        call.caller().get_secret(&name_of(&call)).await?;
    let request = api::SetSecretRequest {
        name,
        hosts,
        scheme,
        value: value.trim().into(),
        env,
        allow_plaintext,
        labels: metadata.unwrap_or(labels),
    };
    ok(describe(call.caller().set_secret(request).await?))
}

pub async fn show(call: Call) -> Answer {
    ok(describe(call.caller().get_secret(&name_of(&call)).await?))
}

pub async fn list(call: Call, Query(paging): Query<Paging>) -> Answer {
    let request = api::ListSecretsRequest { page_size: paging.limit, page_token: paging.next_token };
    let found = call.caller().list_secrets(request).await?;
    page(found.secrets.into_iter().map(describe).collect(), found.next_page_token)
}

pub async fn delete(call: Call) -> Answer {
    done(call.caller().delete_secret(api::SecretRef { name: name_of(&call) }).await?)
}
