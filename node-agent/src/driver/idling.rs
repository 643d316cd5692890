//! What a driver does with a sandbox that waits.
//!
//! A parked sandbox has no VM. The pager holds its snapshot as it would a VM's files, and stores the pages, so it
//! needs no row in the catalog and is as safe as a running one. Its link's session goes on with no channel, and whatever
//! is sent on that wakes it.

use super::{Chore, Driver};
use crate::{
    Result,
    attached::{Attached, Source},
    claim::Claim,
    guest,
    machine::{Keep, Machine, pager_died},
    pressure::PAYOFF,
    room::START_BYTES,
    session::Session,
};
use coppice_proto::{
    Fault, Id,
    node::{Activity, Status},
};
use coppice_telemetry::Counter;
use std::time::Duration;
use tokio::time::{Instant, sleep, sleep_until, timeout};

/// The balloon leaves the guest this much, and is not inflated for less.
const MARGIN: u64 = 32 << 20;
const SQUEEZE_TIME: Duration = Duration::from_secs(20);
const SQUEEZE_POLL: Duration = Duration::from_millis(200);
const LONGEST_REST: Duration = Duration::from_secs(10);
const CLOCK_WAIT: Duration = Duration::from_secs(20);

static PARKINGS: Counter = Counter::new("coppice_node_parkings_total", "By what the sandbox was doing");

pub struct Parked {
    pub files: Attached,
    pub snapshot: String,
    /// With its traffic from before the snapshot. A restart of the agent or a lapsed lease ends it.
    pub session: Option<(Session, u32)>,
    /// For one that has work to do: when it is to go on, and what it will need.
    pub due: Option<(Instant, u64)>,
    /// Without its session it would wait for ever, so then it has to go on.
    pub is_busy: bool,
    cost: Duration,
}

impl Parked {
    /// Returns when it is to be woken, or with why it never can be.
    pub async fn stirred(&self, is_frozen: bool) -> Result<()> {
        let wanted = async {
            match (&self.session, self.due) {
                _ if is_frozen => std::future::pending().await,
                (_, Some((due, _))) => sleep_until(due).await,
                (Some((session, traffic)), None) => session.link.stirred(*traffic).await,
                (None, None) if self.is_busy => {}
                (None, None) => std::future::pending().await,
            }
        };
        self.files.pager().process.unless_it_exits(wanted).await.ok_or_else(pager_died)
    }
}

impl Driver {
    pub(super) async fn do_chore(&mut self, chore: Chore) -> Result<()> {
        match chore {
            _ if self.machine.is_none() || self.is_frozen => Ok(()),
            Chore::Note(activity) => {
                self.publish(self.revised(Status { activity: activity.into(), ..self.status.clone() }));
                Ok(())
            }
            Chore::Squeeze { own_bytes } => self.squeeze(own_bytes).await,
            Chore::Park { unless_stirred, bytes } => self
                .park(unless_stirred, bytes)
                .await
                .inspect_err(|fault| self.log.event(format!("cannot park it: {fault}"))),
        }
    }

    pub(super) fn follow_brake(&self, is_on: bool) {
        if let Some(machine) =
            self.machine.as_ref().filter(|_| !self.is_frozen && self.spec.memory_request_bytes == 0)
        {
            machine.hold(is_on);
        }
    }

    /// The pages that the balloon has had stay free on the host after it gives them back.
    async fn squeeze(&mut self, own_bytes: u64) -> Result<()> {
        let (pulse, conduct, mut brake) =
            (self.pulse.clone(), self.gate.conduct.clone(), self.runtime.room.brake.subscribe());
        let (before, machine) = ((pulse.beat().called_at, conduct.is_waiting()), self.running()?);
        let Some(link) = machine.link() else { return Ok(()) };
        let mut is_inflated = false;
        let inflate = async {
            let vitals = guest::vitals(&link).await?;
            let (used, free) = (vitals.memory_bytes.saturating_sub(vitals.free_bytes), vitals.free_bytes);
            let bytes = own_bytes.min(free.saturating_sub(MARGIN));
            if own_bytes >= used.saturating_add(MARGIN) && bytes >= MARGIN {
                is_inflated = true;
                machine.set_balloon(bytes).await?;
                while guest::vitals(&link).await?.free_bytes > free - bytes + MARGIN / 4 {
                    sleep(SQUEEZE_POLL).await;
                }
            }
            Result::Ok(())
        };
        let needed = async {
            while (pulse.beat().called_at, conduct.is_waiting()) == before && !link.is_ended() {
                sleep(SQUEEZE_POLL).await;
            }
        };
        let inflated = tokio::select! {
            inflated = timeout(SQUEEZE_TIME, inflate) => inflated.unwrap_or(Ok(())),
            _ = brake.wait_for(|is_on| *is_on) => Ok(()),
            () = needed => Ok(()),
        };
        if is_inflated { machine.set_balloon(0).await.and(inflated) } else { inflated }
    }

    async fn park(&mut self, unless_stirred: Option<u32>, bytes: u64) -> Result<()> {
        let (id, is_busy) = (Id::random("park"), unless_stirred.is_none() || self.gate.conduct.is_waiting());
        let (snapshot, began, machine) = (self.key(&id), Instant::now(), self.running()?);
        let traffic = machine.link().map_or(0, |link| link.traffic());
        if unless_stirred.is_some_and(|seen| seen != traffic) {
            return Ok(());
        }
        let captured = machine.capture(&snapshot, false, Keep::Parked).await;
        let parked = async {
            captured?;
            let files = Attached::to(&self.runtime, Source::for_sandbox(&self.spec, snapshot, false)).await?;
            let cost = began.elapsed();
            let due =
                unless_stirred.is_none().then(|| (Instant::now() + LONGEST_REST.min(cost * PAYOFF), bytes));
            let parked = Parked { files, snapshot: id.to_string(), session: None, due, is_busy, cost };
            let status = Status { activity: Activity::Parked.into(), ..self.status.clone() };
            Result::Ok((self.save_as(status, Some(parked.files.id().clone()), Some(&parked)).await?, parked))
        };
        let (status, mut parked) = match parked.await {
            Ok(parked) => parked,
            Err(fault) => return self.resume_guest().await.and(Err(fault)),
        };
        if let Some(mut machine) = self.machine.take() {
            parked.session = machine.take_session().map(|session| (session, traffic));
            machine.release().await;
        }
        let was = if parked.due.is_some() { "active" } else { "waiting" };
        PARKINGS.add(&[("activity", was)]);
        self.log.event(format!("parked while {was}, as the node is short of memory"));
        (self.parked, self.catching_up) = (Some(parked), None);
        self.publish(status);
        Ok(())
    }

    /// Does nothing unless it is parked. If this fails, the sandbox is lost.
    pub(super) async fn wake(&mut self) {
        let Some(due) = self.parked.as_ref().map(|it| it.due) else { return };
        let runtime = self.runtime.clone();
        runtime.room.await_wake(due.map_or(START_BYTES, |it| it.1)).await;
        let _turn = runtime.starts.wait(&self.spec.team, "parked").await;
        if let Some(parked) = self.parked.take()
            && let Err(fault) = self.unpark(parked).await
        {
            self.crashed(fault).await;
        }
    }

    async fn unpark(&mut self, Parked { files, session, cost, .. }: Parked) -> Result<()> {
        let (began, share) = (Instant::now(), self.runtime.room.take(&self.spec).started());
        let mut machine = files.launch(&self.log).await?;
        // Before the guest can act, so that the next agent does not take it back to the snapshot.
        let status = Status { activity: Activity::Active.into(), ..self.status.clone() };
        let status = self.save(status, Some(machine.id().clone())).await?;
        match session {
            Some((session, _)) => machine.give_session(session),
            None => machine.connect(Some(self.gate.clone())),
        }
        (self.machine, self.share) = (Some(machine), Some(share));
        self.catch_up();
        if let Some(clock) = &mut self.catching_up {
            let _ = timeout(CLOCK_WAIT, clock).await;
        }
        self.pulse.beat().cost = cost + began.elapsed();
        self.log.event("woken");
        self.publish(status);
        Ok(())
    }

    /// `claim` keeps the snapshot in the pager until a new one does.
    pub(super) async fn adopt_parked(&mut self, claim: Claim, snapshot: String, is_busy: bool) -> Result<()> {
        claim.check_attached().await?;
        let files =
            Attached::to(&self.runtime, Source::for_sandbox(&self.spec, self.key(&snapshot), false)).await?;
        let parked = Parked { files, snapshot, session: None, due: None, is_busy, cost: Duration::ZERO };
        let status =
            self.save_as(self.status.clone(), Some(parked.files.id().clone()), Some(&parked)).await?;
        self.parked = Some(parked);
        self.publish(status);
        Ok(())
    }
}

/// Returns once the VM is of no more use.
pub(super) async fn end_of(machine: &mut Option<Machine>) -> Option<Fault> {
    match machine {
        Some(machine) => machine.ended().await,
        None => std::future::pending().await,
    }
}
