//! Opens a server's socket, and runs its accept loop alone or as a part of a `Shutdown`.

use std::net::SocketAddr;
use std::pin::Pin;

use socket2::Socket;
use tokio::net::TcpListener;
#[cfg(unix)]
use tokio::net::UnixListener;

use super::accept::{self, Serve, Stream};
use super::address::{Address, Target, describe};
use super::error::StartError;
use crate::net::Listener;
use crate::socket::queue::Ownership;
use crate::{Drain, Shutdown};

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

/// Where a server is to listen, and for whom.
pub(super) struct Endpoint {
    pub(super) drain: Drain,
    target: Target,
    /// The stop that the server is a part of, and its name there.
    pub(super) part_of: Option<(Shutdown, String)>,
}

/// An endpoint that is listening, but not yet accepting.
pub(super) struct Open {
    listener: AnyListener,
    part_of: Option<(Shutdown, String)>,
    /// This is `None` if the program opened the socket itself. Its next version would do the same,
    /// and would not take the socket over.
    ownership: Option<Ownership>,
}

impl Endpoint {
    pub(super) fn new(drain: &Drain, target: Target) -> Self {
        Self { drain: drain.clone(), target, part_of: None }
    }

    pub(super) async fn open(self) -> Result<Open, StartError> {
        let Self { drain, target, part_of } = self;
        let given = |listener| Open { listener, part_of: part_of.clone(), ownership: None };
        let address = match target {
            Target::Text(text) => Address::resolve(&text).await?,
            Target::Address(address) => address.map_err(unusable)?,
            Target::Socket(socket) => {
                let listener = socket.and_then(|socket| wrap(&drain, socket, Ownership::Sole));
                return listener.map(given).map_err(unusable);
            }
            Target::Tcp(listener) => return Ok(given(AnyListener::Tcp(*listener))),
            #[cfg(unix)]
            Target::Unix(listener) => return Ok(given(AnyListener::Unix(*listener))),
        };
        let passed = match &part_of {
            #[cfg(unix)]
            Some((shutdown, name)) => {
                shutdown.passed_socket(name, &address.0).map_err(|problem| {
                    StartError::new(format_args!("find the socket for \"{name}\""), problem)
                })?
            }
            _ => None,
        };
        let (socket, ownership) = match passed {
            Some(passed) => passed,
            None => (address.listen()?, Ownership::Bound),
        };
        let listener = wrap(&drain, socket, ownership.clone()).map_err(unusable)?;
        Ok(Open { listener, part_of, ownership: Some(ownership) })
    }
}

impl Open {
    /// The drain that the server stops with. A listener that was given has its own.
    pub(super) fn drain(&self) -> &Drain {
        match &self.listener {
            AnyListener::Tcp(listener) => listener.drain(),
            #[cfg(unix)]
            AnyListener::Unix(listener) => listener.drain(),
        }
    }

    /// Whether every client will have an IP address.
    pub(super) fn is_tcp(&self) -> bool {
        matches!(self.listener, AnyListener::Tcp(_))
    }

    pub(super) fn start(self, serve: Serve) -> Result<Serving, StartError> {
        let drain = self.drain().clone();
        let (socket, server): (_, Pin<Box<dyn Future<Output = ()> + Send>>) = match self.listener {
            AnyListener::Tcp(listener) => (
                listener.duplicate(),
                Box::pin(accept::run(listener, |io, peer| (Stream::Tcp(io), Some(peer)), serve)),
            ),
            #[cfg(unix)]
            AnyListener::Unix(listener) => (
                listener.duplicate(),
                Box::pin(accept::run(listener, |io, _| (Stream::Unix(io), None), serve)),
            ),
        };
        let socket = socket.map_err(unusable)?;
        let address = socket.local_addr().map_err(unusable)?;
        match (self.part_of, self.ownership) {
            #[cfg(unix)]
            (Some((shutdown, name)), Some(ownership)) => {
                shutdown.server_on(&name, server, socket, &ownership, drain);
            }
            (Some((shutdown, name)), _) => _ = shutdown.server(&name, server),
            (None, _) => drop(tokio::spawn(server)),
        }
        log!(info, "listening on {}", describe(&address));
        Ok(Serving { address: address.as_socket() })
    }
}

fn unusable(error: std::io::Error) -> StartError {
    StartError::new("listen on the socket", error)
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
