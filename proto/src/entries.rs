//! Reads the entries of a tar that cannot be trusted.
//!
//! The `tar` crate's own reader holds a long name of any size in memory, and cuts extended attributes at
//! a newline, which a file capability can have.

use std::{
    ffi::OsString,
    io::{self, Read},
    os::unix::ffi::OsStringExt,
    path::{Component, Path, PathBuf},
};
use tar::{EntryType, Header};

pub const BLOCK: u64 = 512;
/// Of one entry's long names and attributes together.
const MAX_EXTENSIONS: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    File,
    Directory,
    Symlink(PathBuf),
    HardLink(PathBuf),
    /// The type bits of its mode, and its major and minor numbers.
    Special(u32, u32, u32),
}

#[derive(Clone, Debug)]
pub struct Entry {
    /// From the top, with no `.` or `..`.
    pub path: PathBuf,
    pub kind: Kind,
    pub size: u64,
    pub mode: u32,
    pub owner: (u32, u32),
    pub modified: i64,
    pub attributes: Vec<(OsString, Vec<u8>)>,
}

/// Reading it gives the content of the latest entry.
pub struct Entries<R> {
    input: R,
    /// Where the next entry's headers start.
    end: u64,
    position: u64,
    unread: u64,
}

fn invalid(message: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, message.to_string())
}

/// Takes out `.` and `..`, and says whether the path tried to climb above the top.
pub fn clean(path: &Path) -> (PathBuf, bool) {
    let (mut cleaned, mut climbs) = (PathBuf::new(), false);
    for component in path.components() {
        match component {
            Component::Normal(name) => cleaned.push(name),
            Component::ParentDir => climbs |= !cleaned.pop(),
            _ => {}
        }
    }
    (cleaned, climbs)
}

fn inside(bytes: Vec<u8>) -> io::Result<PathBuf> {
    let path = PathBuf::from(OsString::from_vec(bytes));
    match clean(&path) {
        (cleaned, false) => Ok(cleaned),
        _ => Err(invalid(format!("the path {:.200} climbs out of the root", format!("{path:?}")))),
    }
}

/// Whether `block` is a tar's first.
pub fn is_tar(block: &[u8]) -> bool {
    block.first_chunk::<{ BLOCK as usize }>().is_some_and(|block| {
        let mut header = Header::from_byte_slice(block).clone();
        let claimed = header.cksum().ok();
        header.set_cksum();
        claimed.is_some() && claimed == header.cksum().ok()
    })
}

/// Each is `LENGTH KEY=VALUE` and a newline.
fn records(mut text: &[u8], found: &mut Vec<(Vec<u8>, Vec<u8>)>) -> Option<()> {
    while text.first().is_some_and(|byte| *byte != 0) {
        let space = text.iter().position(|byte| *byte == b' ')?;
        let (record, rest) = text.split_at_checked(str::from_utf8(&text[..space]).ok()?.parse().ok()?)?;
        let record = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = record.iter().position(|byte| *byte == b'=')?;
        found.push((record[..equals].into(), record[equals + 1..].into()));
        text = rest;
    }
    Some(())
}

impl<R: Read> Entries<R> {
    pub fn new(input: R) -> Entries<R> {
        Entries { input, end: 0, position: 0, unread: 0 }
    }

    /// The offset at which the latest entry ends.
    pub fn end(&self) -> u64 {
        self.end
    }

    /// Some builders leave out the last padding and the closing blocks.
    fn header(&mut self) -> io::Result<Option<Header>> {
        io::copy(self, &mut io::sink())?;
        io::copy(&mut (&mut self.input).take(self.end - self.position), &mut io::sink())?;
        let mut block = Vec::new();
        (&mut self.input).take(BLOCK).read_to_end(&mut block)?;
        self.position = self.end + BLOCK;
        if block.iter().all(|byte| *byte == 0) {
            return Ok(None);
        }
        if !is_tar(&block) {
            let problem = if self.end == 0 { "it is not a tar" } else { "the tar is damaged or cut short" };
            return Err(invalid(problem));
        }
        Ok(Some(Header::from_byte_slice(&block).clone()))
    }

    fn begin(&mut self, size: u64) -> io::Result<()> {
        let end = size.checked_next_multiple_of(BLOCK).and_then(|it| it.checked_add(self.position));
        (self.end, self.unread) =
            (end.filter(|end| end >> 62 == 0).ok_or_else(|| invalid("a size is absurd"))?, size);
        Ok(())
    }

    pub fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        let (mut extensions, start) = (Vec::new(), self.end);
        while let Some(header) = self.header()? {
            let kind = header.entry_type();
            if !b"LKxg".contains(&kind.as_byte()) {
                return self.entry(&header, extensions).map(Some);
            }
            self.begin(header.entry_size()?)?;
            if self.end - start > MAX_EXTENSIONS {
                return Err(invalid("an entry's names and attributes are over the limit of 1 MiB"));
            }
            let mut text = Vec::new();
            self.read_to_end(&mut text)?;
            let name = || text.split(|byte| *byte == 0).next().unwrap_or_default().into();
            match kind {
                EntryType::GNULongName => extensions.push((b"path".into(), name())),
                EntryType::GNULongLink => extensions.push((b"linkpath".into(), name())),
                EntryType::XHeader => {
                    records(&text, &mut extensions).ok_or_else(|| invalid("a PAX header is malformed"))?
                }
                _ => {}
            }
        }
        Ok(None)
    }

    fn entry(&mut self, header: &Header, extensions: Vec<(Vec<u8>, Vec<u8>)>) -> io::Result<Entry> {
        let text = |key: &str| extensions.iter().rfind(|it| it.0 == key.as_bytes()).map(|it| it.1.clone());
        // A time can have a fraction.
        let number = |key| str::from_utf8(&text(key)?).ok()?.split('.').next()?.parse::<u64>().ok();
        let id = |key, plain: io::Result<u64>| {
            let id = number(key).or(plain.ok()).unwrap_or(0).try_into().ok().filter(|id| *id != u32::MAX);
            id.ok_or_else(|| invalid(format!("a {key} is too large")))
        };
        let path = text("path").unwrap_or_else(|| header.path_bytes().into());
        let link = text("linkpath").unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into());
        let [major, minor] =
            [header.device_major(), header.device_minor()].map(|it| it.ok().flatten().unwrap_or(0));
        let kind = match header.entry_type().as_byte() {
            byte if byte == b'S' || extensions.iter().any(|it| it.0.starts_with(b"GNU.sparse.")) => {
                return Err(invalid("it has sparse entries; make the tar without --sparse"));
            }
            b'0' | b'7' | 0 if !path.ends_with(b"/") => Kind::File,
            b'0' | b'5' | 0 => Kind::Directory,
            b'1' => Kind::HardLink(inside(link)?),
            b'2' => Kind::Symlink(OsString::from_vec(link).into()),
            b'3' => Kind::Special(0o020_000, major, minor),
            b'4' => Kind::Special(0o060_000, major, minor),
            b'6' => Kind::Special(0o010_000, 0, 0),
            other => return Err(invalid(format!("an entry has the unknown type {:?}", char::from(other)))),
        };
        let size =
            if kind == Kind::File { number("size").map_or_else(|| header.entry_size(), Ok)? } else { 0 };
        self.begin(size)?;
        let attribute = |(key, value): &(Vec<u8>, Vec<u8>)| {
            Some((OsString::from_vec(key.strip_prefix(b"SCHILY.xattr.")?.into()), value.clone()))
        };
        Ok(Entry {
            path: inside(path)?,
            kind,
            size,
            mode: header.mode().unwrap_or(0o644) & 0o7777,
            owner: (id("uid", header.uid())?, id("gid", header.gid())?),
            modified: number("mtime").or(header.mtime().ok()).unwrap_or(0) as i64,
            attributes: extensions.iter().filter_map(attribute).collect(),
        })
    }
}

impl<R: Read> Read for Entries<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = (&mut self.input).take(self.unread).read(buffer)?;
        if count == 0 && self.unread > 0 && !buffer.is_empty() {
            return Err(invalid("the tar is cut short"));
        }
        (self.unread, self.position) = (self.unread - count as u64, self.position + count as u64);
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tar_of(name: &str, extensions: &[(&str, &[u8])]) -> Vec<u8> {
        let (mut tar, mut header) = (tar::Builder::new(Vec::new()), Header::new_ustar());
        tar.append_pax_extensions(extensions.iter().copied()).unwrap();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_size(5);
        header.set_cksum();
        tar.append(&header, &b"hello"[..]).unwrap();
        tar.into_inner().unwrap()
    }

    fn read(tar: &[u8]) -> Result<Vec<Entry>, String> {
        let mut entries = Entries::new(tar);
        std::iter::from_fn(|| entries.next_entry().map_err(|it| it.to_string()).transpose()).collect()
    }

    #[test]
    fn extensions_replace_the_header_and_keep_their_newlines() {
        let tar = tar_of(
            "x",
            &[("SCHILY.xattr.user.a", b"\n\0\n"), ("path", b"/a/./b/../c"), ("uid", b"3000000000")],
        );
        for whole in [&tar[..], &tar[..1536 + 5]] {
            let [entry] = &read(whole).unwrap()[..] else { panic!() };
            assert_eq!((entry.path.to_str(), entry.owner.0), (Some("a/c"), 3_000_000_000));
            assert_eq!(entry.attributes, [("user.a".into(), b"\n\0\n".into())]);
        }
    }

    #[test]
    fn a_bad_tar_is_refused_with_its_cause() {
        for (tar, cause) in [
            (tar_of("a/../../b", &[]), "climbs out"),
            (tar_of("a", &[("path", b"../b")]), "climbs out"),
            (tar_of("a", &[("comment", &[b'x'; 2 << 20])]), "limit of 1 MiB"),
            (tar_of("a", &[("size", b"18446744073709551615")]), "absurd"),
            (tar_of("a", &[("GNU.sparse.major", b"1")]), "sparse"),
            (tar_of("a", &[])[..514].into(), "cut short"),
            (b"<html>".into(), "not a tar"),
        ] {
            assert!(read(&tar).unwrap_err().contains(cause), "{cause}");
        }
    }
}
