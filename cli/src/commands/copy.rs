//! `cp`: a tar streamed from one side to the other.

use crate::{
    client::{Answer, Client},
    progress,
};
use anyhow::{Context, Result, bail};
use bytes::Bytes;
use coppice_proto::{
    Fault,
    api::{FileRef, Upload},
    archive::{self, Origin},
};
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use std::{
    io::{self, BufWriter},
    path::{Path, PathBuf},
};
use tokio::{sync::mpsc, task::spawn_blocking};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

const PIECE: usize = 256 << 10;

type Tar = BoxStream<'static, io::Result<Bytes>>;

/// A sandbox, and `~/` if the path starts at the user's home.
type Side<'a> = Option<(&'a str, &'a str)>;

/// A local path with a colon is written with a slash before it, as in `./a:b`.
fn split(place: &str) -> (Side<'_>, &str) {
    match place.split_once(':').filter(|(sandbox, _)| !sandbox.contains('/')) {
        Some((sandbox, "")) => (Some((sandbox, "")), "."),
        Some((sandbox, "~" | "~/")) => (Some((sandbox, "~/")), "."),
        Some((sandbox, path)) if path.starts_with("~/") => (Some((sandbox, "~/")), &path[2..]),
        Some((sandbox, path)) => (Some((sandbox, "")), path),
        None => (None, place),
    }
}

pub async fn run(mut client: Client, source: &str, destination: &str, user: Option<String>) -> Result<()> {
    let ((from_sandbox, from), (to_sandbox, to)) = (split(source), split(destination));
    let file = |(sandbox, start): (&str, &str), path: &str| FileRef {
        sandbox: sandbox.into(),
        path: format!("{start}{path}"),
        user: user.clone(),
        mode: None,
    };
    let contents_only = from.ends_with("/.") || Path::new(from).file_name().is_none();
    let to = match to.trim_end_matches("/.") {
        folder if contents_only => format!("{folder}/."),
        folder if folder != to => format!("{folder}/"),
        _ => to.into(),
    };
    let tar = match (from_sandbox, to_sandbox) {
        (None, None) => bail!("one side must be SANDBOX:PATH"),
        (None, _) => pack(from.into()).with_context(|| format!("cannot read {from}"))?,
        (Some(sandbox), _) => {
            let pieces = client.read_archive(file(sandbox, from)).await.answer()?;
            pieces.map_ok(|piece| piece.data).map_err(|status| io::Error::other(Fault::from(status))).boxed()
        }
    };
    let size = Path::new(from).metadata().ok().filter(|it| from_sandbox.is_none() && it.is_file());
    let bar = progress::bytes("copying", size.map(|it| it.len()));
    let tar = tar.inspect_ok(move |piece| bar.inc(piece.len() as u64)).boxed();
    match to_sandbox {
        Some(sandbox) => upload(client, file(sandbox, &to), tar).await,
        None => {
            let (reader, name, target) = (
                SyncIoBridge::new(StreamReader::new(tar)),
                archive::top_name(from.as_ref()).to_owned(),
                to.clone(),
            );
            let unpacked =
                spawn_blocking(move || archive::unpack(reader, target.as_ref(), Origin::Guest(&name)))
                    .await?;
            unpacked.with_context(|| format!("cannot copy to {destination}"))
        }
    }
}

fn pack(source: PathBuf) -> io::Result<Tar> {
    source.symlink_metadata()?;
    let (reader, writer) = tokio::io::duplex(PIECE);
    let writer = BufWriter::with_capacity(PIECE, SyncIoBridge::new(writer));
    let packing = spawn_blocking(move || archive::pack(&source, archive::top_name(&source), writer));
    let outcome = stream::once(async { packing.await?.map(|()| Bytes::new()) });
    Ok(ReaderStream::with_capacity(reader, PIECE).chain(outcome).boxed())
}

/// If the tar fails, the upload never ends, and the sandbox keeps nothing of it.
async fn upload(mut client: Client, target: FileRef, mut tar: Tar) -> Result<()> {
    let (sender, receiver) = mpsc::channel(2);
    let feed = async move {
        // A refused send means that the server has answered.
        let _ = sender.send(Upload { target: Some(target), ..Upload::default() }).await;
        while let Some(data) = tar.try_next().await? {
            if sender.send(Upload { data, ..Upload::default() }).await.is_err() {
                return io::Result::Ok(());
            }
        }
        let _ = sender.send(Upload { end: true, ..Upload::default() }).await;
        Ok(())
    };
    tokio::select! {
        biased;
        Err(error) = feed => Err(error.into()),
        written = client.write_archive(ReceiverStream::new(receiver)) => Ok(written.answer().map(drop)?),
    }
}
