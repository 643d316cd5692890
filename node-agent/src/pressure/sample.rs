//! One running VM as the host sees it: its memory, and whether anything stirs in it.

use super::choice::Tenant;
use crate::{driver::Handle, host};
use std::time::{Duration, Instant};

/// A shorter wait for a model is not worth reporting.
const LEAST_WAIT: Duration = Duration::from_secs(1);
const CPU_SPAN: Duration = Duration::from_secs(1);
/// A guest that uses more than one part in this many of a CPU is at work.
const BUSY: u32 = 25;
const FILES_SPAN: Duration = Duration::from_secs(10);
const FILES_STEP: u64 = 16 << 20;

pub struct Sample {
    pub pid: u32,
    pub own_bytes: u64,
    pub traffic: u32,
    /// Whether its balloon has been tried since it last stirred.
    pub is_squeezed: bool,
    started_at: Instant,
    stirred_at: Instant,
    blocked_at: Option<Instant>,
    cpu: (Instant, Duration),
    /// When its share of files' pages was measured, how much of them it had, and that share.
    files: (Instant, u64, u64),
}

impl Sample {
    pub fn new(pid: u32) -> Sample {
        let now = Instant::now();
        Sample {
            pid,
            own_bytes: 0,
            traffic: 0,
            is_squeezed: false,
            started_at: now,
            stirred_at: now,
            blocked_at: None,
            cpu: (now, Duration::ZERO),
            files: (now, 0, 0),
        }
    }

    /// What the guest does `for_the_node` does not count as work. Sharing is measured only if memory `is_short`.
    pub fn take(
        &mut self,
        sandbox: &Handle,
        idle_time: Duration,
        for_the_node: bool,
        is_short: bool,
    ) -> Tenant {
        let (now, beat, traffic) = (Instant::now(), *sandbox.pulse.beat(), sandbox.traffic());
        let mut has_stirred = std::mem::replace(&mut self.traffic, traffic) != traffic;
        if now - self.cpu.0 >= CPU_SPAN || for_the_node {
            let (then, before) =
                std::mem::replace(&mut self.cpu, (now, host::cpu_time(self.pid).unwrap_or_default()));
            has_stirred |= self.cpu.1.saturating_sub(before) * BUSY > now - then;
        }
        if has_stirred && !for_the_node {
            (self.stirred_at, self.is_squeezed) = (now, false);
        }
        self.blocked_at = sandbox.keeper.gate.conduct.is_waiting().then(|| self.blocked_at.unwrap_or(now));
        let quiet = now.saturating_duration_since(self.stirred_at.max(beat.called_at));
        let is_waiting = self.blocked_at.is_some_and(|at| now - at >= LEAST_WAIT)
            || (beat.calls == 0 && quiet >= idle_time);

        let [own_bytes, of_files] = host::resident(self.pid).unwrap_or_default();
        if is_short && (now - self.files.0 > FILES_SPAN || of_files.abs_diff(self.files.1) > FILES_STEP) {
            self.files = (now, of_files, host::share_of_files(self.pid).unwrap_or(of_files));
        }
        self.own_bytes = own_bytes;
        Tenant {
            bytes: own_bytes + (self.files.2 + of_files).saturating_sub(self.files.1),
            reserved_bytes: sandbox.reserved_bytes,
            quiet: is_waiting.then_some(quiet),
            age: now - self.started_at,
            cost: beat.cost,
        }
    }
}
