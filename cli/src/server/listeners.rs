//! The tasks that serve a process's sockets.

use anyhow::{Context, Error, Result, anyhow};
use futures_util::TryFutureExt;
use tokio::{net::TcpListener, task::JoinSet};

pub async fn bind(address: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}

/// They end when this is dropped.
#[derive(Default)]
pub struct Listeners(JoinSet<Result<()>>);

impl Listeners {
    pub fn spawn<E: Into<Error> + 'static>(
        &mut self,
        serving: impl Future<Output = Result<(), E>> + Send + 'static,
    ) {
        self.0.spawn(serving.err_into());
    }

    /// Returns only if one ends.
    pub async fn failed(&mut self) -> Error {
        match self.0.join_next().await {
            None => std::future::pending().await,
            Some(Ok(Err(error))) => error,
            Some(other) => anyhow!("a listener stopped: {other:?}"),
        }
    }

    pub async fn all_ended(&mut self) {
        while self.0.join_next().await.is_some() {}
    }
}
