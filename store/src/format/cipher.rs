//! Turns a chunk into its name and its stored bytes, and back.

use super::Digest;
use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use bytes::Bytes;
use std::{cell::RefCell, io};
use zstd::bulk::{Compressor, Decompressor};

const ZSTD_LEVEL: i32 = 1;

thread_local! {
    static COMPRESSOR: RefCell<Compressor<'static>> = RefCell::default();
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

/// The keys of one scope, either plain or encrypted.
#[derive(Clone)]
pub struct Cipher {
    /// Keyed by scope, so that teams share no chunk. With encryption it is secret, so that names do
    /// not confirm a guess at the content.
    naming: [u8; 32],
    sealing: Option<[u8; 32]>,
}

impl Cipher {
    pub fn new(scope: &str, master_key: Option<&[u8; 32]>) -> Cipher {
        let material = [master_key.map_or(&[][..], |key| key), scope.as_bytes()].concat();
        let key = |context| blake3::derive_key(context, &material);
        match master_key {
            None => Cipher { naming: key("coppice chunk name v1"), sealing: None },
            Some(_) => Cipher {
                naming: key("coppice secret chunk name v1"),
                sealing: Some(key("coppice team key v1")),
            },
        }
    }

    pub fn name(&self, chunk: &[u8]) -> Digest {
        blake3::keyed_hash(&self.naming, chunk).into()
    }

    /// Each chunk has a key of its own, so no number of chunks wears out random nonces.
    fn key(&self, name: &Digest) -> Option<LessSafeKey> {
        let key = blake3::keyed_hash(&self.sealing?, name);
        Some(LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key.as_bytes()).expect("the key has 32 bytes")))
    }

    pub fn seal(&self, name: &Digest, chunk: &[u8]) -> io::Result<Vec<u8>> {
        let mut stored = COMPRESSOR.with_borrow_mut(|compressor| {
            compressor.set_compression_level(ZSTD_LEVEL)?;
            compressor.compress(chunk)
        })?;
        if let Some(key) = self.key(name) {
            let nonce = crate::random::<NONCE_LEN>();
            key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut stored)
                .map_err(io::Error::other)?;
            stored.extend(nonce);
        }
        Ok(stored)
    }

    /// `None` unless `stored` gives at most `limit` bytes that have this name.
    pub fn open(&self, name: &Digest, stored: &[u8], limit: usize) -> Option<Bytes> {
        let mut sealed;
        let frame = match self.key(name) {
            None => stored,
            Some(key) => {
                let (body, nonce) = stored.split_last_chunk()?;
                sealed = body.to_vec();
                key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), &mut sealed).ok()?
            }
        };
        let length = zstd::zstd_safe::get_frame_content_size(frame).ok()??.min(limit as u64);
        let chunk = DECOMPRESSOR.with_borrow_mut(|it| it.decompress(frame, length as usize)).ok()?;
        (self.name(&chunk) == *name).then(|| chunk.into())
    }
}
