//! What a guest sends on its link after a right greeting, up to the messages on its streams. The
//! input's first byte picks the size of each read.

use coppice_link::{Link, MARKER};
use coppice_proto::{
    framing,
    guest::{Egress, Reply, egress},
};
use prost::Message;
use std::time::Duration;
use tokio::io::{AsyncWriteExt, duplex, join, sink};

const SESSION: u64 = 1;
const NONCE: u64 = 2;

fn frame(stream: u32, kind: u8, payload: &[u8]) -> Vec<u8> {
    [&stream.to_le_bytes()[..], &[0; 4], &(payload.len() as u16).to_le_bytes(), &[kind], payload, &[0]]
        .concat()
}

/// Open, Data, Credit, Finish and Close on a stream of the guest's, and Data on one of the host's.
pub fn seed() -> Vec<u8> {
    let egress = Egress { kind: Some(egress::Kind::Resolve("example.org".into())) }.encode_to_vec();
    let message = [&(egress.len() as u32).to_le_bytes()[..], &egress].concat();
    let frames =
        [frame(2, 3, b""), frame(2, 4, &message), frame(2, 5, &[0; 4]), frame(2, 6, b""), frame(2, 7, b"")];
    [vec![15], frames.concat(), frame(3, 4, b"\x02\0\0\0\x0a\0")].concat()
}

pub fn run(bytes: &[u8]) -> bool {
    let Some((step, bytes)) = bytes.split_first() else { return false };
    let greeting =
        [&coppice_link::VERSION.to_le_bytes()[..], &SESSION.to_le_bytes(), &NONCE.to_le_bytes()].concat();
    let (sent, link) = ([&MARKER[..], &frame(0, 1, &greeting), bytes].concat(), Link::host(SESSION));
    let ((mut guest, host), mut call, mut understood) =
        (duplex(usize::from(*step) + 1), link.open().unwrap(), false);
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(async {
        let carry = async {
            if let Ok(connection) = link.connect(join(host, sink()), NONCE).await {
                connection.run(Duration::MAX).await;
            }
            tokio::task::yield_now().await;
            link.end();
        };
        let serve = async {
            while let Some(mut stream) = link.accept().await {
                understood |=
                    framing::receive::<Egress>(&mut stream, 1024).await.is_ok_and(|it| it.kind.is_some());
            }
        };
        let listen =
            async { while framing::receive::<Reply>(&mut call, framing::MAX_REPLY).await.is_ok() {} };
        let _ = tokio::join!(async move { guest.write_all(&sent).await }, carry, serve, listen);
    });
    understood
}
