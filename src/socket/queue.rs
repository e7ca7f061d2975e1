//! A listening socket, and how its accept queue is emptied before it closes.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use rustix::event::PollFlags;
use socket2::Socket;
use tokio::time::Instant;

use super::accept::Accept;
use super::alarm::Alarm;
use super::kernel;
use crate::drain::{Link, LinkKind, State, Status, WorkKind};

/// Clients that never stop connecting must not keep the port open. No accept queue is longer.
const MAX_SWEEP: u32 = 65_536;

/// Who gets the accept queue when a listener closes.
#[derive(Clone, Debug)]
pub(crate) enum Ownership {
    /// This crate bound the socket, so no one else can have it.
    Bound,
    Sole,
    /// The last holder sweeps it.
    Shared(Arc<Socket>),
    /// Another process holds the socket open.
    Inherited,
}

pub(crate) struct Queue<L> {
    pub(crate) socket: L,
    pub(crate) ownership: Ownership,
    swept: u32,
    /// A listener with no socket to ask is done when this rings.
    quiet: (Alarm, Option<Instant>),
    intake: Link,
    _admitting: Link,
    /// `Drop` cannot ask for `L: Accept`, because `Listener` does not.
    report_leftovers: fn(&mut Self),
}

pub(crate) type Accepted<L> = io::Result<(<L as Accept>::Io, <L as Accept>::Addr)>;

impl<L: Accept> Queue<L> {
    pub(crate) fn new(state: &crate::sync::Arc<State>, socket: L, ownership: Ownership) -> Self {
        let (intake, _admitting) =
            (Link::new(state, LinkKind::Intake), Link::new(state, LinkKind::Admitting));
        Self {
            socket,
            ownership,
            swept: 0,
            quiet: Default::default(),
            intake,
            _admitting,
            report_leftovers: Self::report_leftovers,
        }
    }

    /// Settles, once and for all, whether the queue is this listener's to empty.
    fn claim(&mut self) -> bool {
        let is_ours = match std::mem::replace(&mut self.ownership, Ownership::Inherited) {
            _ if self.intake.state().status().has(Status::REPLACED) => false,
            Ownership::Bound => {
                // Otherwise a client could connect between the end of the sweep and the close.
                self.socket.socket().inspect(|socket| kernel::ignore_new_connections(socket));
                true
            }
            Ownership::Sole => true,
            Ownership::Shared(socket) => Arc::into_inner(socket).is_some(),
            Ownership::Inherited => false,
        };
        if is_ours {
            self.ownership = Ownership::Sole;
        }
        is_ours
    }

    fn has_waiting(&self) -> bool {
        self.socket.socket().is_some_and(|socket| kernel::is_ready(&socket, PollFlags::IN))
    }

    /// The next connection in the queue, or `None` when it is time to close.
    pub(crate) fn poll_sweep(&mut self, cx: &mut Context<'_>) -> Poll<Option<Accepted<L>>> {
        if !self.claim() || self.swept == MAX_SWEEP {
            return Poll::Ready(None);
        }
        let accepted = match self.socket.accept_now() {
            // Out of descriptors, `accept` fails even if the queue is empty.
            Some(Err(_)) if !self.has_waiting() => {
                self.ownership = Ownership::Inherited;
                return Poll::Ready(None);
            }
            Some(accepted) => accepted,
            None => match self.socket.poll_next(cx) {
                Poll::Ready(accepted) => accepted,
                Poll::Pending => return self.poll_quiet(cx).map(|()| None),
            },
        };
        self.swept += u32::from(accepted.is_ok());
        Poll::Ready(Some(accepted))
    }

    fn poll_quiet(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let (alarm, since) = &mut self.quiet;
        let wait = self.intake.state().schedule().idle_wait();
        if alarm.has_passed(*since.get_or_insert_with(Instant::now) + wait) {
            return Poll::Ready(());
        }
        alarm.set(cx);
        Poll::Pending
    }

    /// Closing the socket resets the connections that are still in its queue.
    fn report_leftovers(&mut self) {
        if self.intake.state().status().is_stopping() && self.claim() && self.has_waiting() {
            self.intake
                .state()
                .record_cut(Some((WorkKind::Connection, "left in the accept queue".into())));
        }
    }
}

impl<L> Drop for Queue<L> {
    fn drop(&mut self) {
        (self.report_leftovers)(self);
    }
}

pub(crate) fn already_closed() -> io::Error {
    io::Error::new(io::ErrorKind::NotConnected, "the listener has closed")
}
