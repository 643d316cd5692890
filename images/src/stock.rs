//! The templates that come with Coppice. Each one's disk is made on first use.

use crate::{Cache, Config, Disk, Result, apt::Apt, cache::run_recipe};

pub struct Stock {
    pub name: &'static str,
    /// The size of its filesystem.
    pub disk_bytes: u64,
    pub memory_bytes: u64,
    pub user: &'static str,
    /// The command that is running in every sandbox, and the one that tells when it is ready.
    pub start: &'static [&'static str],
    pub ready: &'static [&'static str],
    pub ready_seconds: u64,
    recipe: &'static str,
}

pub const BASE: Stock = Stock {
    name: "base",
    disk_bytes: 512 << 20,
    memory_bytes: 512 << 20,
    user: "user",
    start: &[],
    ready: &[],
    ready_seconds: 0,
    recipe: include_str!("../recipes/base.sh"),
};

pub const DOCKER: Stock = Stock {
    name: "docker",
    disk_bytes: 1 << 30,
    memory_bytes: 2 << 30,
    // dockerd gives a containerd of its own only 15 seconds, which an emulated guest can need more than.
    start: &[
        "sudo",
        "--preserve-env",
        "sh",
        "-c",
        "containerd & until [ -S /run/containerd/containerd.sock ]; do kill -0 $! || exit; sleep 0.5; done; exec dockerd",
    ],
    ready: &["docker", "version"],
    // An emulated guest is slow to start it.
    ready_seconds: 300,
    recipe: concat!(include_str!("../recipes/docker.sh"), include_str!("../recipes/base.sh")),
    ..BASE
};

/// For E2B's `e2b-code-interpreter`, which asks for it by this name.
pub const INTERPRETER: Stock = Stock {
    name: "code-interpreter-v1",
    disk_bytes: 3 << 29,
    memory_bytes: 1 << 30,
    start: &["python3", "/opt/interpreter/server.py"],
    ready: &["curl", "--silent", "--fail", "http://127.0.0.1:49999/health"],
    ready_seconds: 300,
    recipe: concat!(
        "cat > server.py << 'PYTHON'\n",
        include_str!("../recipes/interpreter/server.py"),
        "PYTHON\ncat > coppice_kernel.py << 'PYTHON'\n",
        include_str!("../recipes/interpreter/coppice_kernel.py"),
        "PYTHON\n",
        include_str!("../recipes/interpreter.sh"),
        include_str!("../recipes/base.sh")
    ),
    ..BASE
};

/// Its `coppice-browser` is a tool server.
pub const BROWSER: Stock = Stock {
    name: "browser",
    disk_bytes: 3 << 29,
    memory_bytes: 2 << 30,
    recipe: concat!(
        "cat > server.py << 'PYTHON'\n",
        include_str!("../recipes/browser/server.py"),
        "PYTHON\n",
        include_str!("../recipes/browser.sh"),
        include_str!("../recipes/base.sh")
    ),
    ..BASE
};

/// What images are unpacked onto. It has nothing to run, so it is not listed.
pub const SCRATCH: Stock =
    Stock { name: "scratch", user: "root", recipe: include_str!("../recipes/scratch.sh"), ..BASE };

pub const STOCK: [&Stock; 5] = [&BASE, &DOCKER, &INTERPRETER, &BROWSER, &SCRATCH];

impl Stock {
    pub fn named(name: &str) -> Option<&'static Stock> {
        STOCK.into_iter().find(|stock| stock.name == name)
    }

    pub fn config(&self) -> Config {
        Config { user: self.user.into(), ..Config::default() }
    }
}

impl Cache {
    pub fn has_stock(&self, stock: &Stock) -> bool {
        self.folder(stock.name, stock.recipe.as_bytes()).exists()
    }

    pub fn stock(&self, stock: &Stock) -> Result<Disk> {
        let folder = self.get_or_make(stock.name, stock.recipe.as_bytes(), |folder| {
            let mut arguments = vec![format!("{}M", stock.disk_bytes >> 20)];
            if stock.name != SCRATCH.name {
                tracing::info!(
                    "building the {} template from this distribution's packages; this happens once",
                    stock.name
                );
                arguments.extend(Apt::new()?.suite_and_sources()?);
            }
            run_recipe(&format!("the {} recipe", stock.name), stock.recipe, folder, arguments)?;
            Disk::seal(folder.join("disk.ext4"))
        })?;
        Disk::open(folder.join("disk.ext4"))
    }
}
