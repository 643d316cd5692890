//! The process service: commands and terminals.

use super::connect::{Call, Frames, Messages, no_method, respond, timed_out};
use crate::{
    Result,
    service::{Inside, Replies, check, unexpected},
};
use axum::response::Response;
use base64::{Engine, prelude::BASE64_STANDARD};
use coppice_images::reference::split_tag;
use coppice_proto::{
    Code, api,
    guest::{self, reply::Kind},
};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};
use std::{collections::BTreeMap, pin::Pin, time::Duration};

/// Joins its arguments into one script and runs that.
const JOIN: &str = r#"printf -v __script %s "$@"; set --; eval "unset __script; $__script""#;
const OWN_VARIABLES: [&str; 3] = ["E2B_SANDBOX", "E2B_SANDBOX_ID", "E2B_TEMPLATE_ID"];
const PROMPT_WAIT: Duration = Duration::from_secs(2);
const CANNOT_RUN: i32 = 126;

#[derive(Deserialize)]
struct Start {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pty {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    cols: u32,
    rows: u32,
}

impl From<Pty> for api::Terminal {
    fn from(Pty { size }: Pty) -> Self {
        api::Terminal { columns: size.cols.max(1), rows: size.rows.max(1) }
    }
}

/// Every request about one process has this form, with the fields that it needs.
#[derive(Deserialize)]
struct About {
    process: Selector,
    input: Option<Input>,
    signal: Option<Value>,
    pty: Option<Pty>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Selector {
    Pid(u32),
    Tag(String),
}

impl Selector {
    fn id(&self) -> String {
        match self {
            Selector::Pid(pid) => format!("#{pid}"),
            Selector::Tag(tag) => format!("@{tag:.300}"),
        }
    }
}

#[derive(Deserialize)]
struct Input {
    #[serde(default, alias = "pty")]
    stdin: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Streamed {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

pub async fn answer(inside: Inside, method: &str, call: Call) -> Response {
    let (user, timeout_ms) = (call.user.clone(), call.timeout_ms);
    if !["Start", "Connect", "StreamInput"].contains(&method) {
        return respond(unary(&inside, method, call).await);
    }
    let (frames, responder) = call.open();
    let messages = async {
        match method {
            "Start" => start(&inside, frames.only().await?, user, timeout_ms).await,
            "Connect" => Ok(events(inside.attach(frames.only::<About>().await?.process.id()).await?)),
            _ => stream_input(&inside, frames).await,
        }
    };
    responder.respond(messages.await, json!({ "event": { "keepalive": {} } }))
}

async fn unary(inside: &Inside, method: &str, call: Call) -> Result<Value> {
    if method == "List" {
        return Ok(json!({ "processes": Vec::from_iter(inside.running().await?.into_iter().map(describe)) }));
    }
    let About { process, input, signal, pty } = call.message().await?;
    match (method, input, signal, pty) {
        ("SendInput", Some(input), ..) => send(inside, &process, input).await?,
        ("CloseStdin", ..) => inside.write_stdin(process.id(), None, true).await?,
        ("SendSignal", _, Some(it), _) if it == "SIGNAL_SIGKILL" || it == 9 => {
            inside.signal(process.id(), 9).await?
        }
        ("SendSignal", _, Some(it), _) if it == "SIGNAL_SIGTERM" || it == 15 => {
            inside.signal(process.id(), 15).await?
        }
        ("Update", .., Some(pty)) => inside.resize(process.id(), pty.into()).await?,
        ("SendInput" | "SendSignal" | "Update", ..) => {
            return Err(check::invalid("the input, signal or size is missing or unknown"));
        }
        _ => return Err(no_method()),
    }
    Ok(json!({}))
}

fn own_variables(inside: &Inside) -> impl Iterator<Item = (String, String)> {
    let values = ["true", inside.id(), split_tag(inside.template()).0];
    OWN_VARIABLES.into_iter().zip(values).map(|(name, value)| (name.into(), value.into()))
}

fn describe(mut process: guest::Process) -> Value {
    process.env.retain(|name, _| !OWN_VARIABLES.contains(&&**name));
    let (cmd, args) = process.argv.split_first().unzip();
    let given = |text: &str| (!text.is_empty()).then(|| text.to_owned());
    let config = json!({ "cmd": cmd, "args": args, "envs": process.env, "cwd": given(&process.workdir) });
    json!({ "pid": process.pid, "tag": given(&process.tag), "config": config })
}

/// The SDKs pass a whole script as one argument, and Linux takes only so long a one.
fn fit(mut argv: Vec<String>) -> Vec<String> {
    if let [shell, .., flag, script] = &mut argv[..]
        && shell == "/bin/bash"
        && flag == "-c"
        && script.len() > check::MAX_ARGUMENT_BYTES
    {
        let script = std::mem::replace(script, JOIN.into());
        argv.push("/bin/bash".into());
        let mut rest = &script[..];
        while !rest.is_empty() {
            let part;
            (part, rest) = rest.split_at(rest.floor_char_boundary(check::MAX_ARGUMENT_BYTES));
            argv.push(part.into());
        }
    }
    argv
}

async fn start(inside: &Inside, start: Start, user: String, timeout_ms: Option<u64>) -> Result<Messages> {
    let Config { cmd, args, envs, cwd } = start.process;
    let request = api::StartProcessRequest {
        argv: fit([cmd].into_iter().chain(args).collect()),
        env: own_variables(inside).chain(envs).collect(),
        user: Some(user),
        workdir: cwd,
        timeout_ms,
        stdin: start.stdin.unwrap_or(true),
        terminal: start.pty.map(Into::into),
        ..Default::default()
    };
    let has_terminal = request.terminal.is_some();
    let replies = inside.start(request, start.tag.unwrap_or_default()).await?;
    let replies = if has_terminal { await_prompt(replies).await } else { replies };
    let replies = replies.flat_map(|reply| match reply {
        // Harnesses look for a failed command here, as `docker exec` gives.
        Err(fault) if fault.code == Code::UnknownUser => stream::iter(vec![
            Ok(Kind::Process(guest::Process::default())),
            Ok(Kind::Output(guest::Output { stderr: true, data: (fault.message + "\n").into(), offset: 0 })),
            Ok(Kind::Exit(guest::Exit { code: CANNOT_RUN, ..Default::default() })),
        ]),
        Err(fault) if fault.code == Code::FileNotFound => {
            stream::iter(vec![Err(check::invalid(fault.message))])
        }
        reply => stream::iter(vec![reply]),
    });
    Ok(events(replies.boxed()))
}

/// Clients type as soon as they hear of the start, and expect a shell that is listening by then.
async fn await_prompt(mut replies: Replies) -> Replies {
    let (started, mut rest) = (replies.next().await, replies.peekable());
    let _ = tokio::time::timeout(PROMPT_WAIT, Pin::new(&mut rest).peek()).await;
    stream::iter(started).chain(rest).boxed()
}

fn events(replies: Replies) -> Messages {
    let mut is_terminal = false;
    let event = move |reply: Result<Kind>| {
        let event = match reply? {
            Kind::Process(process) => {
                is_terminal = process.has_terminal;
                json!({ "start": { "pid": process.pid } })
            }
            Kind::Output(output) => {
                let name = if is_terminal {
                    "pty"
                } else if output.stderr {
                    "stderr"
                } else {
                    "stdout"
                };
                json!({ "data": { name: BASE64_STANDARD.encode(output.data) } })
            }
            Kind::Exit(exit) if exit.timed_out => return Err(timed_out()),
            Kind::Exit(guest::Exit { code, signal, out_of_memory, .. }) => {
                let status = match signal {
                    _ if out_of_memory => "killed: out of memory".into(),
                    0 => format!("exit status {code}"),
                    _ => format!("signal {signal}"),
                };
                json!({ "end": { "exitCode": code, "exited": signal == 0, "error": (code != 0).then_some(&status), "status": status } })
            }
            _ => return Err(unexpected()),
        };
        Ok(json!({ "event": event }))
    };
    replies.map(event).boxed()
}

async fn send(inside: &Inside, process: &Selector, input: Input) -> Result<()> {
    let bytes =
        BASE64_STANDARD.decode(input.stdin).map_err(|error| check::invalid(format!("the input: {error}")))?;
    inside.write_stdin(process.id(), Some(stream::iter([Ok(bytes.into())]).boxed()), false).await
}

async fn stream_input(inside: &Inside, mut frames: Frames) -> Result<Messages> {
    let mut chosen = None;
    while let Some(message) = frames.next().await? {
        match (message, &chosen) {
            (Streamed::Start { process }, _) => chosen = Some(process),
            (Streamed::Data { input }, Some(process)) => send(inside, process, input).await?,
            (Streamed::Data { .. }, None) => {
                return Err(check::invalid("the first message names the process"));
            }
            (Streamed::Keepalive {}, _) => {}
        }
    }
    Ok(stream::iter([Ok(json!({}))]).boxed())
}
