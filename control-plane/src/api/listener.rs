//! The API's connections, with or without TLS.

use axum::{
    extract::connect_info::Connected,
    serve::{IncomingStream, Listener},
};
use coppice_gate::Duplex;
use rustls::ServerConfig;
use std::{io, os::fd::AsFd, sync::Arc, time::Duration};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::timeout,
};
use tokio_rustls::TlsAcceptor;

const HANDSHAKE_WAIT: Duration = Duration::from_secs(20);

/// The connection that a request came on.
#[derive(Clone, Debug)]
pub struct Peer {
    pub has_tls: bool,
    socket: Option<Arc<std::os::fd::OwnedFd>>,
}

impl Peer {
    /// Has the connection end in a TCP reset when it is closed.
    pub fn reset_on_close(&self) {
        if let Some(socket) = &self.socket {
            let _ = rustix::net::sockopt::set_socket_linger(socket, Some(Duration::ZERO));
        }
    }
}

impl Connected<IncomingStream<'_, Connections>> for Peer {
    fn connect_info(stream: IncomingStream<'_, Connections>) -> Peer {
        stream.remote_addr().clone()
    }
}

type Accepted = (Box<dyn Duplex>, Peer);

pub struct Connections {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    handshakes: JoinSet<Option<Accepted>>,
}

impl Connections {
    pub fn new(listener: TcpListener, tls: Option<Arc<ServerConfig>>) -> Connections {
        Connections { listener, tls: tls.map(TlsAcceptor::from), handshakes: JoinSet::new() }
    }
}

async fn shake_hands(stream: TcpStream, tls: Option<TlsAcceptor>) -> Option<Accepted> {
    let _ = stream.set_nodelay(true);
    let peer =
        Peer { has_tls: tls.is_some(), socket: stream.as_fd().try_clone_to_owned().ok().map(Arc::new) };
    match tls {
        Some(tls) => Some((Box::new(timeout(HANDSHAKE_WAIT, tls.accept(stream)).await.ok()?.ok()?), peer)),
        None => Some((Box::new(stream), peer)),
    }
}

impl Listener for Connections {
    type Io = Box<dyn Duplex>;
    type Addr = Peer;

    async fn accept(&mut self) -> Accepted {
        loop {
            tokio::select! {
                (stream, _) = Listener::accept(&mut self.listener) => drop(self.handshakes.spawn(shake_hands(stream, self.tls.clone()))),
                Some(shaken) = self.handshakes.join_next() => if let Ok(Some(accepted)) = shaken {
                    return accepted;
                },
            }
        }
    }

    fn local_addr(&self) -> io::Result<Peer> {
        Ok(Peer { has_tls: self.tls.is_some(), socket: None })
    }
}
