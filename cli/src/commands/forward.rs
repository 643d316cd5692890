//! `forward`: local TCP listeners whose connections go to a sandbox's ports.

use crate::{
    client::{Answer, Client},
    output,
};
use anyhow::{Context, Result};
use coppice_proto::{
    Fault,
    api::{SandboxRef, Tunnel},
};
use futures_util::{StreamExt, future::try_join_all, stream};
use std::{future::ready, net::SocketAddr};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
};
use tokio_util::io::ReaderStream;

pub async fn run(mut client: Client, sandbox: String, ports: Vec<(SocketAddr, u16)>) -> Result<()> {
    let sandbox = client.get_sandbox(SandboxRef { sandbox }).await.answer()?.id;
    let mut listening = Vec::new();
    for (local, port) in ports {
        let listener = TcpListener::bind(local).await.with_context(|| format!("cannot listen on {local}"))?;
        output::line(&listener.local_addr()?.to_string())?;
        listening.push(listen(
            client.clone(),
            listener,
            Tunnel { sandbox: sandbox.clone(), port: port.into(), ..Tunnel::default() },
        ));
    }
    try_join_all(listening).await.map(drop)
}

async fn listen(client: Client, listener: TcpListener, first: Tunnel) -> Result<()> {
    loop {
        let carrying = carry(client.clone(), listener.accept().await?.0, first.clone());
        tokio::spawn(async move { carrying.await.unwrap_or_else(|fault| output::complain(&fault.into())) });
    }
}

async fn carry(mut client: Client, stream: TcpStream, first: Tunnel) -> Result<(), Fault> {
    let _ = stream.set_nodelay(true);
    let (reader, mut writer) = stream.into_split();
    let data = ReaderStream::with_capacity(reader, 64 << 10).filter_map(|data| ready(data.ok()));
    let input = stream::iter([first])
        .chain(data.map(|data| Tunnel { data, ..Tunnel::default() }))
        .chain(stream::iter([Tunnel { end: true, ..Tunnel::default() }]));
    let mut output = client.forward(input).await.answer()?;
    while let Some(piece) = output.message().await? {
        let written =
            if piece.data.is_empty() { writer.shutdown().await } else { writer.write_all(&piece.data).await };
        if written.is_err() {
            break;
        }
    }
    Ok(())
}
