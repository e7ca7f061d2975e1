//! Pipes in memory through `axum::serve`, so that time can be paused.

use std::time::Duration;

use axum::Router;
use tokio::io::DuplexStream;
use tokio::sync::mpsc;
use tower_drain::http::DrainLayer;
use tower_drain::net::Connection;
use tower_drain::{Budget, Drain, Phase, Shutdown};

use crate::common::examples::routes::routes;
use crate::rig::{Rig, usual};

pub struct Pipes(Drain, mpsc::UnboundedReceiver<DuplexStream>);

impl axum::serve::Listener for Pipes {
    type Io = Connection<DuplexStream>;
    type Addr = ();

    async fn accept(&mut self) -> (Self::Io, ()) {
        match self.1.recv().await {
            Some(pipe) => (Connection::new(&self.0, pipe), ()),
            None => std::future::pending().await,
        }
    }

    fn local_addr(&self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Rig<mpsc::UnboundedSender<DuplexStream>> {
    pub fn in_memory() -> Self {
        Self::in_memory_with(|drain| routes(drain).layer(DrainLayer::new(drain)))
    }

    pub fn in_memory_with(app: impl FnOnce(&Drain) -> Router) -> Self {
        Self::in_memory_within(usual(60), app)
    }

    pub fn in_memory_within(budget: Budget, app: impl FnOnce(&Drain) -> Router) -> Self {
        let shutdown = Shutdown::new(budget).unwrap();
        let (connect, pipes) = mpsc::unbounded_channel();
        let drain = shutdown.drain();
        let server = axum::serve(Pipes(drain.clone(), pipes), app(&drain));
        shutdown.server("axum", server.with_graceful_shutdown(drain.reached(Phase::Closing)));
        let mut rig = Self::running(shutdown, connect);
        // Paused time passes only when the stop waits, so this can be strict.
        rig.patience = Duration::from_secs(6);
        rig
    }

    pub fn connect(&self) -> DuplexStream {
        let (client, server) = tokio::io::duplex(16 * 1024);
        self.address.send(server).unwrap();
        client
    }
}

/// Under paused time, lets every task run until it has to wait.
pub async fn settle() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}
