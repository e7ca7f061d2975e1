use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use hyper_util::rt::TokioTimer;
use hyper_util::server::conn::auto::Builder;

use super::accepted::Accepted;
use super::address::Bind;
use super::error::StartError;
use super::executor::Executor;
use super::handshake::Handshake;
use super::lifecycle::Limits;
use super::listen::Endpoint;
use crate::drain::describe_panic;
use crate::http::{DrainLayer, NoExemptions, Unavailable};
use crate::socket::timeouts::{HANDSHAKE_TIMEOUT, HEAD_TIMEOUT};
use crate::{BoxError, Drain};

/// Longer times are mistakes, and would come near overflowing an `Instant`.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// Serves HTTP/1, HTTP/2, WebSockets and gRPC, and loses no request when its drain stops.
///
/// Await it to bind the address and start serving in the background. It puts a [`DrainLayer`]
/// around the app itself. The app is an axum `Router`, tonic's `Routes`, or any Tower service that
/// takes hyper's requests.
///
/// ```
/// use tower_drain::{Drain, Server};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower_drain::BoxError> {
/// let drain = Drain::new();
/// let app = axum::Router::<()>::new().route("/", axum::routing::get("hello"));
/// Server::new(&drain, "127.0.0.1:0", app).connect_info().await?;
///
/// drain.start();
/// drain.drained().await;
/// drain.disconnected().await;
/// # Ok(()) }
/// ```
#[must_use = "a server does nothing until it is awaited"]
pub struct Server<S, R = Unavailable, E = NoExemptions> {
    pub(super) app: S,
    pub(super) layer: DrainLayer<R, E>,
    pub(super) settings: Settings,
}

pub(super) struct Settings {
    pub(super) endpoint: Endpoint,
    pub(super) hyper: Builder<Executor>,
    pub(super) handshake: Handshake,
    pub(super) limits: Limits,
    /// The first setting that made no sense.
    pub(super) error: Option<StartError>,
}

impl<S> Server<S> {
    /// A server for `drain`. Under a `Shutdown`, call `Shutdown::serve` instead.
    pub fn new(drain: &Drain, address: impl Bind, app: S) -> Self {
        let mut hyper = Builder::new(Executor);
        // hyper's timeout for a head also closes idle connections, which races with requests.
        hyper.http1().timer(TokioTimer::new()).header_read_timeout(None);
        hyper.http2().timer(TokioTimer::new()).enable_connect_protocol();
        let handshake = Handshake {
            on_accept: None,
            #[cfg(feature = "tls")]
            tls: None,
            timeout: HANDSHAKE_TIMEOUT,
            #[cfg(feature = "axum")]
            connect_info: false,
        };
        let limits = Limits { max_age: None, head_timeout: Some(HEAD_TIMEOUT), is_layered: true };
        let layer = DrainLayer::new(drain);
        let endpoint = Endpoint::new(drain, address.into_target());
        Self { app, layer, settings: Settings { endpoint, hyper, handshake, limits, error: None } }
    }
}

impl<S, R, E> Server<S, R, E> {
    /// Changes the settings of the server's [`DrainLayer`]: its fallback, exemptions or probes.
    ///
    /// ```
    /// # let (drain, app) = (tower_drain::Drain::new(), axum::Router::<()>::new());
    /// let server = tower_drain::Server::new(&drain, "0.0.0.0:8080", app).layer(|layer| {
    ///     layer.combine_readiness().exempt(|request: &http::Request<_>| request.uri().path() == "/metrics")
    /// });
    /// # drop(server.into_future());
    /// ```
    pub fn layer<R2, E2>(
        self,
        configure: impl FnOnce(DrainLayer<R, E>) -> DrainLayer<R2, E2>,
    ) -> Server<S, R2, E2> {
        Server { app: self.app, layer: configure(self.layer), settings: self.settings }
    }

    /// Has the server stop with `stage`, which is a later stage of its `Shutdown` or a child drain.
    pub fn stage(mut self, stage: &Drain) -> Self {
        self.settings.endpoint.drain = stage.clone();
        self
    }

    /// Runs `step` on each connection before TLS and HTTP, in the connection's own task. It can read
    /// a PROXY protocol header, say. If it fails, the connection is closed.
    pub fn on_accept<F, Fut, Error>(mut self, step: F) -> Self
    where
        F: Fn(Accepted) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Accepted, Error>> + Send + 'static,
        Error: Into<BoxError>,
    {
        self.settings.handshake.on_accept = Some(Box::new(move |accepted| {
            let step = step(accepted);
            Box::pin(async { step.await.map_err(Into::into) })
        }));
        self
    }

    /// Gives axum's handlers `ConnectInfo<SocketAddr>`. It costs each request an insertion.
    #[cfg(feature = "axum")]
    pub fn connect_info(mut self) -> Self {
        self.settings.handshake.connect_info = true;
        self
    }

    /// Limits the time for [`on_accept`](Self::on_accept) and TLS together. The default is 10 s.
    pub fn handshake_timeout(mut self, timeout: Duration) -> Self {
        self.settings.handshake.timeout = timeout;
        self.check("handshake_timeout", timeout)
    }

    /// Limits the time from the first byte of an HTTP/1 head to its last, and the time that a new
    /// connection may stay silent. The default is 30 s.
    pub fn head_timeout(mut self, timeout: Duration) -> Self {
        self.settings.limits.head_timeout = Some(timeout);
        self.check("head_timeout", timeout)
    }

    /// Tells each client to reconnect after about this long, give or take a tenth, so that load
    /// spreads to new instances. HTTP/2 gets a GOAWAY, and HTTP/1 gets `Connection: close` on its
    /// next response. No request is lost. By default connections have no age limit.
    pub fn max_connection_age(mut self, age: Duration) -> Self {
        self.settings.limits.max_age = Some(age);
        self.check("max_connection_age", age)
    }

    /// Changes hyper's own settings.
    ///
    /// ```
    /// # let (drain, app) = (tower_drain::Drain::new(), axum::Router::<()>::new());
    /// let server = tower_drain::Server::new(&drain, "0.0.0.0:8080", app).hyper(|builder| {
    ///     builder.http2().max_concurrent_streams(1000);
    /// });
    /// ```
    pub fn hyper(mut self, configure: impl FnOnce(&mut Builder<Executor>)) -> Self {
        let builder = &mut self.settings.hyper;
        // hyper panics on a bad value: on some when they are set, and on others for each connection.
        let tried = catch_unwind(AssertUnwindSafe(|| {
            configure(builder);
            let service = hyper::service::service_fn(|_| {
                std::future::pending::<Result<http::Response<String>, BoxError>>()
            });
            let mut http2 = builder.clone();
            if http2.is_http1_available() && http2.is_http2_available() {
                http2 = http2.http2_only();
            }
            drop(http2.serve_connection(hyper_util::rt::TokioIo::new(tokio::io::empty()), service));
        }));
        match tried {
            Ok(()) => self,
            Err(panic) => {
                self.fail(StartError::new("use hyper's settings", describe_panic(&*panic)))
            }
        }
    }

    pub(super) fn check(self, name: &str, time: Duration) -> Self {
        if time.is_zero() || time > LONGEST {
            let action = format!("use {time:?} as the {name}");
            let error = StartError::new(action, "it must be more than zero, and at most a year");
            return self.fail(error);
        }
        self
    }

    pub(super) fn fail(mut self, error: StartError) -> Self {
        self.settings.error.get_or_insert(error);
        self
    }
}

impl<S, R, E> fmt::Debug for Server<S, R, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("layer", &self.layer).finish_non_exhaustive()
    }
}
