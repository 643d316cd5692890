//! Looks for texts in everything that a server keeps, as they are and as base64 or hex would hold them.

use crate::{RUNTIME, Server};
use base64::{
    Engine,
    prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD},
};
use coppice_store::{Key, Options, Store, objects::Directory};
use memchr::memmem::Finder;
use std::{collections::BTreeSet, fs, path::Path, sync::Arc};

const STEP: usize = 4 << 20;

pub struct Search {
    forms: Vec<(String, Finder<'static>)>,
    /// Each as `TEXT in PLACE`.
    pub found: BTreeSet<String>,
}

impl Search {
    pub fn of<'a>(texts: impl IntoIterator<Item = &'a str>) -> Search {
        let mut forms = BTreeSet::new();
        for text in texts {
            let groups = |skipped| text.as_bytes()[skipped..].as_chunks::<3>().0.as_flattened();
            let encoded = (0..3).flat_map(|at| {
                [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD].map(|it| it.encode(groups(at)))
            });
            forms.extend(encoded.chain([text.into(), hex::encode(text)]).map(|form| (text, form)));
        }
        let forms =
            forms.into_iter().map(|(text, form)| (text.into(), Finder::new(&form).into_owned())).collect();
        Search { forms, found: BTreeSet::new() }
    }

    pub fn look(&mut self, place: &str, bytes: &[u8]) {
        let found = self.forms.iter().filter(|(_, form)| form.find(bytes).is_some());
        self.found.extend(found.map(|(text, _)| format!("{text} in {place}")));
    }

    /// Reads the snapshot's RAM and disk through the store, which undoes their compression.
    pub fn snapshot(&mut self, server: &Server, id: &str) {
        let (cache, shape) = (tempfile::tempdir().unwrap(), server.get(&format!("/snapshots/{id}")));
        let key = Key { scope: server.team().parse().unwrap(), id: id.parse().unwrap() };
        let options = Options {
            cache_folder: cache.path().into(),
            cache_bytes: 0,
            encrypt: false,
            master_key: [0; 32],
        };
        let store =
            Store::open(Arc::new(Directory::open(server.data.join("store")).unwrap()), options).unwrap();
        let snapshot = &RUNTIME.block_on(store.snapshot(&key)).unwrap().contents;
        for (place, image, size) in
            [("RAM", &snapshot.ram, "memory_bytes"), ("disk", &snapshot.disk, "disk_bytes")]
        {
            for offset in (0..shape[size].as_u64().unwrap()).step_by(STEP) {
                self.look(place, &RUNTIME.block_on(image.read_at(offset, STEP + 4096)).unwrap());
            }
        }
    }

    /// The server's log and every file of its data directory, but the pager's views of what is in the store.
    pub fn files(&mut self, server: &Server) {
        self.look("the server's log", server.log().as_bytes());
        self.folder(&server.data, &server.data.join("node/pager/mount"));
    }

    fn folder(&mut self, folder: &Path, skipped: &Path) {
        // Other tests' sandboxes come and go meanwhile.
        for entry in fs::read_dir(folder).into_iter().flatten().flatten().filter(|it| it.path() != skipped) {
            let name = entry.file_name().into_string().unwrap();
            match entry.metadata() {
                Ok(it) if it.is_dir() => self.folder(&entry.path(), skipped),
                Ok(it) if it.is_file() => {
                    self.look(name.trim_end_matches("-wal"), &fs::read(entry.path()).unwrap_or_default())
                }
                _ => {}
            }
        }
    }
}
