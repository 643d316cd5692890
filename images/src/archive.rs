//! Finds an image's files in an OCI layout or a `docker save` archive. No layer is opened.

use crate::{
    Digest, Error, Result,
    oci::{self, Document, Manifest},
};
use coppice_proto::entries;
use serde::Deserialize;
use sha2::Digest as _;
use std::{
    collections::HashMap,
    fs::File,
    io::{self, BufReader, Read, Seek},
    ops::Range,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

const NAME: &str = "org.opencontainers.image.ref.name";
const FULL_NAME: &str = "io.containerd.image.name";

/// Some bytes of an open file. Reading it uses them up.
#[derive(Clone)]
pub struct Part {
    pub file: Arc<File>,
    pub range: Range<u64>,
}

impl Part {
    pub fn whole(file: File) -> io::Result<Part> {
        Ok(Part { range: 0..file.metadata()?.len(), file: file.into() })
    }

    pub fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub fn digest(&self) -> io::Result<Digest> {
        let (mut hash, mut rest, mut buffer) = (sha2::Sha256::new(), self.clone(), vec![0; 256 << 10]);
        while let count @ 1.. = rest.read(&mut buffer)? {
            hash.update(&buffer[..count]);
        }
        Ok(hash.into())
    }

    /// One byte more than a document may have, so that a longer one shows.
    pub fn document(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.clone().take(oci::MAX_DOCUMENT as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
    }
}

impl Read for Part {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = buffer.len().min(self.size() as usize);
        self.file.read_exact_at(&mut buffer[..count], self.range.start)?;
        self.range.start += count as u64;
        Ok(count)
    }
}

pub enum Archive {
    Directory(PathBuf),
    Tar(HashMap<PathBuf, Part>),
}

/// An entry of `docker save`'s `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

fn index_tar(file: File) -> io::Result<HashMap<PathBuf, Part>> {
    let (file, mut parts, mut links) = (Arc::new(file), HashMap::new(), Vec::new());
    for entry in tar::Archive::new(&*file).entries_with_seek()? {
        let entry = entry?;
        let (path, start) = (entries::clean(&entry.path()?).0, entry.raw_file_position());
        // Equal layers are saved once.
        match entry.link_name()? {
            Some(target) if entry.header().entry_type().is_symlink() => {
                links.push((path.with_file_name(&*target), path))
            }
            Some(target) => links.push((target.into(), path)),
            None => drop(parts.insert(path, Part { file: file.clone(), range: start..start + entry.size() })),
        }
    }
    for (target, path) in links {
        parts.extend(parts.get(&entries::clean(&target).0).cloned().map(|part| (path, part)));
    }
    Ok(parts)
}

/// The one image, or the one that has the name `wanted`.
fn pick<T>(images: Vec<T>, wanted: Option<&str>, names: impl Fn(&T) -> Vec<String>) -> Result<Vec<T>> {
    let mut all: Vec<_> = images.iter().flat_map(&names).collect();
    all.dedup();
    let full = |name: &str| name.parse::<crate::Reference>().ok();
    let is_wanted = |name: &String| {
        wanted.is_none_or(|it| name == it || full(name).is_some_and(|name| Some(name) == full(it)))
    };
    let picked: Vec<_> =
        images.into_iter().filter(|it| wanted.is_none() || names(it).iter().any(is_wanted)).collect();
    match picked.first() {
        Some(first) if picked.iter().all(|it| names(it) == names(first)) => Ok(picked),
        None if wanted.is_none() => Err(Error::Image("it holds no image".into())),
        _ => {
            Err(Error::Image(format!("choose one of its images with --ref; it has: {:.500}", all.join(", "))))
        }
    }
}

impl Archive {
    /// It takes a directory, or a tar that is plain or under gzip or zstd.
    pub fn open(path: &Path) -> Result<Archive> {
        if path.is_dir() {
            return Ok(Archive::Directory(path.into()));
        }
        let (file, mut start) = (File::open(path)?, [0; 2]);
        if !file.metadata()?.is_file() {
            return Err(Error::Image("it is read out of order, so save it to a file first".into()));
        }
        file.read_at(&mut start, 0)?;
        let mut packed: Box<dyn Read> = match start {
            [0x1f, 0x8b] => Box::new(flate2::bufread::MultiGzDecoder::new(BufReader::new(file))),
            [0x28, 0xb5] => Box::new(zstd::Decoder::new(file)?),
            _ => return Archive::of_plain_tar(file),
        };
        let mut plain = tempfile::tempfile()?;
        if io::copy(&mut packed.by_ref().take(crate::MAX_BLOB + 1), &mut plain)? > crate::MAX_BLOB {
            return Err(Error::Image(format!("it unpacks to over {} GiB", crate::MAX_BLOB >> 30)));
        }
        plain.rewind()?;
        Archive::of_plain_tar(plain)
    }

    pub fn of_plain_tar(file: File) -> Result<Archive> {
        index_tar(file).map(Archive::Tar).map_err(|_| Error::Image("it is not a tar, or is cut short".into()))
    }

    pub fn holds_an_image(&self) -> bool {
        self.part("oci-layout").is_ok() || self.saved().is_ok()
    }

    fn part(&self, name: &str) -> Result<Part> {
        let (path, missing) =
            (entries::clean(name.as_ref()).0, || Error::Image(format!("it lacks {}", crate::quoted(name))));
        match self {
            Archive::Directory(top) if top.join(&path).is_file() => {
                Ok(Part::whole(File::open(top.join(path))?)?)
            }
            Archive::Directory(_) => Err(missing()),
            Archive::Tar(parts) => {
                let part = parts.get(&path).ok_or_else(missing)?;
                let is_whole = part.range.end <= part.file.metadata()?.len();
                is_whole.then(|| part.clone()).ok_or_else(|| Error::Image("it is cut short".into()))
            }
        }
    }

    fn blob(&self, digest: &Digest) -> Result<(Digest, Part)> {
        let part = self.part(&format!("blobs/sha256/{}", digest.hex()))?;
        match part.digest()? {
            found if found == *digest => Ok((found, part)),
            found => Err(Error::Image(format!("its blob {digest} has the digest {found}"))),
        }
    }

    fn saved(&self) -> Result<Vec<Saved>> {
        oci::parse("its manifest.json", &self.part("manifest.json")?.document()?)
    }

    /// The image's configuration, then its layers.
    pub fn image(&self, wanted: Option<&str>) -> Result<Vec<(Digest, Part)>> {
        if !self.holds_an_image() {
            return Err(Error::Image(
                "it is neither an OCI layout nor from `docker save`; for a root filesystem use --tar".into(),
            ));
        }
        if let Ok(saved) = self.saved() {
            let Saved { config, layers, .. } =
                pick(saved, wanted, |it| it.repo_tags.clone().unwrap_or_default())?.remove(0);
            let hashed = |name: String| self.part(&name).and_then(|part| Ok((part.digest()?, part)));
            return [config].into_iter().chain(layers).map(hashed).collect();
        }
        let index: Document = oci::parse("its index.json", &self.part("index.json")?.document()?)?;
        let names = |it: &oci::Descriptor| {
            [FULL_NAME, NAME].iter().filter_map(|key| it.annotations.as_ref()?.get(*key).cloned()).collect()
        };
        let mut next = oci::choose(pick(index.manifests.unwrap_or_default(), wanted, names)?)?;
        for _ in 0..oci::MAX_NESTING {
            match Manifest::parse(&self.blob(&next.digest)?.1.document()?)? {
                Manifest::Index(chosen) => next = chosen,
                Manifest::Image { config, layers } => {
                    return [config].iter().chain(&layers).map(|it| self.blob(&it.digest)).collect();
                }
            }
        }
        Err(Error::Image("its indexes are nested too deeply".into()))
    }
}
