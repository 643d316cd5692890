//! A sandbox's own tokens, and what their holders can do in that one sandbox.

use super::{
    ByteStream, Caller, Replies, Service, check,
    guest::{Target, unexpected},
    processes::{MAX_LISTED, MAX_LISTED_BYTES, size},
};
use crate::{Result, catalog::SandboxRow};
use coppice_proto::{
    Code, api,
    guest::{self, reply::Kind, request::Call},
    node::State,
};
use futures_util::{StreamExt, TryStreamExt};
use std::{future::ready, sync::Arc, time::Duration};

/// Each costs a hash for every sandbox, and anyone can ask for one.
pub(super) const MAX_SEARCHES: usize = 2;
const SEARCH_WAIT: Duration = Duration::from_secs(10);
const FAILED_SEARCH: Duration = Duration::from_millis(100);
const MAX_TAG: usize = 256;
/// More than a guest keeps.
const MAX_SAMPLES: usize = 1000;
const USAGE_WAIT: Duration = Duration::from_secs(20);

/// Each lasts as long as its sandbox, and no fork shares it.
#[derive(Clone, Copy, Debug)]
pub enum Token {
    /// Opens its processes and files.
    Access,
    /// Opens its ports.
    Traffic,
}

/// Someone who has shown a sandbox's access token.
pub struct Inside {
    caller: Caller,
    row: SandboxRow,
}

impl Service {
    pub(crate) fn token(&self, kind: Token, sandbox: &str) -> String {
        self.vault.sign(&format!("{kind:?} {sandbox}"))
    }

    pub(crate) fn is_token(&self, kind: Token, sandbox: &str, token: &str) -> bool {
        self.vault.has_signed(&format!("{kind:?} {sandbox}"), token)
    }

    /// The sandbox is running, perhaps because this has resumed it.
    pub(crate) async fn enter(self: &Arc<Self>, sandbox: &str, token: &str) -> Result<Inside> {
        if !self.is_token(Token::Access, sandbox, token) {
            return Err(Code::Unauthenticated.because("the sandbox's access token is missing or wrong"));
        }
        let row = self.catalog.sandbox_of_any_team(sandbox).await?;
        let mut row = row.ok_or_else(|| {
            Code::SandboxNotFound.because("it has been removed, on request or by its timeout")
        })?;
        row.spec.check_enterable()?;
        self.wake(&row).await?;
        if !row.is(State::Running) {
            row = self.arrived(sandbox).await?;
        }
        if !row.is(State::Running) {
            let why = row.error_message.map(|why| format!(": {why}")).unwrap_or_default();
            return Err(Code::SandboxNotFound.because(format!("it is {}{why}", row.state)));
        }
        Ok(Inside { caller: self.acting_for(&row.spec.team), row: self.catch_up_with_steps(row).await? })
    }

    /// The id and access token of the sandbox whose token `fits`.
    pub(crate) async fn search_tokens(
        &self,
        fits: impl Fn(&str) -> bool,
    ) -> Result<Option<(String, String)>> {
        let _turn = tokio::time::timeout(SEARCH_WAIT, self.token_searches.acquire())
            .await
            .map_err(|_| Code::Overloaded.because("too many signed URLs are being checked"))?;
        let ids = self.catalog.sandbox_ids().await?;
        let mut tokens = ids.into_iter().map(|id| (self.token(Token::Access, &id), id));
        match tokio::task::block_in_place(|| tokens.find(|(token, _)| fits(token))) {
            Some((token, id)) => Ok(Some((id, token))),
            None => {
                tokio::time::sleep(FAILED_SEARCH).await;
                Ok(None)
            }
        }
    }
}

impl Caller {
    /// `None` for a caller who may not act in the sandbox.
    pub(crate) fn token(&self, kind: Token, sandbox: &api::Sandbox) -> Option<String> {
        self.need_control(sandbox.name.as_deref(), &super::json::to_json(&sandbox.grant))
            .ok()
            .map(|()| self.service.token(kind, &sandbox.id))
    }

    /// Oldest first. The guest takes samples from the first such call on.
    pub(crate) async fn usage(&self, sandbox: &str) -> Result<Vec<guest::Sample>> {
        let target = Target::of(&self.committed_sandbox(sandbox).await?);
        let samples = async {
            let replies =
                self.call_guest(target, Call::Usage(guest::Empty {}), None).await?.take(MAX_SAMPLES);
            replies
                .map(|reply| if let Kind::Sample(it) = reply? { Ok(it) } else { Err(unexpected()) })
                .try_collect()
                .await
        };
        let samples = tokio::time::timeout(USAGE_WAIT, samples).await;
        samples.map_err(|_| Code::GuestUnresponsive.because("the guest does not answer"))?
    }
}

/// A process is given as `#PID` or `@TAG`.
impl Inside {
    pub fn id(&self) -> &str {
        &self.row.spec.id
    }

    pub fn template(&self) -> &str {
        &self.row.spec.lineage.template
    }

    fn target(&self) -> Target {
        Target::of(&self.row)
    }

    async fn call(&self, call: Call, body: Option<ByteStream>) -> Result<Replies> {
        self.caller.call_guest(self.target(), call, body).await
    }

    async fn command(&self, call: Call, body: Option<ByteStream>) -> Result<()> {
        self.caller.command(self.target(), call, body).await.map(drop)
    }

    /// The replies are the process, its output and its exit.
    pub async fn start(&self, request: api::StartProcessRequest, tag: String) -> Result<Replies> {
        check::within("the length of a tag", tag.len(), 0..=MAX_TAG)?;
        let (target, start) =
            self.caller.plan(api::StartProcessRequest { sandbox: self.id().into(), ..request }).await?;
        self.caller.call_guest(target, Call::Start(guest::Start { follow: true, tag, ..start }), None).await
    }

    /// As [`start`](Self::start), from now on.
    pub async fn attach(&self, id: String) -> Result<Replies> {
        self.call(Call::Read(guest::Read { id, offset: 0, from_end: true }), None).await
    }

    /// But for the node's own.
    pub async fn running(&self) -> Result<Vec<guest::Process>> {
        let listed =
            self.call(Call::List(guest::Empty {}), None).await?.take(MAX_LISTED).map(|reply| match reply? {
                Kind::Process(it) if prost::Message::encoded_len(&it) <= MAX_LISTED_BYTES => Ok(it),
                _ => Err(unexpected()),
            });
        listed.try_filter(|it| ready(it.exit.is_none() && it.id.starts_with('p'))).try_collect().await
    }

    pub async fn write_stdin(&self, id: String, input: Option<ByteStream>, close: bool) -> Result<()> {
        self.command(Call::Stdin(guest::Stdin { id, offset: None, close }), input).await
    }

    pub async fn signal(&self, id: String, signal: u32) -> Result<()> {
        self.command(Call::Signal(guest::Signal { id, signal, if_running: true }), None).await
    }

    pub async fn resize(&self, id: String, to: api::Terminal) -> Result<()> {
        self.command(Call::Resize(guest::Resize { id, size: Some(size(to.columns, to.rows)?) }), None).await
    }

    pub async fn files(&self, request: guest::Files, body: Option<ByteStream>) -> Result<Replies> {
        check::path("the path", &request.path).and(check::path("the user", &request.user))?;
        if let Some(guest::files::Action::MoveTo(to)) = &request.action {
            check::path("the destination", to)?;
        }
        self.call(Call::Files(request), body).await
    }

    pub async fn watcher(&self, request: guest::Watcher) -> Result<Replies> {
        check::path("the watcher's id", &request.id)?;
        self.call(Call::Watcher(request), None).await
    }
}
