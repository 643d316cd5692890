//! What the node keeps on disk about a sandbox, so that the next agent can take over.

use coppice_proto::node::Record;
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

/// A record that is not `durable` survives the agent but perhaps not the machine, like a VM.
pub async fn save(folder: &Path, record: &Record, durable: bool) -> io::Result<()> {
    let (folder, bytes) = (folder.to_owned(), record.encode_to_vec());
    tokio::task::spawn_blocking(move || {
        let mut file = File::create(folder.join("record.new"))?;
        file.write_all(&bytes)?;
        if durable {
            file.sync_all()?;
        }
        fs::rename(folder.join("record.new"), folder.join("record"))?;
        if durable { File::open(&folder)?.sync_all() } else { Ok(()) }
    })
    .await?
}
