//! The artefact cache: folders that are made once, under a lock, and appear whole or not at all.

use crate::{Error, Result};
use std::{
    env,
    ffi::{OsStr, OsString},
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

#[derive(Clone)]
pub struct Cache {
    root: PathBuf,
}

impl Cache {
    pub fn at(root: PathBuf) -> Cache {
        Cache { root }
    }

    pub(crate) fn folder(&self, name: &str, inputs: &[u8]) -> PathBuf {
        self.root.join(format!("{name}-{}", &blake3::hash(inputs).to_hex()[..16]))
    }

    /// The folder for `name` made from `inputs`, which `make` fills if it does not exist.
    pub(crate) fn get_or_make(
        &self,
        name: &str,
        inputs: &[u8],
        make: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let folder = self.folder(name, inputs);
        if folder.exists() {
            return Ok(folder);
        }
        fs::create_dir_all(&self.root)?;
        let lock = File::create(self.root.join(format!("{name}.lock")))?;
        lock.lock()?;
        if !folder.exists() {
            let partial = self.root.join(format!("{name}.partial"));
            let _ = fs::remove_dir_all(&partial);
            fs::create_dir(&partial)?;
            make(&partial)?;
            for entry in fs::read_dir(&partial)? {
                File::open(entry?.path())?.sync_all()?;
            }
            fs::rename(&partial, &folder)?;
        }
        Ok(folder)
    }
}

/// Ordinary users do not have `mke2fs` and `depmod` on their path.
fn search_path() -> OsString {
    let mut path = env::var_os("PATH").unwrap_or_default();
    path.push(":/usr/sbin:/sbin");
    path
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&search_path()).map(|folder| folder.join(name)).find(|path| path.is_file())
}

/// Returns what the command printed.
pub(crate) fn run(name: &str, command: &mut Command) -> Result<String> {
    let failed = |output| Error::Program { program: name.into(), output };
    let output = command
        .env("PATH", search_path())
        .stdin(Stdio::null())
        .output()
        .map_err(|error| failed(error.to_string()))?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        let lines: Vec<_> = complaint.lines().collect();
        return Err(failed(lines[lines.len().saturating_sub(15)..].join("\n")));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

pub(crate) fn run_recipe(
    name: &str,
    script: &str,
    folder: &Path,
    arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
) -> Result<()> {
    run(name, Command::new("sh").args(["-c", script, name]).args(arguments).current_dir(folder)).map(drop)
}
