//! What makes a restored guest itself: the time, fresh entropy, its name and its environment.

use crate::{calls::failed, entropy, process, trust, volumes};
use coppice_proto::{Fault, guest};
use rustix::time::{ClockId, Timespec};
use std::collections::BTreeMap;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// For a template's start command, which has been running since before the sandbox had variables.
const ENVIRONMENT: &str = "/run/coppice-environment";

/// Differs between a guest and each of its forks and rewinds.
#[derive(Clone, Default, PartialEq)]
pub struct Timeline {
    hostname: String,
    generation: u64,
}

#[derive(Default)]
pub struct Identity {
    pub timeline: Timeline,
    /// The default for processes and file transfers.
    user: String,
    /// Where relative paths start. If it is empty, at the user's home.
    pub workdir: String,
    env: BTreeMap<String, String>,
    authority: String,
    /// How many of the volume slots have been mounted.
    mounted: usize,
}

impl Identity {
    pub fn take_on(&mut self, new: guest::Identity, processes: &process::Table) -> Result<(), Fault> {
        let (seconds, nanos) = (new.unix_nanos / 1_000_000_000, new.unix_nanos % 1_000_000_000);
        let now = Timespec { tv_sec: seconds as i64, tv_nsec: nanos as i64 };
        rustix::time::clock_settime(ClockId::Realtime, now).map_err(failed("setting the clock"))?;
        entropy::reseed(&new.entropy).map_err(failed("reseeding the random generator"))?;
        entropy::pin(new.seed).map_err(failed("pinning the random bytes"))?;

        let timeline = Timeline { hostname: new.hostname, generation: new.generation };
        if timeline != self.timeline {
            rustix::system::sethostname(timeline.hostname.as_bytes())
                .map_err(failed("setting the host name"))?;
            processes.release_holds();
        }
        // A full or wrecked disk must not keep a sandbox from starting.
        if new.authority != self.authority {
            match trust::install(&new.authority, &new.public_roots) {
                Ok(()) => self.authority = new.authority,
                Err(error) => eprintln!("guest-init: cannot install the gate's authority: {error}"),
            }
        }
        for (slot, mount) in new.volumes.iter().enumerate().skip(self.mounted) {
            volumes::mount_for(&new.user, slot, mount)?;
            self.mounted += 1;
        }
        if new.workdir != self.workdir {
            // An image need not have it. If it cannot be made, commands start at the root.
            let _ = std::fs::create_dir_all(&new.workdir);
        }
        let is_new = (&timeline, &new.env) != (&self.timeline, &self.env);
        (self.timeline, self.user, self.workdir, self.env) = (timeline, new.user, new.workdir, new.env);
        if is_new {
            let variables: String = self.env().map(|(name, value)| format!("{name}={value}\0")).collect();
            let _ = std::fs::write(ENVIRONMENT, variables);
        }
        Ok(())
    }

    pub fn user_or_default<'a>(&'a self, user: &'a str) -> &'a str {
        if user.is_empty() { &self.user } else { user }
    }

    /// Every process's environment, later entries winning.
    pub fn env(&self) -> impl Iterator<Item = (&str, &str)> {
        [("PATH", PATH), ("LANG", "C.UTF-8"), ("COPPICE_SANDBOX_ID", &self.timeline.hostname)]
            .into_iter()
            .chain(trust::variables())
            .chain(self.env.iter().map(|(name, value)| (name.as_str(), value.as_str())))
    }
}
