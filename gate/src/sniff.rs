//! Tells from a client's first bytes what it speaks. There is no I/O here.

use coppice_policy::{Host, Method};
use rustls::server::Acceptor;

/// It decides on no more than this.
pub const MAX_OPENING: usize = 32 << 10;
pub(crate) const HTTP_PORT: u16 = 80;
pub(crate) const HTTPS_PORT: u16 = 443;
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0";
const TLS_HANDSHAKE: u8 = 0x16;

#[derive(Clone, Debug, PartialEq)]
pub enum Protocol {
    /// With its server name.
    Tls(Option<Host>),
    Http1,
    Http2,
    Other,
    /// A server could take it for TLS, and the gate cannot find its server name.
    Malformed,
}

pub struct Sniffer {
    port: u16,
    hello: Option<Box<Acceptor>>,
    /// How much has been searched, or given to `hello`.
    seen: usize,
    /// The TLS hello lists HTTP among its protocols.
    pub(crate) offers_http: bool,
}

impl Sniffer {
    pub fn new(port: u16) -> Sniffer {
        Sniffer { port, hello: None, seen: 0, offers_http: false }
    }

    /// Takes all the bytes so far. `None` until it has enough.
    pub fn look(&mut self, bytes: &[u8]) -> Option<Protocol> {
        let bytes = &bytes[..bytes.len().min(MAX_OPENING)];
        // Other protocols can start with a record's type, but not on TLS's own port.
        if (0x14..=0x18).contains(bytes.first()?) && (self.port == HTTPS_PORT || *bytes.get(1)? == 3) {
            return self.tls(bytes);
        }
        if bytes.iter().zip(HTTP2_PREFACE).all(|(a, b)| a == b) {
            return (bytes.len() >= HTTP2_PREFACE.len()).then_some(Protocol::Http2);
        }
        if self.port == HTTP_PORT {
            return Some(Protocol::Http1);
        }
        // Servers skip empty lines before a request.
        let is_full = bytes.len() == MAX_OPENING;
        let bytes = &bytes[bytes.iter().take_while(|byte| b"\r\n".contains(byte)).count()..];
        let starts_like =
            |method: &str| bytes.iter().copied().zip(method.bytes().chain(*b" ")).all(|(a, b)| a == b);
        if !Method::known().any(starts_like) {
            return Some(Protocol::Other);
        }
        let from = std::mem::replace(&mut self.seen, bytes.len());
        let Some(end) = memchr::memchr(b'\n', &bytes[from..]) else {
            return is_full.then_some(Protocol::Http1);
        };
        let version = bytes[..from + end].trim_ascii_end().rsplit(|byte| *byte == b' ').next()?;
        Some(if version.starts_with(b"HTTP/1.") { Protocol::Http1 } else { Protocol::Other })
    }

    /// What the bytes were, if they end before `look` has enough.
    pub fn at_end(&self) -> Protocol {
        if self.hello.is_some() { Protocol::Malformed } else { Protocol::Other }
    }

    fn tls(&mut self, bytes: &[u8]) -> Option<Protocol> {
        // Some servers skip an alert or an empty record, and would then read a hello that the gate had not.
        if bytes[0] != TLS_HANDSHAKE {
            return Some(Protocol::Malformed);
        }
        let hello = self.hello.get_or_insert_default();
        while self.seen < bytes.len() {
            let Ok(count @ 1..) = hello.read_tls(&mut &bytes[self.seen..]) else {
                return Some(Protocol::Malformed);
            };
            self.seen += count;
            match hello.accept() {
                Ok(None) => {}
                Ok(Some(accepted)) => {
                    let mut offers = accepted.client_hello().alpn().into_iter().flatten();
                    self.offers_http = offers.any(|it| it == b"h2" || it.starts_with(b"http/1."));
                    let name = accepted.client_hello().server_name().map(str::parse).transpose();
                    return Some(name.map_or(Protocol::Malformed, Protocol::Tls));
                }
                Err(_) => return Some(Protocol::Malformed),
            }
        }
        (bytes.len() == MAX_OPENING).then_some(Protocol::Malformed)
    }
}

#[cfg(test)]
mod tests {
    use super::{Protocol::*, *};

    #[test]
    fn openings_are_told_apart_however_they_arrive() {
        let cases: [(u16, &[u8], Protocol); 10] = [
            (8080, b"\r\nGET /a b HTTP/1.1\r\n", Http1),
            (80, b"\r\nget / HTTP/1.1\r\n", Http1),
            (50051, b"PRI * HTTP/2.0\r\n", Http2),
            (6379, b"GET key\r\n", Other),
            (554, b"OPTIONS * RTSP/1.0\r\n", Other),
            (443, b"SSH-2.0-OpenSSH\r\n", Other),
            (27017, b"\x16\x01\0\0", Other),
            (443, b"\x16\x01\0\0\x01\x01", Malformed),
            (8443, b"\x15\x03\x01\0\x02\x01\x5a", Malformed),
            (443, b"\x16\x03\x01\0\x04\x02\0\0\0", Malformed),
        ];
        for (port, bytes, expected) in cases {
            let mut sniffer = Sniffer::new(port);
            assert_eq!((1..=bytes.len()).find_map(|end| sniffer.look(&bytes[..end])), Some(expected.clone()));
            assert_eq!(Sniffer::new(port).look(bytes), Some(expected));
        }
    }
}
