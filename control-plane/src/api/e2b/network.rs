//! E2B's network settings as a grant. There an allow beats a deny, so its denials become exceptions to
//! the one entry for the open internet, and each allow an entry of its own.

use super::{
    sandboxes,
    wire::{Answer, Call, Json, done, unsupported},
};
use crate::service::check;
use coppice_policy::{HeaderRule, HostPattern};
use coppice_proto::{Code, api};
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;

const EVERYTHING: &str = "0.0.0.0/0";
/// E2B has no IPv6, so a list of IPv4 denials is meant to be complete.
const ALL_IPV6: &str = "::/0";
pub const SECRET_OPENING: &str = "${e2b.secrets.";

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Network {
    allow_out: Option<Vec<String>>,
    deny_out: Option<Vec<String>>,
    dns_servers: Option<Vec<std::net::Ipv4Addr>>,
    rules: Option<BTreeMap<String, Vec<Rule>>>,
    egress_proxy: Option<Value>,
    #[serde(rename = "allow_internet_access")]
    internet: Option<bool>,
    /// These four are only taken at create.
    allow_public_traffic: Option<bool>,
    expose_localhost_ports: Option<bool>,
    mask_request_host: Option<String>,
    https_ports: Option<Vec<u32>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    transform: Option<Transform>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Transform {
    headers: Option<BTreeMap<String, String>>,
}

pub fn open_internet() -> api::Rule {
    api::Rule { host: "public".into(), all_ports: Some(true), ..Default::default() }
}

fn pattern(field: &str, text: &str) -> Answer<HostPattern> {
    match text.trim().parse() {
        Ok(HostPattern::Public) => {
            Err(check::invalid(format!("{field}: write {EVERYTHING} for every host")).into())
        }
        parsed => Ok(parsed.map_err(|why| check::invalid(format!("{field}: {why}")))?),
    }
}

fn allow_entry(host: &HostPattern) -> api::Rule {
    match host.to_string() {
        text if text == EVERYTHING => open_internet(),
        // As in E2B, a name opens only HTTP and HTTPS.
        text => api::Rule {
            host: text,
            all_ports: matches!(host, HostPattern::Network(_)).then_some(true),
            ..Default::default()
        },
    }
}

fn header_value(text: &str) -> Answer<String> {
    let mut parts = text.split(SECRET_OPENING);
    let mut value = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let end = part.find('}').unwrap_or(0);
        value += &[HeaderRule::OPENING, &part[..end].to_lowercase(), &part[end..]].concat();
    }
    if value.contains("${e2b.") {
        return Err(unsupported("this placeholder in a header rule", "it resolves only ${e2b.secrets.NAME}"));
    }
    Ok(value)
}

fn header_rule((host, rules): (String, Vec<Rule>)) -> Answer<api::HeaderRule> {
    let headers = rules.into_iter().filter_map(|rule| rule.transform?.headers).flatten();
    Ok(api::HeaderRule {
        host,
        set: headers.map(|(name, value)| Ok((name, header_value(&value)?))).collect::<Answer<_>>()?,
    })
}

impl Network {
    pub fn read(self, internet: Option<bool>) -> Answer<(api::Grant, api::Traffic)> {
        if self.egress_proxy.is_some() {
            return Err(unsupported("egressProxy", "the operator can set `gate.proxy` for all sandboxes"));
        }
        if self.expose_localhost_ports == Some(false) {
            return Err(unsupported("exposeLocalhostPorts: false", "set allowPublicTraffic to false"));
        }
        let read = |field, list: Option<Vec<String>>| -> Answer<Vec<_>> {
            list.iter().flatten().map(|it| pattern(field, it)).collect()
        };
        let (mut allowed, denied) = (read("allowOut", self.allow_out)?, read("denyOut", self.deny_out)?);
        let is_name = |host: &HostPattern| !matches!(host, HostPattern::Network(_));
        if denied.iter().any(is_name) {
            return Err(check::invalid("denyOut takes addresses and CIDRs, and no names").into());
        }
        let is_closed = [internet, self.internet].contains(&Some(false))
            || denied.iter().any(|it| it.to_string() == EVERYTHING);
        if allowed.iter().any(is_name) {
            if !is_closed && denied.is_empty() {
                return Err(check::invalid(format!(
                    "allowOut alone restricts nothing; add {EVERYTHING} to denyOut"
                ))
                .into());
            }
            allowed.extend(
                self.dns_servers
                    .into_iter()
                    .flatten()
                    .map(|it| HostPattern::Network(std::net::IpAddr::V4(it).into())),
            );
        }
        let mut allow: Vec<_> = allowed.iter().map(allow_entry).collect();
        if !is_closed {
            let except =
                denied.iter().map(ToString::to_string).chain(denied.first().map(|_| ALL_IPV6.into()));
            allow.push(api::Rule { except: except.collect(), ..open_internet() });
        }
        let headers = self.rules.into_iter().flatten().map(header_rule).collect::<Answer<_>>()?;
        let traffic = api::Traffic {
            public: self.allow_public_traffic.unwrap_or(true),
            host: self.mask_request_host,
            tls_ports: self.https_ports.unwrap_or_default(),
            resumes: false,
        };
        Ok((api::Grant { allow, headers, ..Default::default() }, traffic))
    }
}

/// What the grant in force comes to in E2B's terms.
pub fn describe(grant: &api::Grant, traffic: &api::Traffic) -> Value {
    let (open, named): (Vec<_>, Vec<_>) = grant.allow.iter().partition(|rule| rule.host == "public");
    let denied = open
        .iter()
        .map(|rule| Vec::from_iter(rule.except.iter().map(String::as_str).filter(|it| *it != ALL_IPV6)));
    let rule = |rule: &api::HeaderRule| {
        let headers =
            rule.set.iter().map(|(name, value)| (name, value.replace(HeaderRule::OPENING, SECRET_OPENING)));
        (rule.host.clone(), json!([{ "transform": { "headers": BTreeMap::from_iter(headers) } }]))
    };
    let mut network = json!({
        "allowOut": Vec::from_iter(named.iter().map(|rule| &rule.host)),
        "denyOut": denied.min_by_key(Vec::len).unwrap_or_else(|| vec![EVERYTHING]),
        "rules": Value::Object(grant.headers.iter().map(rule).collect()),
        "allowPublicTraffic": traffic.public,
        "httpsPorts": traffic.tls_ports,
    });
    if let Some(host) = &traffic.host {
        network["maskRequestHost"] = host.as_str().into();
    }
    network
}

pub async fn update(call: Call, Json(network): Json<Network>) -> Answer {
    let Network {
        allow_public_traffic: None,
        expose_localhost_ports: None,
        mask_request_host: None,
        https_ports: None,
        ..
    } = network
    else {
        return Err(check::invalid("only egress can be changed once a sandbox has been created").into());
    };
    let sandbox = sandboxes::find(&call, &call.id).await?.id;
    let grant = Some(call.caller().bound_for_e2b(network.read(None)?.0).await?);
    match call.caller().set_grant(api::SetGrantRequest { sandbox, grant }).await {
        // The SDKs take any 404 here for the sandbox's.
        Err(fault) if fault.code == Code::SecretNotFound => Err(check::invalid(fault.message).into()),
        set => done(set?),
    }
}
