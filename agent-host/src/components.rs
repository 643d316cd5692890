//! Compiling components, and keeping the results. A compilation has a process of its own, since a hostile
//! component can make it take any time and memory.

use crate::{
    isolate::Isolate,
    world::{Agent, AgentPre},
};
use anyhow::{Context, anyhow, bail, ensure};
use coppice_proto::{Code, Fault, Id, Locks};
use lru::LruCache;
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, setpriority_process, setrlimit};
use std::{
    fs::{self, File},
    io::Write,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};
use tokio::{process::Command, sync::Semaphore};
use wasmtime::{
    Config, Engine, OptLevel,
    component::{Component, HasSelf, Linker},
};

const INTERFACE: &str = "coppice:agent/host@0.1.";
/// The world's `use` makes this an import too.
const BRIEF: &str = "brief";
const LOADED: NonZeroUsize = NonZeroUsize::new(256).unwrap();
const UNUSED_LAST: Duration = Duration::from_secs(30 * 86_400);
const COMPILE_SECONDS: u64 = 900;
const COMPILE_BYTES: u64 = 8 << 30;

pub struct Components {
    folder: PathBuf,
    linker: Linker<Isolate>,
    loaded: Mutex<LruCache<String, AgentPre<Isolate>>>,
    locks: Locks,
    compilers: Semaphore,
}

fn linker() -> anyhow::Result<Linker<Isolate>> {
    let mut config = Config::new();
    config.consume_fuel(true).epoch_interruption(true);
    // A turn may be run again on another machine, and must compute the same there.
    config.cranelift_nan_canonicalization(true).relaxed_simd_deterministic(true);
    // Agents compute little, and their runtimes are large.
    config.cranelift_opt_level(OptLevel::None);
    let mut linker = Linker::new(&Engine::new(&config)?);
    Agent::add_to_linker::<_, HasSelf<_>>(&mut linker, |it| it)?;
    Ok(linker)
}

fn link(linker: &Linker<Isolate>, component: &Component) -> anyhow::Result<AgentPre<Isolate>> {
    let kind = component.component_type();
    let imports = kind.imports(linker.engine()).map(|it| it.0);
    let foreign = Vec::from_iter(imports.filter(|name| !name.starts_with(INTERFACE) && *name != BRIEF));
    ensure!(
        foreign.is_empty(),
        "it imports {}, and an agent gets only coppice:agent/host; build it without WASI, as componentize-py's --stub-wasi does",
        foreign.join(", ")
    );
    let linked = linker.instantiate_pre(component).and_then(AgentPre::new);
    linked.map_err(|error| anyhow!("it does not fit the world coppice:agent/agent: {error:#}"))
}

/// What the compiler's process does.
pub fn compile(from: &Path, to: &Path) -> anyhow::Result<()> {
    for (resource, most) in
        [(Resource::Cpu, COMPILE_SECONDS), (Resource::Data, COMPILE_BYTES), (Resource::Core, 0)]
    {
        setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) })?;
    }
    setpriority_process(None, 10)?;
    let (linker, bytes) = (linker()?, fs::read(from)?);
    match bytes.strip_prefix(b"\0asm") {
        None => bail!("it is not WebAssembly in the binary format"),
        Some([1, 0, 0, 0, ..]) => {
            bail!("it is a core module; `wasm-tools component new` makes a component of one")
        }
        Some(_) => {}
    }
    let component = Component::from_binary(linker.engine(), &bytes)?;
    link(&linker, &component)?;
    // It is mapped and run as it is, so a power cut must not leave part of it under that name.
    let unfinished = to.with_extension(&*Id::random("new"));
    let mut file = File::create(&unfinished)?;
    file.write_all(&component.serialize()?).and_then(|()| file.sync_all())?;
    Ok(fs::rename(unfinished, to)?)
}

impl Components {
    pub fn open(folder: &Path) -> anyhow::Result<Components> {
        let folder = folder.join("compiled");
        fs::create_dir_all(&folder).with_context(|| folder.display().to_string())?;
        for file in fs::read_dir(&folder)?.flatten() {
            if file.metadata()?.modified()? + UNUSED_LAST < SystemTime::now() {
                fs::remove_file(file.path())?;
            }
        }
        let (loaded, compilers) = (LruCache::new(LOADED).into(), Semaphore::new(2));
        Ok(Components { folder, linker: linker()?, loaded, locks: Locks::default(), compilers })
    }

    fn path(&self, digest: &str) -> Result<PathBuf, Fault> {
        Ok(self.folder.join(digest.trim_start_matches("sha256:").parse::<Id>()?))
    }

    /// It fails for one that has not been compiled, or was by another release.
    pub fn load(&self, digest: &str) -> Result<AgentPre<Isolate>, Fault> {
        if let Some(known) = self.loaded.lock().get(digest) {
            return Ok(known.clone());
        }
        let path = self.path(digest)?;
        let load = || {
            File::open(&path)?.set_modified(SystemTime::now())?;
            // SAFETY: only `compile` writes in this folder, and it puts each file there whole and never changes one.
            link(&self.linker, &unsafe { Component::deserialize_file(self.linker.engine(), &path) }?)
        };
        let component = load().map_err(|error| Code::BlobNotFound.because(format!("{error:#}")))?;
        self.loaded.lock().put(digest.into(), component.clone());
        Ok(component)
    }

    pub async fn prepare(&self, digest: &str, source: &Path) -> Result<(), Fault> {
        let _alone = self.locks.lock(digest.to_owned()).await;
        if self.load(digest).is_ok() {
            return Ok(());
        }
        let _turn = self.compilers.acquire().await;
        let mut compiler = Command::new("/proc/self/exe");
        let ended =
            compiler.arg("compile").arg(source).arg(self.path(digest)?).kill_on_drop(true).output().await;
        let ended =
            ended.map_err(|error| Code::Internal.because(format!("cannot start the compiler: {error}")))?;
        let why = match ended.status.code() {
            Some(0) => return self.load(digest).map(drop),
            Some(_) => String::from_utf8_lossy(&ended.stderr).trim().to_owned(),
            None => {
                format!(
                    "its compiler, which may take {COMPILE_SECONDS} s of CPU and {} GiB, ended by {}",
                    COMPILE_BYTES >> 30,
                    ended.status
                )
            }
        };
        Err(Code::InvalidComponent.because(format!("the component is refused: {why:.1500}")))
    }
}
