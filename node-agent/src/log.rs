//! A sandbox's log: its guest's console and its lifecycle events, bounded in size and rate.

use parking_lot::Mutex;
use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};
use tokio::{io::AsyncReadExt, net::unix::pipe};

/// The log is two files of at most about this size.
const HALF: u64 = 256 << 10;
const READ: usize = 4096;
const PAUSE: Duration = Duration::from_millis(10);
/// Enough of the console's end to hold a kernel panic's first line.
const TAIL: usize = 16 << 10;

#[derive(Clone)]
pub struct Log(Arc<Mutex<PathBuf>>);

impl Log {
    pub fn in_folder(folder: &Path) -> Log {
        Log(Arc::new(Mutex::new(folder.join("log"))))
    }

    /// From now on it writes where `other` does.
    pub fn merge_into(&self, other: &Log) {
        let path = other.0.lock().clone();
        *self.0.lock() = path;
    }

    pub fn event(&self, text: impl std::fmt::Display) {
        self.append(
            format!("{} coppice: {text}\n", humantime::format_rfc3339_millis(SystemTime::now())).as_bytes(),
        );
    }

    pub fn read(&self) -> Vec<u8> {
        let path = self.0.lock();
        [path.with_extension("old"), path.clone()].map(|half| fs::read(half).unwrap_or_default()).concat()
    }

    /// A sandbox does not fail because its log cannot be written.
    pub fn append(&self, bytes: &[u8]) {
        let path = self.0.lock();
        let _: io::Result<()> =
            File::options().create(true).append(true).open(&*path).and_then(|mut file| {
                file.write_all(bytes)?;
                if file.metadata()?.len() > HALF {
                    fs::rename(&*path, path.with_extension("old"))
                } else {
                    Ok(())
                }
            });
    }

    /// Copies the console until the VMM exits, and returns its last words.
    pub async fn follow(self, mut console: pipe::Receiver) -> String {
        let (mut tail, mut buffer) = (Vec::new(), vec![0; READ]);
        while let Ok(count @ 1..) = console.read(&mut buffer).await {
            self.append(&buffer[..count]);
            tail.extend(&buffer[..count]);
            tail.drain(..tail.len().saturating_sub(TAIL));
            tokio::time::sleep(PAUSE).await;
        }
        String::from_utf8_lossy(&tail).into()
    }
}
