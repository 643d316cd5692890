//! Carries a session over a channel: the greeting, then frames both ways.

use crate::{
    Error, Link,
    frame::{Decoder, Greeting, Item},
    session::Side,
};
use bytes::BytesMut;
use std::{convert::Infallible, future::poll_fn, io, time::Duration};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadHalf, WriteHalf};

const READ_SIZE: usize = 64 << 10;
/// A serial port drops what it is sent before the guest has opened it, so the host greets again.
const GREET_AGAIN: Duration = Duration::from_millis(250);

/// A channel on which the guest has answered the host's greeting.
pub struct Connection<C> {
    link: Link,
    channel: Channel<C>,
}

impl Link {
    /// Greets the guest and waits for its answer, which alone proves that the channel works.
    /// `nonce` must differ from that of every earlier channel.
    pub async fn connect<C: AsyncRead + AsyncWrite>(
        &self,
        channel: C,
        nonce: u64,
    ) -> Result<Connection<C>, Error> {
        let mut channel = Channel::new(channel);
        let greeting = Greeting { session: self.id, nonce, ack: self.session.lock().received() }.encode();
        let answer = loop {
            channel.writer.write_all(&greeting).await?;
            let answered =
                channel.reader.greeting(|answer| answer.nonce == nonce && answer.session == self.id);
            if let Ok(answer) = tokio::time::timeout(GREET_AGAIN, answered).await {
                break answer?;
            }
        };
        self.session.lock().resume(answer.ack)?;
        let _ = self.answered.set(());
        Ok(Connection { link: self.clone(), channel })
    }
}

impl<C: AsyncRead + AsyncWrite> Connection<C> {
    /// Carries the session until the channel fails. Dropping the future leaves the session resumable.
    ///
    /// Some channels show their end only when they are written to, so it sends an acknowledgement after
    /// `probe_after` and then at doubling intervals. `Duration::MAX` sends none.
    pub async fn run(mut self, mut probe_after: Duration) -> Error {
        let probe = async {
            loop {
                tokio::time::sleep(probe_after).await;
                self.link.session.lock().probe();
                probe_after = probe_after.saturating_mul(2);
            }
        };
        tokio::select! {
            ended = self.channel.carry(&self.link, None) => {
                ended.err().unwrap_or(Error::Protocol("a greeting that nobody asked for"))
            }
            never = probe => never,
        }
    }
}

/// The guest's end, across all the sessions and channels that its hosts open.
#[derive(Default)]
pub struct Guest {
    link: Option<Link>,
}

impl Guest {
    /// Serves one channel until it fails. `on_session` is called for each new session, after the
    /// old one has ended.
    pub async fn serve<C: AsyncRead + AsyncWrite>(
        &mut self,
        channel: C,
        mut on_session: impl FnMut(Link),
    ) -> io::Error {
        let mut channel = Channel::new(channel);
        let mut pending = None;
        loop {
            let greeting = match pending.take() {
                Some(greeting) => greeting,
                None => match channel.reader.greeting(|_| true).await {
                    Ok(greeting) => greeting,
                    Err(error) => return error,
                },
            };
            let link = match self.link.take() {
                Some(link) if link.id == greeting.session => link,
                old => {
                    old.iter().for_each(Link::end);
                    let link = Link::new(greeting.session, Side::Guest);
                    on_session(link.clone());
                    link
                }
            };
            match channel.answer(self.link.insert(link), greeting).await {
                Ok(next) => pending = Some(next),
                // A host that was cut off mid-frame looks the same as a broken one. Wait for the next.
                Err(Error::Protocol(_)) => {}
                Err(Error::Channel(error)) => return error,
            }
        }
    }
}

struct Channel<C> {
    reader: Reader<C>,
    writer: WriteHalf<C>,
}

impl<C: AsyncRead + AsyncWrite> Channel<C> {
    fn new(channel: C) -> Self {
        let (half, writer) = tokio::io::split(channel);
        Channel { reader: Reader { half, decoder: Decoder::default() }, writer }
    }

    async fn answer(&mut self, link: &Link, greeting: Greeting) -> Result<Greeting, Error> {
        let ack = {
            let mut session = link.session.lock();
            session.resume(greeting.ack)?;
            session.received()
        };
        self.carry(link, Some(Greeting { ack, ..greeting })).await
    }

    /// Sends `answer` if there is one, then moves frames until a greeting other than the answered one.
    async fn carry(&mut self, link: &Link, answer: Option<Greeting>) -> Result<Greeting, Error> {
        let receive = async {
            loop {
                match self.reader.next().await? {
                    Item::Frame { frame, ack } => link.session.lock().receive(frame, ack)?,
                    Item::Greeting(greeting)
                        if answer.is_some_and(|answer| answer.nonce == greeting.nonce) => {}
                    Item::Greeting(greeting) => return Ok(greeting),
                }
            }
        };
        let transmit = async {
            let mut out = answer.as_ref().map(Greeting::encode).unwrap_or_default();
            loop {
                self.writer.write_all_buf(&mut out).await?;
                out = BytesMut::new();
                poll_fn(|cx| link.session.lock().poll_transmit(cx, &mut out)).await?;
            }
        };
        tokio::select! {
            received = receive => received,
            Err::<Infallible, io::Error>(error) = transmit => Err(error.into()),
        }
    }
}

struct Reader<C> {
    half: ReadHalf<C>,
    decoder: Decoder,
}

impl<C: AsyncRead> Reader<C> {
    async fn next(&mut self) -> Result<Item, Error> {
        loop {
            if let Some(item) = self.decoder.next()? {
                return Ok(item);
            }
            if self.decoder.buffer.capacity() - self.decoder.buffer.len() < READ_SIZE / 4 {
                self.decoder.buffer.reserve(READ_SIZE);
            }
            if self.half.read_buf(&mut self.decoder.buffer).await? == 0 {
                return Err(Error::Channel(io::ErrorKind::UnexpectedEof.into()));
            }
        }
    }

    /// Skips whatever an earlier session left in the channel.
    async fn greeting(&mut self, wanted: impl Fn(&Greeting) -> bool) -> io::Result<Greeting> {
        loop {
            match self.next().await {
                Ok(Item::Greeting(greeting)) if wanted(&greeting) => return Ok(greeting),
                Err(Error::Channel(error)) => return Err(error),
                Ok(_) | Err(Error::Protocol(_)) => {}
            }
        }
    }
}
