use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use axum::serve;
use socket2::{SockRef, Socket};

use crate::Drain;
use crate::net::listener::Listener;
use crate::socket::accept::{Accept, Sealed};

type Accepting<L> = Pin<Box<dyn Future<Output = (L, Accepted<L>)> + Send>>;
type Accepted<L> = (<L as serve::Listener>::Io, <L as serve::Listener>::Addr);

/// A listener of your own inside a [`Listener`]. See [`Listener::from_axum`].
pub struct AxumListener<L: serve::Listener> {
    /// The future owns the listener, because its `accept` need not be cancel safe.
    accepting: Accepting<L>,
    address: Option<Box<L::Addr>>,
}

impl<L: serve::Listener<Addr: Clone + fmt::Debug + 'static>> Listener<AxumListener<L>> {
    /// Wraps any `axum::serve::Listener`, such as one that does TLS itself.
    ///
    /// Its accept queue and its sockets cannot be asked. So it accepts until it has been quiet for
    /// half of the closing window, and a connection counts as sent once it has taken the bytes.
    pub fn from_axum(drain: &Drain, listener: L) -> Self {
        let address = listener.local_addr().ok().map(Box::new);
        Self::new(drain, AxumListener { accepting: accept(listener), address })
    }
}

fn accept<L: serve::Listener>(mut listener: L) -> Accepting<L> {
    Box::pin(async move {
        let accepted = listener.accept().await;
        (listener, accepted)
    })
}

impl<L: serve::Listener<Addr: Clone + fmt::Debug + 'static>> Accept for AxumListener<L> {
    type Io = L::Io;
    type Addr = L::Addr;
}

impl<L: serve::Listener<Addr: Clone>> Sealed<L::Io, L::Addr> for AxumListener<L> {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Accepted<L>>> {
        let (listener, accepted) = ready!(self.accepting.as_mut().poll(cx));
        self.accepting = accept(listener);
        Poll::Ready(Ok(accepted))
    }

    fn accept_now(&self) -> Option<io::Result<Accepted<L>>> {
        None
    }

    fn address(&self) -> io::Result<L::Addr> {
        self.address.as_deref().cloned().ok_or(io::ErrorKind::AddrNotAvailable.into())
    }

    fn socket(&self) -> Option<SockRef<'_>> {
        None
    }

    fn from_socket(_: Socket) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl<L: serve::Listener<Addr: fmt::Debug>> fmt::Debug for AxumListener<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AxumListener").field("address", &self.address).finish_non_exhaustive()
    }
}
