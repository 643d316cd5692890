//! Loads kernel modules, at boot and whenever the kernel asks, so that images need hold none.

use anyhow::{Context, Result};
use rustix::io::Errno;
use std::{
    fs::{self, File},
    path::Path,
};

/// Outside the user's root. The initramfs has what boot needs here, and the modules disk then covers it.
pub const TREE: &str = "/modules";
const MODULE_INIT_COMPRESSED_FILE: i32 = 4;

/// Whether the kernel started this process as its `modprobe`, which it does in the initramfs.
pub fn run_by_kernel() -> bool {
    std::env::args().nth(1).as_deref() == Some("-q") && Path::new(TREE).join("modules.dep").exists()
}

/// Loads the initramfs's modules, whose names sort in dependency order.
pub fn load_initramfs() -> Result<()> {
    let mut paths = fs::read_dir(TREE)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    paths.iter().try_for_each(|path| insert(path).and_then(|()| Ok(fs::remove_file(path)?)))
}

/// Loads a module, given by name or exact alias, after those that it depends on.
pub fn load(wanted: &str) -> Result<()> {
    let tree = Path::new(TREE);
    let aliases = fs::read_to_string(tree.join("modules.alias"))?;
    let prefix = format!("alias {wanted} ");
    let name =
        aliases.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap_or(wanted).replace('-', "_");

    let dependencies = fs::read_to_string(tree.join("modules.dep"))?;
    let (path, needs) = dependencies
        .lines()
        .filter_map(|line| line.split_once(':'))
        .find(|(path, _)| {
            Path::new(path).file_prefix().is_some_and(|stem| stem.to_string_lossy().replace('-', "_") == name)
        })
        .with_context(|| format!("no module {wanted}"))?;
    needs.split_whitespace().rev().chain([path]).try_for_each(|path| insert(&tree.join(path)))
}

fn insert(path: &Path) -> Result<()> {
    let compressed = path.extension().is_some_and(|extension| extension != "ko");
    let flags = if compressed { MODULE_INIT_COMPRESSED_FILE } else { 0 };
    match rustix::system::finit_module(File::open(path)?, c"", flags) {
        Ok(()) | Err(Errno::EXIST) => Ok(()),
        Err(error) => Err(error).with_context(|| format!("cannot load {}", path.display())),
    }
}
