//! Taking a VM's pages and handing them to the pager.

use super::{Machine, VMM_TIMEOUT};
use crate::{Result, failed, guest, pager, vmm};
use coppice_proto::{
    Code, Fault,
    guest::{Empty, request::Call},
    node::{MachineState, SnapshotKey},
    pager::{self as wire, CaptureRequest},
    store::Pages,
};
use prost::Message;
use std::{
    fs::{self, File},
    os::fd::AsRawFd,
    time::{Duration, Instant},
};
use tokio::time::timeout;

/// How long a guest has to flush its files where only its disks will be kept.
pub const FLUSH_WAIT: Duration = Duration::from_secs(60);

/// Exists from before a capture until the pager has it. A capture clears the VMM's record of written
/// pages, so one that is lost would make every later snapshot wrong while all its hashes verified.
pub(super) const JOURNAL: &str = "capturing";

#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    UntilRemoved,
    /// For the node's own use. It gets no manifest.
    Briefly,
    /// The same, and the capture takes no memory.
    Parked,
}

pub fn not_flushed() -> Fault {
    Code::GuestUnresponsive
        .because(format!("the guest did not flush its files within {} s", FLUSH_WAIT.as_secs()))
}

impl Machine {
    pub(super) async fn take_capture(&mut self, lost: bool, to_disk: bool) -> Result<vmm::Capture> {
        let captured =
            self.process.unless_it_exits(timeout(VMM_TIMEOUT, self.control.capture(lost, to_disk))).await;
        let captured = captured.ok_or_else(|| Code::VmmDied.because("the VMM died during the snapshot"))?;
        captured
            .unwrap_or_else(|late| Err(late.into()))
            .map_err(failed(Code::VmmFailed, "cannot take the snapshot"))
    }

    /// Makes a snapshot that can be restored at once, and that the pager goes on to store. Whether
    /// that succeeds or not, the guest may be stopped until [`resume`](Self::resume). Returns since when.
    pub async fn capture(&mut self, snapshot: &SnapshotKey, synced: bool, keep: Keep) -> Result<Instant> {
        if keep == Keep::Parked {
            // It must not grow while the cache makes room.
            self.hold(true);
            let admitted = self.admit().await;
            self.hold(false);
            admitted?;
        } else {
            self.admit().await?;
        }
        let journal = self.vm.folder.join(JOURNAL);
        let lost = journal.exists();
        File::create(&journal).map_err(failed(Code::StoreFailed, "cannot journal the snapshot"))?;
        let stopped = Instant::now();
        let capture = self.take_capture(lost, keep == Keep::Parked).await?;
        let ram = wire::Ram {
            path: format!("/proc/{}/fd/{}", std::process::id(), capture.ram.as_raw_fd()),
            written: capture.written.iter().map(|run| Pages { start: run.start, end: run.end }).collect(),
        };
        let state = MachineState { devices: capture.devices, synced, ..self.state.clone() };
        let request = CaptureRequest {
            ram: Some(ram),
            needs: vec![state.modules.clone()],
            ..self.capture_request(snapshot, state, keep)
        };
        let handed_over = self.pager().client().capture(request).await;
        // Before the room, which it may be filling.
        drop(capture.ram);
        handed_over?;
        let _ = fs::remove_file(journal);

        if let Some(room) = capture.room {
            let (pager, snapshot, process) = (self.pager().clone(), snapshot.clone(), self.process.clone());
            tokio::spawn(async move {
                let stored = async {
                    while pager
                        .persist(&snapshot)
                        .await
                        .is_err_and(|fault| fault.code != Code::SnapshotNotFound)
                    {
                        tokio::time::sleep(Duration::from_secs(30)).await;
                    }
                    // A read may still have the capture open.
                    tokio::time::sleep(Duration::from_secs(1)).await;
                };
                process.unless_it_exits(stored).await;
                drop(room);
            });
        }
        Ok(stopped)
    }

    /// Has the guest flush its files, then makes a snapshot of its disks while it runs on.
    pub async fn capture_disks(&mut self, snapshot: &SnapshotKey, keep: Keep) -> Result<()> {
        if !self.sync(FLUSH_WAIT).await {
            return Err(not_flushed());
        }
        self.admit().await?;
        let request =
            self.capture_request(snapshot, MachineState { synced: true, ..self.state.clone() }, keep);
        Ok(self.pager().client().capture(request).await.map(drop)?)
    }

    /// Stops the guest for good, and hands what it wrote to its volumes to the pager. Returns whether
    /// the guest had flushed all of that.
    pub async fn save_volumes(&mut self) -> Result<bool> {
        let synced = self.sync(FLUSH_WAIT).await;
        self.freeze();
        let request = CaptureRequest { machine: self.vm.id.to_string(), ..Default::default() };
        Ok(self.pager().client().capture(request).await.map(|_| synced)?)
    }

    /// Returns whether the guest flushed its filesystems in time.
    pub fn sync(&self, patience: Duration) -> impl Future<Output = bool> + use<> {
        let (link, vmm, pager) = (self.link(), self.process.clone(), self.pager().process.clone());
        // The link would wait for a dead VM to come back.
        let sync = async move {
            let link = link?;
            pager
                .unless_it_exits(vmm.unless_it_exits(guest::command(&link, Call::Sync(Empty {}))))
                .await??
                .ok()
        };
        async move { timeout(patience, sync).await == Ok(Some(())) }
    }

    async fn admit(&mut self) -> Result<()> {
        Ok(self.pager().client().admit(wire::Machine { id: self.vm.id.to_string() }).await.map(drop)?)
    }

    fn capture_request(&self, snapshot: &SnapshotKey, state: MachineState, keep: Keep) -> CaptureRequest {
        CaptureRequest {
            machine: self.vm.id.to_string(),
            snapshot: Some(pager::key(snapshot)),
            state: state.encode_to_vec().into(),
            transient: keep != Keep::UntilRemoved,
            ..Default::default()
        }
    }
}
