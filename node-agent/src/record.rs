//! What the node keeps on disk about a sandbox, so that the next agent can take over.

use coppice_proto::node::{Grant, Record};
use prost::Message;
use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

pub fn load(folder: &Path) -> Option<Record> {
    let record = Record::decode(&*fs::read(folder.join("record")).ok()?).ok()?;
    (record.spec.is_some() && record.status.is_some()).then_some(record)
}

pub fn load_grant(folder: &Path) -> Option<Grant> {
    Grant::decode(&*fs::read(folder.join("grant")).ok()?).ok()
}

pub async fn save_grant(folder: &Path, grant: &Grant) -> io::Result<()> {
    replace(folder, "grant", grant.encode_to_vec(), true).await
}

/// A record that is not `durable` survives the agent but perhaps not the machine, like a VM.
pub async fn save(folder: &Path, record: &Record, durable: bool) -> io::Result<()> {
    replace(folder, "record", record.encode_to_vec(), durable).await
}

async fn replace(folder: &Path, name: &str, bytes: Vec<u8>, durable: bool) -> io::Result<()> {
    let (folder, path) = (folder.to_owned(), folder.join(name));
    tokio::task::spawn_blocking(move || {
        let mut file = File::create(path.with_extension("new"))?;
        file.write_all(&bytes)?;
        if durable {
            file.sync_all()?;
        }
        fs::rename(path.with_extension("new"), path)?;
        if durable { File::open(&folder)?.sync_all() } else { Ok(()) }
    })
    .await?
}
