//! Putting API calls on record. One into a guest is recorded before it begins, and any other when it ends.

use crate::{
    Result, Service,
    service::{ByteStream, Caller, Replies, guest::Target, unexpected},
};
use coppice_gate::{
    Charter,
    audit::{Decision, Outcome, Record, cut},
};
use coppice_proto::{
    Code, Id, api,
    guest::{files::Action, request::Call},
};
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use std::sync::Arc;

tokio::task_local! {
    static CURRENT: ApiCall;
}

/// What is known of a call that is to be recorded. Any other has none of it.
#[derive(Clone, Default)]
pub struct ApiCall(Option<Arc<Mutex<Known>>>);

#[derive(Default)]
struct Known {
    /// The service and the team, once a key has been shown.
    caller: Option<(Arc<Service>, String)>,
    decision: Decision,
}

/// Writes the record when it is dropped, so also if the caller hangs up.
pub struct Watch {
    call: ApiCall,
    outcome: String,
}

impl Watch {
    /// `path` is given only now, since that of a failed call could be a mistyped secret.
    pub fn end(mut self, status: u16, path: &str) {
        self.outcome = status.to_string();
        self.call.change(|it| {
            it.path = if status < 400 { Some(cut(path)) } else { it.path.take() };
            if status == 403 {
                (it.verdict, it.reason) = ("deny".into(), Code::PermissionDenied.name().into());
            }
        });
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let Some(known) = &self.call.0 else { return };
        if let Known { caller: Some((service, team)), decision } = std::mem::take(&mut *known.lock()) {
            let _ = service.record_act(&team, decision, Some(self.outcome.as_str().into()), None);
        }
    }
}

pub(in crate::service) fn act(method: &str, path: &str) -> Decision {
    let (kind, verdict, reason) = ("api".into(), "allow".into(), "authorized".into());
    Decision {
        kind,
        verdict,
        reason,
        method: Some(method.into()),
        path: Some(cut(path)).filter(|it| !it.is_empty()),
        ..Decision::default()
    }
}

impl ApiCall {
    pub async fn watch<T>(method: &str, route: &str, answer: impl Future<Output = T>) -> (T, Watch) {
        let call = ApiCall(Some(Arc::new(Known { caller: None, decision: act(method, route) }.into())));
        let watch = Watch { call: call.clone(), outcome: "abandoned".into() };
        (CURRENT.scope(call, answer).await, watch)
    }

    /// That of the request which is being served.
    pub(in crate::service) fn made_by(service: &Arc<Service>, team: &str, key: &str) -> ApiCall {
        let call = CURRENT.try_with(Clone::clone).unwrap_or_default();
        call.0.iter().for_each(|it| it.lock().caller = Some((service.clone(), team.into())));
        call.change(|it| it.key = Some(key.into()));
        call
    }

    fn change(&self, change: impl FnOnce(&mut Decision)) {
        if let Some(known) = &self.0 {
            change(&mut known.lock().decision);
        }
    }

    pub(in crate::service) fn is_about(&self, holder: &str) {
        self.change(|it| it.sandbox = holder.into());
    }

    pub(in crate::service) fn describe(&self, detail: impl std::fmt::Display) {
        self.change(|it| it.detail = Some(cut(&detail.to_string())));
    }

    /// It has a record of another kind.
    pub(in crate::service) fn is_recorded(&self) {
        self.0.iter().for_each(|it| it.lock().caller = None);
    }
}

/// `None` for a call that neither changes the guest nor reads a file.
pub fn describe(call: &Call) -> Option<Decision> {
    let about = |method, detail: &str| Decision { detail: Some(cut(detail)), ..act(method, "") };
    Some(match call {
        Call::Start(start) => about("exec", &start.argv.join(" ")),
        Call::Stdin(it) => about("stdin", &it.id),
        Call::Signal(it) => about("signal", &format!("{} to {}", it.signal, it.id)),
        Call::ReadFile(it) | Call::ReadArchive(it) => act("read", &it.path),
        Call::WriteFile(it) | Call::WriteArchive(it) => act("write", &it.path),
        Call::Files(it) => match it.action.as_ref()? {
            Action::Read(_) => act("read", &it.path),
            Action::Write(_) => act("write", &it.path),
            Action::MakeDirectory(_) => act("mkdir", &it.path),
            Action::Remove(_) => act("remove", &it.path),
            Action::MoveTo(to) => Decision { detail: Some(cut(to)), ..act("move", &it.path) },
            Action::Stat(_) | Action::List(_) | Action::Watch(_) => return None,
        },
        _ => return None,
    })
}

/// Records the digest of what a guest was given, when it is dropped.
struct Upload {
    caller: Caller,
    decision: Id,
    given: blake3::Hasher,
}

impl Drop for Upload {
    fn drop(&mut self) {
        self.caller.service.gate.spool.outcome(
            &self.caller.team,
            &self.decision,
            Outcome::default().giving(&self.given),
        );
    }
}

impl Service {
    pub(in crate::service) fn record_act(
        &self,
        team: &str,
        mut decision: Decision,
        outcome: Option<Outcome>,
        charter: Option<&Charter>,
    ) -> Result<Id> {
        let id = Id::random("d");
        decision.grant = charter.map(|it| it.digest.clone());
        let record = Record {
            id: id.to_string(),
            team: team.into(),
            decision: Some(decision),
            outcome,
            ..Record::default()
        };
        self.gate.spool.write(record, charter).map(|()| id).map_err(unwritable)
    }

    /// Returns once this replica's records are on disk.
    pub(in crate::service) async fn sync_records(&self) -> Result<()> {
        self.gate.spool.sync().await.map(drop).map_err(unwritable)
    }
}

fn unwritable(error: std::io::Error) -> coppice_proto::Fault {
    tracing::error!("cannot write the audit log: {error}");
    Code::StoreFailed.because(format!("the audit log cannot be written: {error}"))
}

impl Caller {
    /// The id of its key. The holder of a sandbox's token has none.
    pub(in crate::service) fn key_id(&self) -> Option<String> {
        Some(self.access.key.id.clone()).filter(|it| !it.is_empty())
    }

    /// For an act that must not happen without its record.
    pub(in crate::service) async fn record_first(
        &self,
        holder: &str,
        method: &str,
        detail: &str,
    ) -> Result<()> {
        let decision = Decision {
            sandbox: holder.into(),
            key: self.key_id(),
            detail: Some(cut(detail)),
            ..act(method, "")
        };
        self.service.record_act(&self.team, decision, None, None)?;
        self.call.is_recorded();
        self.service.sync_records().await
    }

    pub(in crate::service) async fn call_guest(
        &self,
        target: Target,
        call: Call,
        body: Option<ByteStream>,
    ) -> Result<Replies> {
        match target.is_recorded {
            true => Box::pin(self.call_recorded(target, call, body)).await,
            false => self.call_audited(target, call, body).await,
        }
    }

    pub(in crate::service) async fn call_audited(
        &self,
        target: Target,
        call: Call,
        mut body: Option<ByteStream>,
    ) -> Result<Replies> {
        let Some(decision) = describe(&call) else { return self.service.call(target, call, body).await };
        let decision = Decision { sandbox: target.sandbox.clone(), key: self.key_id(), ..decision };
        let id = self.service.record_act(&self.team, decision, None, None)?;
        self.call.is_recorded();
        if let Some(bytes) = body.take() {
            let mut upload = Upload { caller: self.clone(), decision: id.clone(), given: Default::default() };
            // Named whole, or the closure would take only the hasher.
            body = Some(bytes.inspect_ok(move |bytes| _ = { &mut upload }.given.update(bytes)).boxed());
        }
        let replies = self.service.call(target, call, body).await;
        if let Err(fault) = &replies {
            self.service.gate.spool.outcome(&self.team, &id, fault.code.name().into());
        }
        replies
    }

    /// A call that has no reply but that it is done.
    pub(in crate::service) async fn command(
        &self,
        target: Target,
        call: Call,
        body: Option<ByteStream>,
    ) -> Result<api::Empty> {
        match self.call_guest(target, call, body).await?.try_next().await? {
            None => Ok(api::Empty {}),
            Some(_) => Err(unexpected()),
        }
    }
}
