//! The byte channel under the link: vsock, or a virtio serial port. The host always dials.

use anyhow::{Context as _, Result};
use coppice_link::{Guest, Link};
use rustix::io::Errno;
use std::{
    fs::{self, File},
    io,
    os::unix::fs::OpenOptionsExt,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
    time::Duration,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf, unix::AsyncFd},
    time::{Sleep, sleep},
};
use tokio_vsock::{VMADDR_CID_ANY, VMADDR_CID_HOST, VsockAddr, VsockListener, VsockStream};

const VSOCK_PORT: u32 = 1;
/// Linux hands a larger packet over in pieces. If the node's socket fills between two of them,
/// Firecracker 1.12 sends the earlier ones twice.
const VSOCK_PACKET: usize = 31 << 10;
const RETRY: Duration = Duration::from_millis(10);

pub async fn serve(mut on_session: impl FnMut(Link)) -> Result<()> {
    let mut guest = Guest::default();
    if std::env::var("COPPICE_LINK").as_deref() == Ok("serial") {
        return Err(guest.serve(Serial::open().await?, on_session).await).context("the serial port failed");
    }
    let listener = VsockListener::bind(VsockAddr::new(VMADDR_CID_ANY, VSOCK_PORT))?;
    let mut channel = from_host(&listener).await;
    loop {
        // A snapshot can kill a connection without a sign, so a newer one always wins.
        channel = tokio::select! {
            _ = guest.serve(channel, &mut on_session) => from_host(&listener).await,
            newer = from_host(&listener) => newer,
        };
    }
}

async fn from_host(listener: &VsockListener) -> Vsock {
    loop {
        match listener.accept().await {
            Ok((stream, peer)) if peer.cid() == VMADDR_CID_HOST => return Vsock(stream),
            Ok(_) => {}
            Err(_) => sleep(RETRY).await,
        }
    }
}

struct Vsock(VsockStream);

impl AsyncRead for Vsock {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }
}

impl AsyncWrite for Vsock {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, &data[..data.len().min(VSOCK_PACKET)])
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

/// A port that never ends: while no host is connected, it waits for the next.
struct Serial {
    port: Rc<File>,
    registration: Option<AsyncFd<Rc<File>>>,
    pause: Option<Pin<Box<Sleep>>>,
}

impl Serial {
    async fn open() -> Result<Serial> {
        // The port appears a little after its device does.
        for _ in 0..1000 {
            let named = |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b"vport");
            if let Some(entry) = fs::read_dir("/dev")?.flatten().find(named) {
                let port = File::options()
                    .read(true)
                    .write(true)
                    .custom_flags(libc::O_NONBLOCK)
                    .open(entry.path())?;
                return Ok(Serial { port: Rc::new(port), registration: None, pause: None });
            }
            sleep(RETRY).await;
        }
        anyhow::bail!("no virtio serial port appeared")
    }

    fn poll_io(
        &mut self,
        cx: &mut Context<'_>,
        writing: bool,
        mut transfer: impl FnMut(&File) -> rustix::io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        loop {
            if let Some(pause) = &mut self.pause {
                ready!(pause.as_mut().poll(cx));
                self.pause = None;
            }
            let registration = match &mut self.registration {
                Some(registration) => registration,
                // SAFETY: the registration shares ownership of the open port.
                none => none.insert(unsafe { AsyncFd::register(self.port.clone()) }?),
            };
            let mut guard = ready!(if writing {
                registration.poll_write_ready(cx)
            } else {
                registration.poll_read_ready(cx)
            })?;
            let hung_up = guard.ready().is_read_closed() || guard.ready().is_write_closed();
            match transfer(&self.port) {
                Err(Errno::AGAIN) if !hung_up => guard.clear_ready(),
                // Tokio never forgets a hang-up, so register afresh. The other direction loses its
                // wake-up with the old registration, and the pause's wakes the task for both.
                Ok(0) | Err(Errno::AGAIN | Errno::NOMEM) => {
                    self.registration = None;
                    self.pause = Some(Box::pin(sleep(RETRY)));
                }
                result => return Poll::Ready(Ok(result?)),
            }
        }
    }
}

impl AsyncRead for Serial {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // SAFETY: `read` only writes to the buffer.
        let unfilled = unsafe { buf.unfilled_mut() };
        let count =
            ready!(self.poll_io(cx, false, |port| Ok(rustix::io::read(port, &mut *unfilled)?.0.len())))?;
        // SAFETY: `read` has just filled that many bytes.
        unsafe { buf.assume_init(count) };
        buf.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Serial {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_io(cx, true, |port| rustix::io::write(port, data))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
