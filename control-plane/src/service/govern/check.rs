//! What would be decided of a call, without making it.

use super::{Holder, ledger::Unanswered};
use crate::{
    Result,
    service::{Caller, check, grants::read_grant, tools::read_arguments},
};
use coppice_gate::{Route, route_of};
use coppice_policy::{
    Denial, Effect, Host, Http, Mandate, Method, Objection, Policy, Request, Ruling, Usd, Verdict,
};
use coppice_proto::{api, node::Cost};
use hyper::Uri;
use std::{net::IpAddr, time::SystemTime};

fn said<P>(Ruling { verdict, grounds }: Ruling<P>) -> api::Verdict {
    let (verdict, reason, message) = match verdict {
        Verdict::Allow(_) => ("allow", "granted", "The call would be sent.".into()),
        Verdict::Defer(_, why) => ("defer", why.code(), why.to_string()),
        Verdict::Deny(objection) => ("deny", objection.denial.code(), objection.to_string()),
    };
    api::Verdict {
        verdict: verdict.into(),
        reason: reason.into(),
        message,
        effect: grounds.effect.map(|it| it.name().into()),
        rules: grounds.rules,
    }
}

fn denied(objection: Objection) -> api::Verdict {
    said(Ruling::<()>::from(objection))
}

impl Caller {
    pub async fn check_grant(self, request: api::CheckGrantRequest) -> Result<api::Verdict> {
        let (mut holder, service) = (Holder::from(self.sandbox(&request.sandbox).await?), &self.service);
        if let Some(grant) = request.grant.clone() {
            holder.grant = read_grant(grant)?;
        }
        let (mandate, policy, mut amount) =
            (holder.charter()?.mandate, service.current_policy(&self.team).await?, None);
        let verdict = match (&request.tool, &request.url, &request.host) {
            (Some(tool), None, None) => match service
                .admit_call(&self.team, &mandate, tool, read_arguments(request.arguments.as_deref())?)
                .await?
            {
                Ok((it, _)) if it.is_held() => denied(Denial::ToolHeld.into()),
                Ok((_, call)) => {
                    amount = call.amount;
                    said(mandate.decide_tool(&policy, &call, SystemTime::now()))
                }
                Err(objection) => denied(objection),
            },
            (None, Some(_), None) | (None, None, Some(_)) => self.check_host(&mandate, &policy, &request)?,
            _ => return Err(check::invalid("give a `url`, a `host` and `port`, or a `tool`")),
        };
        if verdict.verdict == "deny" || request.grant.is_some() {
            return Ok(verdict);
        }
        let irreversible = (verdict.effect.as_deref() == Some(Effect::Irreversible.name())).into();
        let cost = Cost {
            requests: 1,
            irreversible,
            micro_usd: amount.map_or(0, |Usd(micros)| micros),
            model: None,
        };
        match service.check_affordable(&holder.id, cost).await {
            Ok(()) => Ok(verdict),
            Err(Unanswered::Denied(objection)) => {
                Ok(api::Verdict { effect: verdict.effect, ..denied(objection) })
            }
            Err(Unanswered::Failed(fault)) => Err(fault),
        }
    }

    fn check_host(
        &self,
        mandate: &Mandate,
        policy: &Policy,
        request: &api::CheckGrantRequest,
    ) -> Result<api::Verdict> {
        let bad_url = || check::invalid("the URL must be http:// or https://, with no user or password");
        let uri = request.url.as_deref().map(|url| url.parse::<Uri>().map_err(|_| bad_url())).transpose()?;
        let (host, port) = match &uri {
            Some(uri) => route_of(uri).map(|Route { host, port, .. }| (host, port)).ok_or_else(bad_url)?,
            None => (
                request.host.as_deref().unwrap_or_default().parse().map_err(check::invalid)?,
                check::within("port", request.port.unwrap_or(0), 1..=65_535)? as u16,
            ),
        };
        let method =
            request.method.as_deref().unwrap_or("GET").parse::<Method>().map_err(check::invalid)?.to_string();
        let given = request
            .address
            .as_deref()
            .map(|it| it.parse::<IpAddr>().map_err(|_| check::invalid("`address` is not an IP address")));
        let (gate, now) = (&self.service.gate, SystemTime::now());
        let address = match &host {
            Host::Address(address) => Some(*address),
            Host::Name(name) => {
                let lookup = mandate.decide_lookup(policy, name, now);
                if matches!(lookup.verdict, Verdict::Deny(_)) {
                    return Ok(api::Verdict { effect: None, ..said(lookup) });
                }
                given.transpose()?.or(gate.upstream.fixed_address(&host))
            }
        };
        let http = uri.as_ref().map(|uri| Http {
            method: &method,
            path: uri.path(),
            upgrade: false,
            overridden: false,
        });
        let asked = Request {
            host: &host,
            alias: None,
            port,
            addresses: address.as_ref().map(std::slice::from_ref),
            http,
        };
        Ok(said(mandate.decide(policy, &gate.network.read(), &asked, now)))
    }
}
