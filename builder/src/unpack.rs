//! Unpacks tars: an image's layers with their whiteouts, and plain ones.

use crate::{
    disk::Disk,
    tree::{self, Tree},
};
use anyhow::{Result, ensure};
use coppice_proto::entries::{Entries, Entry};
use sha2::{Digest, Sha256};
use std::{
    collections::HashSet,
    ffi::OsStr,
    fs,
    hash::{BuildHasher, RandomState},
    io::{self, BufRead, BufReader, Read},
    os::unix::ffi::OsStrExt,
    path::Path,
};

/// What may follow a tar's end.
const MAX_TRAILER: u64 = 16 << 20;
const BUFFER: usize = 256 << 10;
/// In KiB. It is twice what `xz -9` needs.
const XZ_MEMORY: u32 = 128 << 10;

/// Docker goes by the first bytes too, whatever a name or media type says.
pub fn decompressed<'a>(mut input: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    input.by_ref().take(10).read_to_end(&mut start)?;
    let whole = io::Cursor::new(start.clone()).chain(input);
    Ok(match start[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(whole)?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', ..] => {
            Box::new(lzma_rust2::XzReader::new_mem_limit(whole, true, XZ_MEMORY))
        }
        [b'B', b'Z', b'h', _, 0x31, 0x41, 0x59, ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(whole)),
        _ => Box::new(whole),
    })
}

pub fn plain(tree: &mut Tree<'_>, input: impl Read) -> Result<()> {
    let mut entries = Entries::new(input);
    while let Some(entry) = entries.next_entry()? {
        tree.place(&entry, &mut entries)?;
    }
    tree.finish();
    Ok(())
}

struct Hashed<R>(R, Option<Sha256>);

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.iter_mut().for_each(|hash| hash.update(&buffer[..count]));
        Ok(count)
    }
}

/// The paths that this layer has written or passed through, which its own whiteouts spare.
#[derive(Default)]
struct Written(HashSet<u64>, RandomState);

impl Written {
    fn has(&self, path: &Path) -> bool {
        self.0.contains(&self.1.hash_one(path))
    }

    fn add(&mut self, path: &Path) {
        path.ancestors().take_while(|path| self.0.insert(self.1.hash_one(path))).for_each(drop);
    }

    /// Removes what the lower layers have at `path`, or only inside it.
    fn hide(&self, path: &Path, only_inside: bool) -> io::Result<()> {
        let mut pending = vec![(path.to_owned(), only_inside)];
        while let Some((path, stays)) = pending.pop() {
            if !stays && !self.has(&path) {
                tree::remove(&path)?;
            } else if path.is_dir() && (stays || !path.is_symlink()) {
                for child in fs::read_dir(&path)? {
                    pending.push((child?.path(), false));
                }
            }
        }
        Ok(())
    }

    /// Returns whether the entry was a whiteout.
    fn white_out(&mut self, entry: &Entry) -> Result<bool> {
        let path = Path::new("/").join(&entry.path);
        let Some(name) = path.file_name().and_then(|name| name.as_bytes().strip_prefix(b".wh.")) else {
            self.add(&path);
            return Ok(false);
        };
        ensure!(!matches!(name, b"" | b"." | b".."), "the whiteout {path:?} climbs out of its directory");
        match name {
            b".wh..opq" => self.hide(&path.with_file_name(""), true)?,
            name => self.hide(&path.with_file_name(OsStr::from_bytes(name)), false)?,
        }
        Ok(true)
    }
}

pub fn layer(disk: &mut Disk, body: impl BufRead, diff_id: &str) -> Result<()> {
    let hashed = Hashed(decompressed(body)?, (!diff_id.is_empty()).then(Sha256::new));
    let mut input = BufReader::with_capacity(BUFFER, hashed);
    let (mut tree, mut entries, mut written) =
        (Tree::new(Some(disk)), Entries::new(&mut input), Written::default());
    while let Some(entry) = entries.next_entry()? {
        // The root keeps its own mode and owner, whatever directory the tar was made in.
        if written.white_out(&entry)? || entry.path == Path::new("") {
            tree.admit(&entry)?;
        } else {
            tree.place(&entry, &mut entries)?;
        }
    }
    tree.finish();
    let trailer = io::copy(&mut input.by_ref().take(MAX_TRAILER + 1), &mut io::sink())?;
    ensure!(trailer <= MAX_TRAILER, "more than {} MiB follow the tar's end", MAX_TRAILER >> 20);
    match input.into_inner().1.map(|hash| hex::encode(hash.finalize())) {
        Some(found) => ensure!(
            found == diff_id,
            "it unpacks with the digest sha256:{found}, and the image says sha256:{diff_id}"
        ),
        None => ensure!(tree.entries > 0, "the tar is empty"),
    }
    Ok(())
}
