//! The queue of VMs that are to start. It bounds how many start at once, so that running ones keep their CPU.
//!
//! Only the first waiter of a lane stands in its team's line, and only the first of a team in the node's.
//! So teams take turns, and within a team so do its lanes.

use crate::Result;
use coppice_proto::{Code, Locks};
use parking_lot::Mutex;
use std::{collections::HashMap, sync::Arc, time::Duration};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::task::AbortOnDropHandle;

/// A guest can put off being ready, and must not keep others from starting meanwhile.
const LONGEST_TURN: Duration = Duration::from_secs(3);

pub struct Starts {
    pub at_once: usize,
    /// How many of one team may wait.
    queue: usize,
    turns: Arc<Semaphore>,
    places: Mutex<HashMap<String, Arc<Semaphore>>>,
    lanes: Locks,
    teams: Locks,
}

/// It ends when it is dropped, or after a while.
pub struct Turn(#[expect(dead_code, reason = "it is held for its drop")] AbortOnDropHandle<()>);

impl From<OwnedSemaphorePermit> for Turn {
    fn from(permit: OwnedSemaphorePermit) -> Turn {
        Turn(AbortOnDropHandle::new(tokio::spawn(async move {
            tokio::time::sleep(LONGEST_TURN).await;
            drop(permit);
        })))
    }
}

impl Starts {
    pub fn new(at_once: usize, queue: usize) -> Starts {
        let (places, lanes, teams) = Default::default();
        Starts { at_once, queue, turns: Semaphore::new(at_once).into(), places, lanes, teams }
    }

    /// For a sandbox. `lane` is what it starts from.
    pub async fn queue(&self, team: &str, lane: &str) -> Result<Turn> {
        let places = self
            .places
            .lock()
            .entry(team.into())
            .or_insert_with(|| Semaphore::new(self.queue).into())
            .clone();
        let _place = places.try_acquire().map_err(|_| {
            Code::Overloaded.because(format!(
                "{} of this team's sandboxes are waiting to start; try again shortly",
                self.queue
            ))
        })?;
        Ok(self.wait(team, lane).await)
    }

    /// For a VM of the node's own, which is never refused.
    pub async fn wait(&self, team: &str, lane: &str) -> Turn {
        let _first_of_lane = self.lanes.lock(format!("{team} {lane}")).await;
        let _first_of_team = self.teams.lock(team.into()).await;
        self.turns.clone().acquire_owned().await.expect("the semaphore is never closed").into()
    }

    /// For a VM that nobody is waiting for.
    pub fn spare(&self) -> Option<Turn> {
        self.turns.clone().try_acquire_owned().ok().map(Turn::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::future::join_all;

    #[tokio::test]
    async fn a_burst_holds_up_no_other_team_or_lane_and_is_refused_past_the_queue() {
        let (starts, order) = (Starts::new(1, 6), Mutex::new(Vec::new()));
        let asked = ["a1"; 5].into_iter().chain(["a2", "a1", "b1"]);
        let start = async |name: &'static str| match starts.queue(&name[..1], name).await {
            Ok(_turn) => order.lock().push(name),
            Err(fault) => order.lock().push(fault.code.name()),
        };
        let held = starts.spare().unwrap();
        assert!(starts.spare().is_none());
        tokio::join!(biased; join_all(asked.map(start)), async { drop(held) });
        assert_eq!(*order.lock(), ["overloaded", "a1", "b1", "a2", "a1", "a1", "a1", "a1"]);
    }
}
