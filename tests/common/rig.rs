//! Starts a server, connects to it and stops it. The tests of every kind of server share this.
#![allow(dead_code, reason = "each test program uses a part")]
#![allow(deprecated, reason = "ring builds quickly")]

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::Router;
use axum::routing::any;
use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::Builder;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tower::Layer;
use tower_drain::http::DrainLayer;
use tower_drain::net::Listener;
use tower_drain::server::App;
use tower_drain::{Budget, Drain, Phase, Report, Server, Shutdown};

use crate::common::client::{http2, read_response, send};
use crate::common::examples::accept_loop;
use crate::common::examples::routes::routes;
use crate::common::{soon, until};

pub const ANY_PORT: &str = "127.0.0.1:0";
pub const WORKERS: usize = 2;

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}
pub type Io = Box<dyn Duplex>;

pub static IDENTITY: LazyLock<rcgen::CertifiedKey<rcgen::KeyPair>> = LazyLock::new(|| {
    let _ = ring::default_provider().install_default();
    rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap()
});

pub fn roots() -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add(IDENTITY.cert.der().clone()).unwrap();
    roots
}

pub fn tls_config(asks_for_certificate: bool) -> ServerConfig {
    let chain = vec![IDENTITY.cert.der().clone()];
    let key = IDENTITY.signing_key.serialize_der().try_into().unwrap();
    let verifier = tokio_rustls::rustls::server::WebPkiClientVerifier::builder(roots().into());
    let builder = match asks_for_certificate {
        true => ServerConfig::builder().with_client_cert_verifier(verifier.build().unwrap()),
        false => ServerConfig::builder().with_no_client_auth(),
    };
    builder.with_single_cert(chain, key).unwrap()
}

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// The default times within this grace, and no delay.
pub fn usual(grace_seconds: u64) -> Budget {
    Budget::new().grace(Duration::from_secs(grace_seconds)).delay(Duration::ZERO)
}

/// Clients that say nothing are soon given up on. Only a broken test meets the deadline.
pub fn brisk() -> Budget {
    usual(40).closing(ms(200))
}

/// Clients get all the time they need, so the stop ends when they have left.
pub fn patient() -> Budget {
    brisk().grace(ms(80_000)).closing(ms(30_000))
}

/// The last call comes after about two seconds, and leaves time to hear it on a busy machine.
pub fn brief() -> Budget {
    brisk().grace(ms(5000)).checkpoint(ms(3000)).cleanup(ms(600)).margin(ms(200))
}

/// Work is cut after about a second.
pub fn hasty() -> Budget {
    brisk().grace(ms(1800)).closing(ms(100)).cleanup(ms(600))
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub is_threaded: bool,
    pub is_tls: bool,
}

pub const PLAIN: Setup = Setup { is_threaded: false, is_tls: false };

/// Who runs the accept loop.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Own,
    Axum,
    Hyper,
}

/// Runs a test on two kinds of server side by side.
pub async fn on_both(kinds: [Kind; 2], grace_seconds: u64, test: impl AsyncFn(Rig)) {
    let [first, second] =
        kinds.map(async |kind| test(Rig::of(kind, usual(grace_seconds)).await).await);
    tokio::join!(first, second);
}

pub async fn bind(drain: &Drain) -> (Listener<TcpListener>, SocketAddr) {
    bind_to(drain, ANY_PORT).await
}

async fn bind_to(drain: &Drain, address: &str) -> (Listener<TcpListener>, SocketAddr) {
    let listener = Listener::new(drain, TcpListener::bind(address).await.unwrap());
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// A receive buffer of this size leaves a larger response waiting on the server's side.
pub async fn connect_narrow(address: SocketAddr, kib: u32) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(kib << 10).unwrap();
    socket.connect(address).await.unwrap()
}

/// Runs a test on both kinds of runtime, each with and without TLS.
pub fn everywhere(test: impl AsyncFn(Setup) + Sync) {
    run(&[false, true], test);
}

pub fn on_both_runtimes(test: impl AsyncFn(Setup) + Sync) {
    run(&[false], test);
}

fn run(tls: &[bool], test: impl AsyncFn(Setup) + Sync) {
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = crate::common::has_few_descriptors().then(|| TURN.lock());
    let test = &test;
    std::thread::scope(|scope| {
        for (&is_tls, is_threaded) in tls.iter().flat_map(|tls| [(tls, false), (tls, true)]) {
            let setup = Setup { is_threaded, is_tls };
            let on_a_runtime = move || {
                let mut builder = match is_threaded {
                    true => Builder::new_multi_thread(),
                    false => Builder::new_current_thread(),
                };
                builder.worker_threads(WORKERS).enable_all().build().unwrap().block_on(test(setup));
            };
            let thread = std::thread::Builder::new().name(format!("{setup:?}"));
            thread.spawn_scoped(scope, on_a_runtime).unwrap();
        }
    });
}

/// A stop and its server. `A` is how to reach that.
pub struct Rig<A = SocketAddr> {
    pub shutdown: Shutdown,
    pub drain: Drain,
    pub address: A,
    pub is_tls: bool,
    /// A stop that takes this long has hung, or waits for a client. It is less than the time to any
    /// deadline that a test does not mean to meet, and than the longest linger.
    pub patience: Duration,
    released: watch::Sender<bool>,
    running: Option<JoinHandle<Report>>,
}

impl<A> Rig<A> {
    fn around(shutdown: Shutdown, address: A) -> Self {
        let (drain, released) = (shutdown.drain(), watch::Sender::new(false));
        Self {
            shutdown,
            drain,
            address,
            is_tls: false,
            patience: ms(20_000),
            released,
            running: None,
        }
    }

    /// For a test that has set up a server of its own.
    pub fn running(shutdown: Shutdown, address: A) -> Self {
        Self::around(shutdown, address).run()
    }

    fn run(self) -> Self {
        Self { running: Some(tokio::spawn(self.shutdown.run())), ..self }
    }

    pub fn is_over(&self) -> bool {
        self.running.as_ref().is_some_and(JoinHandle::is_finished)
    }

    pub async fn in_flight(&self, count: usize) {
        until(async || self.drain.in_flight() == count).await;
    }

    pub async fn stop_until(&self, phase: Phase) {
        self.shutdown.stop("test");
        soon(self.drain.reached(phase)).await;
    }

    pub async fn report(&self) -> Report {
        self.shutdown.stop("test");
        soon(self.shutdown.run()).await
    }

    pub async fn expect_clean(&self) {
        let report = tokio::time::timeout(self.patience, self.report()).await;
        let report = report.unwrap_or_else(|_| panic!("the stop is still {}", self.drain.phase()));
        assert!(report.is_clean(), "{report}");
    }
}

impl Rig {
    pub fn new(setup: Setup, budget: Budget) -> Self {
        let rig = Self::around(Shutdown::new(budget).unwrap(), ANY_PORT.parse().unwrap());
        Self { is_tls: setup.is_tls, ..rig }
    }

    pub async fn of(kind: Kind, budget: Budget) -> Self {
        Self::listening(kind, budget, ANY_PORT).await
    }

    pub async fn listening(kind: Kind, budget: Budget, address: &str) -> Self {
        let mut rig = Self::new(PLAIN, budget);
        if let Kind::Own = kind {
            let serving = rig.shutdown.serve("http", address, rig.app()).await.unwrap();
            rig.address = serving.local_addr().unwrap();
            return rig.run();
        }
        let (listener, address) = bind_to(&rig.drain, address).await;
        let (app, closed) = (DrainLayer::new(&rig.drain).layer(rig.app()), listener.closed());
        match kind {
            Kind::Hyper => rig.shutdown.server("hyper", accept_loop::serve(listener, app)),
            _ => rig
                .shutdown
                .server("axum", axum::serve(listener, app).with_graceful_shutdown(closed)),
        };
        Self { address, ..rig }.run()
    }

    pub async fn start(setup: Setup, budget: Budget) -> Self {
        Self::start_with(setup, budget, |server| server).await
    }

    pub async fn start_with<R, E>(
        setup: Setup,
        budget: Budget,
        configure: impl FnOnce(Server<Router>) -> Server<Router, R, E>,
    ) -> Self {
        let rig = Self::new(setup, budget);
        let app = rig.app();
        rig.serve(app, configure).await
    }

    pub async fn serve<S: App, R, E>(
        mut self,
        app: S,
        configure: impl FnOnce(Server<S>) -> Server<S, R, E>,
    ) -> Self {
        let server = self.shutdown.serve("http", ANY_PORT, app);
        let server = if self.is_tls { server.tls_config(tls_config(false)) } else { server };
        self.address = configure(server).await.unwrap().local_addr().unwrap();
        self.run()
    }

    /// The usual routes, and `/held`, which answers after [`release`](Self::release).
    pub fn app(&self) -> Router {
        let released = self.released.clone();
        let held = async move || drop(released.subscribe().wait_for(|&is| is).await);
        routes(&self.drain).route("/held", any(held))
    }

    pub fn release(&self) {
        self.released.send_replace(true);
    }

    pub async fn tcp(&self) -> TcpStream {
        let stream = connect_narrow(self.address, 128).await;
        stream.set_nodelay(true).unwrap();
        stream
    }

    pub async fn secure(&self, stream: TcpStream) -> Io {
        if !self.is_tls {
            return Box::new(stream);
        }
        let roots = roots();
        let config = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
        let connector = TlsConnector::from(Arc::new(config));
        Box::new(soon(connector.connect("localhost".try_into().unwrap(), stream)).await.unwrap())
    }

    pub async fn connect(&self) -> Io {
        self.secure(self.tcp().await).await
    }

    pub async fn open(&self, path: &str) -> Io {
        let mut client = self.connect().await;
        send(&mut client, path).await;
        client
    }

    pub async fn get(&self, path: &str) -> (u16, String) {
        read_response(&mut self.open(path).await).await.unwrap()
    }

    pub async fn kept_alive(&self) -> Io {
        let mut client = self.open("/").await;
        assert_eq!(read_response(&mut client).await.unwrap().0, 200);
        client
    }

    pub async fn http2(&self) -> h2::client::SendRequest<Bytes> {
        http2(self.connect().await).await.0
    }
}

pub fn cut_names(report: &Report) -> Vec<&str> {
    report.cut().iter().map(|work| work.name()).collect()
}
