//! What sandboxes have used, and what has happened to them.

use crate::{
    args::{Format, UsageOptions},
    client::{Answer, Client},
    output,
};
use anyhow::Result;
use coppice_proto::{
    Fault,
    api::{Event, ReadEventsRequest, UsageRequest, UsageRow},
};
use std::time::Duration;

const RECONNECT: Duration = Duration::from_secs(1);

pub async fn usage(mut client: Client, options: UsageOptions) -> Result<()> {
    let UsageOptions { by, from, to, team, format } = options;
    let usage = client.get_usage(UsageRequest { by, from, to, team }).await.answer()?;
    output::show(format, &usage, |usage| {
        let row = |it: &UsageRow| {
            let [time, cpu, memory] =
                [it.seconds, it.cpu_seconds, it.gib_seconds].map(|it| format!("{it:.1}"));
            [it.team.clone(), output::filled(&it.group), time, cpu, memory]
        };
        output::table(["TEAM", "GROUP", "SECONDS", "CPU-SECONDS", "GIB-SECONDS"], usage.rows.iter().map(row))
    })?;
    if usage.truncated {
        output::hint("these are only the largest; narrow it with --from and --to");
    }
    Ok(())
}

pub async fn events(mut client: Client, after: Option<u64>, follow: bool, format: Format) -> Result<()> {
    let (mut after, mut warned) = (after.or((!follow).then_some(0)), false);
    loop {
        let mut stream = client.read_events(ReadEventsRequest { after, follow }).await.answer();
        warned &= stream.is_err();
        let fault = loop {
            let next = match &mut stream {
                Ok(stream) => stream.message().await.map_err(Fault::from),
                Err(fault) => Err(fault.clone()),
            };
            let Ok(Some(event)) = next else { break next.err() };
            if !output::is_read(line(&event, format)?)? {
                return Ok(());
            }
            after = Some(event.position);
        };
        match fault {
            Some(fault) if !(follow && fault.code.retryable()) => return Err(fault.into()),
            None if !follow => return Ok(()),
            _ if warned => {}
            _ if after.is_some() => output::hint("the server has gone; reconnecting"),
            _ => output::hint("the server has gone; reconnecting, and with no --after, events may be missed"),
        }
        warned = true;
        tokio::time::sleep(RECONNECT).await;
    }
}

fn line(event: &Event, format: Format) -> Result<String> {
    if format.json {
        return Ok(output::visible_json(&serde_json::to_string(event)?) + "\n");
    }
    Ok(output::columns([[
        event.position.to_string(),
        output::time(&event.time),
        format!("{:9}", event.kind),
        event.sandbox.clone(),
        output::filled(&event.node),
        event.detail.clone().unwrap_or_default(),
    ]]))
}
