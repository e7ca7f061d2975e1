use std::io;
use std::marker::PhantomData;
use std::sync::Arc;

use socket2::Socket;

use super::listener::Listener;
use crate::Drain;
use crate::socket::accept::Accept;
use crate::socket::queue::{Ownership, already_closed};

/// Keeps a listening socket open for a successor in the same process. Returned by
/// [`Listener::handover`].
///
/// While this or another listener on the socket exists, a listener that closes leaves the accept
/// queue as it is. Drop the handover when the process starts to stop, so that the last listener
/// sweeps the queue and closes the port.
///
/// ```
/// # use tower_drain::{Drain, net::Listener};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// let process = Drain::new();
/// let (old, new) = (process.child(), process.child());
/// let mut listener = Listener::new(&old, tokio::net::TcpListener::bind("127.0.0.1:0").await?);
/// let handover = listener.handover()?;
///
/// let successor = handover.listen(&new)?;
/// assert_eq!(successor.local_addr()?, listener.local_addr()?);
/// old.start();
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "the socket stays open for a successor only while this exists"]
pub struct Handover<L> {
    socket: Arc<Socket>,
    inherited: bool,
    kind: PhantomData<fn() -> L>,
}

impl<L: Accept> Listener<L> {
    /// Shares the socket, and its accept queue, with listeners to come.
    ///
    /// # Errors
    ///
    /// Once the listener has closed, or if the socket cannot be duplicated.
    pub fn handover(&mut self) -> io::Result<Handover<L>> {
        let open = self.queue.as_mut().ok_or_else(already_closed)?;
        let socket = match &open.ownership {
            Ownership::Shared(socket) => socket.clone(),
            _ => Arc::new(open.socket.socket().ok_or(io::ErrorKind::Unsupported)?.try_clone()?),
        };
        let inherited = matches!(open.ownership, Ownership::Inherited);
        let handover = Handover { socket, inherited, kind: PhantomData };
        open.ownership = handover.ownership();
        Ok(handover)
    }
}

impl<L: Accept> Handover<L> {
    /// A new listener on the socket, for `drain`. It can accept beside its predecessor.
    ///
    /// # Errors
    ///
    /// If the socket cannot be duplicated or registered.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime, as binding a socket does.
    pub fn listen(&self, drain: &Drain) -> io::Result<Listener<L>> {
        let socket = self.socket.try_clone()?;
        socket.set_nonblocking(true)?;
        Ok(Listener::with_ownership(drain, L::from_socket(socket)?, self.ownership()))
    }

    fn ownership(&self) -> Ownership {
        if self.inherited { Ownership::Inherited } else { Ownership::Shared(self.socket.clone()) }
    }
}
