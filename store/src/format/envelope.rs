//! The wrapping of manifests, forwards and parcels: a magic number, whether it is encrypted, and one chunk.

use super::{check_magic, cipher::Cipher};
use crate::{Error, Result};
use bytes::Bytes;
use prost::Message;

pub const MANIFEST: &[u8; 8] = b"CPSNAP02";
pub const FORWARD: &[u8; 8] = b"CPFRWD01";
pub const PARCEL: &[u8; 8] = b"CPPRCL01";
const MAX_CONTENT: usize = 64 << 20;

/// The object's own name is sealed in, so that it cannot pass for another.
pub fn wrap(
    magic: &[u8; 8],
    object: &str,
    message: &impl Message,
    cipher: &Cipher,
    encrypted: bool,
) -> Result<Bytes> {
    let content = [object.as_bytes(), b"\n", &message.encode_to_vec()].concat();
    let name = cipher.name(&content);
    Ok([&magic[..], &[encrypted.into()], &name, &cipher.seal(&name, &content)?].concat().into())
}

/// `cipher` is told whether the object is encrypted.
pub fn unwrap<M: Message + Default>(
    magic: &[u8; 8],
    object: &str,
    bytes: &[u8],
    cipher: impl FnOnce(bool) -> Cipher,
) -> Result<M> {
    let (found, rest) = bytes.split_at_checked(magic.len()).unwrap_or_default();
    check_magic(found, magic, object)?;
    let open = || {
        let (encrypted, rest) = rest.split_first().filter(|(flag, _)| **flag <= 1)?;
        let (name, stored) = rest.split_first_chunk()?;
        let content = cipher(*encrypted == 1).open(name, stored, MAX_CONTENT)?;
        M::decode(content.strip_prefix(object.as_bytes())?.strip_prefix(b"\n")?).ok()
    };
    open().ok_or_else(|| Error::damaged(object, "does not match its hash"))
}
