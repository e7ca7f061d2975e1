use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use super::links::LinkKind;
use super::state::State;
use super::status::{Move, Phase, Status};
use super::waiters::{Key, Waiters};
use crate::sync::Arc;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Until {
    Phase(Phase),
    /// Closing has begun, and no link of these kinds is left.
    Gone(&'static [LinkKind]),
    /// Readiness is this.
    Ready(bool),
    /// A request has answered the call for a sample.
    Sampled,
    /// The status passes this test.
    Status(fn(Status) -> bool),
}

/// Resolves when a drain gets to some point in its stop. Returned by
/// [`Drain::reached`](crate::Drain::reached) and [`Drain::drained`](crate::Drain::drained).
///
/// It does not hold the drain up.
///
/// # Cancel safety
///
/// Dropping it loses nothing: a new one resolves at once if the moment has passed.
#[must_use = "futures do nothing unless awaited"]
pub struct Wait {
    state: Arc<State>,
    until: Until,
    key: Key,
}

impl Wait {
    pub(crate) fn new(state: &Arc<State>, until: Until) -> Self {
        Self { state: state.clone(), until, key: Key::default() }
    }

    fn is_over(&self) -> bool {
        let status = self.state.status();
        match self.until {
            Until::Phase(phase) => status.reached(phase),
            Until::Gone(kinds) => {
                status.reached(Phase::Closing)
                    && kinds.iter().all(|&kind| self.state.linked(kind) == 0)
            }
            Until::Ready(ready) => self.state.readiness().is_ok() == ready,
            Until::Sampled => !status.has_made(Move::Sample),
            Until::Status(test) => test(status),
        }
    }
}

impl Until {
    pub(crate) const CUT: Self = Self::Status(Status::is_cut);
    /// Maintenance is over, or has not begun.
    pub(crate) const RESUMED: Self = Self::Status(|status| !status.is_paused());

    fn list(self, state: &State) -> &Waiters {
        match self {
            Self::Phase(_) | Self::Status(_) => &state.waiters,
            Self::Gone(_) | Self::Ready(_) | Self::Sampled => &state.observers,
        }
    }
}

impl Future for Wait {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        if !this.is_over() {
            this.until.list(&this.state).register(&mut this.key, cx.waker());
            if !this.is_over() {
                return Poll::Pending;
            }
        }
        Poll::Ready(())
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.until.list(&self.state).deregister(&mut self.key);
    }
}

opaque_debug!(Wait, until);

/// Has a task woken whenever the status of a drain changes. It is for code that is polled all the
/// time, so it takes a lock only when the task changes.
pub(crate) struct Watcher {
    state: Arc<State>,
    waker: Option<Waker>,
    key: Key,
}

impl Watcher {
    pub(crate) fn new(state: &Arc<State>) -> Self {
        Self { state: state.clone(), waker: None, key: Key::default() }
    }

    #[inline]
    pub(crate) fn is_watching(&self, cx: &Context<'_>) -> bool {
        self.waker.as_ref().is_some_and(|known| known.will_wake(cx.waker()))
    }

    #[inline]
    pub(crate) fn status(&mut self, cx: &Context<'_>) -> Status {
        if !self.is_watching(cx) {
            self.register(cx.waker());
        }
        self.state.status()
    }

    #[cold]
    fn register(&mut self, waker: &Waker) {
        self.waker = Some(waker.clone());
        self.state.waiters.register(&mut self.key, waker);
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.state.waiters.deregister(&mut self.key);
    }
}
