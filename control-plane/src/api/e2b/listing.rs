//! Lists of sandboxes, and their filters.

use super::{
    sandboxes::summarize,
    templates,
    wire::{Answer, Call, Paging, Query, page},
};
use crate::{Result, service::check};
use coppice_images::reference::split_tag;
use coppice_proto::api;
use percent_encoding::percent_decode_str;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Filter {
    metadata: Option<String>,
    state: Option<String>,
    template: Option<String>,
    started_after: Option<String>,
    order: Option<Order>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Order {
    Asc,
    Desc,
}

/// The SDKs encode each name and value, then the pairs as a query, and then that as a value of the real query.
fn read_metadata(text: &str) -> Vec<(String, String)> {
    let decode = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
    form_urlencoded::parse(text.as_bytes()).map(|(name, value)| (decode(&name), decode(&value))).collect()
}

async fn search(call: &Call, filter: &Filter, paging: Paging) -> Result<api::SandboxList> {
    let labels = read_metadata(filter.metadata.as_deref().unwrap_or_default());
    let states = Vec::from_iter(filter.state.as_deref().unwrap_or("running,paused").split(','));
    if !states.iter().all(|state| ["running", "paused"].contains(state)) {
        return Err(check::invalid("a state is running or paused"));
    }
    let since = filter.started_after.as_deref().map(|time| time.parse::<jiff::Timestamp>()).transpose();
    let since = since.map_err(|error| check::invalid(format!("startedAfter: {error}")))?;
    let since = since.map(|time| crate::rfc3339(time.as_microsecond().max(0))).unwrap_or_default();
    let template = filter.template.as_deref().map(templates::native_name);
    let is_wanted = |sandbox: &api::Sandbox| {
        states.contains(&&*sandbox.state)
            && sandbox.created_at >= since
            && labels.iter().all(|(name, value)| sandbox.labels.get(name) == Some(value))
            && template
                .as_ref()
                .is_none_or(|it| *it == sandbox.template || it == split_tag(&sandbox.template).0)
    };
    let request = api::ListSandboxesRequest { page_size: paging.limit, page_token: paging.next_token };
    call.caller().find_sandboxes(request, filter.order != Some(Order::Asc), is_wanted).await
}

pub async fn list(call: Call, Query(filter): Query<Filter>, Query(paging): Query<Paging>) -> Answer {
    let found = search(&call, &filter, paging).await?;
    page(found.sandboxes.iter().map(summarize).collect(), found.next_page_token)
}

/// The first generation has no pages.
pub async fn list_running(call: Call, Query(filter): Query<Filter>) -> Answer {
    let (filter, mut all, mut next_token) =
        (Filter { state: Some("running".into()), ..filter }, Vec::new(), None);
    loop {
        let found = search(&call, &filter, Paging { limit: Some(1000), next_token }).await?;
        all.extend(found.sandboxes.iter().map(summarize));
        next_token = found.next_page_token;
        if next_token.is_none() {
            return page(all, None);
        }
    }
}
