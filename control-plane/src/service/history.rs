//! What has happened: the stream of lifecycle events, and usage.

use super::{Caller, access::check_current, check, json::from_json};
use crate::{Result, SECOND, catalog::EventRow, now, rfc3339};
use coppice_proto::{Code, api};
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use std::{collections::BTreeMap, time::Duration};

const BATCH: i64 = 1000;
const POLL: Duration = Duration::from_millis(250);
const DEFAULT_SPAN: i64 = 30 * 86_400 * SECOND;
const MAX_ROWS: usize = 10_000;

impl From<EventRow> for api::Event {
    fn from(EventRow { position, created_at, kind, sandbox, node, detail }: EventRow) -> Self {
        api::Event { position: position as u64, time: rfc3339(created_at), kind, sandbox, node, detail }
    }
}

pub(super) fn instant(what: &str, text: &str) -> Result<i64> {
    let parsed = text.parse().or_else(|_| format!("{text}T00:00:00Z").parse::<jiff::Timestamp>());
    let parsed = parsed.map_err(|_| {
        check::invalid(format!(
            "{what} is a date or an RFC 3339 time, such as 2030-01-31T12:00:00Z, not {}",
            check::quoted(text)
        ))
    })?;
    Ok(parsed.as_microsecond().max(0))
}

impl Caller {
    pub async fn read_events(
        self,
        request: api::ReadEventsRequest,
    ) -> Result<BoxStream<'static, Result<api::Event>>> {
        let last = self.team_named(None).await?.last_event;
        let after = check::within("after", request.after.unwrap_or(last as u64), 0..=last as u64)? as i64;
        let next = self.service.catalog.events_after(&self.team, after, 1).await?.pop();
        if after > 0 && after < last && next.is_none_or(|next| next.position > after + 1) {
            return Err(Code::EventsExpired.because(format!(
                "the events after {after} are no longer kept; list the sandboxes, and go on from now"
            )));
        }
        let batches = stream::try_unfold((self, after), move |(caller, after)| async move {
            let service = &caller.service;
            loop {
                service
                    .catalog
                    .key(&caller.access.key.id)
                    .await?
                    .as_ref()
                    .map_or(Err(Code::Unauthenticated.because("the API key is gone")), check_current)?;
                let rows = service.catalog.events_after(&caller.team, after, BATCH).await?;
                match rows.last().map(|row| row.position) {
                    Some(last) => {
                        return Result::<_>::Ok(Some((
                            stream::iter(rows).map(|row| Ok(row.into())),
                            (caller, last),
                        )));
                    }
                    None if !request.follow => return Ok(None),
                    None => service.check_open()?,
                }
                tokio::time::sleep(POLL).await;
            }
        });
        Ok(batches.try_flatten().boxed())
    }

    pub async fn get_usage(self, request: api::UsageRequest) -> Result<api::Usage> {
        let teams = match request.team.as_deref() {
            Some("*") => self.need_operator().and(self.service.catalog.all_teams().await)?,
            name => vec![self.team_named(name).await?],
        };
        let to = request.to.map_or(Ok(now()), |it| instant("to", &it))?;
        let from = request.from.map_or(Ok((to - DEFAULT_SPAN).max(0)), |it| instant("from", &it))?;
        let by = request.by.as_deref().unwrap_or("team");
        let label = by.strip_prefix("label:");
        if label.is_none() && !["team", "sandbox"].contains(&by) {
            return Err(check::invalid(format!(
                "by is team, sandbox or label:NAME, not {}",
                check::quoted(by)
            )));
        }
        if from >= to {
            return Err(check::invalid("from must come before to"));
        }
        let mut rows = Vec::new();
        for team in teams {
            let mut groups = BTreeMap::<String, api::UsageRow>::new();
            let summed = self.service.catalog.sum_runs(&team.id, [from, to], by == "sandbox", |run| {
                let value = |name| {
                    from_json::<BTreeMap<String, String>>(&run.labels).remove(name).unwrap_or_default()
                };
                let (sum, seconds) = (
                    groups.entry(label.map_or(run.sandbox, value)).or_default(),
                    run.milliseconds as f64 / 1e3,
                );
                sum.seconds += seconds;
                sum.cpu_seconds += seconds * run.cpus as f64;
                sum.gib_seconds += seconds * run.memory_bytes as f64 / f64::from(1 << 30);
            });
            summed.await?;
            rows.extend(groups.into_iter().map(|(group, sum)| api::UsageRow {
                team: team.name.clone(),
                group,
                ..sum
            }));
        }
        rows.sort_by(|a, b| b.gib_seconds.total_cmp(&a.gib_seconds));
        let truncated = rows.len() > MAX_ROWS;
        rows.truncate(MAX_ROWS);
        Ok(api::Usage { rows, truncated, from: rfc3339(from), to: rfc3339(to) })
    }
}
