//! A template's start command and readiness check, which run before its booted snapshot is taken.

use crate::{Result, guest};
use coppice_link::Link;
use coppice_proto::{
    Code, Id,
    guest::{Request, Start, request::Call},
    node::Warmup,
};
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// Sandboxes list it among their processes by this id.
const START_ID: &str = "pstart";
const POLL: Duration = Duration::from_millis(250);
/// With no check, a start command has this long to fail.
const SETTLE: Duration = Duration::from_secs(1);

pub async fn run(link: &Link, warmup: &Warmup) -> Result<()> {
    let (mut printed, mut checked) = (Vec::new(), Vec::new());
    let fails = async {
        if !warmup.start.is_empty() {
            let start = Start { id: START_ID.into(), argv: warmup.start.clone(), ..Start::default() };
            match guest::run(link, start, &mut printed).await {
                // It may have left a daemon.
                Ok(0) => {}
                Ok(code) => return format!("the start command exited with {code}"),
                Err(fault) => return format!("the start command did not run: {}", fault.message),
            }
        }
        std::future::pending().await
    };
    let ready = async {
        if warmup.ready.is_empty() && warmup.ready_port.is_none() {
            sleep(SETTLE).await;
        }
        while !is_ready(link, warmup, &mut checked).await? {
            sleep(POLL).await;
        }
        Result::Ok(())
    };
    let mut why = tokio::select! {
        biased;
        why = fails => why,
        ready = timeout(Duration::from_secs(warmup.timeout_seconds), ready) => match ready {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(fault)) => format!("the readiness check did not run: {}", fault.message),
            Err(_) => {
                let port = warmup.ready_port.map(|port| format!("port {port} was closed"));
                let check = (!warmup.ready.is_empty()).then(|| "the check failed".into());
                let unmet: Vec<_> = port.into_iter().chain(check).collect();
                format!("it was not ready within {} s: {}", warmup.timeout_seconds, unmet.join(", or "))
            }
        },
    };
    for (who, output) in [("the start command", printed), ("the check", checked)] {
        if !output.trim_ascii().is_empty() {
            why += &format!(
                "\n{who} printed:\n{}",
                String::from_utf8_lossy(output.trim_ascii()).replace('\0', "")
            );
        }
    }
    Err(Code::StartFailed.because(why))
}

async fn is_ready(link: &Link, warmup: &Warmup, printed: &mut Vec<u8>) -> Result<bool> {
    if let Some(port) = warmup.ready_port {
        let mut stream = guest::open(link, &Request { call: Some(Call::Dial(port)) }).await?;
        if guest::next_reply(&mut stream).await.is_err() {
            return Ok(false);
        }
    }
    if warmup.ready.is_empty() {
        return Ok(true);
    }
    let (check, mut output) = (
        Start { id: Id::random("warm").to_string(), argv: warmup.ready.clone(), ..Start::default() },
        Vec::new(),
    );
    let code = guest::run(link, check, &mut output).await?;
    *printed = output;
    Ok(code == 0)
}
