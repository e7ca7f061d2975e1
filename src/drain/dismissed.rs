//! Streams are closed a few at a time, so their clients do not all reconnect at once.

use std::cmp::Reverse;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::guard::Link;
use super::handle::Drain;
use super::links::LinkKind;
use super::state::State;
use super::status::{Instant, Move, Phase, Status};
use super::wait::{Until, Wait};
use crate::sync::Arc;

/// Resolves when a long-lived exchange should end. Returned by [`Drain::dismissed`].
///
/// # Cancel safety
///
/// Dropping it loses nothing: a new one gets a moment in the same window.
#[must_use = "futures do nothing unless awaited"]
pub struct Dismissed {
    link: Link,
    step: Step,
    /// A stream on a connection with an age limit leaves by then.
    expiry: Timer,
}

enum Step {
    /// Streams are not leaving yet.
    Serving(Wait),
    /// A stock server has yet to be told to shut down. Until it is, it sends no GOAWAY, and a client
    /// would open its next stream on the same connection.
    Untold {
        told: Wait,
        notice: Wait,
    },
    /// It has its moment, and leaves sooner only if there is no time left to spread streams out.
    Booked {
        moment: Instant,
        timer: Timer,
        notice: Wait,
    },
    /// It has no mark, so it stays for as long as it can.
    Unmarked(Wait),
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
        Self {
            link: Link::new(state, LinkKind::Stream),
            step: Step::Serving(Wait::new(state, leaving)),
            expiry: Timer::default(),
        }
    }

    pub(crate) fn at_last_call(state: &Arc<State>) -> Self {
        let step = Step::Unmarked(Wait::new(state, Until::Status(Status::has_last_call)));
        Self { link: Link::new(state, LinkKind::Stream), step, expiry: Timer::default() }
    }

    pub(crate) fn leave_by(&mut self, moment: Option<Instant>) {
        if let Some(moment) = moment {
            self.expiry = Timer::at(moment);
        }
    }
}

impl Future for Dismissed {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Self { link, step, expiry } = self.get_mut();
        let state = link.state();
        if expiry.poll(cx).is_ready() {
            return Poll::Ready(());
        }
        let notice = || Wait::new(state, Until::Phase(Phase::Cancelling));
        let book = || {
            let moment = state.book_departure().filter(|&moment| moment > Instant::now());
            match moment.map(|moment| (moment, Timer::at(moment))) {
                Some((moment, timer)) if timer.is_running() => {
                    Step::Booked { moment, timer, notice: notice() }
                }
                _ => Step::Due,
            }
        };
        loop {
            *step = match step {
                Step::Serving(leaving) => {
                    ready!(Pin::new(leaving).poll(cx));
                    if state.status().reached(Phase::Closing) {
                        let told = Wait::new(state, Until::Gone(&[LinkKind::Untold]));
                        Step::Untold { told, notice: notice() }
                    } else {
                        book()
                    }
                }
                Step::Untold { told, notice } => {
                    if Pin::new(told).poll(cx).is_pending() {
                        ready!(Pin::new(notice).poll(cx));
                    }
                    book()
                }
                Step::Booked { timer, notice, .. } => {
                    if timer.poll(cx).is_pending() {
                        ready!(Pin::new(notice).poll(cx));
                    }
                    Step::Due
                }
                Step::Unmarked(last_call) => {
                    ready!(Pin::new(last_call).poll(cx));
                    Step::Due
                }
                Step::Due => return Poll::Ready(()),
            };
        }
    }
}

impl Drop for Dismissed {
    fn drop(&mut self) {
        let state = self.link.state();
        if let Step::Booked { moment, .. } = self.step
            && state.status().is_paused()
            && !state.status().reached(Phase::Closing)
        {
            state.departures.unused.lock().push(Reverse(moment));
        }
    }
}

opaque_debug!(Dismissed);

/// Streams leave about this far apart, which is a second for three hundred.
const SPACING: Duration = Duration::from_millis(3);
/// The longest window when there is no deadline.
const MAX_WINDOW: Duration = Duration::from_secs(30);

/// In maintenance, this pause keeps a client that comes straight back from spinning.
const MAINTENANCE_PAUSE: Duration = Duration::from_millis(600);

impl State {
    /// When the calling stream should leave, or `None` for at once.
    fn book_departure(&self) -> Option<Instant> {
        let owner = self.closing_root();
        let (opens, length) = match owner {
            Some(owner) if !owner.has_timers() => return None,
            Some(owner) => *owner
                .departures
                .window
                .lock()
                .get_or_insert_with(|| (Instant::now(), owner.window())),
            // Maintenance can come many times, so it keeps no window.
            None => {
                if let Some(Reverse(moment)) = self.departures.unused.lock().pop() {
                    return Some(moment);
                }
                (Instant::now() + MAINTENANCE_PAUSE, self.window())
            }
        };
        Some(opens + scatter(length, owner.unwrap_or(self).departures.booked.fetch_add(1, Relaxed)))
    }

    /// When the last stream will have been told to leave, for a wait that began at `since`.
    pub(crate) fn all_dismissed_at(&self, since: Instant) -> Instant {
        let Some(root) = self.closing_root() else {
            return since + MAINTENANCE_PAUSE + self.window();
        };
        let booked = *root.departures.window.lock();
        booked.map_or_else(|| since + root.window(), |(opens, length)| since.max(opens + length))
    }

    fn window(&self) -> Duration {
        let streams = u32::try_from(self.linked(LinkKind::Stream)).unwrap_or(u32::MAX);
        (SPACING * streams).min(self.time_left().map_or(MAX_WINDOW, |left| left / 2))
    }

    /// The children of a stopping parent share its window.
    fn closing_root(&self) -> Option<&Self> {
        self.lineage().take_while(|state| state.status().reached(Phase::Closing)).last()
    }

    /// Only a connection or a `Shutdown` shows that the runtime has timers. The layers alone use none.
    fn has_timers(&self) -> bool {
        let root = self.lineage().last().unwrap_or(self);
        root.linked(LinkKind::Connection) > 0
            || root.status().has_made(Move::Supervise)
            || self.schedule().closing.is_some()
    }
}

/// A tokio timer where there can be one. Any other never rings.
#[derive(Default)]
pub(crate) struct Timer(Option<Pin<Box<dyn Future<Output = ()> + Send + Sync>>>);

impl Timer {
    fn at(moment: Instant) -> Self {
        #[cfg(feature = "rt")]
        if tokio::runtime::Handle::try_current().is_ok() {
            return Self(Some(Box::pin(tokio::time::sleep_until(moment))));
        }
        let _ = moment;
        Self(None)
    }

    pub(crate) fn after(state: &State, time: Duration) -> Self {
        if state.has_timers() { Self::at(Instant::now() + time) } else { Self(None) }
    }

    pub(crate) fn is_running(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.0.as_mut().map_or(Poll::Pending, |timer| timer.as_mut().poll(cx))
    }
}

/// The place of the `nth` of any number of events in `window`. Multiples of the golden ratio fill
/// an interval evenly, however many there turn out to be.
pub(crate) fn scatter(window: Duration, nth: u32) -> Duration {
    window.mul_f64(f64::from(nth.wrapping_mul(0x9E37_79B9)) / f64::from(u32::MAX))
}
