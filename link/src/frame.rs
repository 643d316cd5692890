//! The link's bytes.
//!
//! ```text
//! frame    = stream:u32 ack:u32 length:u16 kind:u8 payload 0x00      (little-endian)
//! greeting = MARKER frame(kind = Greeting, payload = version:u32 session:u64 nonce:u64)
//! ```
//!
//! A restored guest can be anywhere in a frame whose rest will never come, and a serial port does not
//! tell it so. It therefore looks for the marker everywhere, and the marker occurs nowhere else: it
//! has only bytes above 0x7f, which rules out `kind` and the closing zero, and a sender splits any
//! payload that holds it. The closing zero also keeps the start of a marker from completing a frame.

use crate::Error;
use bytes::{Buf, BufMut, Bytes, BytesMut};

/// Opens a greeting. No two of its bytes are alike.
pub const MARKER: [u8; 16] = *b"\xc0\x9f\xb1\xce\xe7\x83\xd5\xaa\xf9\x8c\xbe\xd2\x97\xeb\xa4\xfd";
pub const MAX_PAYLOAD: usize = 32 << 10;
const HEADER: usize = 11;

/// For each byte, its place in the marker plus one, or 0.
static PLACES: [u8; 256] = {
    let (mut places, mut at) = ([0; 256], 0);
    while at < MARKER.len() {
        places[MARKER[at] as usize] = at as u8 + 1;
        at += 1;
    }
    places
};

/// A marker covers one of every 16 bytes, so only those are looked at. A search with vector instructions
/// would take an emulated guest longer than receiving the bytes does.
fn find_marker(bytes: &[u8]) -> Option<usize> {
    let mut at = MARKER.len() - 1;
    while let Some(byte) = bytes.get(at) {
        let place = usize::from(PLACES[usize::from(*byte)]);
        if place > 0
            && bytes[at + 1 - place..].first_chunk().map(|it| u128::from_ne_bytes(*it))
                == Some(u128::from_ne_bytes(MARKER))
        {
            return Some(at + 1 - place);
        }
        at += MARKER.len();
    }
    None
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Greeting = 1,
    /// Carries only its `ack`, and is not itself counted.
    Ack,
    Open,
    Data,
    /// The payload is how many more bytes the peer may send, as a u32.
    Credit,
    /// The sender will write no more.
    Finish,
    /// The sender has forgotten the stream.
    Close,
}

#[derive(Clone, Debug)]
pub struct Frame {
    pub kind: Kind,
    pub stream: u32,
    pub payload: Bytes,
}

impl Frame {
    pub fn bare(kind: Kind, stream: u32) -> Frame {
        Frame { kind, stream, payload: Bytes::new() }
    }

    pub fn size(&self) -> usize {
        HEADER + self.payload.len() + 1
    }

    /// `ack` is how many frames the sender has received in this session, modulo 2^32.
    pub fn encode(&self, ack: u32, out: &mut BytesMut) {
        out.put_u32_le(self.stream);
        out.put_u32_le(ack);
        out.put_u16_le(self.payload.len() as u16);
        out.put_u8(self.kind as u8);
        out.put_slice(&self.payload);
        out.put_u8(0);
    }
}

/// How much of `data` can go in one frame.
pub fn fitting(data: &[u8]) -> usize {
    let data = &data[..data.len().min(MAX_PAYLOAD)];
    find_marker(data).map_or(data.len(), |at| at + MARKER.len() / 2)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    pub session: u64,
    /// Chosen by the host for each channel and echoed by the guest, to tell its answer from stale ones.
    pub nonce: u64,
    pub ack: u32,
}

impl Greeting {
    pub fn encode(&self) -> BytesMut {
        let mut payload = BytesMut::new();
        payload.put_u32_le(crate::VERSION);
        payload.put_u64_le(self.session);
        payload.put_u64_le(self.nonce);
        let mut out = BytesMut::from(&MARKER[..]);
        Frame { kind: Kind::Greeting, stream: 0, payload: payload.freeze() }.encode(self.ack, &mut out);
        out
    }
}

#[derive(Debug)]
pub enum Item {
    Greeting(Greeting),
    Frame { frame: Frame, ack: u32 },
}

/// Turns a channel's bytes into items. It starts out of step, and a marker puts it in step.
#[derive(Default)]
pub struct Decoder {
    pub buffer: BytesMut,
    /// No marker starts in the buffer before this.
    scanned: usize,
    in_step: bool,
}

impl Decoder {
    /// After an error, nothing more comes out until the next marker.
    pub fn next(&mut self) -> Result<Option<Item>, Error> {
        loop {
            let marker = find_marker(&self.buffer[self.scanned..]).map(|at| at + self.scanned);
            self.scanned = marker.unwrap_or(self.buffer.len().saturating_sub(MARKER.len() - 1));
            if self.in_step {
                let parsed = self.parse(marker.unwrap_or(self.buffer.len()));
                match (parsed, marker) {
                    (Ok(Some(item)), _) => return Ok(Some(item)),
                    (Ok(None), None) => return Ok(None),
                    // The bytes at hand may be a marker that has not all arrived.
                    (Err(_), None) if self.ends_in_part_of_marker() => return Ok(None),
                    (Err(error), None) => {
                        self.in_step = false;
                        return Err(error);
                    }
                    (_, Some(_)) => {}
                }
            }
            self.buffer.advance(std::mem::take(&mut self.scanned));
            if marker.is_none() {
                return Ok(None);
            }
            self.buffer.advance(MARKER.len());
            self.in_step = true;
        }
    }

    fn ends_in_part_of_marker(&self) -> bool {
        let short = self.buffer.len() < HEADER + MAX_PAYLOAD + MARKER.len();
        short && (1..MARKER.len()).any(|length| self.buffer.ends_with(&MARKER[..length]))
    }

    /// Takes one frame from the first `limit` bytes.
    fn parse(&mut self, limit: usize) -> Result<Option<Item>, Error> {
        let Some(mut header) = self.buffer[..limit].get(..HEADER) else { return Ok(None) };
        let (stream, ack, length) =
            (header.get_u32_le(), header.get_u32_le(), usize::from(header.get_u16_le()));
        let kind =
            [Kind::Greeting, Kind::Ack, Kind::Open, Kind::Data, Kind::Credit, Kind::Finish, Kind::Close]
                .into_iter()
                .find(|kind| *kind as u8 == header[0])
                .ok_or(Error::Protocol("a frame of unknown kind"))?;
        if length > MAX_PAYLOAD {
            return Err(Error::Protocol("an oversized frame"));
        }
        match self.buffer[..limit].get(HEADER + length) {
            None => return Ok(None),
            Some(0) => {}
            Some(_) => return Err(Error::Protocol("a frame that does not end where it says")),
        }
        self.scanned = self.scanned.saturating_sub(HEADER + length + 1);
        let mut payload = self.buffer.split_to(HEADER + length + 1).freeze().slice(HEADER..HEADER + length);
        if kind != Kind::Greeting {
            return Ok(Some(Item::Frame { frame: Frame { kind, stream, payload }, ack }));
        }
        if length < 20 {
            return Err(Error::Protocol("a short greeting"));
        }
        // Every version so far has the same features, and a later one may only append fields.
        let _version = payload.get_u32_le();
        Ok(Some(Item::Greeting(Greeting { session: payload.get_u64_le(), nonce: payload.get_u64_le(), ack })))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_marker_is_found_at_any_offset_behind_parts_of_one() {
        for (offset, after) in (0..50).flat_map(|offset| [(offset, 0), (offset, 20)]) {
            let mut bytes = Vec::from_iter(MARKER[..15].iter().copied().cycle().take(offset));
            assert_eq!(find_marker(&bytes), None);
            bytes.extend(MARKER.iter().cycle().take(MARKER.len() + after));
            assert_eq!(find_marker(&bytes), Some(offset));
        }
    }
}
