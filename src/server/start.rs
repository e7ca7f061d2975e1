//! What awaiting a [`Server`] does.

use std::fmt::Display;
use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use hyper::body::Incoming;
use tower_layer::Layer;
use tower_service::Service;

use super::accept::Client;
use super::address::Bind;
use super::always_ready::AlwaysReady;
use super::builder::{Server, Settings};
use super::connection::{self, Prepared};
use super::error::StartError;
use super::lifecycle::Lifecycle;
use super::listen::Serving;
use crate::http::{Exempt, Refuse};
use crate::{BoxError, Shutdown};

impl Shutdown {
    /// Serves `app` on `address`, and stops it without losing a request. This is the whole set-up.
    ///
    /// The app is an axum `Router`, tonic's `Routes`, or any Tower service that takes hyper's
    /// requests. Call the [`Server`]'s methods for TLS and other settings, and then await it, which
    /// binds the address. It accepts connections once [`run`](Self::run) has been called.
    ///
    /// If systemd passed in a socket with this `name` or address, or just one socket with no name,
    /// the server uses that and binds nothing. A stop then leaves waiting clients to the next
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
    pub fn serve<S>(&self, name: impl Display, address: impl Bind, app: S) -> Server<S> {
        let mut server = Server::new(&self.drain(), address, app);
        server.settings.endpoint.part_of = Some((self.clone(), name.to_string()));
        server
    }
}

impl<S, R, E, B> IntoFuture for Server<S, R, E>
where
    S: Service<Request<Incoming>, Response = Response<B>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
    R: Refuse<Incoming> + Clone + Send + 'static,
    E: Exempt<Incoming> + Clone + Send + 'static,
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Output = Result<Serving, StartError>;
    type IntoFuture = Pin<Box<dyn Future<Output = Self::Output> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let Settings { endpoint, hyper, mut handshake, limits, error } = self.settings;
            error.map_or(Ok(()), Err)?;
            let open = endpoint.open().await?;
            #[cfg(feature = "axum")]
            if handshake.connect_info && handshake.on_accept.is_none() && !open.is_tcp() {
                return Err(StartError::new(
                    "give handlers ConnectInfo",
                    "a Unix socket's clients have no address",
                ));
            }
            #[cfg(feature = "tls")]
            if let Some(config) =
                handshake.tls.as_mut().filter(|config| config.alpn_protocols.is_empty())
            {
                Arc::make_mut(config).alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
            }
            let mut app = AlwaysReady(self.app);
            #[cfg(feature = "axum")]
            crate::net::stock::prepare_router(&mut app.0);
            let drain = open.drain().clone();
            let service = self.layer.in_server(&drain).layer(app);
            let (handshake, hyper) = (Arc::new(handshake), Arc::new(hyper));
            open.start(Box::new(move |Client { stream, peer, number, slot }| {
                let mut lifecycle = Lifecycle::new(drain.state(), limits, number);
                let handshake = handshake.clone().run(lifecycle.debts.meter.clone(), stream, peer);
                let (service, hyper) = (service.clone(), hyper.clone());
                let handshake = Box::pin(async {
                    handshake.await.map(|(io, peer)| Prepared { io, service, peer })
                });
                tokio::spawn(async move {
                    connection::run(&mut lifecycle, &hyper, handshake).await;
                    drop(slot);
                });
            }))
        })
    }
}
