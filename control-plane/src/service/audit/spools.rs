//! Copying spools into the teams' chains.

use super::chain::{self, Checkpoint, Claim};
use crate::{
    LOCAL, Result, Service,
    catalog::{ChainRow, Copying, Indexed},
    micros, now, rfc3339,
};
use coppice_gate::audit::{Outcome, Record};
use coppice_proto::{Code, node::AuditCursor};
use futures_util::future::join_all;
use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

/// A smaller batch than this was the end of the spool when it was read.
const FULL_BATCH: u64 = 256 << 10;
/// How long a listing waits for a node's latest records.
const PATIENCE: Duration = Duration::from_secs(3);

/// A line of a spool, and what it says.
type Entry = (String, Record);

fn gap(why: String) -> Entry {
    let record = Record { gap: Some(why), ..Record::default() };
    (serde_json::to_string(&record).unwrap_or_default(), record)
}

/// By team, and the hash of the last line. A break in the spool's chain is noted for the teams that are near it.
fn sort(spool: &str, lines: Vec<String>, mut hash: Option<String>) -> (BTreeMap<String, Vec<Entry>>, String) {
    let (mut teams, mut is_broken) = (BTreeMap::<_, Vec<Entry>>::new(), false);
    for line in lines {
        let previous = hash.replace(chain::hash(format!("{line}\n").as_bytes()));
        let record = serde_json::from_str::<Record>(&line).ok();
        is_broken |=
            previous.is_some_and(|previous| record.as_ref().is_none_or(|it| it.previous != previous));
        record
            .into_iter()
            .for_each(|record| teams.entry(record.team.clone()).or_default().push((line.clone(), record)));
    }
    if is_broken {
        let why = format!("records of the spool {spool} were changed or lost before they were copied");
        tracing::error!("{why}");
        teams.values_mut().for_each(|entries| entries.insert(0, gap(why.clone())));
    }
    (teams, hash.unwrap_or_default())
}

fn add(sum: &mut Outcome, more: Outcome) {
    let had = std::mem::take(sum);
    *sum = Outcome {
        text: more.text.or(had.text),
        input_digest: more.input_digest.or(had.input_digest),
        input_bytes: more.input_bytes.or(had.input_bytes),
        tokens: more.tokens.or(had.tokens),
        compensation: more.compensation.or(had.compensation),
    };
}

impl Service {
    /// Brings the log up to date for one holder, or for all.
    pub(super) async fn catch_up(&self, holder: Option<&str>) -> Result<()> {
        let mut nodes = Vec::new();
        if self.fleet().is_ok() && !holder.is_some_and(crate::is_key) {
            let row = self.catalog.sandbox_of_any_team(holder.unwrap_or_default()).await?;
            nodes = row.map_or_else(|| self.view.up(), |row| vec![row.node]);
        }
        self.copy_spools(nodes).await
    }

    /// Gets what this replica and those nodes that answer have recorded. The others' records come when they are back.
    pub(in crate::service) async fn copy_spools(&self, nodes: Vec<String>) -> Result<()> {
        if self.fleet().is_ok() {
            let copies: Vec<_> = nodes.iter().map(|node| self.copy_spool(node)).collect();
            let _ = tokio::time::timeout(PATIENCE, join_all(copies)).await;
        }
        self.copy_own_spool().await
    }

    /// With one machine, that is also the node's.
    pub(in crate::service) async fn copy_own_spool(&self) -> Result<()> {
        let read = |offset| async move {
            let read = self.gate.spool.read(offset).await;
            read.map_err(|error| Code::StoreFailed.because(format!("the audit spool: {error}")))
        };
        self.copy_records(self.fleet().map_or(LOCAL, |fleet| &fleet.spool), read).await
    }

    /// Brings the log up to date with every decision that the node made before the call.
    pub(in crate::service) async fn copy_spool(&self, node: &str) -> Result<()> {
        let read = |offset| async move {
            let batch = self.node(node).await?.read_audit(AuditCursor { offset }).await?.into_inner();
            Ok((batch.lines, batch.next_offset))
        };
        self.copy_records(node, read).await
    }

    async fn copy_records<F>(&self, spool: &str, read: impl Fn(u64) -> F) -> Result<()>
    where
        F: Future<Output = Result<(Vec<String>, u64)>>,
    {
        let _alone = self.locks.lock(format!("spool {spool}")).await;
        loop {
            let (offset, hash) = self.catalog.spool_end(spool).await?.unzip();
            let offset = offset.unwrap_or(0);
            let (lines, next) = read(offset as u64).await?;
            if next != offset as u64 {
                let (teams, hash) = sort(spool, lines, hash);
                let Some(mut copying) = self.catalog.begin_copy(spool, offset, (next as i64, &hash)).await?
                else {
                    continue;
                };
                for (team, entries) in teams {
                    self.append(&mut copying, spool, &team, entries).await?;
                }
                copying.commit().await?;
            }
            if next.abs_diff(offset as u64) < FULL_BATCH {
                return Ok(());
            }
        }
    }

    pub(super) fn empty_chain(&self, team: &str) -> ChainRow {
        let [start, end] = [Claim::Kept, Claim::End]
            .map(|claim| Checkpoint::signed(&self.vault.audit_key, claim, team, 0, chain::hash(b"")));
        ChainRow {
            team: team.into(),
            start_position: 0,
            start_hash: start.hash,
            start_signature: start.signature,
            end_position: 0,
            end_hash: end.hash,
            end_signature: end.signature,
        }
    }

    async fn append(
        &self,
        copying: &mut Copying,
        spool: &str,
        team: &str,
        mut entries: Vec<Entry>,
    ) -> Result<()> {
        let mut chain = copying.chain(&self.empty_chain(team)).await?;
        // Or a forged end would be signed along with the next record.
        if !super::log::ends_of(&chain)[1].holds(Claim::End, &self.vault.audit_public_key()) {
            entries.insert(0, gap("the end of the log had been changed in the database".into()));
        }
        let (copied, mut lines) = (rfc3339(now()), Vec::new());
        let mut decisions = HashMap::<String, Indexed>::new();
        for (text, Record { id, time, decision, outcome, grant, .. }) in entries {
            chain.end_position += 1;
            let (position, line) =
                (chain.end_position, chain::line(chain.end_position, &chain.end_hash, spool, &copied, &text));
            chain.end_hash = chain::hash(line.as_bytes());
            lines.push(line);
            if let Some(decision) = decision {
                let created_at = humantime::parse_rfc3339(&time).map_or(0, micros);
                decisions.insert(
                    id.clone(),
                    Indexed { id, position, created_at, decision, outcome: outcome.unwrap_or_default() },
                );
            } else if let Some(outcome) = outcome {
                match decisions.get_mut(&id) {
                    Some(fresh) => add(&mut fresh.outcome, outcome),
                    None => copying.index_outcome(&id, outcome).await?,
                }
            } else if grant.is_some() {
                copying.index_grant(team, &id, position).await?;
            }
        }
        chain.end_signature = Checkpoint::signed(
            &self.vault.audit_key,
            Claim::End,
            team,
            chain.end_position,
            chain.end_hash.clone(),
        )
        .signature;
        copying.append(&chain, lines).await?;
        copying.index_decisions(team, decisions.into_values().collect()).await
    }
}
