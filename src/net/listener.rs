//! The listener, its shutdown signal, and its handover to a successor.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::{fmt, io};

use socket2::Socket;
use tokio::sync::watch;
use tokio::time::sleep;

use super::connection::Connection;
use crate::drain::{Link, LinkKind, Until};
use crate::socket::accept::Accept;
use crate::socket::queue::{Ownership, Queue};
use crate::{Drain, Phase};

/// Accepts [`Connection`]s until [`Phase::Closing`], then empties its accept queue and closes.
///
/// Errors from `accept` are logged and retried. TCP connections get `TCP_NODELAY`, and keep-alive
/// probes after 60 s of silence unless the socket has keep-alive already.
///
/// ```no_run
/// # use tower::Layer;
/// # use tower_drain::{Drain, http::DrainLayer, net::Listener};
/// # async fn serve(drain: Drain, router: axum::Router) -> std::io::Result<()> {
/// let listener = Listener::new(&drain, tokio::net::TcpListener::bind("0.0.0.0:8080").await?);
/// let closed = listener.closed();
/// axum::serve(listener, DrainLayer::new(&drain).layer(router)).with_graceful_shutdown(closed).await
/// # }
/// ```
pub struct Listener<L> {
    drain: Drain,
    /// This is `None` once closed.
    queue: Option<Queue<L>>,
    unread: watch::Sender<()>,
    /// This holds back `closed()` until the queue has been swept.
    unswept: Option<watch::Receiver<()>>,
    closed_was_taken: AtomicBool,
    setup_checked: bool,
    signal_task: Option<Link>,
}

impl<L: Accept> Listener<L> {
    /// Wraps a bound socket that no other process uses. Any number of listeners can share a drain.
    pub fn new(drain: &Drain, socket: L) -> Self {
        Self::with_ownership(drain, socket, Ownership::Sole)
    }

    /// Wraps a socket that systemd or another supervisor holds open. At the stop its accept queue
    /// is left for the next process.
    pub fn inherited(drain: &Drain, socket: L) -> Self {
        Self::with_ownership(drain, socket, Ownership::Inherited)
    }

    fn with_ownership(drain: &Drain, socket: L, ownership: Ownership) -> Self {
        let (unread, unswept) = watch::channel(());
        Self {
            drain: drain.clone(),
            queue: Some(Queue::new(drain.state(), socket, ownership)),
            unread,
            unswept: Some(unswept),
            closed_was_taken: AtomicBool::new(false),
            setup_checked: false,
            signal_task: None,
        }
    }

    pub(crate) fn into_parts(self) -> (Drain, io::Result<(Socket, Ownership)>) {
        (self.drain, self.queue.ok_or_else(already_closed).and_then(Queue::into_socket))
    }

    /// The address that the socket is bound to.
    ///
    /// # Errors
    ///
    /// Once the listener has closed, or if the system call fails.
    pub fn local_addr(&self) -> io::Result<L::Addr> {
        self.queue.as_ref().ok_or_else(already_closed)?.source.address()
    }

    /// The future to give the server as its shutdown signal.
    ///
    /// It resolves once the accept queue has been swept, the connections have had half of the
    /// closing window for requests that were on their way, and each has read what had arrived.
    pub fn closed(&self) -> Closed {
        self.closed_was_taken.store(true, Relaxed);
        Closed::new(self.drain.clone(), self.unread.clone())
    }

    /// The next connection. Pending for ever once the listener has closed, so race it against
    /// [`closed`](Self::closed).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future loses no connection.
    pub async fn accept(&mut self) -> (Connection<L::Io>, L::Addr) {
        std::future::poll_fn(|cx| self.poll_accept(cx)).await
    }

    pub(super) fn poll_accept(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<(Connection<L::Io>, L::Addr)> {
        // No connection will come, and it is `closed()` that ends the server's loop.
        let Some(queue) = &mut self.queue else { return Poll::Pending };
        match queue.poll_accept(cx, true) {
            Poll::Ready(Some((io, peer))) => {
                self.check_setup();
                let unread = self.unread.subscribe();
                let is_graceful = self.closed_was_taken.load(Relaxed);
                return Poll::Ready((
                    Connection::accepted(&self.drain, io, unread, is_graceful),
                    peer,
                ));
            }
            Poll::Ready(None) => {
                self.queue = None;
                self.unswept = None;
            }
            // A stock server frees no descriptor until it is told to shut down.
            Poll::Pending if queue.is_failing() && self.drain.phase() >= Phase::Closing => {
                self.unswept = None;
            }
            Poll::Pending => {}
        }
        if self.unswept.is_none() {
            // That task can now end before axum drops this listener, and its link would then hide
            // one of the app's tasks.
            self.signal_task = None;
        }
        Poll::Pending
    }

    /// axum spawns a task that awaits `closed()`. A stop must not take that for one of the app's.
    pub(super) fn count_signal_task(&mut self) {
        let is_waiting = self.unswept.is_some() && self.closed_was_taken.load(Relaxed);
        if is_waiting && self.signal_task.is_none() {
            self.signal_task = Some(Link::new(self.drain.state(), LinkKind::Task));
        }
    }

    /// Either mistake would go unnoticed until the first deploy.
    fn check_setup(&mut self) {
        if std::mem::replace(&mut self.setup_checked, true) {
            return;
        }
        if !self.drain.state().status().is_gated() {
            crate::log::warn(
                "a Listener is accepting, but no DrainLayer counts requests on its drain, \
                 so resources may close under them",
            );
        }
        if !self.closed_was_taken.load(Relaxed) {
            crate::log::warn(
                "a Listener is accepting, but its closed() future was not given to the server, \
                 so the server will not shut down gracefully",
            );
        }
    }
}

impl<L: fmt::Debug> fmt::Debug for Listener<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener")
            .field("socket", &self.queue.as_ref().map(|queue| &queue.source))
            .finish_non_exhaustive()
    }
}

fn already_closed() -> io::Error {
    io::Error::new(io::ErrorKind::NotConnected, "the listener has closed")
}

/// A server's shutdown signal. Returned by [`Listener::closed`].
#[must_use = "give this to the server as its shutdown signal"]
pub struct Closed(Pin<Box<dyn Future<Output = ()> + Send + Sync>>);

impl Closed {
    /// The listener and each connection hold a receiver of `unread` until they have caught up with
    /// what has arrived. hyper's graceful shutdown would drop that unread.
    fn new(drain: Drain, unread: watch::Sender<()>) -> Self {
        let untold = Link::new(drain.state(), LinkKind::Untold);
        Self(Box::pin(async move {
            let _untold = untold;
            drain.reached(Phase::Closing).await;
            // A connection that nobody polls never catches up.
            let given_up = async {
                drain.reached(Phase::Draining).await;
                sleep(drain.state().schedule().closing_window()).await;
            };
            tokio::select! {
                () = unread.closed() => {}
                () = given_up => {}
                () = drain.until(Until::CUT) => {}
            }
        }))
    }
}

impl Future for Closed {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.0.as_mut().poll(cx)
    }
}

opaque_debug!(Closed);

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
            _ => Arc::new(open.duplicate()?),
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
        let socket = L::from_socket(self.socket.try_clone()?)?;
        Ok(Listener::with_ownership(drain, socket, self.ownership()))
    }

    fn ownership(&self) -> Ownership {
        if self.inherited { Ownership::Inherited } else { Ownership::Shared(self.socket.clone()) }
    }
}
