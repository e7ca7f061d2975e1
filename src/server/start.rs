//! What awaiting a [`Server`] does.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use hyper::body::Incoming;
use socket2::Socket;
use tokio::net::TcpListener;
#[cfg(unix)]
use tokio::net::UnixListener;
use tower_layer::Layer;
use tower_service::Service;

use super::accept;
use super::address::{Address, Target, describe};
use super::always_ready::AlwaysReady;
use super::builder::{Running, Server, Settings, Supervisor};
use super::connection::Prepared;
use super::error::StartError;
use crate::http::{Exempt, Refuse};
use crate::net::{Accept, Listener};
use crate::socket::queue::Ownership;
use crate::{BoxError, Drain};

/// A server that has started. It runs on if this is dropped.
#[derive(Clone, Debug)]
pub struct Serving {
    address: Option<SocketAddr>,
}

impl Serving {
    /// The TCP address that the server listens on. A Unix socket has none.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.address
    }
}

enum AnyListener {
    Tcp(Listener<TcpListener>),
    #[cfg(unix)]
    Unix(Listener<UnixListener>),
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

    fn into_future(mut self) -> Self::IntoFuture {
        Box::pin(async move {
            self.settings.error.take().map_or(Ok(()), Err)?;
            let target = std::mem::replace(&mut self.settings.target, Target::Text(String::new()));
            let mut supervisor = self.settings.supervisor.take();
            match listen(target, self.settings.drain.clone(), &mut supervisor).await? {
                AnyListener::Tcp(listener) => self.start(listener, supervisor),
                #[cfg(unix)]
                AnyListener::Unix(listener) => self.start(listener, supervisor),
            }
        })
    }
}

async fn listen(
    target: Target,
    drain: Drain,
    supervisor: &mut Option<Box<dyn Supervisor>>,
) -> Result<AnyListener, StartError> {
    let unusable = |error| StartError::new("listen on the socket", error);
    let address = match target {
        Target::Text(text) => Address::resolve(&text).await?,
        Target::Address(address) => address.map_err(unusable)?,
        Target::Socket(socket) => {
            return socket
                .and_then(|socket| wrap(&drain, socket, Ownership::Sole))
                .map_err(unusable);
        }
        Target::Tcp(listener) => return Ok(AnyListener::Tcp(*listener)),
        #[cfg(unix)]
        Target::Unix(listener) => return Ok(AnyListener::Unix(*listener)),
    };
    let (socket, ownership) = match supervisor {
        Some(supervisor) => supervisor.listen(&address)?,
        None => (address.listen()?, Ownership::Bound),
    };
    wrap(&drain, socket, ownership).map_err(unusable)
}

fn wrap(drain: &Drain, socket: Socket, ownership: Ownership) -> std::io::Result<AnyListener> {
    socket.set_nonblocking(true)?;
    #[cfg(unix)]
    if socket.local_addr()?.is_unix() {
        let socket = UnixListener::from_std(socket.into())?;
        return Ok(AnyListener::Unix(Listener::with_ownership(drain, socket, ownership)));
    }
    Ok(AnyListener::Tcp(Listener::with_ownership(
        drain,
        TcpListener::from_std(socket.into())?,
        ownership,
    )))
}

impl<S, R, E, B> Server<S, R, E>
where
    S: Service<Request<Incoming>, Response = Response<B>, Error: Into<BoxError>, Future: Send>
        + Clone
        + Send
        + 'static,
    R: Refuse<Incoming> + Clone + Send + 'static,
    E: Exempt<Incoming> + Clone + Send + 'static,
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    fn start<L: Accept>(
        self,
        listener: Listener<L>,
        supervisor: Option<Box<dyn Supervisor>>,
    ) -> Result<Serving, StartError> {
        let Settings { hyper, handshake, limits, .. } = self.settings;
        let unusable = |error| StartError::new("listen on the socket", error);
        let socket = listener.duplicate().map_err(unusable)?;
        let address = socket.local_addr().map_err(unusable)?;
        #[cfg(feature = "axum")]
        if handshake.connect_info && handshake.on_accept.is_none() && address.as_socket().is_none()
        {
            return Err(StartError::new(
                "give handlers ConnectInfo",
                "a Unix socket's clients have no address",
            ));
        }
        let mut app = AlwaysReady(self.app);
        prepare(&mut app.0);
        let drain = listener.drain().clone();
        let (service, handshake) = (self.layer.in_server(&drain).layer(app), Arc::new(handshake));
        let server: Running =
            Box::pin(accept::run(listener, hyper, limits, move |connection, address| {
                let (handshake, service) =
                    (handshake.clone().run(connection, address), service.clone());
                async { handshake.await.map(|(io, peer)| Prepared { io, service, peer }) }
            }));
        match supervisor {
            Some(supervisor) => supervisor.run(server, socket, drain),
            None => drop(tokio::spawn(server)),
        }
        log!(info, "listening on {}", describe(&address));
        Ok(Serving { address: address.as_socket() })
    }
}

#[cfg(feature = "axum")]
use crate::net::stock::prepare_router as prepare;

#[cfg(not(feature = "axum"))]
fn prepare<S>(_: &mut S) {}
