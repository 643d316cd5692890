//! Unix sockets at paths of any length, and gRPC over them.

use hyper_util::rt::TokioIo;
use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};
use tokio::net::{UnixListener, UnixStream};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::{Channel, Endpoint};

/// A socket address holds 108 bytes and a data directory can be deeper, so go through the open folder.
fn shorten(path: &Path) -> io::Result<(File, PathBuf)> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let folder = File::open(folder)?;
    let short = Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name);
    Ok((folder, short))
}

pub async fn connect(path: &Path) -> io::Result<UnixStream> {
    let (_folder, short) = shorten(path)?;
    UnixStream::connect(short).await
}

/// Listens at `path`, in place of whatever an earlier process left there.
pub fn listen(path: &Path) -> io::Result<UnixListenerStream> {
    let (_folder, short) = shorten(path)?;
    let _ = std::fs::remove_file(path);
    UnixListener::bind(short).map(UnixListenerStream::new)
}

/// A channel that connects when it is used, and again after the server restarts.
pub fn channel(path: PathBuf) -> Channel {
    // Many streams share the connection, and stalled ones must not use up its window.
    Endpoint::from_static("http://localhost")
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(STREAM_WINDOW)
        .connect_with_connector_lazy(tower::service_fn(move |_| {
            let path = path.clone();
            async move { connect(&path).await.map(TokioIo::new) }
        }))
}

/// A server whose windows match [`channel`]'s.
pub fn server() -> tonic::transport::Server {
    tonic::transport::Server::builder()
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(STREAM_WINDOW)
        .max_concurrent_streams(None)
}

pub const STREAM_WINDOW: u32 = 256 << 10;
pub const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
