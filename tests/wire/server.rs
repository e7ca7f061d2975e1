use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use tokio::io::DuplexStream;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tower::Layer;
use tower_drain::http::DrainLayer;
use tower_drain::net::{Connection, Listener};
use tower_drain::{Budget, Drain, Phase, Report, Shutdown};

use crate::common::examples::accept_loop;
use crate::common::examples::routes::routes;
use crate::common::{soon, until};

#[derive(Clone, Copy, Debug)]
pub enum Flavour {
    Axum,
    Hyper,
}

/// Runs a test on stock `axum::serve` and on a hyper loop of the user's own.
pub async fn on_both(test: impl AsyncFn(Server)) {
    tokio::join!(
        test(Server::start(Flavour::Axum, patient()).await),
        test(Server::start(Flavour::Hyper, patient()).await)
    );
}

/// No delay, and a deadline that only a broken test meets.
pub fn patient() -> Budget {
    Budget::new().grace(Duration::from_secs(60)).delay(Duration::ZERO)
}

pub async fn bind(drain: &Drain) -> (Listener<TcpListener>, SocketAddr) {
    let listener = Listener::new(drain, TcpListener::bind("127.0.0.1:0").await.unwrap());
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// A running stop. `A` is how to reach its server.
pub struct Server<A = SocketAddr> {
    pub shutdown: Shutdown,
    pub drain: Drain,
    pub address: A,
    running: JoinHandle<Report>,
}

impl<A> Server<A> {
    pub fn running(shutdown: Shutdown, address: A) -> Self {
        Self { drain: shutdown.drain(), running: tokio::spawn(shutdown.run()), shutdown, address }
    }

    pub async fn stop_until(&self, phase: Phase) {
        self.shutdown.stop("test");
        soon(self.drain.reached(phase)).await;
    }

    pub async fn in_flight(&self, count: usize) {
        until(async || self.drain.in_flight() == count).await;
    }

    pub fn is_over(&self) -> bool {
        self.running.is_finished()
    }

    pub async fn report(&self) -> Report {
        self.shutdown.stop("test");
        soon(self.shutdown.run()).await
    }

    /// Also checks that the stop ends within six seconds from now. They are counted in short steps,
    /// so time in which a loaded machine does not run the test counts for little.
    pub async fn expect_clean(&self) {
        let six_seconds = async {
            for _ in 0..120 {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! {
            biased;
            report = self.report() => assert!(report.is_clean(), "{report}"),
            () = six_seconds => panic!("the stop is still in {:?}", self.drain.phase()),
        }
    }
}

impl Server {
    pub async fn start(flavour: Flavour, budget: Budget) -> Self {
        let shutdown = Shutdown::new(budget).unwrap();
        let drain = shutdown.drain();
        let ((listener, address), app) =
            (bind(&drain).await, DrainLayer::new(&drain).layer(routes(&drain)));
        let closed = listener.closed();
        match flavour {
            Flavour::Axum => {
                shutdown.server("axum", axum::serve(listener, app).with_graceful_shutdown(closed))
            }
            Flavour::Hyper => shutdown.server("hyper", accept_loop::serve(listener, app)),
        };
        Self::running(shutdown, address)
    }

    pub async fn connect(&self) -> TcpStream {
        TcpStream::connect(self.address).await.unwrap()
    }

    /// With a small receive buffer, so that a response has to wait on the server's side.
    pub async fn connect_narrow(&self) -> TcpStream {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_recv_buffer_size(32 * 1024).unwrap();
        socket.connect(self.address).await.unwrap()
    }
}

/// Pipes in memory through `axum::serve`, so that time can be paused.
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

impl Server<mpsc::UnboundedSender<DuplexStream>> {
    pub fn in_memory() -> Self {
        Self::in_memory_with(|drain| routes(drain).layer(DrainLayer::new(drain)))
    }

    pub fn in_memory_with(app: impl FnOnce(&Drain) -> Router) -> Self {
        Self::in_memory_within(patient(), app)
    }

    pub fn in_memory_within(budget: Budget, app: impl FnOnce(&Drain) -> Router) -> Self {
        let shutdown = Shutdown::new(budget).unwrap();
        let (connect, pipes) = mpsc::unbounded_channel();
        let drain = shutdown.drain();
        let server = axum::serve(Pipes(drain.clone(), pipes), app(&drain));
        shutdown.server("axum", server.with_graceful_shutdown(drain.reached(Phase::Closing)));
        Self::running(shutdown, connect)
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
