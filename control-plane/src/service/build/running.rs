//! The builds that are running, with their logs and the names that wait for them.

use crate::{Result, now, rfc3339};
use coppice_proto::{Code, Id, api};
use futures_util::{Stream, stream};
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

/// For each team.
const AT_ONCE: usize = 8;
const MAX_WAITING: usize = 4096;
/// A log keeps its last one to two times this much.
const KEPT: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Log {
    pub text: String,
    /// How much came before it, and was dropped.
    pub start: u64,
}

impl Log {
    fn end(&self) -> u64 {
        self.start + self.text.len() as u64
    }

    pub fn since(&self, offset: u64) -> api::BuildEvent {
        let kept = &self.text[self.text.ceil_char_boundary(offset.saturating_sub(self.start) as usize)..];
        let gap = (offset < self.start)
            .then(|| format!("[{} bytes of the log were dropped]\n", self.start - offset));
        api::BuildEvent { next_offset: self.end(), text: gap.unwrap_or_default() + kept, build: None }
    }
}

#[derive(Default)]
pub(super) struct Live {
    /// Each with the time that it was last asked for.
    pub names: Vec<(String, i64)>,
    /// It takes no more names.
    pub is_sealed: bool,
    pub log: Log,
    pub steps_run: u32,
    pub steps_cached: u32,
    /// The time, and the template's id.
    pub ended: Option<(i64, Result<String>)>,
}

pub struct Running {
    pub id: String,
    pub team: String,
    pub created_at: i64,
    /// As JSON.
    pub grant: String,
    pub cancelled: CancellationToken,
    /// Of the request, but for its names.
    digest: String,
    /// Its team's.
    pub(super) turns: Arc<Semaphore>,
    pub(super) live: watch::Sender<Live>,
    shared: Mutex<watch::Receiver<Live>>,
}

#[derive(Default)]
pub struct Builds {
    running: Mutex<Vec<Arc<Running>>>,
    pub(super) stopping: CancellationToken,
}

impl Builds {
    /// Also returns whether it is new, and must be run.
    pub(super) fn join(
        &self,
        team: &str,
        digest: String,
        names: Vec<String>,
        grant: String,
    ) -> Result<(Arc<Running>, bool)> {
        let add_names = |live: &mut Live| {
            if !live.is_sealed {
                live.names.retain(|(name, _)| !names.contains(name));
                live.names.extend(names.iter().map(|name| (name.clone(), now())));
            }
            !live.is_sealed
        };
        let mut running = self.running.lock();
        let own = || running.iter().filter(|build| build.team == team);
        if let Some(equal) = own().find(|it| {
            it.digest == digest && !it.cancelled.is_cancelled() && it.live.send_if_modified(add_names)
        }) {
            return Ok((equal.clone(), false));
        }
        if own().count() >= MAX_WAITING {
            return Err(Code::Overloaded.because(format!("{MAX_WAITING} of this team's builds are waiting")));
        }
        let (live, shared) = watch::channel(Live::default());
        let build = Arc::new(Running {
            id: Id::random("bd").to_string(),
            team: team.into(),
            created_at: now(),
            grant,
            cancelled: self.stopping.child_token(),
            digest,
            turns: own().next().map_or_else(|| Semaphore::new(AT_ONCE).into(), |other| other.turns.clone()),
            live,
            shared: shared.into(),
        });
        build.live.send_if_modified(add_names);
        running.push(build.clone());
        Ok((build, true))
    }

    pub(super) fn remove(&self, id: &str) {
        self.running.lock().retain(|build| build.id != id);
    }

    pub(super) fn all(&self) -> Vec<Arc<Running>> {
        self.running.lock().clone()
    }

    pub fn find(&self, id: &str) -> Option<Arc<Running>> {
        self.running.lock().iter().find(|build| build.id == id).cloned()
    }

    /// The latest that will have this name.
    pub fn of_name(&self, team: &str, name: &str) -> Option<Arc<Running>> {
        let has_it = |build: &&Arc<Running>| {
            let live = build.live.borrow();
            build.team == team && live.ended.is_none() && live.names.iter().any(|it| it.0 == name)
        };
        self.running.lock().iter().rfind(has_it).cloned()
    }

    /// When the oldest began, or else now. No build can be using a step that was last used before.
    pub(super) fn busy_since(&self) -> i64 {
        self.running.lock().first().map_or_else(now, |build| build.created_at)
    }

    pub fn cancel_all(&self) {
        self.stopping.cancel();
    }
}

impl Running {
    /// Whether it has changed since this was last called.
    pub(super) fn has_news(&self) -> bool {
        self.shared.lock().borrow_and_update().has_changed()
    }

    /// What a step printed.
    pub(super) fn print(&self, text: &str) {
        self.live.send_modify(|Live { log, .. }| {
            // PostgreSQL's text takes no NUL.
            log.text.extend(text.chars().filter(|it| *it != '\0'));
            if log.text.len() > 2 * KEPT {
                log.start +=
                    log.text.drain(..log.text.ceil_char_boundary(log.text.len() - KEPT)).as_str().len()
                        as u64;
            }
        });
    }

    pub(super) fn end_line(&self) {
        let is_mid_line = self.live.borrow().log.text.ends_with(|last| last != '\n');
        self.print(if is_mid_line { "\n" } else { "" });
    }

    /// A line of the build's own.
    pub(super) fn say(&self, line: impl std::fmt::Display) {
        self.end_line();
        self.print(&format!("{line}\n"));
    }

    pub(super) fn summary(&self) -> api::Build {
        self.summary_of(&self.live.borrow())
    }

    fn summary_of(&self, live: &Live) -> api::Build {
        let (finished_at, result) = live.ended.clone().unzip();
        api::Build {
            id: self.id.clone(),
            state: result
                .as_ref()
                .map_or("building", |it| if it.is_ok() { "ready" } else { "failed" })
                .into(),
            names: live.names.iter().map(|it| it.0.clone()).collect(),
            template: result.clone().and_then(Result::ok),
            error: result.and_then(Result::err).map(Into::into),
            steps_run: live.steps_run,
            steps_cached: live.steps_cached,
            created_at: rfc3339(self.created_at),
            finished_at: finished_at.map(rfc3339),
        }
    }

    pub async fn ended(&self) -> Result<()> {
        let mut live = self.live.subscribe();
        let ended = live.wait_for(|live| live.ended.is_some()).await.ok().and_then(|live| live.ended.clone());
        ended.map_or(Ok(()), |(_, result)| result.map(drop))
    }

    pub(super) fn events(self: Arc<Self>, offset: u64) -> impl Stream<Item = api::BuildEvent> {
        stream::unfold(Some((self, offset)), async |place| {
            let (build, offset) = place?;
            let mut watched = build.live.subscribe();
            let live = watched.wait_for(|live| live.ended.is_some() || live.log.end() > offset).await.ok()?;
            let event = api::BuildEvent {
                build: live.ended.as_ref().map(|_| build.summary_of(&live)),
                ..live.log.since(offset)
            };
            let next = event.build.is_none().then_some((build, event.next_offset));
            Some((event, next))
        })
    }
}
