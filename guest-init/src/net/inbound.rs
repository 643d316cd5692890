//! A connection from the node to a port in the guest.

use super::BUFFER;
use crate::calls::{failed, reply};
use coppice_link::Stream;
use coppice_proto::{Code, Fault, guest::reply::Kind};
use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

pub async fn dial(port: u32, stream: &mut Stream) -> Result<(), Fault> {
    let addresses: [SocketAddr; 2] =
        [(Ipv4Addr::LOCALHOST, port as u16).into(), (Ipv6Addr::LOCALHOST, port as u16).into()];
    let mut server =
        TcpStream::connect(&addresses[..]).await.map_err(failed(format!("port {port} of the sandbox")))?;
    let _ = server.set_nodelay(true);
    reply(stream, Kind::Data(Default::default())).await?;

    let stream = &*stream;
    let ((mut from_server, mut to_server), mut to_node) = (server.split(), stream);
    let inward = async {
        let mut is_read = true;
        while let Some(data) = stream.next_bytes().await? {
            // A server that has stopped reading may still be answering.
            is_read = is_read && to_server.write_all(&data).await.is_ok();
        }
        let _ = to_server.shutdown().await;
        io::Result::Ok(())
    };
    let outward = async {
        loop {
            let mut data = Vec::with_capacity(BUFFER);
            let count = tokio::select! {
                count = from_server.read_buf(&mut data) => count.map_err(failed("the connection"))?,
                _ = stream.closed() => return Err(Code::Unavailable.because("the client left")),
            };
            reply(&mut to_node, Kind::Data(data.into())).await?;
            if count == 0 {
                return Ok(());
            }
        }
    };
    tokio::try_join!(async { inward.await.map_err(failed("the link")) }, outward).map(drop)
}
