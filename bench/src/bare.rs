//! The baseline: the same VMM, command line, jail, kernel and root, from flat files. It has no API,
//! catalog, pager, link or guest-init, and sets no clock or identity.

use crate::TRUE;
use coppice_images::{Cache, Kernel};
use coppice_node_agent::{
    process::Process,
    vmm::{Control, Firecracker, Launch, Origin, Qemu, Vm, Vmm},
};
use coppice_proto::{Id, node::Shape};
use coppice_tests::RUNTIME;
use cpio::NewcBuilder;
use rustix::process::Signal;
use std::{
    collections::BTreeSet,
    env,
    fs::{self, File, Permissions},
    io::{self, Cursor},
    os::unix::fs::{FileExt, PermissionsExt},
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::timeout,
};

const PAGE: u64 = 4096;

pub struct Flat {
    ram: PathBuf,
    devices: Vec<u8>,
}

pub struct Bare {
    vmm: Box<dyn Vmm>,
    kernel: Kernel,
    shape: Shape,
    folder: TempDir,
    pub template: Flat,
}

fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("--sparse=always").args([from, to]).status().unwrap().success());
    fs::set_permissions(to, Permissions::from_mode(0o666)).unwrap();
    File::open(to).unwrap().sync_all().unwrap();
}

impl Bare {
    pub fn boot(memory_bytes: u64) -> Bare {
        let home = env::var_os("XDG_CACHE_HOME")
            .map_or_else(|| env::home_dir().unwrap().join(".cache"), PathBuf::from);
        let (cache, folder) = (Cache::at(home.join("coppice")), tempfile::tempdir().unwrap());
        let vmm: Box<dyn Vmm> = match &*coppice_tests::vmm() {
            "qemu" => Box::new(Qemu::find().unwrap()),
            _ => Box::new(
                Firecracker::at(
                    &env::var_os("COPPICE_NODE_FIRECRACKER")
                        .map_or_else(|| cache.firecracker().unwrap(), PathBuf::from),
                )
                .unwrap(),
            ),
        };
        let (kernel, base) =
            (cache.kernel(None).unwrap(), cache.stock(&coppice_images::stock::BASE).unwrap());
        let (ram, initramfs) = (folder.path().join("ram"), folder.path().join("initramfs"));
        File::create(&ram).unwrap().set_len(memory_bytes).unwrap();
        File::create(folder.path().join("blank"))
            .unwrap()
            .set_permissions(Permissions::from_mode(0o666))
            .unwrap();
        write_initramfs(&kernel.image.with_file_name("boot"), &initramfs).unwrap();
        let shape = Shape { cpus: 1, memory_bytes, disk_bytes: base.bytes };
        let mut bare = Bare { vmm, kernel, shape, folder, template: Flat { ram, devices: Vec::new() } };
        copy(&base.path, &bare.disk(0));

        let mut template = bare.copy_of(&bare.template);
        let mut guest = bare.launch(
            &bare.template.ram,
            0,
            Origin::Boot { kernel: &bare.kernel.image, initramfs: &initramfs },
            TRUE,
        );
        guest.run("/bin/sync");
        guest.snapshot_onto(&mut template, true);
        drop(guest);
        copy(&bare.disk(0), &bare.disk(1));
        bare.template = template;
        bare
    }

    fn disk(&self, slot: usize) -> PathBuf {
        self.folder.path().join(format!("disk{slot}"))
    }

    pub fn copy_of(&self, flat: &Flat) -> Flat {
        let ram = self.folder.path().join(Id::random("ram"));
        copy(&flat.ram, &ram);
        Flat { ram, devices: flat.devices.clone() }
    }

    /// Returns once the guest has run its first command. Such guests share a disk, and must not write to it.
    pub fn restore(&self, flat: &Flat) -> Guest<'_> {
        self.restore_to(flat, TRUE)
    }

    pub fn restore_to(&self, flat: &Flat, command: &str) -> Guest<'_> {
        self.launch(&flat.ram, 1, Origin::Restore { devices: &flat.devices }, command)
    }

    /// The one guest that has a disk of its own.
    pub fn writer(&self) -> Guest<'_> {
        self.launch(&self.template.ram, 0, Origin::Restore { devices: &self.template.devices }, TRUE)
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    fn launch(&self, ram: &Path, slot: usize, from: Origin<'_>, first: &str) -> Guest<'_> {
        let (_context, id) = (RUNTIME.enter(), Id::random("vm"));
        let vm = Vm { folder: self.folder.path().join(&id), id, shape: self.shape };
        fs::create_dir(&vm.folder).unwrap();
        let (disk, blank) = (&self.disk(slot), &self.folder.path().join("blank"));
        let launch =
            Launch { ram, disk, modules: &self.kernel.modules.path, volumes: Vec::new(), blank, from };
        let mut command = self.vmm.command(&vm, launch.outline()).unwrap();
        command.stdout(File::create(vm.folder.join("console")).unwrap());
        let process = Process::spawn(command).unwrap();
        let mut guest =
            Guest { vmm: &*self.vmm, control: self.vmm.control(&vm, &process), vm, process, channel: None };
        RUNTIME.block_on(guest.control.start(&launch)).unwrap();
        guest.run(first);
        guest
    }
}

pub struct Guest<'a> {
    vmm: &'a dyn Vmm,
    vm: Vm,
    process: Process,
    control: Box<dyn Control>,
    channel: Option<UnixStream>,
}

async fn ask(channel: &mut UnixStream, command: &str) -> io::Result<bool> {
    channel.write_all(format!("{command}\n").as_bytes()).await?;
    Ok(channel.read_u8().await? == 1)
}

impl Guest<'_> {
    /// Sends the bytes over the raw channel, to a file or to `-`.
    pub fn put(&mut self, path: &str, bytes: &[u8]) {
        let channel = self.channel.as_mut().unwrap();
        RUNTIME.block_on(async {
            channel.write_all(format!("take {} {path}\n", bytes.len()).as_bytes()).await.unwrap();
            channel.write_all(bytes).await.unwrap();
            assert_eq!(channel.read_u8().await.unwrap(), 1);
        })
    }

    pub fn get(&mut self, path: &str, length: usize) -> Vec<u8> {
        let (channel, mut bytes) = (self.channel.as_mut().unwrap(), vec![0; length + 1]);
        RUNTIME.block_on(async {
            channel.write_all(format!("give {length} {path}\n").as_bytes()).await.unwrap();
            channel.read_exact(&mut bytes).await.unwrap();
        });
        bytes
    }

    pub fn run(&mut self, command: &str) {
        let ran = async {
            if self.channel.is_none() {
                self.channel = Some(self.dial().await);
            }
            assert!(
                ask(self.channel.as_mut().unwrap(), command).await.unwrap(),
                "{command} failed in the bare guest:\n{}",
                fs::read_to_string(self.vm.folder.join("console")).unwrap()
            );
        };
        RUNTIME.block_on(ran);
    }

    /// A channel that has answered an empty line. Attempts overlap, so that a dead one costs little and a slow one is not lost.
    async fn dial(&self) -> UnixStream {
        let attempt = async || {
            let mut channel = self.vmm.dial(&self.vm).await?;
            ask(&mut channel, "").await.map(|_| channel)
        };
        let mut attempts = futures_util::stream::FuturesUnordered::new();
        let mut patience = if self.vmm.drops_channels() { Duration::from_millis(250) } else { Duration::MAX };
        loop {
            let console = || fs::read_to_string(self.vm.folder.join("console")).unwrap();
            assert!(!self.process.has_exited(), "the bare VMM exited:\n{}", console());
            attempts.push(attempt());
            match timeout(patience, futures_util::StreamExt::next(&mut attempts)).await {
                Ok(Some(Ok(channel))) => return channel,
                Ok(_) => tokio::time::sleep(Duration::from_millis(5)).await,
                Err(_) => patience = patience * 3 / 2,
            }
        }
    }

    /// Writes the changed pages over `flat`, which must be its last snapshot and mapped by no VM. Returns for
    /// how many milliseconds the guest was stopped.
    pub fn snapshot_onto(&mut self, flat: &mut Flat, durable: bool) -> f64 {
        let started = Instant::now();
        let capture = RUNTIME.block_on(self.control.capture(false, false)).unwrap();
        RUNTIME.block_on(self.control.resume()).unwrap();
        let stopped = started.elapsed().as_secs_f64() * 1e3;
        self.channel.take_if(|_| self.vmm.drops_channels());
        let (ram, mut buffer) = (File::options().write(true).open(&flat.ram).unwrap(), Vec::new());
        for run in capture.written {
            buffer.resize(((run.end - run.start) * PAGE) as usize, 0);
            capture.ram.read_exact_at(&mut buffer, run.start * PAGE).unwrap();
            ram.write_all_at(&buffer, run.start * PAGE).unwrap();
        }
        if durable {
            ram.sync_all().unwrap();
        }
        flat.devices = capture.devices.into();
        stopped
    }

    pub fn pid(&self) -> u32 {
        self.process.pid
    }

    pub fn kill(&self) {
        self.process.signal(Signal::KILL);
    }
}

impl Drop for Guest<'_> {
    fn drop(&mut self) {
        self.kill();
        RUNTIME.block_on(self.process.exited());
        self.vmm.release(&self.vm.id);
    }
}

/// This very program is the bare guest's init, so it goes in with the libraries that it has mapped.
fn write_initramfs(modules: &Path, path: &Path) -> io::Result<()> {
    let maps = fs::read_to_string("/proc/self/maps")?;
    let libraries =
        maps.lines().filter_map(|line| line.split_whitespace().nth(5)).filter(|path| path.contains(".so"));
    let name = |path: &Path| path.file_name().unwrap().display().to_string();
    let mut files = BTreeSet::from([("init".into(), env::current_exe()?)]);
    files.extend(libraries.map(PathBuf::from).map(|path| {
        (format!("{}/{}", if name(&path).starts_with("ld-") { "lib64" } else { "lib" }, name(&path)), path)
    }));
    files.extend(
        fs::read_dir(modules)?
            .flatten()
            .map(|entry| (format!("modules/{}", name(&entry.path())), entry.path())),
    );

    let folders = ["lib", "lib64", "modules"]
        .map(|name| (NewcBuilder::new(name).mode(0o040_755), Cursor::new(Vec::new())));
    let files = files.iter().map(|(name, source)| {
        (NewcBuilder::new(name).mode(0o100_755), Cursor::new(fs::read(source).unwrap()))
    });
    cpio::write_cpio(folders.into_iter().chain(files), File::create(path)?).map(drop)
}
