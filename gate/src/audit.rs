//! The node's audit spool: JSON lines, each naming the hash of the one before it.

use coppice_policy::Effect;
use coppice_proto::Id;
use parking_lot::Mutex;
use serde::Serialize;
use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

/// No record is longer, since a guest's text in one is cut to [`MAX_TEXT`].
const MAX_RECORD: u64 = 64 << 10;
const MAX_TEXT: usize = 1024;
const BATCH: u64 = 1 << 20;
const OUTCOME_DELAY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    Resolve,
    Connect,
    Http,
    /// An HTTP request that goes on as WebSocket or another protocol.
    Upgrade,
    Grant,
}

/// What the guest asked for. It holds no query, header or body, since those can hold credentials.
#[derive(Clone, Serialize)]
pub(crate) struct Action {
    pub kind: Kind,
    pub host: String,
    port: Option<u16>,
    method: Option<String>,
    path: Option<String>,
}

impl Action {
    pub fn new(kind: Kind, host: &str) -> Action {
        Action { kind, host: cut(host), port: None, method: None, path: None }
    }

    pub fn connect(host: &str, port: u16) -> Action {
        Action { port: Some(port), ..Action::new(Kind::Connect, host) }
    }

    pub fn http(host: &str, port: u16, method: &str, path: &str) -> Action {
        Action {
            kind: Kind::Http,
            method: Some(cut(method)),
            path: Some(cut(path)),
            ..Action::connect(host, port)
        }
    }
}

fn cut(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT)].replace(char::is_control, "\u{fffd}")
}

#[derive(Serialize)]
pub(crate) struct Decision<'a> {
    pub team: &'a str,
    pub sandbox: &'a str,
    #[serde(flatten)]
    pub action: Action,
    pub verdict: &'a str,
    pub reason: &'a str,
    pub effect: Option<Effect>,
    pub secret: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_version: Option<u64>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Entry<'a> {
    Decision(Decision<'a>),
    Outcome(String),
}

#[derive(Serialize)]
struct Record<'a> {
    previous: &'a str,
    time: String,
    id: &'a str,
    #[serde(flatten)]
    entry: Entry<'a>,
}

pub struct Spool {
    file: Arc<File>,
    tail: Arc<Mutex<Tail>>,
    /// How much is on disk. Locked during an fsync, so that those who wait share the next one.
    synced: tokio::sync::Mutex<u64>,
}

struct Tail {
    file: Arc<File>,
    /// Where the last record that was written ends.
    end: u64,
    /// Records that follow it. Nothing waits for an outcome, so those share the next write.
    unwritten: Vec<u8>,
    /// Of the last record, written or not.
    hash: blake3::Hash,
    is_write_due: bool,
}

impl Tail {
    fn push(&mut self, id: &str, entry: Entry<'_>) -> io::Result<()> {
        let (start, time) =
            (self.unwritten.len(), humantime::format_rfc3339_micros(SystemTime::now()).to_string());
        serde_json::to_writer(
            &mut self.unwritten,
            &Record { previous: &self.hash.to_hex(), time, id, entry },
        )?;
        self.unwritten.push(b'\n');
        self.hash = blake3::hash(&self.unwritten[start..]);
        Ok(())
    }

    /// Returns where the records end.
    fn write(&mut self) -> io::Result<u64> {
        self.file.write_all_at(&self.unwritten, self.end)?;
        self.end += self.unwritten.len() as u64;
        self.unwritten.clear();
        Ok(self.end)
    }
}

impl Spool {
    pub fn open(path: &Path) -> io::Result<Spool> {
        let file = Arc::new(File::options().read(true).write(true).create(true).truncate(false).open(path)?);
        path.parent().map(|folder| File::open(folder)?.sync_all()).transpose()?;
        let length = file.metadata()?.len();
        let start = length.saturating_sub(2 * MAX_RECORD);
        let whole = whole_lines(&file, start, length)?;
        // A crash can tear the last record, and then its request was never sent.
        let end = start + whole.len() as u64;
        file.set_len(end)?;
        let hash = blake3::hash(whole.split_inclusive(|byte| *byte == b'\n').next_back().unwrap_or_default());
        let tail = Tail { file: file.clone(), end, unwritten: Vec::new(), hash, is_write_due: false };
        Ok(Spool { file, tail: Arc::new(tail.into()), synced: 0.into() })
    }

    /// If it fails, the decision is not in the chain.
    pub(crate) fn decision(&self, id: &Id, decision: Decision<'_>) -> io::Result<()> {
        let mut tail = self.tail.lock();
        let (length, hash) = (tail.unwritten.len(), tail.hash);
        tail.push(id, Entry::Decision(decision)).and_then(|()| tail.write()).map(drop).inspect_err(|_| {
            tail.unwritten.truncate(length);
            tail.hash = hash;
        })
    }

    pub(crate) fn outcome(&self, decision: &Id, outcome: &str) {
        let mut tail = self.tail.lock();
        if tail.push(decision, Entry::Outcome(cut(outcome))).is_ok()
            && !std::mem::replace(&mut tail.is_write_due, true)
        {
            let tail = self.tail.clone();
            tokio::spawn(async move {
                tokio::time::sleep(OUTCOME_DELAY).await;
                let mut tail = tail.lock();
                tail.is_write_due = false;
                tail.write().inspect_err(|error| tracing::error!("cannot write the audit log: {error}"))
            });
        }
    }

    /// Returns once all that was recorded before the call is on disk, with where that ends.
    pub(crate) async fn sync(&self) -> io::Result<u64> {
        let wanted = self.tail.lock().write()?;
        let mut synced = self.synced.lock().await;
        if *synced < wanted {
            let (end, file) = (self.tail.lock().end, self.file.clone());
            tokio::task::spawn_blocking(move || file.sync_data()).await??;
            *synced = end;
        }
        Ok(wanted)
    }

    /// Where the records that have been written end.
    pub fn end(&self) -> u64 {
        self.tail.lock().end
    }

    /// Some records from `offset` on, and the offset after them. They are on disk, so that a reader's
    /// offset stays right across a crash.
    pub async fn read(&self, offset: u64) -> io::Result<(Vec<String>, u64)> {
        let end = self.sync().await?;
        // An offset past the end is from a spool that has since been removed.
        let offset = if offset > end { 0 } else { offset };
        let whole = whole_lines(&self.file, offset, end.min(offset + BATCH))?;
        Ok((String::from_utf8_lossy(&whole).lines().map(String::from).collect(), offset + whole.len() as u64))
    }
}

fn whole_lines(file: &File, start: u64, end: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; (end - start) as usize];
    file.read_exact_at(&mut bytes, start)?;
    bytes.truncate(memchr::memrchr(b'\n', &bytes).map_or(0, |last| last + 1));
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;

    #[tokio::test]
    async fn the_chain_goes_on_after_a_torn_record() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("audit");
        let spool = Spool::open(&path).unwrap();
        spool.outcome(&Id::random("d"), "200");
        spool.sync().await.unwrap();
        File::options().append(true).open(&path).unwrap().write_all(b"{\"previous\":\"to").unwrap();

        let spool = Spool::open(&path).unwrap();
        spool.outcome(&Id::random("d"), "404");
        let (lines, offset) = spool.read(0).await.unwrap();
        assert_eq!(lines.len(), 2);
        assert!(lines[1].contains(&blake3::hash(format!("{}\n", lines[0]).as_bytes()).to_string()));
        assert_eq!(spool.read(offset).await.unwrap(), (Vec::new(), offset));
    }
}
