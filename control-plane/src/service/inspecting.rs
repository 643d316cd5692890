//! Looking into a sandbox without changing it: what it uses, and what a directory holds.

use super::{
    Caller,
    guest::{Target, guest_time, unexpected},
};
use crate::{Result, rfc3339};
use coppice_proto::{
    api,
    guest::{self, Entry, files::Action, reply::Kind, request::Call},
};
use futures_util::{StreamExt, TryStreamExt};
use rustix::fs::FileType;

const MAX_ENTRIES: usize = 10_000;

fn sample(it: guest::Sample) -> api::Sample {
    api::Sample {
        time: rfc3339(guest_time(it.unix_micros)),
        cpu_percent: if it.cpu_percent.is_nan() { 0.0 } else { it.cpu_percent.clamp(0.0, 100.0).into() },
        memory_bytes: it.memory_bytes,
        memory_used_bytes: it.memory_used_bytes,
        disk_bytes: it.disk_bytes,
        disk_used_bytes: it.disk_used_bytes,
    }
}

fn describe(it: Entry) -> api::DirectoryEntry {
    let file_type = match FileType::from_raw_mode(it.target_mode.unwrap_or(it.mode)) {
        FileType::RegularFile => "file",
        FileType::Directory => "directory",
        _ => "special",
    };
    api::DirectoryEntry {
        name: format!("{:.255}", it.path.rsplit('/').next().unwrap_or_default()),
        file_type: file_type.into(),
        size_bytes: it.size,
        mode: format!("{:o}", it.mode & 0o7777),
        owner: format!("{:.64}", it.owner),
        modified_at: rfc3339(guest_time(it.modified_unix_micros)),
        target: FileType::from_raw_mode(it.mode).is_symlink().then(|| format!("{:.1024}", it.target)),
    }
}

impl Caller {
    pub async fn get_metrics(self, request: api::SandboxRef) -> Result<api::Metrics> {
        let it = self.clone().get_sandbox(request).await?;
        let is_awake = it.state == "running" && it.activity.as_deref() != Some("parked");
        let samples = if is_awake { self.usage(&it.id).await? } else { Vec::new() };
        Ok(api::Metrics { samples: samples.into_iter().map(sample).collect() })
    }

    pub async fn list_directory(self, file: api::FileRef) -> Result<api::Directory> {
        let (row, guest::Target { path, user, .. }) = self.locate(file).await?;
        let ask = async |action| {
            let files = guest::Files { path: path.clone(), user: user.clone(), action: Some(action) };
            let replies = self.service.call(Target::of(&row), Call::Files(files), None).await?;
            Result::<_>::Ok(replies.map(|reply| match reply? {
                Kind::Entry(it) => Ok(it),
                _ => Err(unexpected()),
            }))
        };
        let top = ask(Action::Stat(guest::Empty {})).await?.try_next().await?.ok_or_else(unexpected)?;
        let mut entries: Vec<_> =
            ask(Action::List(1)).await?.take(MAX_ENTRIES + 1).map_ok(describe).try_collect().await?;
        let truncated = entries.len() > MAX_ENTRIES;
        entries.truncate(MAX_ENTRIES);
        Ok(api::Directory { path: top.path, entries, truncated })
    }
}
