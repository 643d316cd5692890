//! The agent host. It runs turns for the replica that started it, and has no state, credential or network of its own.

mod components;
mod isolate;
mod line;
mod service;
mod tool_loop;
mod world;

use anyhow::{Result, bail};
use coppice_proto::{MAX_MESSAGE, agent::host_server::HostServer, socket};
use std::{path::Path, process::exit};

fn main() {
    let arguments = Vec::from_iter(std::env::args_os().skip(1));
    let done = (|| match &arguments[..] {
        [command, folder] if command == "serve" => serve(folder.as_ref()),
        [command, from, to] if command == "compile" => components::compile(from.as_ref(), to.as_ref()),
        [flag] if flag == "--wit" => {
            print!("{}", include_str!("../wit/agent.wit"));
            Ok(())
        }
        _ => bail!(
            "`coppice up` and `coppice server` start this. `--wit` prints the world that a component is built for"
        ),
    })();
    if let Err(error) = done {
        eprintln!("{error:#}");
        exit(1);
    }
}

/// Until its stdin ends, which it does when the replica dies.
#[tokio::main]
async fn serve(folder: &Path) -> Result<()> {
    let host = service::Service(components::Components::open(folder)?.into());
    let server = HostServer::new(host).max_decoding_message_size(MAX_MESSAGE);
    let (mut stdin, mut nowhere) = (tokio::io::stdin(), tokio::io::sink());
    tokio::select! {
        served = socket::server().serve_with_incoming(server, socket::listen(&folder.join("socket"))?) => served?,
        _ = tokio::io::copy(&mut stdin, &mut nowhere) => {}
    }
    exit(0)
}
