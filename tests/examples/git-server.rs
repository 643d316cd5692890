//! The demo's git server. Usage: `git-server REPOSITORY FOLDER`. It writes its token and then its
//! authority's certificate to the folder, and serves until it is killed.

use coppice_tests::{TOKEN, Upstream};
use std::{env, fs, path::PathBuf};

fn main() -> std::io::Result<()> {
    let arguments: Vec<PathBuf> = env::args_os().skip(1).map(PathBuf::from).collect();
    let [repository, folder] = &arguments[..] else { panic!("usage: git-server REPOSITORY FOLDER") };
    Upstream::shared().serve_repository("repo.git", repository);
    fs::write(folder.join("token"), *TOKEN)?;
    fs::write(folder.join("git-server.pem"), Upstream::shared().authority())?;
    loop {
        std::thread::park();
    }
}
