//! Length-prefixed messages on a link stream.

use prost::Message;
use std::io;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The largest request a guest takes: room for the biggest argv that Linux does.
pub const MAX_REQUEST: usize = 4 << 20;
/// The largest reply a node takes.
pub const MAX_REPLY: usize = 128 << 10;

pub fn encode(message: &impl Message) -> io::Result<Vec<u8>> {
    let length = message.encoded_len();
    let mut bytes = Vec::with_capacity(4 + length);
    bytes.extend(u32::try_from(length).map_err(io::Error::other)?.to_le_bytes());
    message.encode(&mut bytes)?;
    Ok(bytes)
}

pub async fn send(writer: &mut (impl AsyncWrite + Unpin), message: &impl Message) -> io::Result<()> {
    writer.write_all(&encode(message)?).await
}

/// Fails with `InvalidData` on a message that is malformed or longer than `limit`.
pub async fn receive<M: Message + Default>(
    reader: &mut (impl AsyncRead + Unpin),
    limit: usize,
) -> io::Result<M> {
    let length = reader.read_u32_le().await? as usize;
    if length > limit {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            format!("a message of {length} bytes is over the limit of {limit}"),
        ));
    }
    let mut bytes = vec![0; length];
    reader.read_exact(&mut bytes).await?;
    Ok(M::decode(bytes::Bytes::from(bytes))?)
}
