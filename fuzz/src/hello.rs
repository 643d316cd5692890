//! A connection's first bytes, a TLS hello among them. The input's first byte picks the port and the pace.

use coppice_gate::sniff::{MAX_OPENING, Protocol, Sniffer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, crypto::aws_lc_rs};

pub fn seed() -> Vec<u8> {
    let mut provider = aws_lc_rs::default_provider();
    // Or a post-quantum key would be most of the hello.
    provider.kx_groups = vec![aws_lc_rs::kx_group::X25519];
    let config = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions();
    let config = config.unwrap().with_root_certificates(RootCertStore::empty()).with_no_client_auth();
    let mut bytes = vec![30];
    ClientConnection::new(config.into(), "api.example.org".try_into().unwrap())
        .unwrap()
        .write_tls(&mut bytes)
        .unwrap();
    bytes
}

pub fn run(bytes: &[u8]) -> bool {
    let Some((choice, bytes)) = bytes.split_first() else { return false };
    let (port, step) = ([443, 80, 8443][usize::from(choice % 3)], usize::from(*choice) + 1);
    let (whole, mut sniffer) = (Sniffer::new(port).look(bytes), Sniffer::new(port));
    assert!(whole.is_some() || bytes.len() < MAX_OPENING);
    let in_pieces =
        (step..bytes.len()).step_by(step).chain([bytes.len()]).find_map(|end| sniffer.look(&bytes[..end]));
    // What follows a hello can spoil it if both come at once. It can never change its name.
    if ![&whole, &in_pieces].contains(&&Some(Protocol::Malformed)) {
        assert_eq!(whole, in_pieces);
    }
    matches!(whole, Some(Protocol::Tls(Some(_))))
}
