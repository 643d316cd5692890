//! Holds one sandbox to its limits. What is over a rate waits, and what is over a count is refused.

use coppice_policy::Limits;
use parking_lot::Mutex;
use std::{
    io,
    num::NonZeroU64,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf},
    time::{Instant, Sleep, sleep},
};

pub const DEFAULT_LIMITS: Limits = Limits {
    connections: NonZeroU64::new(1024),
    requests_per_second: NonZeroU64::new(1000),
    bytes_per_second: NonZeroU64::new(128 << 20),
};
/// With look-ups beside them, a link has room for no more.
pub const MAX_CONNECTIONS: u64 = 3072;
/// A sandbox that has been quiet may use this much of its rate at once.
const BURST: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
enum Rate {
    Requests,
    Outward,
    Inward,
}

#[derive(Clone, Copy)]
pub(crate) enum Count {
    Connections,
    /// HTTP/2 has many on one connection, and each can need an upstream connection.
    Requests,
}

struct State {
    limits: Limits,
    /// For each rate, when what has been used so far is paid for.
    paid_at: [Instant; 3],
    open: [u64; 2],
}

pub(crate) struct Meters(Mutex<State>);

/// One of a count, until it is dropped.
pub(crate) struct Slot(Arc<Meters>, Count);

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.0.lock().open[self.1 as usize] -= 1;
    }
}

impl Meters {
    pub fn new(limits: Limits) -> Meters {
        Meters(State { limits, paid_at: [Instant::now(); 3], open: [0; 2] }.into())
    }

    pub fn set(&self, limits: Limits) {
        let mut state = self.0.lock();
        if state.limits != limits {
            (state.limits, state.paid_at) = (limits, [Instant::now(); 3]);
        }
    }

    pub fn take(self: &Arc<Self>, count: Count) -> Option<Slot> {
        let mut state = self.0.lock();
        (state.open[count as usize] < state.limits.connections.map_or(u64::MAX, u64::from)).then(|| {
            state.open[count as usize] += 1;
            Slot(self.clone(), count)
        })
    }

    pub async fn await_turn(&self) {
        let wait = self.spend(Rate::Requests, 1);
        if !wait.is_zero() {
            sleep(wait).await;
        }
    }

    pub fn try_turn(&self) -> bool {
        self.spend(Rate::Requests, 0).is_zero() && self.spend(Rate::Requests, 1) < BURST
    }

    /// Returns how long the spender must wait.
    fn spend(&self, rate: Rate, amount: usize) -> Duration {
        let mut state = self.0.lock();
        let limit = match rate {
            Rate::Requests => state.limits.requests_per_second,
            Rate::Outward | Rate::Inward => state.limits.bytes_per_second,
        };
        let Some(limit) = limit else { return Duration::ZERO };
        let (paid_at, now) = (&mut state.paid_at[rate as usize], Instant::now());
        *paid_at = now.max(*paid_at) + Duration::from_secs_f64(amount as f64 / limit.get() as f64);
        (*paid_at - now).saturating_sub(BURST)
    }

    /// The most that one read or write may take, so that a low limit is kept closely.
    fn piece(&self) -> usize {
        self.0.lock().limits.bytes_per_second.map_or(usize::MAX, |limit| limit.get().div_ceil(4) as usize)
    }
}

/// A guest's stream, slowed to the sandbox's bandwidth.
pub(crate) struct Paced<S> {
    stream: S,
    meters: Arc<Meters>,
    pauses: [Option<Pin<Box<Sleep>>>; 3],
}

impl<S: Unpin> Paced<S> {
    pub fn new(stream: S, meters: Arc<Meters>) -> Paced<S> {
        Paced { stream, meters, pauses: Default::default() }
    }

    fn poll_paced(
        &mut self,
        cx: &mut Context<'_>,
        rate: Rate,
        transfer: impl FnOnce(Pin<&mut S>, &mut Context<'_>) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let pause = &mut self.pauses[rate as usize];
        if let Some(pause) = pause {
            ready!(pause.as_mut().poll(cx));
        }
        let count = ready!(transfer(Pin::new(&mut self.stream), cx))?;
        let wait = self.meters.spend(rate, count);
        *pause = (!wait.is_zero()).then(|| Box::pin(sleep(wait)));
        Poll::Ready(Ok(count))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Paced<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (before, piece) = (buf.filled().len(), self.meters.piece() as u64);
        self.poll_paced(cx, Rate::Outward, |stream, cx| {
            pin!(stream.take(piece)).poll_read(cx, buf).map_ok(|()| buf.filled().len() - before)
        })
        .map_ok(drop)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Paced<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let data = &data[..data.len().min(self.meters.piece())];
        self.poll_paced(cx, Rate::Inward, |stream, cx| stream.poll_write(cx, data))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::io::AsyncWriteExt;

    fn meters(limit: u64) -> Arc<Meters> {
        let limit = NonZeroU64::new(limit);
        Meters::new(Limits { connections: limit, requests_per_second: limit, bytes_per_second: limit }).into()
    }

    #[tokio::test(start_paused = true)]
    async fn all_the_streams_of_a_sandbox_share_its_bandwidth() {
        let (meters, started) = (meters(100_000), Instant::now());
        let download =
            async || Paced::new(tokio::io::sink(), meters.clone()).write_all(&[0; 550_000]).await.unwrap();
        let upload = async {
            let mut stream = Paced::new(tokio::io::repeat(0), meters.clone());
            stream.read_exact(&mut vec![0; 1_100_000]).await.unwrap();
            started.elapsed().as_secs_f64().round()
        };
        let downloads = async {
            tokio::join!(download(), download());
            started.elapsed().as_secs_f64().round()
        };
        assert_eq!(tokio::join!(upload, downloads), (10.0, 10.0));
    }

    #[tokio::test(start_paused = true)]
    async fn requests_wait_their_turn_after_a_burst() {
        let (meters, started) = (meters(10), Instant::now());
        for _ in 0..60 {
            meters.await_turn().await;
        }
        assert_eq!(started.elapsed().as_secs(), 5);
    }
}
