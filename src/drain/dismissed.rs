//! Streams are closed a few at a time, so their clients do not all reconnect at once.

use std::fmt;
use std::pin::Pin;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::handle::Drain;
use super::links::{Link, LinkKind};
use super::state::State;
use super::status::{Instant, Phase, Schedule};
use super::wait::{Until, Wait};
use crate::sync::Arc;

/// Resolves when a long-lived exchange should end. Returned by [`Drain::dismissed`].
///
/// # Cancel safety
///
/// Dropping it loses nothing: a new one gets another moment in the same window.
#[must_use = "futures do nothing unless awaited"]
pub struct Dismissed {
    link: Link,
    wait: Wait,
    step: Step,
}

enum Step {
    /// `wait` resolves when streams begin to leave.
    Serving,
    /// `wait` resolves when there is no time left to spread them out.
    #[cfg(feature = "rt")]
    Booked(Pin<Box<tokio::time::Sleep>>),
    Due,
}

impl Drain {
    /// Resolves when a long poll, a WebSocket or another long-lived exchange should end, so that its
    /// client reconnects elsewhere.
    ///
    /// That happens from [`Phase::Closing`] on, and in maintenance. Under a `Shutdown` or with open
    /// connections, the exchanges are dismissed about 3 ms apart, over at most half of the time
    /// left, so that their clients do not all reconnect at once.
    ///
    /// ```
    /// # async fn next_message() -> String { String::new() }
    /// async fn long_poll(drain: tower_drain::Drain) -> Option<String> {
    ///     tokio::select! {
    ///         message = next_message() => Some(message),
    ///         () = drain.dismissed() => None,
    ///     }
    /// }
    /// ```
    pub fn dismissed(&self) -> Dismissed {
        Dismissed::new(self.state())
    }
}

impl Dismissed {
    pub(crate) fn new(state: &Arc<State>) -> Self {
        let leaving = Until::Status(|status| status.reached(Phase::Closing) || status.is_paused());
        let (link, wait) = (Link::new(state, LinkKind::Stream), Wait::new(state, leaving));
        Self { link, wait, step: Step::Serving }
    }

    #[cfg(feature = "rt")]
    fn book(&mut self) -> Step {
        let state = self.link.state();
        let moment =
            state.book_departure().filter(|_| tokio::runtime::Handle::try_current().is_ok());
        self.wait = Wait::new(state, Until::Phase(Phase::Cancelling));
        moment.map_or(Step::Due, |moment| Step::Booked(Box::pin(tokio::time::sleep_until(moment))))
    }

    #[cfg(not(feature = "rt"))]
    fn book(&mut self) -> Step {
        Step::Due
    }
}

impl Future for Dismissed {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        if let Step::Serving = this.step {
            ready!(Pin::new(&mut this.wait).poll(cx));
            this.step = this.book();
        }
        #[cfg(feature = "rt")]
        if let Step::Booked(timer) = &mut this.step
            && timer.as_mut().poll(cx).is_pending()
        {
            return Pin::new(&mut this.wait).poll(cx);
        }
        Poll::Ready(())
    }
}

impl fmt::Debug for Dismissed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dismissed").finish_non_exhaustive()
    }
}

/// Streams leave about this far apart, which is a second for three hundred.
const SPACING: Duration = Duration::from_millis(3);
/// The longest window when there is no deadline.
const MAX_WINDOW: Duration = Duration::from_secs(30);

/// The time in which a drain's streams leave.
#[derive(Clone, Copy)]
pub(super) struct Window {
    opens: Instant,
    length: Duration,
    taken: u32,
}

impl Window {
    pub(super) fn new(schedule: Schedule, streams: usize, has_connections: bool) -> Self {
        // Connections are told to close after the idle wait at the latest. A client that has not
        // heard that yet would open its next stream on the same connection.
        let lead = if has_connections { schedule.idle_wait() * 6 / 5 } else { Duration::ZERO };
        let room = schedule.time_left().map_or(MAX_WINDOW, |left| left.saturating_sub(lead) / 2);
        let length = (SPACING * u32::try_from(streams).unwrap_or(u32::MAX)).min(room);
        Self { opens: Instant::now() + lead, length, taken: 0 }
    }

    /// Gives one more stream its moment.
    pub(super) fn book(&mut self) -> Instant {
        self.taken = self.taken.wrapping_add(1);
        self.opens + scatter(self.length, self.taken)
    }

    /// As `book`, for streams that each make a window of their own.
    pub(super) fn book_any(&self) -> Instant {
        static TAKEN: AtomicU32 = AtomicU32::new(0);
        self.opens + scatter(self.length, TAKEN.fetch_add(1, Relaxed))
    }

    pub(super) fn end(&self) -> Instant {
        self.opens + self.length
    }
}

/// The place of the `nth` of any number of events in `window`. Multiples of the golden ratio fill
/// an interval evenly, however many there turn out to be.
pub(crate) fn scatter(window: Duration, nth: u32) -> Duration {
    window.mul_f64(f64::from(nth.wrapping_mul(0x9E37_79B9)) / f64::from(u32::MAX))
}
