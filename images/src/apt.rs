//! The host's apt sources, read through private package lists: that needs no root and changes nothing.

use crate::{Error, Result, cache::run};
use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
};
use tempfile::TempDir;

/// By preference. Debian 12's own 6.1 cannot tell a guest that it was cloned.
const KERNELS: [&str; 2] = ["linux-image-6.12-cloud-amd64", "linux-image-cloud-amd64"];

pub struct Apt {
    state: TempDir,
}

impl Apt {
    pub fn new() -> Result<Apt> {
        let apt = Apt { state: tempfile::tempdir()? };
        fs::create_dir(apt.state.path().join("partial"))?;
        // An unrelated source may be broken. If a needed one is, a later step says so.
        if let Err(error) = apt.run("apt-get", &["update"]) {
            tracing::warn!("{error}");
        }
        Ok(apt)
    }

    fn run(&self, program: &str, arguments: &[&str]) -> Result<String> {
        let state = self.state.path();
        let options =
            ["Dir::State::Lists", "Dir::Cache"].map(|option| format!("-o{option}={}", state.display()));
        run(
            program,
            Command::new(program).args(options).args(arguments).current_dir(state).env("LC_ALL", "C"),
        )
    }

    /// The host's suite, then one source line for it and for each of its update and security suites.
    pub fn suite_and_sources(&self) -> Result<Vec<String>> {
        let release = fs::read_to_string("/etc/os-release")?;
        let suite = release
            .lines()
            .find_map(|line| line.strip_prefix("VERSION_CODENAME="))
            .unwrap_or_default()
            .trim_matches('"');
        let format =
            ["indextargets", "--format", "$(CODENAME) $(REPO_URI)", "Origin: Debian", "Component: main"];
        let targets = self.run("apt-get", &format)?;
        let wanted = |name: &str| matches!(name.strip_prefix(suite), Some("" | "-updates" | "-security"));
        let sources =
            targets.lines().filter_map(|line| line.split_once(' ')).filter(|(name, _)| wanted(name));
        let sources: BTreeSet<_> =
            sources.map(|(name, address)| format!("deb {address} {name} main")).collect();
        if sources.is_empty() {
            return Err(Error::Unsupported(
                "stock templates are built from Debian's packages, and apt can reach no Debian source".into(),
            ));
        }
        Ok([suite.into()].into_iter().chain(sources).collect())
    }

    /// Downloads the newest cloud kernel. The file lasts as long as this does.
    pub fn download_kernel(&self) -> Result<PathBuf> {
        let image = KERNELS.iter().find_map(|meta| {
            let depends = self.run("apt-cache", &["depends", meta]).ok()?;
            depends
                .lines()
                .find_map(|line| line.trim().strip_prefix("Depends: linux-image-").map(String::from))
        });
        let missing = || {
            Error::Unsupported(
                "apt offers no Debian cloud kernel; set node.kernel to a kernel package file".into(),
            )
        };
        self.run("apt-get", &["download", &format!("linux-image-{}-unsigned", image.ok_or_else(missing)?)])?;
        let is_package = |path: &PathBuf| Path::extension(path).is_some_and(|extension| extension == "deb");
        fs::read_dir(&self.state)?.flatten().map(|entry| entry.path()).find(is_package).ok_or_else(missing)
    }
}
