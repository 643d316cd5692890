//! The node's audit spool: JSON lines, each naming the hash of the one before it.

mod format;

pub use format::{Decision, Outcome, Record, cut, cut_arguments, fits};

use crate::Charter;
use lru::LruCache;
use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, SeekFrom};
use std::{
    fs::File,
    io,
    num::NonZeroUsize,
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

/// The longest is a grant's.
const MAX_RECORD: u64 = 512 << 10;
const BATCH: u64 = 1 << 20;
/// Of what a reader has had.
const KEPT_BYTES: u64 = 64 << 20;
const OUTCOME_DELAY: Duration = Duration::from_millis(10);
const KNOWN_GRANTS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// A grant that is in use is written again this often, so that retention does not part decisions from it.
pub const GRANT_EVERY: Duration = Duration::from_secs(3600);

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
    /// When each was last written, by its digest.
    grants: LruCache<String, Instant>,
}

impl Tail {
    fn push(&mut self, mut record: Record) -> io::Result<()> {
        let start = self.unwritten.len();
        record.time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        record.previous = self.hash.to_hex().as_str().into();
        serde_json::to_writer(&mut self.unwritten, &record)?;
        if (self.unwritten.len() - start) as u64 >= MAX_RECORD {
            // A reader could never get past it.
            self.unwritten.truncate(start);
            return Err(io::Error::other("the record is too long"));
        }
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
        let grants = LruCache::sparse(KNOWN_GRANTS);
        let tail = Tail { file: file.clone(), end, unwritten: Vec::new(), hash, is_write_due: false, grants };
        Ok(Spool { file, tail: Arc::new(tail.into()), synced: 0.into() })
    }

    /// Writes it, after the grant that it names. If that fails, neither is in the chain.
    pub fn write(&self, record: Record, charter: Option<&Charter>) -> io::Result<()> {
        let mut tail = self.tail.lock();
        let (length, hash) = (tail.unwritten.len(), tail.hash);
        let fresh =
            charter.filter(|it| tail.grants.get(&it.digest).is_none_or(|at| at.elapsed() > GRANT_EVERY));
        let mut records = fresh.map(Charter::record).into_iter().chain([record]);
        records.try_for_each(|it| tail.push(it)).and_then(|()| tail.write()).inspect_err(|_| {
            tail.unwritten.truncate(length);
            tail.hash = hash;
        })?;
        fresh.map(|it| tail.grants.put(it.digest.clone(), Instant::now()));
        Ok(())
    }

    pub fn outcome(&self, team: &str, decision: &str, outcome: Outcome) {
        let record =
            Record { id: decision.into(), team: team.into(), outcome: Some(outcome), ..Record::default() };
        let mut tail = self.tail.lock();
        if tail.push(record).is_ok() && !std::mem::replace(&mut tail.is_write_due, true) {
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
    pub async fn sync(&self) -> io::Result<u64> {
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
        if offset > KEPT_BYTES {
            // Not every filesystem can, and the spool then only grows.
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = rustix::fs::fallocate(&self.file, hole, 0, (offset - KEPT_BYTES) / BATCH * BATCH);
        }
        let offset = rustix::fs::seek(&self.file, SeekFrom::Data(offset)).unwrap_or(offset).min(end);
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
        spool.outcome("team", "d1", "200".into());
        spool.sync().await.unwrap();
        File::options().append(true).open(&path).unwrap().write_all(b"{\"previous\":\"to").unwrap();

        let spool = Spool::open(&path).unwrap();
        spool.outcome("team", "d2", "404".into());
        let (lines, offset) = spool.read(0).await.unwrap();
        assert_eq!(lines.len(), 2);
        assert!(lines[1].contains(&blake3::hash(format!("{}\n", lines[0]).as_bytes()).to_string()));
        assert_eq!(spool.read(offset).await.unwrap(), (Vec::new(), offset));
    }
}
