//! The tools: what each takes, and the calls that it makes. Answers are cut to what a model can read.

use super::holdings::Holdings;
use crate::client::Answer;
use coppice_proto::{
    Code, Fault,
    api::{self, process_event::Event},
};
use rmcp::{
    model::{JsonObject, Tool, ToolAnnotations},
    schemars::JsonSchema,
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use std::collections::VecDeque;
use tokio_util::sync::CancellationToken;

const MAX_OUTPUT: usize = 32 << 10;
const MAX_FILE: usize = 256 << 10;
const MAX_LISTED: usize = 500;
const TIMEOUT_SECONDS: u32 = 120;
const SIGKILL: u32 = 9;

macro_rules! arguments {
    ($(struct $name:ident $fields:tt)*) => {$(
        #[derive(Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields)]
        #[schemars(crate = "rmcp::schemars")]
        struct $name $fields
    )*};
}

arguments! {
    struct Nothing {}
    struct One { sandbox: String }
    struct Exec {
        sandbox: String,
        /// It is run by /bin/sh. Start a server with `&`, and send its output to a file.
        command: String,
        workdir: Option<String>,
        /// The command is then killed. Default: 120.
        timeout_seconds: Option<u32>,
    }
    struct Read { sandbox: String, path: String }
    struct Write { sandbox: String, path: String, content: String }
    struct Fork {
        sandbox: String,
        /// Default: 1.
        count: Option<u32>,
    }
    struct Rewind { sandbox: String, snapshot: String }
    struct Diff {
        /// A snapshot or a sandbox.
        before: String,
        /// A snapshot or a sandbox.
        after: String,
        /// Compare only this file or directory.
        path: Option<String>,
    }
}

pub fn all() -> Vec<Tool> {
    fn tool<T: JsonSchema + 'static>(
        name: &'static str,
        hints: &ToolAnnotations,
        about: &'static str,
    ) -> Tool {
        Tool::new(name, about, JsonObject::new()).with_input_schema::<T>().annotate(hints.clone())
    }
    let reads = &ToolAnnotations::new().read_only(true);
    let (adds, changes) =
        (&ToolAnnotations::new().destructive(false), &ToolAnnotations::new().destructive(true));
    vec![
        tool::<Nothing>("create_sandbox", adds, "Start a new sandbox."),
        tool::<Nothing>("list_sandboxes", reads, "List the sandboxes that you can use."),
        tool::<Exec>("exec", changes, "Run a shell command to its end. Long output loses its middle."),
        tool::<Read>("read_file", reads, "Read a text file of up to 256 KiB."),
        tool::<Write>("write_file", changes, "Write a text file, and make its directories."),
        tool::<One>("snapshot", adds, "Save a sandbox's files, memory and processes, to rewind to."),
        tool::<Fork>("fork", adds, "Copy a running sandbox. Each copy goes on by itself."),
        tool::<Rewind>(
            "rewind",
            changes,
            "Put a sandbox back at a snapshot. What it did outside itself stays done.",
        ),
        tool::<Diff>("diff", reads, "List the files that differ between two snapshots or sandboxes."),
        tool::<One>("delete_sandbox", changes, "Delete a sandbox. Its snapshots stay."),
    ]
}

fn parse<T: DeserializeOwned>(arguments: Value) -> Result<T, Fault> {
    serde_json::from_value(arguments).map_err(|error| Code::InvalidArgument.because(error))
}

pub async fn call(
    held: &Holdings,
    tool: &str,
    arguments: Value,
    cancelled: CancellationToken,
) -> Result<Value, Fault> {
    carry_out(held, tool, arguments, cancelled).await.map_err(|fault| match fault.code {
        Code::SandboxPaused => {
            fault.code.because("that sandbox is paused, and only your owner can resume it; create another")
        }
        _ => fault,
    })
}

async fn carry_out(
    held: &Holdings,
    tool: &str,
    arguments: Value,
    cancelled: CancellationToken,
) -> Result<Value, Fault> {
    Ok(match tool {
        "create_sandbox" => {
            let Nothing {} = parse(arguments)?;
            json!({ "sandbox": held.create().await? })
        }
        "list_sandboxes" => {
            let brief =
                |it: api::Sandbox| json!({ "sandbox": it.id, "state": it.state, "template": it.template });
            json!({ "sandboxes": Value::from_iter(held.list().await?.into_iter().map(brief)) })
        }
        "exec" => exec(held, parse(arguments)?, cancelled).await?,
        "read_file" => json!({ "content": read(held, parse(arguments)?).await? }),
        "write_file" => {
            let Write { sandbox, path, content } = parse(arguments)?;
            let (target, written) =
                (api::FileRef { sandbox: held.sandbox(sandbox)?, path, ..Default::default() }, content.len());
            let mut pieces = vec![api::Upload { target: Some(target), ..Default::default() }];
            let piece = |data: &[u8]| api::Upload { data: data.to_vec().into(), ..Default::default() };
            pieces.extend(content.as_bytes().chunks(MAX_FILE).map(piece));
            pieces.push(api::Upload { end: true, ..Default::default() });
            held.client().write_file(tokio_stream::iter(pieces)).await.answer()?;
            json!({ "bytes": written })
        }
        "snapshot" => json!({ "snapshot": held.take_snapshot(parse::<One>(arguments)?.sandbox).await? }),
        "fork" => {
            let Fork { sandbox, count } = parse(arguments)?;
            json!({ "sandboxes": held.fork(sandbox, count.unwrap_or(1)).await? })
        }
        "rewind" => rewind(held, parse(arguments)?).await?,
        "diff" => diff(held, parse(arguments)?).await?,
        "delete_sandbox" => {
            held.delete(parse::<One>(arguments)?.sandbox).await?;
            json!({ "deleted": true })
        }
        _ => return Err(Code::InvalidArgument.because(format!("there is no tool {tool:.80}"))),
    })
}

/// The start and the end of a stream.
#[derive(Default)]
struct Clipped {
    start: Vec<u8>,
    end: VecDeque<u8>,
    dropped: usize,
}

impl Clipped {
    fn push(&mut self, bytes: &[u8]) {
        let (start, end) = bytes.split_at(bytes.len().min(MAX_OUTPUT / 2 - self.start.len()));
        self.start.extend(start);
        self.end.extend(end);
        self.dropped += self.end.drain(..self.end.len().saturating_sub(MAX_OUTPUT / 2)).len();
    }

    fn text(mut self) -> String {
        if self.dropped > 0 {
            self.start.extend(format!("\n[{} bytes left out]\n", self.dropped).bytes());
        }
        self.start.extend(self.end);
        String::from_utf8_lossy(&self.start).into()
    }
}

async fn exec(held: &Holdings, asked: Exec, cancelled: CancellationToken) -> Result<Value, Fault> {
    let (mut client, sandbox) = (held.client(), held.sandbox(asked.sandbox)?);
    if asked.timeout_seconds == Some(0) {
        return Err(Code::InvalidArgument.because("timeout_seconds must be at least 1"));
    }
    let request = api::StartProcessRequest {
        sandbox: sandbox.clone(),
        argv: vec!["/bin/sh".into(), "-c".into(), asked.command],
        workdir: asked.workdir,
        timeout_ms: Some(u64::from(asked.timeout_seconds.unwrap_or(TIMEOUT_SECONDS)) * 1000),
        await_reader: true,
        ..Default::default()
    };
    let process = client.start_process(request).await.answer()?.id;
    let request = api::ReadOutputRequest { sandbox: sandbox.clone(), process: process.clone(), offset: 0 };
    let mut events = client.read_output(request).await.answer()?;
    let (mut stdout, mut stderr) = (Clipped::default(), Clipped::default());
    while let Some(event) = cancelled.run_until_cancelled(events.message()).await.transpose()?.flatten() {
        match event.event {
            Some(Event::Stdout(bytes)) => stdout.push(&bytes),
            Some(Event::Stderr(bytes)) => stderr.push(&bytes),
            Some(Event::Exit(api::Exit { exit_code, timed_out, out_of_memory, .. })) => {
                return Ok(json!({
                    "exit_code": exit_code, "timed_out": timed_out, "out_of_memory": out_of_memory,
                    "stdout": stdout.text(), "stderr": stderr.text(),
                }));
            }
            Some(Event::Gap(_)) | None => {}
        }
    }
    client.signal_process(api::SignalProcessRequest { sandbox, process, signal: SIGKILL }).await.answer()?;
    Err(Code::Unavailable.because("the call was cut short, and the command was killed"))
}

async fn read(held: &Holdings, Read { sandbox, path }: Read) -> Result<String, Fault> {
    let refuse = |why| Code::InvalidArgument.because(format!("the file {why}; read a part of it with exec"));
    let file = api::FileRef { sandbox: held.sandbox(sandbox)?, path, ..Default::default() };
    let (mut pieces, mut content) = (held.client().read_file(file).await.answer()?, Vec::new());
    while let Some(piece) = pieces.message().await? {
        content.extend(piece.data);
        if content.len() > MAX_FILE {
            return Err(refuse("is over 256 KiB"));
        }
    }
    String::from_utf8(content).map_err(|_| refuse("is not UTF-8"))
}

async fn rewind(held: &Holdings, Rewind { sandbox, snapshot }: Rewind) -> Result<Value, Fault> {
    let request = api::RewindRequest {
        turn: None,
        sandbox: held.sandbox(sandbox)?,
        snapshot: held.snapshot(snapshot)?,
        cold_boot: false,
    };
    let effects = held.client().rewind(request).await.answer()?.effects_not_undone;
    let brief =
        |it: api::Decision| json!({ "host": it.host, "method": it.method, "path": it.path, "tool": it.tool });
    Ok(json!({ "effects_not_undone": Value::from_iter(effects.into_iter().map(brief)) }))
}

async fn diff(held: &Holdings, Diff { before, after, path }: Diff) -> Result<Value, Fault> {
    let own = |id: String| held.snapshot(id.clone()).or_else(|_| held.sandbox(id));
    let diff =
        held.client().diff(api::DiffRequest { from: own(before)?, to: own(after)?, path }).await.answer()?;
    let truncated = diff.truncated || diff.changes.len() > MAX_LISTED;
    let changes =
        diff.changes.into_iter().take(MAX_LISTED).map(|it| json!({ "kind": it.kind, "path": it.path }));
    Ok(json!({ "changes": Value::from_iter(changes), "truncated": truncated }))
}
