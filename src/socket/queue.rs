//! A listening socket, and how its accept queue is emptied before it closes.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::Socket;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::accept::{Accepted, Options, Source};
use super::kernel::{self, handshakes};
use super::timeouts::{Alarm, KERNEL_CHECK, peer_wait};
use crate::drain::{Event, Link, LinkKind, Move, State, Until, WorkKind};
use crate::{Phase, Wait};

/// Clients that never stop connecting must not keep the port open. No accept queue is longer.
const MAX_SWEEP: u32 = 65_536;

/// Who gets the accept queue when a listener closes.
#[derive(Clone, Debug)]
pub(crate) enum Ownership {
    /// This crate bound the socket, so no one else can have it.
    Bound,
    /// The program says that no one else has it.
    Sole,
    /// The last holder sweeps it.
    Shared(Arc<Socket>),
    /// Another process holds the socket open.
    Inherited,
}

/// The stages come in this order, and any after the first may be skipped.
enum Stage {
    /// It accepts until the wait for `Closing` ends.
    Serving(Wait),
    /// New clients are ignored, but some are still shaking hands. Such a client has been told that
    /// it is connected, and sends its request. To close now would reset it.
    Greeting(Pin<Box<dyn Future<Output = ()> + Send + Sync>>),
    /// It takes what is in the queue, up to so many connections.
    Sweeping(u32),
    Closed,
}

pub(crate) struct Queue<L> {
    pub(crate) source: L,
    pub(crate) ownership: Ownership,
    stage: Stage,
    options: Options,
    refuses_new: bool,
    /// The end of the pause after a failed accept. It stays until an accept succeeds.
    retry_at: Option<Instant>,
    alarm: Alarm,
    intake: Link,
    _admitting: Link,
    /// `Drop` cannot ask for `L: Source`, because `Listener` does not.
    close: fn(&mut Self),
}

impl<L: Source> Queue<L> {
    pub(crate) fn new(state: &crate::sync::Arc<State>, source: L, ownership: Ownership) -> Self {
        let options = Options::new(source.socket().as_deref());
        Self {
            source,
            ownership,
            stage: Stage::Serving(Wait::new(state, Until::Phase(Phase::Closing))),
            options,
            refuses_new: false,
            retry_at: None,
            alarm: Alarm::default(),
            intake: Link::new(state, LinkKind::Intake),
            _admitting: Link::new(state, LinkKind::Admitting),
            close: Self::close,
        }
    }

    pub(crate) fn set_keepalive(&mut self, idle: Option<Duration>) {
        if let Some(socket) = self.source.socket() {
            self.options.set_keepalive(&socket, idle);
        }
    }

    pub(crate) fn duplicate(&self) -> io::Result<Socket> {
        self.source.socket().ok_or(io::ErrorKind::Unsupported)?.try_clone()
    }

    /// Leaves the accept queue to whoever takes the socket.
    pub(crate) fn into_socket(mut self) -> io::Result<(Socket, Ownership)> {
        let socket = self.duplicate()?;
        self.stage = Stage::Closed;
        Ok((socket, self.ownership.clone()))
    }

    pub(crate) fn is_failing(&self) -> bool {
        self.retry_at.is_some()
    }

    /// The next connection, or `None` when it is time to drop the queue. Without `has_room` it
    /// accepts nothing, and the caller has to poll again once there is room.
    pub(crate) fn poll_accept(
        &mut self,
        cx: &mut Context<'_>,
        has_room: bool,
    ) -> Poll<Option<Accepted<L>>> {
        let polled = loop {
            self.advance(cx);
            match self.poll_stage(cx, has_room) {
                Poll::Ready(Some(Err(error))) => self.recover_from(&error),
                Poll::Ready(Some(Ok(accepted))) => {
                    self.retry_at = None;
                    if let Some(stream) = L::as_tcp(&accepted.0) {
                        self.options.apply(stream);
                    }
                    break Poll::Ready(Some(accepted));
                }
                Poll::Ready(None) => break Poll::Ready(None),
                Poll::Pending => break Poll::Pending,
            }
        };
        self.alarm.arm(cx);
        polled
    }

    fn advance(&mut self, cx: &mut Context<'_>) {
        if let Stage::Serving(closing) = &mut self.stage
            && Pin::new(closing).poll(cx).is_ready()
        {
            self.stage = if self.claim() { self.turn_clients_away() } else { Stage::Closed };
        }
        if let Stage::Greeting(over) = &mut self.stage
            && over.as_mut().poll(cx).is_ready()
        {
            self.stage = Stage::Sweeping(MAX_SWEEP);
        }
        if matches!(self.stage, Stage::Sweeping(_)) && self.has_waiting() == Some(false) {
            self.stage = Stage::Closed;
        }
    }

    fn poll_stage(
        &mut self,
        cx: &mut Context<'_>,
        has_room: bool,
    ) -> Poll<Option<io::Result<Accepted<L>>>> {
        if let Stage::Sweeping(0) | Stage::Closed = self.stage {
            return Poll::Ready(None);
        }
        if let Some(retry_at) = self.retry_at {
            ready!(self.alarm.wait_until(retry_at));
        }
        if !has_room {
            // Nothing would tell of a client that joins the queue, or leaves it.
            self.alarm.ring_by(Instant::now() + KERNEL_CHECK);
            return Poll::Pending;
        }
        let Stage::Sweeping(left) = &mut self.stage else {
            return self.source.poll_next(cx).map(Some);
        };
        let accepted = if self.source.socket().is_some() {
            self.source.accept_now()
        } else if let Poll::Ready(accepted) = self.source.poll_next(cx) {
            accepted
        } else {
            return Poll::Ready(None);
        };
        *left -= u32::from(accepted.is_ok());
        Poll::Ready(Some(accepted))
    }

    /// Settles whether the queue is this listener's to empty.
    fn claim(&mut self) -> bool {
        if self.intake.state().status().has_made(Move::Replace) {
            return false;
        }
        self.ownership = match std::mem::replace(&mut self.ownership, Ownership::Inherited) {
            Ownership::Shared(socket) => {
                Arc::into_inner(socket).map_or(Ownership::Inherited, |_| Ownership::Sole)
            }
            settled => settled,
        };
        !matches!(self.ownership, Ownership::Inherited)
    }

    fn turn_clients_away(&mut self) -> Stage {
        let state = self.intake.state();
        let Some(socket) = self.source.socket() else {
            return Stage::Greeting(Box::pin(sleep(state.schedule().idle_wait())));
        };
        self.refuses_new = handshakes::refuse_new(&socket);
        match socket.local_addr().ok().and_then(|address| address.as_socket()) {
            Some(address) if self.refuses_new => {
                Stage::Greeting(Box::pin(outwait_handshakes(address, state.clone())))
            }
            // New handshakes would go on starting, so a wait would gain nothing.
            _ => Stage::Sweeping(MAX_SWEEP),
        }
    }

    /// Whether a client is in the queue. It is `None` if there is no socket to ask.
    pub(crate) fn has_waiting(&self) -> Option<bool> {
        self.source.socket().map(|socket| kernel::is_readable(&socket))
    }

    fn recover_from(&mut self, error: &io::Error) {
        use io::ErrorKind::{
            ConnectionAborted, ConnectionRefused, ConnectionReset, Interrupted, WouldBlock,
        };
        let concerns_one_client = matches!(
            error.kind(),
            ConnectionAborted | ConnectionRefused | ConnectionReset | Interrupted | WouldBlock
        );
        if !concerns_one_client && self.retry_at.replace(Instant::now() + KERNEL_CHECK).is_none() {
            log!(error, %error, "cannot accept connections; retrying until it passes");
        }
    }

    fn close(&mut self) {
        let is_ours = match self.stage {
            Stage::Serving(_) => self.intake.state().status().is_stopping() && self.claim(),
            Stage::Greeting(_) | Stage::Sweeping(_) => true,
            Stage::Closed => false,
        };
        // Closing the socket resets the connections that are still in its queue.
        if is_ours && self.has_waiting() == Some(true) {
            let name = (WorkKind::Connection, "left in the accept queue".into());
            self.intake.state().record_cut(Some(name));
        }
        // If the program was wrong, and another process has the socket, that one must not go deaf.
        if self.refuses_new
            && !matches!(self.ownership, Ownership::Bound)
            && let Some(socket) = self.source.socket()
        {
            handshakes::allow_new(&socket);
        }
    }
}

/// Ends once the handshakes on a port have, and counts those that outlast the closing window.
async fn outwait_handshakes(address: SocketAddr, state: Arc<State>) {
    let (schedule, since) = (state.schedule(), Instant::now());
    let until = since + schedule.closing_window();
    let last_look = async {
        loop {
            let now = Instant::now();
            let unfinished = super::on_a_thread(move || handshakes::count(address)).await;
            if unfinished == Some(0) || now >= until {
                return unfinished;
            }
            // A look reads the host's whole table of sockets, so each pause doubles the wait.
            sleep_until(until.min(now + (now - since).max(KERNEL_CHECK))).await;
        }
    };
    let unfinished = timeout(peer_wait(&schedule), last_look).await;
    for _ in 0..unfinished.ok().flatten().unwrap_or(0) {
        state.record(Event::TooLate);
    }
}

impl<L> Drop for Queue<L> {
    fn drop(&mut self) {
        (self.close)(self);
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use super::*;
    use crate::Drain;

    /// A listener that always has another client.
    struct Besieged;

    impl Source for Besieged {
        type Stream = ();
        type Peer = ();

        fn from_socket(_: Socket) -> io::Result<Self> {
            Ok(Self)
        }

        fn socket(&self) -> Option<socket2::SockRef<'_>> {
            None
        }

        fn address(&self) -> io::Result<()> {
            Ok(())
        }

        fn poll_next(&mut self, _: &mut Context<'_>) -> Poll<io::Result<((), ())>> {
            Poll::Ready(self.accept_now())
        }

        fn accept_now(&self) -> io::Result<((), ())> {
            Ok(((), ()))
        }
    }

    #[tokio::test]
    async fn clients_that_never_stop_connecting_do_not_keep_the_port_open() {
        let mut queue = Queue::new(Drain::new().state(), Besieged, Ownership::Bound);
        queue.stage = Stage::Sweeping(2);
        for is_open in [true, true, false] {
            assert_eq!(poll_fn(|cx| queue.poll_accept(cx, true)).await.is_some(), is_open);
        }
    }
}
