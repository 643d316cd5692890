//! A team's whole log: exporting it, verifying it, and letting its oldest records go.

use super::chain::{self, Checkpoint, Claim, Verifier};
use crate::{
    Result, Service,
    catalog::ChainRow,
    micros, now,
    service::{ByteStream, Caller, check},
};
use coppice_proto::api;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use std::{pin::pin, sync::Arc};

const BATCH: i64 = 500;

pub(super) fn ends_of(chain: &ChainRow) -> [Checkpoint; 2] {
    let ChainRow { team, start_position, start_hash, start_signature, end_position, end_hash, end_signature } =
        chain.clone();
    [(start_position, start_hash, start_signature), (end_position, end_hash, end_signature)]
        .map(|(position, hash, signature)| Checkpoint { team: team.clone(), position, hash, signature })
}

impl Service {
    /// In batches, from after `start` up to `end`.
    fn lines(
        self: &Arc<Self>,
        start: &Checkpoint,
        end: i64,
    ) -> impl Stream<Item = Result<Vec<String>>> + use<> {
        stream::try_unfold(
            (self.clone(), start.team.clone(), start.position),
            move |(service, team, after)| async move {
                let (positions, lines): (Vec<_>, _) =
                    service.catalog.audit_lines(&team, [after, end], BATCH).await?.into_iter().unzip();
                Ok(positions.last().map(|last| (lines, (service, team, *last))))
            },
        )
    }

    pub(in crate::service) async fn forget_old_records(self: &Arc<Self>) -> Result<()> {
        let cutoff = now().saturating_sub(self.audit_retention.as_micros() as i64);
        for mut chain in self.catalog.chains().await? {
            let [start, end] = ends_of(&chain);
            let mut batches = pin!(self.lines(&start, end.position));
            let mut verifier = Verifier::new(start.clone(), &[Claim::Kept], &self.vault.audit_public_key());
            // What has been tampered with stays, for `verify` to find.
            let mut goes_on = start.holds(Claim::Kept, &self.vault.audit_public_key());
            while goes_on && let Some(lines) = batches.try_next().await? {
                let mut last = None;
                for line in lines {
                    let copied = verifier
                        .take(line.as_bytes())
                        .and_then(|it| humantime::parse_rfc3339(&it.copied).ok());
                    goes_on = copied.is_some_and(|time| micros(time) < cutoff);
                    if !goes_on {
                        break;
                    }
                    last = Some(verifier.at.clone());
                }
                let Some(Checkpoint { position, hash, .. }) = last else { break };
                let kept =
                    Checkpoint::signed(&self.vault.audit_key, Claim::Kept, &chain.team, position, hash);
                (chain.start_position, chain.start_hash, chain.start_signature) =
                    (position, kept.hash, kept.signature);
                self.catalog.move_start(&chain, now()).await?;
            }
        }
        Ok(())
    }
}

impl Caller {
    async fn ends(&self) -> Result<[Checkpoint; 2]> {
        let chain = self.service.catalog.chain(&self.team).await?;
        Ok(ends_of(&chain.unwrap_or_else(|| self.service.empty_chain(&self.team))))
    }

    pub async fn export_audit(self, request: api::ExportAuditRequest) -> Result<ByteStream> {
        self.service.catch_up(None).await?;
        let ([mut start, end], service) = (self.ends().await?, &self.service);
        let after = check::within("after", request.after.unwrap_or(0), 0..=end.position as u64)? as i64;
        if after > start.position {
            let line = service
                .catalog
                .audit_lines(&self.team, [after - 1, after], 1)
                .await?
                .pop()
                .unwrap_or_default()
                .1;
            start = Checkpoint::signed(
                &service.vault.audit_key,
                Claim::After,
                &self.team,
                after,
                chain::hash(line.as_bytes()),
            );
        }
        let lines = service.lines(&start, end.position).map_ok(|lines| lines.join("\n") + "\n");
        let [first, last] =
            [start, end].map(|it| stream::iter([Ok(it.as_line(&service.vault.audit_public_key()))]));
        Ok(first.chain(lines).chain(last).map_ok(Into::into).boxed())
    }

    pub async fn verify_audit(self, request: api::VerifyAuditRequest) -> Result<api::AuditVerification> {
        let public_key = self.service.vault.audit_public_key();
        let read = |text: String| {
            let signed = Checkpoint::parse(&self.team, &text).filter(|it| it.holds(Claim::End, &public_key));
            signed.ok_or_else(|| {
                check::invalid("that is not a checkpoint that this server has signed for this team")
            })
        };
        let earlier = request.checkpoint.map(read).transpose()?;
        self.service.catch_up(None).await?;
        loop {
            let [start, end] = self.ends().await?;
            let mut batches = pin!(self.service.lines(&start, end.position));
            let mut verifier = Verifier::new(start.clone(), &[Claim::Kept], &public_key);
            let is_at = |at: &Checkpoint, earlier: &Checkpoint| {
                (at.position, &at.hash) == (earlier.position, &earlier.hash)
            };
            let mut missed =
                earlier.as_ref().filter(|it| it.position >= start.position && !is_at(&start, it));
            while let Some(lines) = batches.try_next().await? {
                for line in lines {
                    verifier.take(line.as_bytes());
                    missed.take_if(|it| is_at(&verifier.at, it));
                }
            }
            if let Some(missed) = missed {
                verifier.object(format!(
                    "the log does not pass through the checkpoint at {}: it was rolled back",
                    missed.position
                ));
            }
            let found = verifier.finish(Some(end));
            // Retention may have dropped some meanwhile.
            if found.problems.is_empty() || self.ends().await?[0].position == start.position {
                return Ok(found);
            }
        }
    }
}
