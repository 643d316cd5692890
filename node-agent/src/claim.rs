//! All that one VM holds: a folder, a VMM process and files in the pager.
//!
//! Each is found from the VM's id alone, so an agent can adopt them, or release them at any point.

use crate::{
    Result,
    machine::pager_died,
    pager::Pager,
    process::Process,
    runtime::Runtime,
    vmm::{self, Vm},
};
use coppice_proto::{Id, node::Shape};
use rustix::process::Signal;
use std::{fs, sync::Arc, time::Duration};
use tokio::{task::JoinHandle, time::timeout};

const EXIT_WAIT: Duration = Duration::from_secs(15);

/// Releases a VM's resources when it is dropped, so that no failed or abandoned step can leak them.
pub struct Claim {
    pub runtime: Arc<Runtime>,
    pub id: Id,
    pub pager: Pager,
    pub process: Option<Process>,
    released: bool,
}

impl Claim {
    /// Whatever an earlier agent left under `id`.
    pub fn existing(runtime: &Arc<Runtime>, pager: &Pager, id: Id) -> Claim {
        Claim {
            runtime: runtime.clone(),
            pager: pager.clone(),
            process: Process::find(&vmm::PROGRAMS, &id),
            id,
            released: false,
        }
    }

    pub fn new(runtime: &Arc<Runtime>, pager: &Pager) -> Claim {
        Claim {
            runtime: runtime.clone(),
            id: Id::random("vm"),
            pager: pager.clone(),
            process: None,
            released: false,
        }
    }

    pub fn vm(&self, shape: Shape) -> Vm {
        Vm { id: self.id.clone(), folder: self.runtime.vms.join(&self.id), shape }
    }

    /// Fails if the pager is not the one that gave it its files.
    pub async fn check_attached(&self) -> Result<()> {
        if self.pager.status().await?.machines.contains(&self.id.to_string()) {
            Ok(())
        } else {
            Err(pager_died())
        }
    }

    /// Returns why a read of its files failed, if one did. A VMM that is waiting on the store cannot exit,
    /// so after a while the rest is left to go on by itself.
    pub async fn release(mut self) -> Option<String> {
        timeout(EXIT_WAIT, self.begin_release()).await.ok()?.ok()?
    }

    fn begin_release(&mut self) -> JoinHandle<Option<String>> {
        self.released = true;
        let (runtime, id, pager, process) =
            (self.runtime.clone(), self.id.clone(), self.pager.clone(), self.process.clone());
        process.iter().for_each(|process| process.signal(Signal::KILL));
        self.runtime.background.spawn(async move {
            if let Some(process) = process {
                process.exited().await;
            }
            runtime.vmm.release(&id);
            let detached = pager.client().detach(coppice_proto::pager::Machine { id: id.to_string() }).await;
            // The folder goes last, since it is how the next agent would find the rest.
            let _ = tokio::task::spawn_blocking(move || fs::remove_dir_all(runtime.vms.join(&id))).await;
            detached.ok()?.into_inner().message
        })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if !self.released {
            self.begin_release();
        }
    }
}
