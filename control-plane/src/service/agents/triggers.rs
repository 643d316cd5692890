//! Checking a trigger, and turning one that is due into a turn.

use super::{MAX_OPEN_TURNS, manifest::span};
use crate::{
    Result, Service,
    catalog::TriggerRow,
    now,
    service::{Caller, check, history::instant},
};
use coppice_proto::{Id, api};
use croner::parser::{CronParser, Seconds, Year};
use jiff::{Timestamp, tz::TimeZone};
use serde_json::{Value, json};

const MAX_MESSAGE: usize = 16 << 10;

fn context(row: &TriggerRow) -> String {
    format!("trigger {} {} {}", row.agent, row.is_own, row.name)
}

fn next_tick(trigger: &api::Trigger, pattern: &str, after: i64) -> Result<i64> {
    let zone = trigger.time_zone.as_deref().map_or(Ok(TimeZone::UTC), |name| {
        TimeZone::get(name).map_err(|_| {
            check::invalid(format!(
                "{} is no time zone that the server has, such as Europe/Oslo",
                check::quoted(name)
            ))
        })
    })?;
    let refuse = |why: &str| {
        check::invalid(format!(
            "the cron pattern {} of the trigger {} {why}",
            check::quoted(pattern),
            trigger.name
        ))
    };
    check::within("the length of a cron pattern", pattern.len(), 0..=256)?;
    let cron = CronParser::builder()
        .seconds(Seconds::Disallowed)
        .year(Year::Disallowed)
        .build()
        .parse(pattern)
        .map_err(|why| refuse(&format!("needs five fields, such as \"0 8 * * MON\": {why}")))?;
    let after = jiff::ZonedDateTime::new(
        Timestamp::from_second(after / crate::SECOND).map_err(check::invalid)?,
        zone,
    );
    Ok(cron
        .find_next_occurrence(&after, false)
        .map_err(|_| refuse("has no next time"))?
        .timestamp()
        .as_microsecond())
}

impl Caller {
    /// One that the agent sets comes with the time of that. It goes by ids, since a name would let it probe its team.
    pub(super) async fn plan_trigger(
        &self,
        agent: &str,
        it: &api::Trigger,
        set_at: Option<i64>,
    ) -> Result<TriggerRow> {
        check::name(Some(&it.name))
            .map_err(|fault| check::invalid(format!("a trigger: {}", fault.message)))?;
        check::within(
            "the length of a trigger's message",
            it.message.as_ref().map_or(0, String::len),
            0..=MAX_MESSAGE,
        )?;
        let (from, caller) = (set_at.unwrap_or_else(now), self.clone());
        let refuse = |why: &str| Err(check::invalid(format!("the trigger {} {why}", it.name)));
        let (kind, due_at, subject) = match (
            (&it.after, &it.at, &it.cron),
            it.webhook == Some(true),
            (&it.approval, &it.sandbox, &it.task),
        ) {
            ((_, _, None), ..) if it.time_zone.is_some() => {
                return refuse("has a `time_zone`, which is only for `cron`");
            }
            ((Some(after), None, None), false, (None, None, None)) => {
                ("timer", Some(from + span("after", after, "3650d")?), None)
            }
            ((None, Some(at), None), false, (None, None, None)) => match instant("at", at)? {
                time if time < from && set_at.is_none() => return refuse("is in the past"),
                time => ("timer", Some(time), None),
            },
            ((None, None, Some(pattern)), false, (None, None, None)) => {
                ("cron", Some(next_tick(it, pattern, from)?), None)
            }
            ((None, None, None), true, (None, None, None)) => ("webhook", None, None),
            ((None, None, None), false, (Some(id), None, None)) => {
                ("approval", None, Some(self.approval(id).await?.id))
            }
            ((None, None, None), false, (None, Some(id), None)) if set_at.is_some() && !check::is_id(id) => {
                return refuse("needs a sandbox's id");
            }
            ((None, None, None), false, (None, Some(id), None)) => {
                ("sandbox", None, Some(self.sandbox(id).await?.spec.id))
            }
            ((None, None, None), false, (None, None, Some(id))) => {
                ("task", None, Some(caller.get_task(api::TaskRef { task: id.clone() }).await?.id))
            }
            _ => {
                let webhook = if set_at.is_none() { "`webhook`, " } else { "" };
                return refuse(&format!(
                    "needs just one of `after`, `at`, `cron`, {webhook}`approval`, `sandbox` and `task`"
                ));
            }
        };

        let row = TriggerRow {
            agent: agent.into(),
            is_own: set_at.is_some().into(),
            kind: kind.into(),
            due_at,
            subject,
            ..Default::default()
        };
        self.service.with_spec(row, it)
    }
}

impl Service {
    pub(super) fn with_spec(&self, mut row: TriggerRow, trigger: &api::Trigger) -> Result<TriggerRow> {
        (row.name, row.salt) = (trigger.name.clone(), Id::random("").to_string());
        Ok(TriggerRow { spec: self.vault.seal_message(&context(&row), trigger)?, ..row })
    }

    pub(super) fn spec_of(&self, row: &TriggerRow) -> Result<api::Trigger> {
        self.vault.open_message(&context(row), &row.spec)
    }

    /// How its subject has ended.
    async fn news_of(&self, kind: &str, id: &str) -> Result<Value> {
        let mut news = match kind {
            "approval" => self
                .catalog
                .held(id)
                .await?
                .map(|it| json!({ "state": it.state, "outcome": it.outcome, "comment": it.comment })),
            "sandbox" => self
                .catalog
                .sandbox_of_any_team(id)
                .await?
                .map(|it| json!({ "state": api::Sandbox::from(it).state })),
            "task" => self
                .catalog
                .task(id)
                .await?
                .map(|it| json!({ "state": it.state, "count": it.size, "succeeded": it.succeeded })),
            _ => return self.report_of(id).await.map(|it| it.unwrap_or_default().0),
        };
        news.get_or_insert_with(|| json!({ "state": "deleted" }))[kind] = id.into();
        Ok(news.unwrap_or_default())
    }

    pub(super) async fn fire_triggers(&self) -> Result<()> {
        loop {
            let mut due = Vec::new();
            for row in self.catalog.due_triggers(MAX_OPEN_TURNS).await? {
                let trigger = self.spec_of(&row)?;
                let news = match &row.subject {
                    Some(id) => Some(self.news_of(&row.kind, id).await?.to_string()),
                    None => None,
                };
                let next = trigger.cron.as_ref().and_then(|pattern| {
                    next_tick(&trigger, pattern, now())
                        .inspect_err(|fault| tracing::warn!("a trigger of agent {} ends: {fault}", row.agent))
                        .ok()
                });
                let occasion = format!("{} {} {:?} {:?}", row.is_own, row.name, row.due_at, row.subject);
                let turn =
                    self.new_turn(&row.agent, &row.kind, &row.name, &occasion, [trigger.message, news])?;
                due.push((row, turn, next));
            }
            if due.is_empty() {
                return Ok(());
            }
            self.catalog.fire_triggers(&due).await?;
            self.agents.stir();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cron_pattern_keeps_to_its_zones_clock() {
        let next = |pattern: &str, zone: &str, after: &str| {
            let trigger = api::Trigger { time_zone: Some(zone.into()), ..Default::default() };
            next_tick(&trigger, pattern, instant("", after).unwrap()).map(crate::rfc3339)
        };
        assert_eq!(
            next("0 9 * * *", "Europe/Oslo", "2030-03-30T08:00:00.5Z").unwrap(),
            "2030-03-31T07:00:00.000Z"
        );
        assert_eq!(next("*/15 * * * MON", "UTC", "2030-01-01").unwrap(), "2030-01-07T00:00:00.000Z");
        for (pattern, zone) in
            [("* * * * * *", "UTC"), ("0 0 31 2 *", "UTC"), ("61 * * * *", "UTC"), ("* * * * *", "Oslo")]
        {
            assert!(next(pattern, zone, "2030-01-01").is_err(), "{pattern} {zone}");
        }
    }
}
