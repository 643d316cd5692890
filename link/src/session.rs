//! One end of a session as a state machine with no I/O: streams, flow control and retransmission.

use crate::{
    Error,
    frame::{self, Frame, Kind},
};
use bytes::{Buf, Bytes, BytesMut};
use std::{
    collections::{HashMap, VecDeque},
    io,
    task::{Context, Poll, Waker},
};

/// Open streams that the host may have started.
pub const MAX_HOST_STREAMS: usize = 512;
/// And the guest. The gate drops those that are over its own limit.
pub const MAX_GUEST_STREAMS: usize = 4096;
/// Unread bytes that one stream may hold.
const WINDOW: usize = 256 << 10;
/// Writers wait while this much is unacknowledged.
const MAX_UNACKED_BYTES: usize = 1 << 20;
const MAX_UNACKED_DATA_FRAMES: usize = 4096;
/// Other frames cannot wait, so a peer that provokes this many and acknowledges none is cut off.
const MAX_UNACKED_FRAMES: usize = 1 << 16;
/// Acknowledgements ride on other frames, and go alone only after this much or as a probe.
const ACK_AFTER_BYTES: usize = 256 << 10;
const ACK_AFTER_FRAMES: u32 = 256;
/// Frames share a piece of the inbox up to this size, so that tiny ones cost no more than their bytes.
const SHARED_PIECE: usize = 8 << 10;
/// How much to hand the channel at once.
const BATCH: usize = 128 << 10;

/// The host starts the odd streams, the guest the even ones.
#[derive(Clone, Copy)]
pub enum Side {
    Guest = 0,
    Host = 1,
}

#[derive(Default)]
struct StreamState {
    inbox: VecDeque<BytesMut>,
    unread: usize,
    /// Read by the user and not yet given back to the peer as credit.
    consumed: usize,
    credit: usize,
    finished: bool,
    peer_finished: bool,
    peer_closed: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

impl StreamState {
    /// It is copied, since a slice would keep the channel's whole buffer.
    fn deliver(&mut self, data: &[u8]) {
        self.unread += data.len();
        match self.inbox.back_mut() {
            Some(last) if last.len() + data.len() <= SHARED_PIECE => last.extend_from_slice(data),
            _ if data.is_empty() => {}
            _ => self.inbox.push_back(data.into()),
        }
    }

    fn wake(&mut self) {
        self.reader.take().into_iter().chain(self.writer.take()).for_each(Waker::wake);
    }
}

/// Frames on their way out, from the oldest unacknowledged one.
#[derive(Default)]
struct Outbox {
    frames: VecDeque<Frame>,
    bytes: usize,
    acked: u32,
    /// How many of `frames` the present channel has been given.
    sent: usize,
    channel: Option<Waker>,
    listener: Option<Waker>,
    blocked_writers: HashMap<u32, Waker>,
}

impl Outbox {
    fn push(&mut self, frame: Frame) {
        self.bytes += frame.payload.len();
        self.frames.push_back(frame);
        self.listener.take().into_iter().for_each(Waker::wake);
        self.wake_channel();
    }

    fn wake_channel(&mut self) {
        if let Some(waker) = self.channel.take() {
            waker.wake();
        }
    }

    fn acknowledge(&mut self, ack: u32) -> Result<(), Error> {
        let count = ack.wrapping_sub(self.acked) as usize;
        if count > self.frames.len() {
            return Err(Error::Protocol("an acknowledgement of frames never sent"));
        }
        if count > 0 {
            self.bytes -= self.frames.drain(..count).map(|frame| frame.payload.len()).sum::<usize>();
            self.sent = self.sent.saturating_sub(count);
            self.acked = ack;
            self.blocked_writers.drain().for_each(|(_, waker)| waker.wake());
        }
        Ok(())
    }
}

pub struct Session {
    side: Side,
    streams: HashMap<u32, StreamState>,
    /// Open streams by the side that started them.
    open: [usize; 2],
    last_stream: u32,
    arrivals: VecDeque<u32>,
    acceptor: Option<Waker>,
    outbox: Outbox,
    received: u32,
    unannounced_frames: u32,
    unannounced_bytes: usize,
    ended: bool,
}

fn ended() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, "the link's session ended")
}

impl Session {
    pub fn new(side: Side) -> Session {
        Session {
            side,
            streams: HashMap::new(),
            open: [0; 2],
            last_stream: side as u32,
            arrivals: VecDeque::new(),
            acceptor: None,
            outbox: Outbox::default(),
            received: 0,
            unannounced_frames: 0,
            unannounced_bytes: 0,
            ended: false,
        }
    }

    pub fn received(&self) -> u32 {
        self.received
    }

    /// How many frames have been queued or received, modulo 2^32.
    pub fn traffic(&self) -> u32 {
        self.outbox.acked.wrapping_add(self.outbox.frames.len() as u32).wrapping_add(self.received)
    }

    /// Only a frame that is queued wakes the task.
    pub fn poll_traffic(&mut self, since: u32, cx: &mut Context<'_>) -> Poll<()> {
        self.outbox.listener = Some(cx.waker().clone());
        if self.traffic() == since { Poll::Pending } else { Poll::Ready(()) }
    }

    pub fn is_ended(&self) -> bool {
        self.ended
    }

    /// Moves to a new channel whose peer has received `ack` frames.
    pub fn resume(&mut self, ack: u32) -> Result<(), Error> {
        self.outbox.acknowledge(ack)?;
        self.outbox.sent = 0;
        Ok(())
    }

    /// Fails every stream and drops what was not sent.
    pub fn end(&mut self) {
        self.ended = true;
        self.streams.drain().for_each(|(_, mut stream)| stream.wake());
        self.arrivals.clear();
        self.acceptor.take().into_iter().for_each(Waker::wake);
        self.outbox.blocked_writers.drain().for_each(|(_, waker)| waker.wake());
        self.outbox.wake_channel();
        self.outbox = Outbox::default();
    }

    pub fn receive(&mut self, frame: Frame, ack: u32) -> Result<(), Error> {
        if self.ended {
            return Err(ended().into());
        }
        self.outbox.acknowledge(ack)?;
        if self.outbox.frames.len() > MAX_UNACKED_FRAMES {
            return Err(Error::Protocol("frames left unacknowledged without end"));
        }
        if frame.kind == Kind::Ack {
            return Ok(());
        }
        self.received = self.received.wrapping_add(1);
        self.unannounced_frames = self.unannounced_frames.saturating_add(1);
        self.unannounced_bytes += frame.payload.len();
        if self.owes_ack() {
            self.outbox.wake_channel();
        }
        if frame.kind == Kind::Open {
            return self.opened_by_peer(frame.stream);
        }
        // Frames can cross this end's Close.
        let Some(stream) = self.streams.get_mut(&frame.stream) else { return Ok(()) };
        match frame.kind {
            Kind::Data if stream.peer_finished => {
                return Err(Error::Protocol("data after the end of a stream"));
            }
            Kind::Data if stream.unread + stream.consumed + frame.payload.len() > WINDOW => {
                return Err(Error::Protocol("data beyond a stream's window"));
            }
            Kind::Data => stream.deliver(&frame.payload),
            Kind::Credit => match frame.payload.clone().try_get_u32_le() {
                Ok(credit) if stream.credit + credit as usize <= WINDOW => stream.credit += credit as usize,
                _ => return Err(Error::Protocol("credit for bytes never sent")),
            },
            Kind::Finish => stream.peer_finished = true,
            Kind::Close => stream.peer_closed = true,
            Kind::Greeting | Kind::Ack | Kind::Open => {}
        }
        stream.wake();
        Ok(())
    }

    fn opened_by_peer(&mut self, id: u32) -> Result<(), Error> {
        if id % 2 == self.side as u32 || self.streams.contains_key(&id) {
            return Err(Error::Protocol("a stream opened under a wrong number"));
        }
        if self.insert(id) {
            self.arrivals.push_back(id);
            self.acceptor.take().into_iter().for_each(Waker::wake);
        } else {
            self.outbox.push(Frame::bare(Kind::Close, id));
        }
        Ok(())
    }

    fn insert(&mut self, id: u32) -> bool {
        let open = &mut self.open[id as usize % 2];
        if *open == [MAX_GUEST_STREAMS, MAX_HOST_STREAMS][id as usize % 2] {
            return false;
        }
        *open += 1;
        self.streams.insert(id, StreamState { credit: WINDOW, ..StreamState::default() });
        true
    }

    fn owes_ack(&self) -> bool {
        self.unannounced_frames >= ACK_AFTER_FRAMES || self.unannounced_bytes >= ACK_AFTER_BYTES
    }

    /// Makes an acknowledgement due, so that the channel writes something. `traffic` does not count it.
    pub fn probe(&mut self) {
        self.unannounced_frames = ACK_AFTER_FRAMES;
        self.outbox.wake_channel();
    }

    /// Appends what the channel should write next.
    pub fn poll_transmit(&mut self, cx: &mut Context<'_>, out: &mut BytesMut) -> Poll<io::Result<()>> {
        if self.ended {
            return Poll::Ready(Err(ended()));
        }
        let (first, mut size) = (self.outbox.sent, 0);
        while let Some(frame) = self.outbox.frames.get(self.outbox.sent).filter(|_| size < BATCH) {
            size += frame.size();
            self.outbox.sent += 1;
        }
        out.reserve(size);
        self.outbox.frames.range(first..self.outbox.sent).for_each(|frame| frame.encode(self.received, out));
        if out.is_empty() && self.owes_ack() {
            Frame::bare(Kind::Ack, 0).encode(self.received, out);
        }
        if out.is_empty() {
            self.outbox.channel = Some(cx.waker().clone());
            return Poll::Pending;
        }
        (self.unannounced_frames, self.unannounced_bytes) = (0, 0);
        Poll::Ready(Ok(()))
    }

    pub fn open(&mut self) -> io::Result<u32> {
        if self.ended {
            return Err(ended());
        }
        loop {
            self.last_stream = self.last_stream.wrapping_add(2);
            if !self.streams.contains_key(&self.last_stream) {
                break;
            }
        }
        if self.outbox.frames.len() > MAX_UNACKED_FRAMES || !self.insert(self.last_stream) {
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, "too many open streams"));
        }
        self.outbox.push(Frame::bare(Kind::Open, self.last_stream));
        Ok(self.last_stream)
    }

    pub fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<Option<u32>> {
        if self.arrivals.is_empty() && !self.ended {
            self.acceptor = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(self.arrivals.pop_front())
    }

    /// Takes up to `most` bytes, and none at the end.
    pub fn poll_read(&mut self, id: u32, cx: &mut Context<'_>, most: usize) -> Poll<io::Result<BytesMut>> {
        let stream = self.streams.get_mut(&id).ok_or_else(ended)?;
        if stream.inbox.is_empty() && !stream.peer_finished {
            if stream.peer_closed {
                return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
            }
            stream.reader = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let taken = match stream.inbox.front_mut() {
            Some(front) if front.len() > most => front.split_to(most),
            _ => stream.inbox.pop_front().unwrap_or_default(),
        };
        stream.unread -= taken.len();
        stream.consumed += taken.len();
        if stream.consumed >= WINDOW / 4 {
            let credit = std::mem::take(&mut stream.consumed) as u32;
            let payload = Bytes::copy_from_slice(&credit.to_le_bytes());
            self.outbox.push(Frame { kind: Kind::Credit, stream: id, payload });
        }
        Poll::Ready(Ok(taken))
    }

    /// `keep` turns the start of `data` into bytes that the session can hold.
    pub fn poll_write(
        &mut self,
        id: u32,
        cx: &mut Context<'_>,
        data: &[u8],
        keep: impl FnOnce(&[u8]) -> Bytes,
    ) -> Poll<io::Result<usize>> {
        let stream = self.streams.get_mut(&id).ok_or_else(ended)?;
        if stream.peer_closed || stream.finished {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        stream.writer = Some(cx.waker().clone());
        if self.outbox.bytes >= MAX_UNACKED_BYTES || self.outbox.frames.len() >= MAX_UNACKED_DATA_FRAMES {
            self.outbox.blocked_writers.insert(id, cx.waker().clone());
            return Poll::Pending;
        }
        if stream.credit == 0 {
            return Poll::Pending;
        }
        stream.writer = None;
        let count = frame::fitting(&data[..data.len().min(stream.credit)]);
        stream.credit -= count;
        self.outbox.push(Frame { kind: Kind::Data, stream: id, payload: keep(&data[..count]) });
        Poll::Ready(Ok(count))
    }

    /// Ready once the peer has dropped the stream, or with an error once the session is over.
    pub fn poll_closed(&mut self, id: u32, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let stream = self.streams.get_mut(&id).ok_or_else(ended)?;
        if stream.peer_closed {
            return Poll::Ready(Ok(()));
        }
        stream.writer = Some(cx.waker().clone());
        Poll::Pending
    }

    pub fn finish(&mut self, id: u32) -> io::Result<()> {
        let stream = self.streams.get_mut(&id).ok_or_else(ended)?;
        if !std::mem::replace(&mut stream.finished, true) && !stream.peer_closed {
            self.outbox.push(Frame::bare(Kind::Finish, id));
        }
        Ok(())
    }

    pub fn close(&mut self, id: u32) {
        let Some(stream) = self.streams.remove(&id) else { return };
        self.open[id as usize % 2] -= 1;
        self.outbox.blocked_writers.remove(&id);
        if !stream.peer_closed {
            self.outbox.push(Frame::bare(Kind::Close, id));
        }
    }
}
