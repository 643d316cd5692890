//! When a VM has ended, and why.

use super::Machine;
use coppice_proto::{Code, Fault};
use std::time::Duration;
use tokio::time::timeout;

const CONSOLE_WAIT: Duration = Duration::from_secs(5);

pub fn pager_died() -> Fault {
    Code::PagerDied.because("the pager, which served the VM's memory and disk, died")
}

impl Machine {
    /// Returns once the VM is of no more use, with the cause unless that takes a [`diagnosis`](Self::diagnose).
    pub async fn ended(&mut self) -> Option<Fault> {
        let broken = async {
            match &mut self.session {
                Some(session) => session.broken().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            () = self.process.exited() => None,
            () = self.claim.pager.process.exited() => None,
            fault = broken => Some(fault),
        }
    }

    /// Releases the VM, and finds the root cause of its failure.
    pub async fn diagnose(mut self, apparent: Option<Fault>) -> Fault {
        self.session = None;
        let pager = self.claim.pager.process.clone();
        let read_error = self.claim.release().await;
        let console =
            timeout(CONSOLE_WAIT, self.console).await.ok().and_then(|it| it.ok()).unwrap_or_default();
        let line = |marker: &str| {
            Some(
                console[console.find(marker)?..]
                    .lines()
                    .next()?
                    .chars()
                    .filter(|c| !c.is_control())
                    .take(300)
                    .collect::<String>(),
            )
        };
        if pager.has_exited() {
            pager_died()
        } else if let Some(error) = read_error {
            Code::SnapshotDamaged.because(error)
        } else if let Some(panic) = line("guest-init: ")
            .filter(|_| console.contains("Attempted to kill init"))
            .or_else(|| line("Kernel panic"))
        {
            Code::GuestPanicked.because(format!("the guest crashed: {panic}"))
        } else if line("reboot: ").is_some() {
            Code::GuestHalted.because("the guest shut itself down")
        } else {
            let last = console.lines().next_back().and_then(line).unwrap_or_default();
            apparent.unwrap_or_else(|| Code::VmmDied.because(format!("the VMM exited. {last}").trim()))
        }
    }
}
