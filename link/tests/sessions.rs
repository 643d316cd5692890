//! Seeded property tests of whole sessions over a wire that is cut at random bytes.

use coppice_link::{Error, Guest, Link, MARKER, MAX_GUEST_STREAMS, Stream};
use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};
use std::{future::Future, io::ErrorKind, time::Duration};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex},
    sync::mpsc,
};

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(Duration::from_secs(120), test).await.expect("stalled") });
}

/// A guest on a serial port: one endless channel with no sign of where a host's connection ends.
/// It yields each stream that it accepts.
fn serial_guest() -> (DuplexStream, mpsc::UnboundedReceiver<Stream>) {
    let (port, guest_end) = duplex(4096);
    let (accepted, streams) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let on_session = |link: Link| {
            let accepted = accepted.clone();
            tokio::spawn(async move {
                while let Some(stream) = link.accept().await {
                    let _ = accepted.send(stream);
                }
            });
        };
        Guest::default().serve(guest_end, on_session).await
    });
    (port, streams)
}

/// Carries `link` over `port` until `budget` bytes have gone one way, and loses all that is in flight.
async fn carry(link: &Link, port: &mut DuplexStream, nonce: u64, budget: u64) {
    let (host_end, wire) = duplex(4096);
    let (from_host, mut to_host) = tokio::io::split(wire);
    let (from_guest, mut to_guest) = tokio::io::split(port);
    let (mut from_host, mut from_guest) = (from_host.take(budget), from_guest.take(budget));
    tokio::select! {
        error = async { link.connect(host_end, nonce).await.unwrap().run(Duration::MAX).await } => panic!("{error}"),
        _ = tokio::io::copy(&mut from_host, &mut to_guest) => {}
        _ = tokio::io::copy(&mut from_guest, &mut to_host) => {}
    }
}

/// Sends `data` and returns all that comes back.
async fn exchange(stream: Stream, data: Vec<u8>) -> Vec<u8> {
    let (mut reader, mut writer) = tokio::io::split(stream);
    let mut received = Vec::new();
    let send = async {
        writer.write_all(&data).await?;
        writer.shutdown().await
    };
    tokio::try_join!(send, reader.read_to_end(&mut received)).unwrap();
    received
}

async fn echo(stream: Stream) {
    let (mut reader, mut writer) = tokio::io::split(stream);
    tokio::io::copy(&mut reader, &mut writer).await.unwrap();
    writer.shutdown().await.unwrap();
}

/// Data that is often larger than a window, and holds the marker whole and in part.
fn payload() -> impl Strategy<Value = Vec<u8>> {
    let piece = prop_oneof![
        Just(MARKER.to_vec()),
        (1..MARKER.len()).prop_map(|length| MARKER[..length].to_vec()),
        vec(any::<u8>(), 0..64),
        (0..200_000u32, any::<u8>())
            .prop_map(|(length, salt)| (0..length).map(|i| (i % 251) as u8 ^ salt).collect()),
    ];
    vec(piece, 0..12).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn cuts_lose_and_repeat_nothing(
        payloads in vec(payload(), 1..5),
        cuts in vec(prop_oneof![1..200u64, 1..100_000u64], 0..30),
    ) {
        run(async {
            let (mut port, mut streams) = serial_guest();
            tokio::spawn(async move {
                while let Some(stream) = streams.recv().await {
                    tokio::spawn(echo(stream));
                }
            });
            let link = Link::host(7);
            let echoes: Vec<_> =
                payloads.iter().map(|data| tokio::spawn(exchange(link.open().unwrap(), data.clone()))).collect();
            tokio::spawn(async move {
                for (nonce, budget) in cuts.into_iter().chain([u64::MAX]).enumerate() {
                    carry(&link, &mut port, nonce as u64, budget).await;
                }
            });
            for (echoed, data) in echoes.into_iter().zip(&payloads) {
                assert!(echoed.await.unwrap() == *data);
            }
        });
    }

    #[test]
    fn a_new_session_resets_the_old_streams_and_gives_them_no_foreign_byte(cut in 100..70_000u64, data in payload()) {
        run(async {
            let (mut port, mut streams) = serial_guest();
            let old = Link::host(1);
            let mut upload = old.open().unwrap();
            upload.write_all(&[b'x'; 100_000]).await.unwrap();
            carry(&old, &mut port, 1, cut).await;
            let mut interrupted = streams.recv().await.unwrap();
            let mut unsent = interrupted.link().open().unwrap();
            unsent.write_all(b"queued by the parent").await.unwrap();
            let reading = tokio::spawn(async move {
                let mut seen = Vec::new();
                (interrupted.read_to_end(&mut seen).await.unwrap_err().kind(), seen)
            });

            let new = Link::host(2);
            let (carrier, stream) = (new.clone(), new.open().unwrap());
            tokio::spawn(async move { carry(&carrier, &mut port, 2, u64::MAX).await });
            tokio::spawn(async move { echo(streams.recv().await.unwrap()).await });
            assert!(exchange(stream, data.clone()).await == data);

            let (error, seen) = reading.await.unwrap();
            assert_eq!(error, ErrorKind::ConnectionAborted);
            assert!(seen.iter().all(|byte| *byte == b'x'));
            assert_eq!(unsent.write(b"more").await.unwrap_err().kind(), ErrorKind::ConnectionAborted);
            assert!(tokio::time::timeout(Duration::ZERO, new.accept()).await.is_err());
        });
    }

    #[test]
    fn no_frames_from_a_guest_panic_the_host(
        frames in vec((0..6u32, 0..3u32, 0..9u8, vec(any::<u8>(), 0..24)), 0..40),
    ) {
        run(async {
            let (link, mut wire, carrying) = greeted_host(Duration::MAX).await;
            let _stream = link.open().unwrap();
            for (stream, ack, kind, payload) in frames {
                let _ = wire.write_all(&frame(stream, ack, kind, &payload)).await;
            }
            let _ = wire.write_all(&[0x7f; 64]).await;
            assert!(matches!(carrying.await.unwrap(), Error::Protocol(_)));
        });
    }
}

fn frame(stream: u32, ack: u32, kind: u8, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u16).to_le_bytes();
    [&stream.to_le_bytes()[..], &ack.to_le_bytes(), &length, &[kind], payload, &[0]].concat()
}

const ACK: u8 = 2;
const OPEN: u8 = 3;
const DATA: u8 = 4;
const FINISH: u8 = 6;

/// A host whose guest is played by hand on the returned wire.
async fn greeted_host(probe_after: Duration) -> (Link, DuplexStream, tokio::task::JoinHandle<Error>) {
    let (host_end, mut wire) = duplex(4 << 20);
    let answer = [&1u32.to_le_bytes()[..], &7u64.to_le_bytes(), &9u64.to_le_bytes()].concat();
    wire.write_all(&[&MARKER[..], &frame(0, 0, 1, &answer)].concat()).await.unwrap();
    let link = Link::host(7);
    let connection = link.connect(host_end, 9).await.unwrap();
    (link, wire, tokio::spawn(connection.run(probe_after)))
}

#[test]
fn a_channel_that_dies_without_a_sign_is_found_out_and_its_call_goes_over_the_next() {
    run(async {
        tokio::time::pause();
        let started = tokio::time::Instant::now();
        let (link, mut wire, carrying) = greeted_host(Duration::from_secs(1)).await;
        let call = tokio::spawn(exchange(link.open().unwrap(), b"hello".into()));
        let mut lost = Vec::new();
        while !lost.ends_with(&frame(3, 0, FINISH, &[])) {
            lost.push(wire.read_u8().await.unwrap());
        }
        let traffic = link.traffic();
        for second in [1, 3, 7] {
            let mut probe = [0; 12];
            wire.read_exact(&mut probe).await.unwrap();
            assert_eq!((probe.to_vec(), started.elapsed().as_secs()), (frame(0, 0, ACK, &[]), second));
        }
        drop(wire);
        assert!(matches!(carrying.await.unwrap(), Error::Channel(_)));
        assert_eq!(link.traffic(), traffic, "a probe would keep a guest from being parked");

        let (mut port, mut streams) = serial_guest();
        tokio::spawn(async move { carry(&link, &mut port, 1, u64::MAX).await });
        tokio::spawn(echo(streams.recv().await.unwrap()));
        assert_eq!(call.await.unwrap(), b"hello");
    });
}

#[test]
fn a_guest_that_ignores_the_window_is_cut_off() {
    run(async {
        let (_link, mut wire, carrying) = greeted_host(Duration::MAX).await;
        let flood = [frame(2, 0, OPEN, &[]), frame(2, 0, DATA, &[1; 32 << 10]).repeat(9)].concat();
        wire.write_all(&flood).await.unwrap();
        assert_eq!(carrying.await.unwrap().to_string(), "data beyond a stream's window");
    });
}

#[test]
fn a_guest_that_opens_streams_without_end_is_held_to_the_limit_and_cut_off() {
    run(async {
        let (link, mut wire, carrying) = greeted_host(Duration::MAX).await;
        let flood: Vec<u8> = (1..70_000).flat_map(|n| frame(2 * n, 0, OPEN, &[])).collect();
        wire.write_all(&flood).await.unwrap();
        assert_eq!(carrying.await.unwrap().to_string(), "frames left unacknowledged without end");
        let mut accepted = 0;
        while tokio::time::timeout(Duration::ZERO, link.accept()).await.is_ok() {
            accepted += 1;
        }
        assert_eq!(accepted, MAX_GUEST_STREAMS);
    });
}

#[test]
fn a_stream_that_nobody_reads_holds_up_no_other() {
    run(async {
        let (mut port, mut streams) = serial_guest();
        let link = Link::host(7);
        let (mut stalled, lively) = (link.open().unwrap(), link.open().unwrap());
        tokio::spawn(async move { carry(&link, &mut port, 1, u64::MAX).await });
        let writing = tokio::spawn(async move { stalled.write_all(&vec![0; 8 << 20]).await });
        let _unread = streams.recv().await.unwrap();
        tokio::spawn(echo(streams.recv().await.unwrap()));
        assert_eq!(exchange(lively, vec![5; 3 << 20]).await.len(), 3 << 20);
        assert!(!writing.is_finished());
    });
}
