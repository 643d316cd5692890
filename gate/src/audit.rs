//! The node's audit spool: JSON lines, each naming the hash of the one before it.

use coppice_policy::Effect;
use coppice_proto::Id;
use parking_lot::Mutex;
use serde::Serialize;
use std::{fs::File, io, os::unix::fs::FileExt, path::Path, sync::Arc, time::SystemTime};

/// No record is longer, since a guest's text in one is cut to [`MAX_TEXT`].
const MAX_RECORD: u64 = 64 << 10;
const MAX_TEXT: usize = 1024;
const BATCH: u64 = 1 << 20;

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
    host: String,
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
    /// Where the last whole record ends, and its hash.
    tail: Mutex<(u64, blake3::Hash)>,
    /// How much is on disk. Locked during an fsync, so that those who wait share the next one.
    synced: tokio::sync::Mutex<u64>,
}

impl Spool {
    pub fn open(path: &Path) -> io::Result<Spool> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        path.parent().map(|folder| File::open(folder)?.sync_all()).transpose()?;
        let length = file.metadata()?.len();
        let start = length.saturating_sub(2 * MAX_RECORD);
        let whole = whole_lines(&file, start, length)?;
        // A crash can tear the last record, and then its request was never sent.
        let end = start + whole.len() as u64;
        file.set_len(end)?;
        let last = whole.split_inclusive(|byte| *byte == b'\n').next_back().unwrap_or_default();
        Ok(Spool { file: file.into(), tail: (end, blake3::hash(last)).into(), synced: 0.into() })
    }

    pub(crate) fn decision(&self, id: &Id, decision: Decision<'_>) -> io::Result<()> {
        self.append(id, Entry::Decision(decision))
    }

    pub(crate) fn outcome(&self, decision: &Id, outcome: &str) {
        if let Err(error) = self.append(decision, Entry::Outcome(cut(outcome))) {
            tracing::error!("cannot write the audit log: {error}");
        }
    }

    fn append(&self, id: &str, entry: Entry<'_>) -> io::Result<()> {
        let (end, hash) = &mut *self.tail.lock();
        let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let mut line = Vec::with_capacity(512);
        serde_json::to_writer(&mut line, &Record { previous: &hash.to_hex(), time, id, entry })?;
        line.push(b'\n');
        self.file.write_all_at(&line, *end)?;
        (*end, *hash) = (*end + line.len() as u64, blake3::hash(&line));
        Ok(())
    }

    /// Returns once all that was written before the call is on disk.
    pub(crate) async fn sync(&self) -> io::Result<()> {
        let wanted = self.tail.lock().0;
        let mut synced = self.synced.lock().await;
        if *synced < wanted {
            let (end, file) = (self.tail.lock().0, self.file.clone());
            tokio::task::spawn_blocking(move || file.sync_data()).await??;
            *synced = end;
        }
        Ok(())
    }

    /// Some records from `offset` on, and the offset after them. They are on disk, so that a reader's
    /// offset stays right across a crash.
    pub async fn read(&self, offset: u64) -> io::Result<(Vec<String>, u64)> {
        let end = self.tail.lock().0;
        self.sync().await?;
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
        Spool::open(&path).unwrap().outcome(&Id::random("d"), "200");
        File::options().append(true).open(&path).unwrap().write_all(b"{\"previous\":\"to").unwrap();

        let spool = Spool::open(&path).unwrap();
        spool.outcome(&Id::random("d"), "404");
        let (lines, offset) = spool.read(0).await.unwrap();
        assert_eq!(lines.len(), 2);
        assert!(lines[1].contains(&blake3::hash(format!("{}\n", lines[0]).as_bytes()).to_string()));
        assert_eq!(spool.read(offset).await.unwrap(), (Vec::new(), offset));
    }
}
