//! A tool server in a microVM of its own. Every replica writes to its one stdin and reads all of its stdout,
//! and finds its answers there by their ids.

use super::{
    offer::Server,
    session::{MAX_PAGES, within},
};
use crate::{
    Result, SECOND, Service,
    catalog::SandboxRow,
    now,
    service::{Caller, Replies, guest::Target, json::from_json},
};
use coppice_gate::MAX_DEFERRED;
use coppice_proto::{
    Code, Id, api,
    guest::{self, reply::Kind, request::Call},
    node::State,
};
use futures_util::{StreamExt, TryStreamExt, stream};
use rmcp::model::{ListToolsResult, Tool};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::{sync::Arc, time::Duration};

pub const MACHINE_PREFIX: &str = "tool-";
const IDLE_SECONDS: u64 = 3600;
/// A server may have to fetch itself first.
const START_WAIT: Duration = Duration::from_secs(600);
const PROTOCOL: &str = "2025-06-18";
/// Of its stderr, to say why it ended.
const LAST_WORDS: usize = 600;

#[derive(Clone)]
pub struct Pipe {
    service: Arc<Service>,
    target: Target,
    process: String,
}

fn machine_name(server: &Server) -> String {
    format!("{MACHINE_PREFIX}{}", server.row.name)
}

impl Service {
    pub(super) async fn delete_machine(&self, server: &Server) -> Result<()> {
        match self.catalog.find_sandbox(&server.row.team, &machine_name(server)).await? {
            Some(row) => self.delete(&row.spec.id).await,
            None => Ok(()),
        }
    }
}

/// The id that its template's name stands for now. A remote server has none.
pub async fn template_of(owner: &Caller, server: &Server) -> Result<Option<String>> {
    let api::ToolServerSpec { url: None, template, image, .. } = &server.spec else { return Ok(None) };
    Ok(Some(owner.await_template(template.as_deref(), image.as_deref()).await?.id().into()))
}

/// Any member can move a template's name, and only an admin chooses what runs under a tool's grant.
fn check_template(server: &Server, found: Option<String>) -> Result<()> {
    if found == server.row.template {
        return Ok(());
    }
    Err(Code::ToolServerFailed
        .because("its template has changed; `coppice tool add` it again to take the new one"))
}

/// Running, with its idle time renewed. `None` if there is none that can run.
async fn machine(owner: &Caller, server: &Server) -> Result<Option<SandboxRow>> {
    let found = owner.service.catalog.find_sandbox(&owner.team, &machine_name(server)).await?;
    let Some(row) = found.filter(|it| it.committed == 1 && (it.is(State::Running) || it.is(State::Paused)))
    else {
        return Ok(None);
    };
    if row.expires_at.is_some_and(|end| end > now() + (IDLE_SECONDS as i64 - 60) * SECOND) {
        return Ok(Some(row));
    }
    owner
        .clone()
        .keep_running(api::ResumeRequest { sandbox: row.spec.id.clone(), cold_boot: false }, IDLE_SECONDS)
        .await?;
    owner.service.row(&row.spec.id).await.map(Some)
}

impl Pipe {
    /// Starts the machine and the server, unless they run.
    pub async fn open(service: &Arc<Service>, server: &mut Server) -> Result<Pipe> {
        let owner = service.acting_as_admin(&server.row.team);
        if let Some(pipe) = Pipe::join(&owner, server).await? {
            return Ok(pipe);
        }
        let _alone = service.lock(format!("tool machine {} {}", owner.team, server.row.name)).await?;
        server.row.process =
            service.catalog.tool_server(&owner.team, &server.row.name).await?.and_then(|it| it.process);
        if let Some(pipe) = Pipe::join(&owner, server).await? {
            return Ok(pipe);
        }
        check_template(server, template_of(&owner, server).await?)?;
        // With it goes any server that was started and never greeted.
        service.delete_machine(server).await?;
        let api::ToolServerSpec { command, template, image, env, memory_bytes, grant, .. } =
            server.spec.clone();
        let (name, grant, ttl_seconds) =
            (Some(machine_name(server)), grant.as_deref().map(from_json), Some(IDLE_SECONDS));
        let request = api::CreateSandboxRequest {
            name,
            template,
            image,
            env,
            memory_bytes,
            grant,
            ttl_seconds,
            ..Default::default()
        };
        let api::Sandbox { id: sandbox, template_id, .. } = owner.clone().create_sandbox(request).await?;
        if let Err(fault) = check_template(server, Some(template_id)) {
            return service.delete(&sandbox).await.and(Err(fault));
        }
        let (target, start) = owner
            .plan(api::StartProcessRequest { sandbox, argv: command, stdin: true, ..Default::default() })
            .await?;
        let pipe = Pipe { service: service.clone(), target: target.clone(), process: start.id.clone() };
        let output =
            owner.call_guest(target, Call::Start(guest::Start { follow: true, ..start }), None).await?;
        let hello = json!({ "protocolVersion": PROTOCOL, "capabilities": {}, "clientInfo": { "name": "coppice", "version": env!("CARGO_PKG_VERSION") } });
        within(START_WAIT, pipe.exchange(output, "initialize", hello))
            .await
            .map_err(|why| Code::ToolServerFailed.because(why))?;
        pipe.write(json!({ "jsonrpc": "2.0", "method": "notifications/initialized" })).await?;
        let process = format!("{}/{}/{}", pipe.target.sandbox, pipe.process, server.digest_of_place());
        service.catalog.note_tool_process(&server.row, &process).await?;
        server.row.process = Some(process);
        Ok(pipe)
    }

    async fn join(owner: &Caller, server: &Server) -> Result<Option<Pipe>> {
        let current = server
            .row
            .process
            .as_ref()
            .and_then(|it| it.strip_suffix(&format!("/{}", server.digest_of_place())));
        let Some((sandbox, process)) = current.and_then(|it| it.split_once('/')) else {
            return Ok(None);
        };
        let Some(row) = machine(owner, server).await?.filter(|row| row.spec.id == sandbox) else {
            return Ok(None);
        };
        let pipe = Pipe { service: owner.service.clone(), target: Target::of(&row), process: process.into() };
        match async { pipe.attach().await?.try_next().await }.await {
            Ok(Some(Kind::Process(process))) if process.exit.is_none() => Ok(Some(pipe)),
            Err(fault) if fault.code != Code::ProcessNotFound => Err(fault),
            _ => Ok(None),
        }
    }

    async fn attach(&self) -> Result<Replies> {
        self.service
            .call(
                self.target.clone(),
                Call::Read(guest::Read { id: self.process.clone(), offset: 0, from_end: true }),
                None,
            )
            .await
    }

    /// Once begun it runs to its end, since half a line would spoil the next one.
    async fn write(&self, message: Value) -> Result<()> {
        let (service, target, id) = (self.service.clone(), self.target.clone(), self.process.clone());
        let alone = service.lock(format!("stdin of {}", target.sandbox)).await?;
        let write = async move {
            let _alone = alone;
            let line = stream::iter([Ok(format!("{message}\n").into())]).boxed();
            service
                .call(target, Call::Stdin(guest::Stdin { id, offset: None, close: false }), Some(line))
                .await?
                .try_next()
                .await
                .map(drop)
        };
        self.service.change(write).await
    }

    pub async fn request<T: DeserializeOwned>(&self, method: &str, params: Value) -> Result<T, String> {
        let result =
            self.exchange(self.attach().await.map_err(|fault| fault.message)?, method, params).await?;
        serde_json::from_value(result).map_err(|error| format!("its answer is malformed: {error}"))
    }

    async fn exchange(&self, mut output: Replies, method: &str, params: Value) -> Result<Value, String> {
        // Once the guest has named the process, no output is missed.
        output.try_next().await.map_err(|fault| fault.message)?;
        let id = Id::random("q").to_string();
        let written = async {
            // If the server has ended, its output says why.
            match self.write(json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params })).await
            {
                Err(fault) if fault.code != Code::StdinClosed => fault.message,
                _ => std::future::pending().await,
            }
        };
        let mut unanswered = Unanswered(Some((self.clone(), id.clone())));
        let answer =
            tokio::select! { answer = read_answer(output, &id) => answer, why = written => Err(why) };
        unanswered.0 = None;
        answer
    }

    pub async fn list(&self) -> Result<Vec<Tool>, String> {
        let (mut tools, mut params) = (Vec::new(), json!({}));
        for _ in 0..MAX_PAGES {
            let page: ListToolsResult = self.request("tools/list", params).await?;
            tools.extend(page.tools);
            let Some(cursor) = page.next_cursor else { return Ok(tools) };
            params = json!({ "cursor": cursor });
        }
        Err(format!("it lists its tools in over {MAX_PAGES} pages"))
    }
}

/// Cancels the request of that id, if it is dropped while it has one.
struct Unanswered(Option<(Pipe, String)>);

impl Drop for Unanswered {
    fn drop(&mut self) {
        if let Some((pipe, id)) = self.0.take() {
            let cancel = json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": id } });
            tokio::spawn(async move { pipe.write(cancel).await });
        }
    }
}

async fn read_answer(mut output: Replies, id: &str) -> Result<Value, String> {
    let (mut line, mut said) = (Vec::new(), Vec::new());
    while let Some(reply) = output.try_next().await.map_err(|fault| fault.message)? {
        match reply {
            Kind::Output(it) if it.stderr => {
                said.extend_from_slice(&it.data);
                said.drain(..said.len().saturating_sub(LAST_WORDS));
            }
            Kind::Output(it) => {
                for piece in it.data.split_inclusive(|byte| *byte == b'\n') {
                    if line.len() <= 2 * MAX_DEFERRED {
                        line.extend_from_slice(piece);
                    }
                    if !piece.ends_with(b"\n") {
                        continue;
                    }
                    let mut message: Value =
                        serde_json::from_slice(&std::mem::take(&mut line)).unwrap_or_default();
                    if message["id"] == id && message.get("method").is_none() {
                        let why = format!("it answered with an error: {}", message["error"]["message"]);
                        return message.get_mut("result").map(Value::take).ok_or(why);
                    }
                }
            }
            Kind::Exit(exit) => {
                return Err(format!(
                    "it ended with status {}: {}",
                    exit.code,
                    String::from_utf8_lossy(&said).trim()
                ));
            }
            _ => {}
        }
    }
    Err("its output broke off".into())
}
