//! `top`: what the running sandboxes use, as their guests count it.

use super::{exec::Signals, sandboxes, terminal};
use crate::{
    args::TopOptions,
    client::{Answer, Client},
    output::{self, or_dash},
    units::show_size,
};
use anyhow::Result;
use coppice_proto::api::{Empty, ListApprovalsRequest, Sample, Sandbox, SandboxRef};
use futures_util::{StreamExt, stream};
use std::{
    cmp::Reverse,
    io::{IsTerminal, stdout},
    time::Duration,
};
use tokio::{
    io::AsyncReadExt,
    time::{sleep, timeout},
};

/// Each takes a call into its guest.
const MOST_SAMPLED: usize = 200;
const AT_ONCE: usize = 32;
const PATIENCE: Duration = Duration::from_secs(2);
/// A guest takes no second sample sooner, and its first has the CPU time since it booted.
const FIRST_SPAN: Duration = Duration::from_millis(1100);
const OTHER_SCREEN: &str = "\x1b[?1049h";
const USUAL_SCREEN: &str = "\x1b[?1049l";
/// With Ctrl-C and Ctrl-D.
const QUIT: &[u8] = b"qQ\x03\x04";

type Row = (Sandbox, Option<Sample>);

/// The running ones. Those that are active, and then the newest, are sampled.
async fn sample(client: &Client, mut all: Vec<Sandbox>) -> Vec<Row> {
    all.retain(|it| it.state == "running");
    all.reverse();
    all.sort_by_key(|it| ["active", "waiting"].map(|activity| it.activity.as_deref() != Some(activity)));
    let ask = |(at, it): (usize, Sandbox)| {
        let (mut client, request) = (client.clone(), SandboxRef { sandbox: it.id.clone() });
        async move {
            let metrics = if at < MOST_SAMPLED {
                timeout(PATIENCE, client.get_metrics(request)).await.ok()
            } else {
                None
            };
            (it, metrics.and_then(|it| it.answer().ok()?.samples.pop()))
        }
    };
    stream::iter(all).enumerate().map(ask).buffered(AT_ONCE).collect().await
}

fn draw((it, sample): &Row) -> [String; 8] {
    let shown = |show: fn(&Sample) -> String| or_dash(&sample.as_ref().map(show));
    fn share(used: u64, all: u64) -> String {
        format!("{} of {} MiB", used >> 20, all >> 20)
    }
    [
        it.id.clone(),
        or_dash(&it.name),
        or_dash(&it.activity),
        shown(|it| format!("{:.0}%", it.cpu_percent)),
        shown(|it| share(it.memory_used_bytes, it.memory_bytes)),
        shown(|it| share(it.disk_used_bytes, it.disk_bytes)),
        it.template.clone(),
        output::filled(&it.node),
    ]
}

async fn look(client: &mut Client, sort: &str) -> Result<String> {
    let all = sandboxes::all(client).await?;
    let paused = all.iter().filter(|it| it.state == "paused").count();
    let (count, mut rows) = (all.len(), sample(client, all).await);
    rows.sort_by_cached_key(|(it, sample)| {
        let amount = sample.as_ref().map(|it| match sort {
            "cpu" => (it.cpu_percent * 100.0) as u64,
            "memory" => it.memory_used_bytes,
            _ => it.disk_used_bytes,
        });
        (Reverse(amount.filter(|_| sort != "name")), it.name.clone().unwrap_or_else(|| it.id.clone()))
    });
    let team = client.get_team(Empty {}).await.answer()?;
    let queue = client.list_approvals(ListApprovalsRequest::default()).await.answer()?;
    let (used, more) =
        (team.used.unwrap_or_default(), if queue.next_page_token.is_some() { "+" } else { "" });
    let summary = format!(
        "team {}: {} running, {paused} paused, {} other\nCPUs {}, memory {}; approvals waiting: {}{more}\n\n",
        team.name,
        rows.len(),
        count - rows.len() - paused,
        used.cpus,
        show_size(used.memory_bytes),
        queue.approvals.len(),
    );
    Ok(summary
        + &output::table(
            ["ID", "NAME", "ACTIVITY", "CPU", "MEMORY", "DISK", "TEMPLATE", "NODE"],
            rows.iter().map(draw),
        ))
}

pub async fn run(mut client: Client, options: TopOptions) -> Result<()> {
    look(&mut client, &options.sort).await?;
    sleep(FIRST_SPAN).await;
    if !stdout().is_terminal() {
        return output::print(&look(&mut client, &options.sort).await?);
    }
    let mut signals = Signals::catch()?;
    // Without a terminal on stdin, only a signal ends it.
    let keys = terminal::Mode::raw().ok();
    output::print(OTHER_SCREEN)?;
    let ended = tokio::select! {
        failed = watch(client, options) => failed,
        () = quit(), if keys.is_some() => Ok(()),
        _ = signals.next() => Ok(()),
    };
    output::print(USUAL_SCREEN).and(ended)
}

async fn quit() {
    let mut keys = tokio::io::stdin();
    while keys.read_u8().await.is_ok_and(|key| !QUIT.contains(&key)) {}
}

async fn watch(mut client: Client, options: TopOptions) -> Result<()> {
    loop {
        let text = look(&mut client, &options.sort)
            .await
            .unwrap_or_else(|error| output::printable(&format!("{error:#}")));
        let size = terminal::size();
        let lines = text
            .lines()
            .take(size.rows as usize - 1)
            .map(|line| format!("{}\x1b[K\r\n", output::clip(line, size.columns.max(2) as usize - 1)));
        // From the top, and clearing what is left of each line and below the last, so that it does not flicker.
        output::print(&format!("\x1b[H{}\x1b[J", String::from_iter(lines)))?;
        sleep(options.every.max(FIRST_SPAN)).await;
    }
}
