use std::pin::Pin;
use std::task::Context;

use tokio::time::{Instant, Sleep, sleep};

use crate::Phase;
use crate::drain::{Hold, LinkKind, Name, State, Status, WorkKind};
use crate::socket::timeouts::EXEMPT_WAIT;

pub(crate) const UNCOUNTED: Name =
    (WorkKind::Request, std::borrow::Cow::Borrowed("not counted by a DrainLayer"));

/// Keeps the hooks from running under a connection's request, whether or not a layer counts it.
///
/// The connection cannot tell such a request from an exempt one. So when no counted work is left it
/// has the layers drop their exempt requests, and whatever still runs after that was never seen.
#[derive(Default)]
pub(crate) struct Uncounted {
    hold: Option<Hold>,
    check: Option<Pin<Box<Sleep>>>,
}

impl Uncounted {
    #[inline]
    pub(crate) fn hold(&mut self, state: &State) {
        if self.hold.is_none() {
            self.hold = state.hold();
        }
    }

    pub(crate) fn release(&mut self) {
        *self = Self::default();
    }

    /// Call this during a stop, while a request is running.
    pub(crate) fn watch(&mut self, state: &State, cx: &mut Context<'_>) {
        if !state.status().reached(Phase::Draining) {
            return;
        }
        let check = self.check.get_or_insert_with(|| Box::pin(sleep(EXEMPT_WAIT)));
        while check.as_mut().poll(cx).is_ready() {
            check.as_mut().reset(Instant::now() + EXEMPT_WAIT);
            if !state.is_idle() {
                continue;
            }
            if state.linked(LinkKind::Exempt) > 0 {
                state.raise(Status::EVICTING);
            } else if self.hold.is_some()
                && state.linked(LinkKind::Routed) == 0
                && state.flag(Status::WARNED)
            {
                crate::log::warn(
                    "the stop is waiting for an upload that outlives its response, or for a request \
                     that no DrainLayer counts; put the layer around the whole router, after \
                     every route and merge, or use Shutdown::serve",
                );
            }
        }
    }
}
