//! The one call, a server's settings, and what awaiting it does.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
#[cfg(feature = "tls")]
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tower_layer::Layer;

use super::address::Bind;
use super::app::{App, Body};
use super::connection::{self, Config};
use super::facts::Limits;
use super::handshake::Handshake;
use super::io::Accepted;
use super::listen::{Endpoint, Serving};
use super::protocols::Protocols;
#[cfg(feature = "tls")]
use super::tls;
use crate::budget::LONGEST;
use crate::drain::describe_panic;
use crate::http::{DrainLayer, Exempt, NoExemptions, Refuse, Unavailable};
use crate::shutdown::SetupError;
use crate::socket::timeouts::{HANDSHAKE_TIMEOUT, HEAD_TIMEOUT};
use crate::{BoxError, Drain, Shutdown};

/// Linux counts the time in whole seconds, and allows just over nine hours.
const KEEPALIVE_RANGE: std::ops::RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(9 * 60 * 60);

/// Serves HTTP/1, HTTP/2, WebSockets and gRPC, and loses no request when its drain stops.
///
/// Await it to bind the address and start serving in the background. It puts a [`DrainLayer`]
/// around the app itself. See [`App`] for what it can serve.
///
/// ```
/// use tower_drain::{Drain, Server};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower_drain::BoxError> {
/// let drain = Drain::new();
/// let app = axum::Router::new().route("/", axum::routing::get("hello"));
/// Server::new(&drain, "127.0.0.1:0", app).connect_info().await?;
///
/// drain.start();
/// drain.drained().await;
/// drain.disconnected().await;
/// # Ok(()) }
/// ```
#[must_use = "a server does nothing until it is awaited"]
pub struct Server<S, R = Unavailable, E = NoExemptions> {
    app: S,
    layer: DrainLayer<R, E>,
    settings: Settings,
    /// This is picked where the types are given. A wrong one then fails there, and not at the
    /// `.await` with the advice to remove that.
    start: fn(S, DrainLayer<R, E>, Settings) -> Starting,
}

type Starting = Pin<Box<dyn Future<Output = Result<Serving, SetupError>> + Send>>;

struct Settings {
    endpoint: Endpoint,
    handshake: Handshake,
    protocols: Protocols,
    limits: Limits,
    /// The first setting that made no sense.
    error: Option<SetupError>,
}

impl Shutdown {
    /// Serves `app` on `address`, and stops it without losing a request. This is the whole set-up.
    ///
    /// The app is an axum `Router`, tonic's `Routes`, or any Tower service that takes axum's
    /// requests. Call the [`Server`]'s methods for TLS and other settings, and then await it, which
    /// binds the address. It accepts connections once [`run`](Self::run) has been called.
    ///
    /// If systemd passed in sockets with this `name` or address, or only sockets with no name, the
    /// server uses them all and binds nothing. A stop then leaves waiting clients to the next
    /// process, and has no delay unless one was set.
    ///
    /// ```no_run
    /// use tower_drain::{BoxError, Report, Shutdown};
    ///
    /// #[tokio::main]
    /// async fn main() -> Result<Report, BoxError> {
    ///     let shutdown = Shutdown::from_env()?;
    ///     let app = axum::Router::new().route("/", axum::routing::get("hello"));
    ///     shutdown.serve("http", "0.0.0.0:8080", app).await?;
    ///     Ok(shutdown.run().await)
    /// }
    /// ```
    pub fn serve<S: App>(&self, name: impl fmt::Display, address: impl Bind, app: S) -> Server<S> {
        let mut server = Server::new(&self.drain(), address, app);
        server.settings.endpoint.part_of = Some((self.clone(), name.to_string()));
        server
    }
}

impl<S: App> Server<S> {
    /// A server for `drain`. Under a `Shutdown`, call [`Shutdown::serve`] instead.
    pub fn new(drain: &Drain, address: impl Bind, app: S) -> Self {
        let settings = Settings {
            endpoint: Endpoint::new(drain, address.into_target()),
            handshake: Handshake::default(),
            protocols: Protocols::new::<S::Body>(),
            limits: Limits { max_age: None, handshake: HANDSHAKE_TIMEOUT, head: HEAD_TIMEOUT },
            error: None,
        };
        Self { app, layer: DrainLayer::new(drain), settings, start }
    }
}

impl<S, R, E> IntoFuture for Server<S, R, E> {
    type Output = Result<Serving, SetupError>;
    type IntoFuture = Starting;

    fn into_future(self) -> Starting {
        (self.start)(self.app, self.layer, self.settings)
    }
}

fn start<S, R, E>(app: S, layer: DrainLayer<R, E>, settings: Settings) -> Starting
where
    S: App,
    R: Refuse<Body> + Clone + Send + 'static,
    E: Exempt<Body> + Clone + Send + 'static,
{
    #[cfg(feature = "axum")]
    let app = {
        let mut app = app;
        crate::net::prepare_router(&mut app);
        app
    };
    Box::pin(async move {
        let Settings { endpoint, mut handshake, protocols, limits, error } = settings;
        error.map_or(Ok(()), Err)?;
        let open = endpoint.open().await?;
        if handshake.connect_info.is_some() && handshake.on_accept.is_none() && !open.is_tcp() {
            let cause = "a Unix socket's clients have no address";
            return Err(SetupError::system("give handlers ConnectInfo", cause));
        }
        handshake.offer(protocols.names());
        let config = Arc::new(Config { protocols, handshake, limits });
        let service = layer.for_drain(&open.drain).layer(app).comparing_probes();
        open.start(Box::new(move |client| {
            connection::spawn(config.clone(), service.clone(), client)
        }))
    })
}

impl<S, R, E> Server<S, R, E> {
    /// Changes the settings of the server's [`DrainLayer`]: its fallback, exemptions or probes.
    ///
    /// ```
    /// # let (drain, app) = (tower_drain::Drain::new(), axum::Router::<()>::new());
    /// let server = tower_drain::Server::new(&drain, "0.0.0.0:8080", app).layer(|layer| {
    ///     layer.exempt(|request: &axum::extract::Request| request.uri().path() == "/metrics")
    /// });
    /// ```
    pub fn layer<R2, E2>(
        self,
        configure: impl FnOnce(DrainLayer<R, E>) -> DrainLayer<R2, E2>,
    ) -> Server<S, R2, E2>
    where
        S: App,
        R2: Refuse<Body> + Clone + Send + 'static,
        E2: Exempt<Body> + Clone + Send + 'static,
    {
        Server { app: self.app, layer: configure(self.layer), settings: self.settings, start }
    }

    /// Has the server stop with `stage`, which is a later stage of its `Shutdown` or a child drain.
    pub fn stage(mut self, stage: &Drain) -> Self {
        self.settings.endpoint.drain = stage.clone();
        self
    }

    /// Runs `step` on each connection before TLS and HTTP, in the connection's own task. It gives
    /// back the stream, or one that wraps it. So it can read a PROXY protocol header, or shake hands
    /// with another TLS library. If it fails, the connection is closed.
    pub fn on_accept<F, Fut, Io, Error>(mut self, step: F) -> Self
    where
        F: Fn(Accepted) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Result<Io, Error>> + Send + 'static,
        Io: AsyncRead + AsyncWrite + Send + Unpin + 'static,
        Error: Into<BoxError>,
    {
        self.settings.handshake.on_accept = Some(Box::new(move |accepted| {
            let step = step(accepted);
            Box::pin(async { Ok(Box::new(step.await.map_err(Into::into)?) as _) })
        }));
        self
    }

    /// Gives axum's handlers `ConnectInfo<SocketAddr>`. It costs each request an insertion.
    #[cfg(feature = "axum")]
    pub fn connect_info(mut self) -> Self {
        self.settings.handshake.connect_info = Some(|address, extensions| {
            extensions.insert(axum::extract::ConnectInfo(address));
        });
        self
    }

    /// Serves TLS with a certificate chain and its private key, each in a PEM file or both in one.
    ///
    /// Renewed files are served within a few seconds, with no restart. Until both are whole, match
    /// and are valid, the old certificate stays, and the log says why.
    ///
    /// rustls needs one crypto provider. If your dependencies turn on none or both of them, call
    /// `install_default` on one first.
    #[cfg(feature = "tls")]
    pub fn tls(mut self, chain: impl AsRef<Path>, key: impl AsRef<Path>) -> Self {
        match tls::configure(chain.as_ref(), key.as_ref()) {
            Ok(tls) => self.settings.handshake.tls = Some(tls),
            Err(error) => return self.fail(error),
        }
        self
    }

    /// Serves TLS with a rustls configuration of your own, such as one that asks for client
    /// certificates. If it lists no ALPN protocols, it gets HTTP/2 and HTTP/1.1.
    #[cfg(feature = "tls")]
    pub fn tls_config(mut self, config: impl Into<Arc<tls::ServerConfig>>) -> Self {
        self.settings.handshake.tls = Some((config.into(), None));
        self
    }

    /// Turns HTTP/2 off, and with it gRPC.
    pub fn http1_only(mut self) -> Self {
        self.settings.protocols.serves_http2 = false;
        self
    }

    /// Invites clients to open WebSockets over HTTP/2. Browsers then do, and do not fall back, so
    /// every WebSocket route has to be made with `any`, and axum needs its `http2` feature.
    ///
    /// The server cannot close such a WebSocket itself, so its handler has to watch
    /// [`Drain::dismissed`].
    pub fn http2_websockets(mut self) -> Self {
        self.settings.protocols.http2.enable_connect_protocol();
        self
    }

    /// Limits the wait for the client in [`on_accept`](Self::on_accept) and TLS, from the server's last
    /// reply. The default is 10 s.
    pub fn handshake_timeout(mut self, timeout: Duration) -> Self {
        self.settings.limits.handshake = timeout;
        self.check("handshake_timeout", timeout)
    }

    /// Limits the time from the first byte of an HTTP/1 head to its last, and the time that a new
    /// connection may stay silent. The default is 30 s.
    pub fn head_timeout(mut self, timeout: Duration) -> Self {
        self.settings.limits.head = timeout;
        self.check("head_timeout", timeout)
    }

    /// Tells each client to reconnect after about this long, give or take a tenth, so that load
    /// spreads to new instances. HTTP/1 gets `Connection: close` on its next response that does not
    /// overtake its upload. HTTP/2 gets a GOAWAY, which waits up to a tenth more for a moment with no
    /// stream open. [`Endless`](crate::http::Endless) streams are dismissed. By default connections
    /// have no age limit.
    pub fn max_connection_age(mut self, age: Duration) -> Self {
        self.settings.limits.max_age = Some(age);
        self.check("max_connection_age", age)
    }

    /// Stops accepting while this many connections are open. New clients wait in the accept queue
    /// while the longest idle connections are closed, and a stop still serves them. The default is
    /// a little under the limit on descriptors.
    pub fn max_connections(mut self, limit: usize) -> Self {
        if limit == 0 {
            return self
                .fail(SetupError::system("use 0 as max_connections", "it must be 1 or more"));
        }
        self.settings.endpoint.max_connections = Some(limit);
        self
    }

    /// Has TCP probe a client that has been silent for `idle`, and drop it if about as long again
    /// passes with no answer. The default is 60 s, and `None` turns the probes off.
    pub fn tcp_keepalive(mut self, idle: Option<Duration>) -> Self {
        if let Some(idle) = idle.filter(|idle| !KEEPALIVE_RANGE.contains(idle)) {
            let action = format!("use {idle:?} as the tcp_keepalive");
            return self.fail(SetupError::system(action, "it must be from 1 second to 9 hours"));
        }
        self.settings.endpoint.keepalive = Some(idle);
        self
    }

    /// Sets the permissions of the Unix socket that the server binds, such as `0o660`, before any
    /// client can connect. By default the umask decides. A socket that is passed in keeps its own.
    pub fn unix_mode(mut self, mode: u32) -> Self {
        if mode > 0o777 {
            let action = format!("use {mode} as the unix_mode");
            return self.fail(SetupError::system(action, "write it in octal, as 0o660"));
        }
        self.settings.endpoint.unix_mode = Some(mode);
        self
    }

    /// Changes hyper's own settings.
    ///
    /// ```
    /// # let (drain, app) = (tower_drain::Drain::new(), axum::Router::<()>::new());
    /// let server = tower_drain::Server::new(&drain, "0.0.0.0:8080", app).hyper(|builder| {
    ///     builder.http2().max_concurrent_streams(1000);
    /// });
    /// ```
    pub fn hyper(mut self, configure: impl FnOnce(&mut Protocols)) -> Self {
        let protocols = &mut self.settings.protocols;
        // hyper panics on a bad value.
        let tried = catch_unwind(AssertUnwindSafe(|| {
            configure(protocols);
            protocols.try_connection();
        }));
        match tried {
            Ok(()) => self,
            Err(panic) => {
                self.fail(SetupError::system("use hyper's settings", describe_panic(&*panic)))
            }
        }
    }

    fn check(self, name: &str, time: Duration) -> Self {
        if time.is_zero() || time > LONGEST {
            let action = format!("use {time:?} as the {name}");
            let error = SetupError::system(action, "it must be more than zero, and at most a year");
            return self.fail(error);
        }
        self
    }

    fn fail(mut self, error: SetupError) -> Self {
        self.settings.error.get_or_insert(error);
        self
    }
}

opaque_debug!(Server<S, R, E>, layer);
