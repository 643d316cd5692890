//! Envelope encryption: each value has a key of its own, and the master key seals only that.

use crate::Result;
use aws_lc_rs::{
    aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey},
    hmac,
    signature::{Ed25519KeyPair, KeyPair},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use coppice_proto::Code;
use serde::{Serialize, de::DeserializeOwned};

const FORMAT: &str = "v1";

pub struct Vault {
    wrapping: [u8; 32],
    signing: hmac::Key,
    pub audit_key: Ed25519KeyPair,
}

/// The nonce, the AES-256-GCM ciphertext and its tag.
fn seal_raw(key: &[u8], context: &str, mut bytes: Vec<u8>) -> Option<Vec<u8>> {
    let nonce = RandomizedNonceKey::new(&AES_256_GCM, key)
        .ok()?
        .seal_in_place_append_tag(Aad::from(context), &mut bytes)
        .ok()?;
    Some([&nonce.as_ref()[..], &bytes].concat())
}

fn encrypt(key: &[u8], context: &str, bytes: Vec<u8>) -> Option<String> {
    Some(BASE64_URL_SAFE_NO_PAD.encode(seal_raw(key, context, bytes)?))
}

fn decrypt(key: &[u8], context: &str, text: &str) -> Option<Vec<u8>> {
    open_raw(key, context, BASE64_URL_SAFE_NO_PAD.decode(text).ok()?)
}

fn open_raw(key: &[u8], context: &str, mut sealed: Vec<u8>) -> Option<Vec<u8>> {
    let (nonce, bytes) = sealed.split_first_chunk_mut::<NONCE_LEN>()?;
    let key = RandomizedNonceKey::new(&AES_256_GCM, key).ok()?;
    Some(key.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(context), bytes).ok()?.to_vec())
}

/// The store's keys come from this one, so that nodes need not have the master key.
pub fn store_key(master_key: &[u8; 32]) -> [u8; 32] {
    blake3::derive_key("coppice store", master_key)
}

impl Vault {
    pub fn new(master_key: &[u8; 32]) -> Vault {
        let derive =
            |purpose: &str| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, master_key), purpose.as_bytes());
        let mut wrapping = [0; 32];
        wrapping.copy_from_slice(derive("coppice envelopes").as_ref());
        let audit_key = Ed25519KeyPair::from_seed_unchecked(derive("coppice audit").as_ref())
            .expect("a seed of 32 bytes");
        Vault {
            wrapping,
            signing: hmac::Key::new(hmac::HMAC_SHA256, derive("coppice tokens").as_ref()),
            audit_key,
        }
    }

    pub fn audit_public_key(&self) -> String {
        hex::encode(self.audit_key.public_key())
    }

    /// It opens only with the same `context`, so editing the database cannot put it to another use.
    pub fn seal(&self, context: &str, value: &impl Serialize) -> Result<String> {
        let seal = || {
            let key = coppice_proto::random::<32>();
            let wrapped = encrypt(&self.wrapping, context, key.into())?;
            Some(format!("{FORMAT}.{wrapped}.{}", encrypt(&key, context, serde_json::to_vec(value).ok()?)?))
        };
        seal().ok_or_else(|| Code::Internal.because("cannot encrypt"))
    }

    pub fn open<T: DeserializeOwned>(&self, context: &str, sealed: &str) -> Option<T> {
        let (wrapped, value) = sealed.strip_prefix(FORMAT)?.strip_prefix('.')?.split_once('.')?;
        serde_json::from_slice(&decrypt(&decrypt(&self.wrapping, context, wrapped)?, context, value)?).ok()
    }

    /// For what is too large for an envelope.
    pub fn seal_bytes(&self, context: &str, bytes: Vec<u8>) -> Result<Vec<u8>> {
        seal_raw(&self.key_for(context), context, bytes)
            .ok_or_else(|| Code::Internal.because("cannot encrypt"))
    }

    pub fn open_bytes(&self, context: &str, sealed: Vec<u8>) -> Option<Vec<u8>> {
        open_raw(&self.key_for(context), context, sealed)
    }

    pub fn seal_message(&self, context: &str, message: &impl prost::Message) -> Result<String> {
        Ok(BASE64_URL_SAFE_NO_PAD.encode(self.seal_bytes(context, message.encode_to_vec())?))
    }

    pub fn open_message<T: prost::Message + Default>(&self, context: &str, sealed: &str) -> Result<T> {
        let opened =
            BASE64_URL_SAFE_NO_PAD.decode(sealed).ok().and_then(|bytes| self.open_bytes(context, bytes));
        let message = opened.and_then(|bytes| T::decode(&*bytes).ok());
        message.ok_or_else(|| Code::Internal.because("a stored call does not open with the master key"))
    }

    fn key_for(&self, context: &str) -> [u8; 32] {
        blake3::keyed_hash(&self.wrapping, context.as_bytes()).into()
    }

    pub fn sign(&self, text: &str) -> String {
        hex::encode(hmac::sign(&self.signing, text.as_bytes()))
    }

    pub fn has_signed(&self, text: &str, signature: &str) -> bool {
        hex::decode(signature).is_ok_and(|tag| hmac::verify(&self.signing, text.as_bytes(), &tag).is_ok())
    }
}
