//! Telling a team's webhook of pending calls, as Standard Webhooks has it.

use crate::{
    Result, SECOND, Service,
    catalog::HeldRow,
    now, rfc3339,
    service::{Caller, access::Role, check},
};
use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_STANDARD};
use coppice_gate::Errand;
use coppice_proto::{Code, api};
use hyper::{Request, header::CONTENT_TYPE};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::sync::Arc;

const DOCUMENT: &str = "webhook";
const AT_ONCE: i64 = 32;
/// The waits double from two seconds, this many times.
const DOUBLINGS: i64 = 10;

#[derive(Serialize, Deserialize)]
struct Webhook {
    url: String,
    decides: bool,
    key: [u8; 32],
}

#[derive(Deserialize)]
struct Ruling {
    decision: String,
    comment: Option<String>,
}

/// A key as users are given it.
pub fn secret_of(key: &[u8]) -> String {
    format!("whsec_{}", BASE64_STANDARD.encode(key))
}

pub fn signature(key: &[u8], id: &str, seconds: i64, body: &[u8]) -> String {
    let signed = [format!("{id}.{seconds}.").as_bytes(), body].concat();
    format!("v1,{}", BASE64_STANDARD.encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), &signed)))
}

fn context(team: &str) -> String {
    format!("webhook {team}")
}

impl Service {
    async fn webhook(&self, team: &str) -> Result<Option<Webhook>> {
        Ok(self
            .catalog
            .document(team, DOCUMENT)
            .await?
            .and_then(|sealed| self.vault.open(&context(team), &sealed)))
    }

    pub(in crate::service) async fn tell_webhooks(self: &Arc<Self>) -> Result<()> {
        for row in self.catalog.calls_to_tell_of(AT_ONCE).await? {
            let webhook = self.webhook(&row.team).await?;
            let next = webhook.as_ref().map(|_| now() + ((2 * SECOND) << row.tries.min(DOUBLINGS)));
            if self.catalog.note_telling(&row.id, row.tries, next).await?
                && let Some(webhook) = webhook
            {
                self.chore(
                    format!("tell the webhook of call {}", row.id),
                    self.clone().deliver(webhook, row),
                );
            }
        }
        Ok(())
    }

    async fn deliver(self: Arc<Self>, webhook: Webhook, row: HeldRow) -> Result<()> {
        let data = self.with_request(row.clone()).await?;
        let body = json!({ "type": "approval.pending", "timestamp": rfc3339(row.created_at), "data": data })
            .to_string();
        let time = now() / SECOND;

        let request = Request::post(&webhook.url)
            .header(CONTENT_TYPE, "application/json")
            .header("webhook-id", &row.id)
            .header("webhook-timestamp", time)
            .header("webhook-signature", signature(&webhook.key, &row.id, time, body.as_bytes()));
        let errand = Errand { team: &row.team, hides_path: true, ..Errand::default() };
        let reply = self.gate.fetch(errand, request.body(body.into()).map_err(check::invalid)?).await;
        let reply = reply.map_err(|error| Code::Unavailable.because(error))?;
        if !reply.status().is_success() {
            return Err(Code::Unavailable.because(format!("it answered {}", reply.status())));
        }
        let ruling = serde_json::from_slice::<Ruling>(reply.body()).ok().filter(|_| webhook.decides);
        if let Some(Ruling { decision, comment }) =
            ruling.filter(|it| ["approve", "deny"].contains(&&*it.decision))
        {
            self.review(&row, decision == "approve", "webhook", comment.as_deref()).await?;
        }
        self.catalog.note_told(&row.id).await
    }
}

impl Caller {
    pub async fn get_webhook(self, _: api::Empty) -> Result<api::Webhook> {
        self.need(Role::Admin)?;
        let shown = |it: Webhook| api::Webhook { url: Some(it.url), decides: it.decides, secret: None };
        Ok(self.service.webhook(&self.team).await?.map(shown).unwrap_or_default())
    }

    pub async fn set_webhook(self, request: api::SetWebhookRequest) -> Result<api::Webhook> {
        self.need(Role::Admin).and(self.need_no_ceiling())?;
        let catalog = &self.service.catalog;
        let Some(url) = request.url else {
            return catalog.put_document(&self.team, DOCUMENT, None).await.map(|()| Default::default());
        };
        check::path("the URL", &url)?;
        let route = url.parse().ok().as_ref().and_then(coppice_gate::route_of).filter(|it| it.tls.is_some());
        let route = route.ok_or_else(|| {
            check::invalid("a webhook's URL starts with https://, and has no user or password")
        })?;
        self.call.describe(format_args!(
            "{}, which {}",
            route.host,
            if request.decides { "decides" } else { "is told" }
        ));
        let webhook = Webhook { url, decides: request.decides, key: coppice_proto::random() };
        catalog
            .put_document(
                &self.team,
                DOCUMENT,
                Some(&self.service.vault.seal(&context(&self.team), &webhook)?),
            )
            .await?;
        let secret = Some(secret_of(&webhook.key));
        Ok(api::Webhook { url: Some(webhook.url), decides: webhook.decides, secret })
    }
}
