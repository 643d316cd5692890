//! VMMs that are spawned and jailed ahead of need. A spare has no files yet, so it can restore any snapshot of its shape.

use crate::{
    claim::Claim,
    process::Process,
    runtime::Runtime,
    vmm::{Outline, Vm},
};
use coppice_proto::node::Shape;
use parking_lot::Mutex;
use rustix::fs::{CWD, Mode};
use std::{
    collections::VecDeque,
    fs::{self, File},
    io,
    sync::Arc,
    time::Duration,
};
use tokio::{net::unix::pipe, sync::Notify};

pub const MOST: usize = 16;
/// So that the refill does not compete with the first command.
const PAUSE: Duration = Duration::from_millis(500);

/// A VMM that waits for its files.
pub struct Spawned {
    pub process: Process,
    pub console: pipe::Receiver,
}

impl Spawned {
    pub fn under(claim: &mut Claim, vm: &Vm, outline: Outline) -> io::Result<Spawned> {
        fs::create_dir(&vm.folder)?;
        // The VMM holds both ends of its console, so it lives on while no agent reads it.
        rustix::fs::mkfifoat(CWD, vm.folder.join("console"), Mode::RUSR | Mode::WUSR)?;
        let output = File::options().read(true).write(true).open(vm.folder.join("console"))?;
        let (console, mut command) = (read_console(vm)?, claim.runtime.vmm.command(vm, outline)?);
        command.env_clear().stdout(output.try_clone()?).stderr(output);
        Ok(Spawned { process: claim.process.insert(Process::spawn(command)?).clone(), console })
    }
}

pub fn read_console(vm: &Vm) -> io::Result<pipe::Receiver> {
    pipe::OpenOptions::new().open_receiver(vm.folder.join("console"))
}

type Spare = (Claim, Spawned);

/// One for each of the latest restores, in its shape.
pub struct Spares {
    most: usize,
    places: Mutex<VecDeque<(Shape, Option<Spare>)>>,
    wanted: Notify,
}

impl Spares {
    pub fn new(most: usize) -> Spares {
        Spares { most, places: Mutex::default(), wanted: Notify::new() }
    }

    pub fn take(&self, shape: Shape) -> Option<Spare> {
        let mut places = self.places.lock();
        for (_, spare) in places.iter_mut() {
            spare.take_if(|(_, spawned)| spawned.process.has_exited());
        }
        let at = places.iter().position(|(its, spare)| *its == shape && spare.is_some())?;
        places.remove(at)?.1
    }

    pub fn note_restore(&self, shape: Shape) {
        let mut places = self.places.lock();
        places.push_front((shape, None));
        places.truncate(self.most);
        self.wanted.notify_one();
    }
}

/// Fills the empty places until the pools are closed, and then ends the spares.
pub async fn tend(runtime: Arc<Runtime>) {
    let spares = &runtime.spares;
    let fill = async {
        loop {
            spares.wanted.notified().await;
            tokio::time::sleep(PAUSE).await;
            if let Err(error) = refill(&runtime).await {
                tracing::warn!("cannot spawn a spare VMM: {error}");
            }
        }
    };
    runtime.pools.closed.run_until_cancelled(fill).await;
    spares.places.lock().clear();
}

async fn refill(runtime: &Arc<Runtime>) -> io::Result<()> {
    let places = &runtime.spares.places;
    let lacking = || places.lock().iter().find(|(_, spare)| spare.is_none()).map(|(shape, _)| *shape);
    // Sandboxes that are waiting to start come first, and each asks again.
    while let Some((shape, _turn)) = lacking().zip(runtime.starts.spare()) {
        let mut claim = Claim::new(runtime, &runtime.pager.get().await.map_err(io::Error::other)?);
        let vm = claim.vm(shape);
        let spawned = Spawned::under(&mut claim, &vm, Outline::default())?;
        if let Some((_, place)) =
            places.lock().iter_mut().find(|(its, spare)| *its == shape && spare.is_none())
        {
            *place = Some((claim, spawned));
        }
        tokio::task::yield_now().await;
    }
    Ok(())
}
