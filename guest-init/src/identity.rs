//! What makes a restored guest itself: the time, fresh entropy, its name and its environment.

use crate::{calls::failed, entropy, process, trust, volumes};
use coppice_guest_init::users::{Remembered, User};
use coppice_proto::{Code, Fault, guest};
use rustix::time::{ClockId, Timespec};
use std::{collections::BTreeMap, ffi::CString, rc::Rc};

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
    /// Every process's environment, as `NAME=VALUE` by name.
    pub env: BTreeMap<String, CString>,
    /// The sandbox's own part of that.
    given: BTreeMap<String, String>,
    last_user: Remembered,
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
        let is_new = (&timeline, &new.env) != (&self.timeline, &self.given);
        (self.timeline, self.user, self.workdir) = (timeline, new.user, new.workdir);
        if is_new { self.set_env(new.env) } else { Ok(()) }
    }

    fn set_env(&mut self, given: BTreeMap<String, String>) -> Result<(), Fault> {
        let mut defaults = vec![("COPPICE_SANDBOX_ID", &*self.timeline.hostname)];
        // Mostly only the name has changed.
        if self.env.is_empty() || given != self.given {
            self.env.clear();
            defaults.extend([("PATH", PATH), ("LANG", "C.UTF-8")].into_iter().chain(trust::variables()));
        }
        for (name, value) in defaults.into_iter().chain(given.iter().map(|(name, value)| (&**name, &**value)))
        {
            self.env.insert(name.into(), variable(name, value)?);
        }
        self.given = given;
        let _ = std::fs::write(
            ENVIRONMENT,
            Vec::from_iter(self.env.values().map(CString::as_bytes_with_nul)).concat(),
        );
        Ok(())
    }

    pub fn find_user(&self, user: &str) -> Result<Rc<User>, Fault> {
        self.last_user.find(self.user_or_default(user))
    }

    pub fn user_or_default<'a>(&'a self, user: &'a str) -> &'a str {
        if user.is_empty() { &self.user } else { user }
    }
}

pub fn variable(name: &str, value: &str) -> Result<CString, Fault> {
    c_text(&[name.as_bytes(), b"=", value.as_bytes()])
}

pub fn c_text(parts: &[&[u8]]) -> Result<CString, Fault> {
    CString::new(parts.concat()).map_err(|_| Code::InvalidArgument.because("a command cannot hold a NUL"))
}
