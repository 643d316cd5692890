//! `grant check`: what would be decided about a call.

use super::given;
use crate::{
    args::{CheckOptions, Reach},
    client::{Answer, Client},
    files, output,
};
use anyhow::{Context, Result, ensure};
use coppice_proto::api::{CheckGrantRequest, Verdict};

pub async fn run(mut client: Client, options: CheckOptions) -> Result<i32> {
    let CheckOptions { sandbox, request, url, tool, args, address, grant, format } = options;
    let request = CheckGrantRequest {
        sandbox,
        tool,
        arguments: args.as_deref().map(files::arguments).transpose()?,
        address: address.map(|address| address.to_string()),
        grant: given(Reach { grant, allow: Vec::new() })?,
        ..request.map(|first| target(first, url)).transpose()?.unwrap_or_default()
    };
    let verdict = client.check_grant(request).await.answer()?;
    output::show(format, &verdict, draw)?;
    Ok(match verdict.verdict.as_str() {
        "allow" => 0,
        "defer" => 2,
        _ => 1,
    })
}

/// From `METHOD URL`, `URL` or `HOST:PORT`.
fn target(first: String, second: Option<String>) -> Result<CheckGrantRequest> {
    const FORMS: &str = "write a URL with its scheme, a method and such a URL, or HOST:PORT";
    let (method, target) = match second {
        Some(url) => (Some(first.to_ascii_uppercase()), url),
        None => (None, first),
    };
    if target.contains("://") {
        return Ok(CheckGrantRequest { method, url: Some(target), ..Default::default() });
    }
    ensure!(method.is_none(), "{target:?} is not a URL; {FORMS}");
    let parts = target.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse::<u16>().ok()?)));
    let (host, port) = parts.with_context(|| format!("{target:?} is not a request; {FORMS}"))?;
    let host = host.trim_matches(['[', ']']).to_owned();
    Ok(CheckGrantRequest { host: Some(host), port: Some(port.into()), ..Default::default() })
}

fn draw(it: &Verdict) -> String {
    let facts = [
        ("reason", Some(it.reason.clone())),
        ("message", Some(it.message.clone())),
        ("effect", it.effect.clone()),
        ("policy", Some(it.rules.join(", "))),
    ];
    format!("{}\n{}", output::one_line(&it.verdict), output::indent(&output::facts(facts)))
}
