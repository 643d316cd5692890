//! Decisions, as users list them and have them explained.

use super::chain::Line;
use crate::{
    Result,
    catalog::{DecisionRow, Filter, Latest, Page},
    rfc3339,
    service::{Caller, check, history::instant, json::from_json, paging},
};
use coppice_gate::audit::Decision;
use coppice_proto::{Code, api};
use std::collections::HashSet;

const MAX_INPUTS: usize = 20;
/// How far back to look for those, by turns, since each key pressed in a terminal is a record.
const REACHES: [i64; 3] = [50, 1000, 10_000];
const MAX_RELATED: i64 = 50;
const MAX_MARKING: i64 = 1000;
/// Of those whose inputs a fork has inherited.
const MAX_ANCESTORS: usize = 32;

pub struct Recorded {
    pub row: DecisionRow,
    pub decision: Decision,
}

impl From<DecisionRow> for Recorded {
    fn from(row: DecisionRow) -> Recorded {
        Recorded { decision: from_json::<Line>(&row.line).record.decision.unwrap_or_default(), row }
    }
}

impl From<Recorded> for api::Decision {
    fn from(Recorded { row, decision: it }: Recorded) -> Self {
        api::Decision {
            id: row.id,
            time: rfc3339(row.created_at),
            sandbox: it.sandbox,
            kind: it.kind,
            host: it.host,
            port: it.port.map(Into::into),
            method: it.method,
            path: it.path,
            verdict: it.verdict,
            reason: it.reason,
            effect: it.effect.map(|it| it.name().into()),
            secret: it.secret,
            secret_version: it.secret_version,
            outcome: row.outcome,
            tool: it.tool,
            tool_version: it.tool_version,
            arguments: it.arguments.map(|it| it.to_string()),
            detail: it.detail,
            key: it.key,
            intent: it.intent,
            process: it.process,
            snapshot: it.snapshot,
            context: it.context,
            policy_version: it.policy_version,
            rules: it.rules,
            history: it.history.into_iter().collect(),
            marks: it.marks.into_iter().collect(),
            approval: it.approval,
            approver: it.approver,
            input_digest: row.input_digest,
            input_bytes: row.input_bytes.map(|it| it as u64),
            tokens: row.tokens.map(|it| it as u64),
            usd: it.usd.map(|it| it.to_string()),
            compensation: row.compensation.as_deref().map(from_json),
            compensated: row.compensated == 1,
        }
    }
}

/// The first page, for a search that goes back in time.
pub fn before_all(limit: i64) -> Page {
    Page { after: (i64::MAX, String::new()), limit }
}

fn oldest_first(rows: Vec<DecisionRow>) -> Vec<api::Decision> {
    rows.into_iter().rev().map(|row| Recorded::from(row).into()).collect()
}

fn check_word(what: &str, word: Option<&str>, words: &[&str]) -> Result<()> {
    match word.filter(|word| !words.contains(word)) {
        Some(word) => Err(check::invalid(format!(
            "a {what} is one of {}, not {}",
            words.join(", "),
            check::quoted(word)
        ))),
        None => Ok(()),
    }
}

impl Caller {
    pub async fn list_decisions(self, request: api::ListDecisionsRequest) -> Result<api::DecisionList> {
        let mut page = paging::page(request.page_size, request.page_token.as_deref())?;
        let before = request.before.as_deref().map(|it| instant("before", it)).transpose()?;
        match (request.newest_first, before) {
            (false, Some(_)) => return Err(check::invalid("`before` is only for `newest_first`")),
            (true, _) if page.after.1.is_empty() => page.after.0 = before.unwrap_or(i64::MAX),
            _ => {}
        }
        let (kind, verdict) = (request.kind.as_deref(), request.verdict.as_deref());
        check_word("kind", kind, &coppice_proto::DECISION_KINDS).and(check_word(
            "verdict",
            verdict,
            &["allow", "deny", "defer"],
        ))?;
        let sandbox = self.id_of_any_sandbox(request.sandbox).await?;
        if page.after.1.is_empty() {
            self.service.catch_up(sandbox.as_deref()).await?;
        }
        let filter =
            Filter { sandbox: sandbox.as_deref(), kind, verdict, newest_first: request.newest_first };
        let mut rows = self.service.catalog.list_decisions(&self.team, filter, &page).await?;
        let next_page_token = paging::next_token(&mut rows, &page, |row| (row.created_at, &row.id));
        Ok(api::DecisionList {
            decisions: rows.into_iter().map(|row| Recorded::from(row).into()).collect(),
            next_page_token,
        })
    }

    /// It does not wait for the nodes' spools, so the last moment's can be missing.
    pub async fn list_tree_effects(self, request: api::SandboxRef) -> Result<api::DecisionList> {
        let family = self.sandbox(&request.sandbox).await?.spec.lineage.family;
        let rows = self
            .service
            .catalog
            .effects_of_family(&self.team, &family, coppice_proto::MAX_EFFECTS as i64)
            .await?;
        Ok(api::DecisionList { decisions: oldest_first(rows), next_page_token: None })
    }

    /// Newest first, from before the page's place.
    pub(in crate::service) async fn latest_decisions(
        &self,
        sandbox: Option<&str>,
        page: &Page,
    ) -> Result<Vec<Recorded>> {
        if page.after.1.is_empty() {
            self.service.catch_up(sandbox).await?;
        }
        let rows = self.service.catalog.latest_decisions(&self.team, sandbox, Latest::Any, 0, page).await?;
        Ok(rows.into_iter().map(Into::into).collect())
    }

    pub(in crate::service) async fn effects_since(
        &self,
        sandbox: &str,
        time: i64,
    ) -> Result<Vec<api::Decision>> {
        let (catalog, page) = (&self.service.catalog, before_all(coppice_proto::MAX_EFFECTS as i64));
        catalog
            .latest_decisions(&self.team, Some(sandbox), Latest::Effects, time, &page)
            .await
            .map(oldest_first)
    }

    pub(in crate::service) async fn compensations_of(&self, agent: &str) -> Result<Vec<api::Decision>> {
        self.service.catch_up(None).await?;
        self.service
            .catalog
            .compensatable(&self.team, agent, coppice_proto::MAX_EFFECTS as i64)
            .await
            .map(oldest_first)
    }

    pub(in crate::service) async fn recorded(&self, id: &str) -> Result<Recorded> {
        let (missing, catalog) = (
            || Code::DecisionNotFound.because(format!("no decision {}", check::quoted(id))),
            &self.service.catalog,
        );
        if !check::is_name(id) {
            return Err(missing());
        }
        // Its outcome may still be in a spool too.
        let known = catalog.decision(&self.team, id).await?.map(|row| Recorded::from(row).decision.sandbox);
        self.service.catch_up(known.as_deref()).await?;
        catalog.decision(&self.team, id).await?.map(Into::into).ok_or_else(missing)
    }

    pub async fn explain_decision(self, request: api::DecisionRef) -> Result<api::Explanation> {
        let (it, service) = (self.recorded(&request.decision).await?, &self.service);
        let mut story = api::Explanation::default();
        if let Some(digest) = &it.decision.grant {
            let grant = service
                .catalog
                .grant_record(&self.team, digest)
                .await?
                .and_then(|line| from_json::<Line>(&line).record.grant);
            story.grant = grant.and_then(|grant| serde_json::from_value(grant).ok());
        }
        if !it.decision.rules.is_empty() {
            let policy = service.policy_at(&self.team, it.decision.policy_version.unwrap_or(0)).await?;
            story.rules = it
                .decision
                .rules
                .iter()
                .filter_map(|name| Some((name.clone(), policy.statement(name)?.into())))
                .collect();
        }
        if let Some(approval) = &it.decision.approval {
            story.approval =
                service.catalog.held(approval).await?.filter(|row| row.team == self.team).map(Into::into);
            story.related =
                oldest_first(service.catalog.decisions_about(&self.team, approval, MAX_RELATED).await?);
            story.related.retain(|other| other.id != it.row.id);
        }
        if let Some(digest) = &it.decision.context {
            story.context = self.explain_context(&it.decision.sandbox, digest).await?;
        }
        story.inputs = self.inputs_before(&it).await?;
        if !it.decision.history.is_empty() {
            let mut unexplained = it.decision.history.clone();
            for marking in
                self.before(&it, Latest::Marking, MAX_MARKING).await?.into_iter().map(Recorded::from)
            {
                // The latest call that found the label missing is the one that brought it.
                let brought = &(&marking.decision.marks - &marking.decision.history) & &unexplained;
                if !brought.is_empty() {
                    unexplained = &unexplained - &brought;
                    story.marked_by.insert(0, marking.into());
                }
            }
        }
        Ok(api::Explanation { decision: Some(it.into()), ..story })
    }

    /// Oldest first. Of the writes to one command's stdin, the latest stands for all.
    async fn inputs_before(&self, it: &Recorded) -> Result<Vec<api::Decision>> {
        let mut inputs = Vec::new();
        for reach in REACHES {
            let (rows, mut commands) = (self.before(it, Latest::Inputs, reach).await?, HashSet::new());
            let is_all = rows.len() < reach as usize;
            let distinct = rows.into_iter().map(Recorded::from).filter(|Recorded { decision, .. }| {
                decision.kind != "api"
                    || decision.method.as_deref() != Some("stdin")
                    || commands.insert(decision.detail.clone())
            });
            inputs = distinct.take(MAX_INPUTS).map(Into::into).collect();
            if is_all || inputs.len() == MAX_INPUTS {
                break;
            }
        }
        inputs.reverse();
        Ok(inputs)
    }

    /// Newest first: the holder's own, then those that its ancestors had made when it was delegated.
    async fn before(&self, it: &Recorded, which: Latest, limit: i64) -> Result<Vec<DecisionRow>> {
        let (catalog, holder, mut found) = (&self.service.catalog, &it.decision.sandbox, Vec::new());
        if holder.is_empty() {
            return Ok(found);
        }
        let line = catalog.line_of(holder).await?;
        let inherited = line.windows(2).take(MAX_ANCESTORS).map(|pair| (&pair[1].id, pair[0].created_at));
        for (holder, until) in Vec::from_iter([(holder, it.row.created_at)].into_iter().chain(inherited)) {
            let page = Page { after: (until, String::new()), limit: limit - found.len() as i64 };
            if page.limit > 0 {
                found.extend(catalog.latest_decisions(&self.team, Some(holder), which, 0, &page).await?);
            }
        }
        Ok(found)
    }
}
