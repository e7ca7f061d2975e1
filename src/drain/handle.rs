use std::fmt;
use std::task::{Context, Poll};
use std::time::Duration;

use super::counter::{Counter, Lane, Lanes, local};
use super::guard::{Draining, Guard};
use super::links::LinkKind;
use super::state::State;
use super::status::{Move, Phase, Status};
use super::wait::{Until, Wait};
use super::waiters::Key;
use crate::sync::{Arc, lane_count};

/// Children can be many, so they trade a little contention on large machines for memory.
const MAX_CHILD_LANES: usize = 8;

/// Counts work in flight, and tells everyone how far the stop has come.
///
/// Clones refer to the same drain. A handle never holds the drain up: only a [`Guard`] does.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower_drain::Draining> {
/// let drain = tower_drain::Drain::new();
/// let guard = drain.admit()?;
/// tokio::spawn(async move {
///     // ...the work...
///     drop(guard);
/// });
///
/// drain.start();
/// assert!(drain.admit().is_err());
/// drain.drained().await;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Drain(Arc<Handle>);

struct Handle {
    state: Arc<State>,
    lanes: Lanes<State>,
}

impl Drain {
    /// A drain that is [serving](Phase::Serving), with nothing in flight.
    pub fn new() -> Self {
        Self::create(None, lane_count())
    }

    /// A drain that can stop alone, for a tenant, a pipeline or one generation of a configuration.
    ///
    /// Its work counts in this drain too, and it follows this drain through every phase. A child
    /// that is dropped with no work in flight leaves nothing behind.
    ///
    /// ```
    /// # use tower_drain::{Drain, Phase};
    /// let process = Drain::new();
    /// let tenant = process.child();
    /// let _request = tenant.admit()?;
    /// assert_eq!(process.in_flight(), 1);
    ///
    /// tenant.start();
    /// assert_eq!(process.phase(), Phase::Serving);
    /// # Ok::<(), tower_drain::Draining>(())
    /// ```
    pub fn child(&self) -> Self {
        Self::create(Some(self.state()), lane_count().min(MAX_CHILD_LANES))
    }

    fn create(parent: Option<&Arc<State>>, lanes: usize) -> Self {
        let (state, lanes) = State::create(parent, lanes);
        Self(Arc::new(Handle { state, lanes }))
    }

    /// A handle that counts in one lane, which is all that a service is sure to have.
    pub(super) fn on_lane(lane: &Arc<Lane<State>>) -> Self {
        Self(Arc::new(Handle { state: lane.owner.clone(), lanes: Box::new([lane.clone()]) }))
    }

    /// Counts *new* work, as a rejecting layer does.
    ///
    /// # Errors
    ///
    /// From [`Phase::Draining`] on.
    #[inline]
    pub fn admit(&self) -> Result<Guard, Draining> {
        Guard::admit(local::<Arc<_>>(self.lanes()))
    }

    /// Counts work that follows from work already admitted, which is allowed while draining.
    ///
    /// # Errors
    ///
    /// Once [`Phase::Drained`], which cannot happen while the caller's own work is counted.
    #[inline]
    pub fn guard(&self) -> Result<Guard, Draining> {
        Guard::track(local::<Arc<_>>(self.lanes()))
    }

    /// The number of guards alive, in this drain and its descendants.
    ///
    /// While guards come and go this is an estimate. To wait for zero, use [`drained`](Self::drained).
    pub fn in_flight(&self) -> usize {
        self.state().in_flight()
    }

    /// The current phase. One atomic load, so a loop can afford to ask on every turn.
    #[inline]
    pub fn phase(&self) -> Phase {
        self.state().status().phase()
    }

    /// Starts draining: new work is refused from now on. Short for `advance(Phase::Draining)`.
    pub fn start(&self) {
        self.advance(Phase::Draining);
    }

    /// Moves this drain and its descendants to `phase`, unless they are past it.
    ///
    /// Only the end of the work brings [`Phase::Drained`]; asking for it starts draining.
    pub fn advance(&self, phase: Phase) {
        self.state().raise(Status::of(phase));
    }

    /// Gives up on the work in flight.
    ///
    /// Tracked futures, jobs and wrapped connections are woken and dropped, and requests with them.
    /// A bare [`Guard`] or a blocked thread cannot be dropped from outside. On a drain that has
    /// neither a `Shutdown` nor a parent, a call through a layer may notice only when it is next
    /// polled. So put a timeout on the [`drained`](Self::drained) that follows.
    pub fn cut(&self) {
        self.state().make(Move::Cut);
    }

    /// Resolves once the drain is in `phase` or past it. A phase that was skipped counts, so even
    /// `Cancelling` is reached at the end of a clean drain.
    pub fn reached(&self, phase: Phase) -> Wait {
        self.until(Until::Phase(phase))
    }

    /// Resolves once draining has started and no work is left. Resources can close after that.
    pub fn drained(&self) -> Wait {
        self.reached(Phase::Drained)
    }

    /// Resolves once [`Phase::Closing`] has begun and no wrapped listener, wrapped connection or
    /// routed request is left. The process can exit after that.
    pub fn disconnected(&self) -> Wait {
        self.until(Until::Gone(&[LinkKind::Intake, LinkKind::Connection, LinkKind::Routed]))
    }

    /// The time until work in flight is cut.
    ///
    /// It is `None` unless a `Shutdown` with a bounded budget is stopping this drain or an ancestor.
    pub fn time_left(&self) -> Option<Duration> {
        self.state().time_left()
    }

    /// Returns a token that is cancelled when this drain has [reached](Self::reached) `phase`.
    ///
    /// Use [`Phase::LameDuck`] for loops that should take no new work, and [`Phase::Cancelling`]
    /// for work that should go on until the deadline is near. Cancelling the token yourself
    /// affects neither the drain nor the tokens of other calls.
    ///
    /// ```
    /// let drain = tower_drain::Drain::new();
    /// let token = drain.cancellation_token(tower_drain::Phase::LameDuck);
    /// drain.start();
    /// assert!(token.is_cancelled());
    /// ```
    #[cfg(feature = "tokio-util")]
    pub fn cancellation_token(&self, phase: Phase) -> tokio_util::sync::CancellationToken {
        let token = self.state().tokens.child(phase);
        // The phase may have come before its token was in the map.
        if self.state().status().reached(phase) {
            token.cancel();
        }
        token
    }

    /// Resolves at the next request. No other request does anything for that.
    pub(crate) fn next_arrival(&self) -> Wait {
        self.state().make(Move::Sample);
        self.until(Until::Sampled)
    }

    pub(crate) fn until(&self, until: Until) -> Wait {
        Wait::new(self.state(), until)
    }

    #[inline]
    pub(crate) fn state(&self) -> &Arc<State> {
        &self.0.state
    }

    #[inline]
    pub(super) fn lanes(&self) -> &[Arc<Lane<State>>] {
        &self.0.lanes
    }
}

impl Default for Drain {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Drain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Drain")
            .field("phase", &self.phase())
            .field("in_flight", &self.in_flight())
            .finish()
    }
}

/// A service's handle on a drain. A server clones its service for each request, so a clone moves
/// to the lane of the thread that makes it, and touches no shared reference count.
pub(crate) struct Gate {
    lane: Arc<Lane<State>>,
    parked: Key,
}

impl Gate {
    pub(crate) fn new(drain: &Drain) -> Self {
        Self { lane: local(drain.lanes()).clone(), parked: Key::default() }
    }

    #[inline]
    pub(crate) fn state(&self) -> &Arc<State> {
        &self.lane.owner
    }

    #[inline]
    pub(crate) fn admit(&self) -> Result<Guard, Draining> {
        Guard::admit(&self.lane)
    }

    #[cold]
    pub(crate) fn admit_aside(&self) -> Result<Guard, Draining> {
        Guard::admit_aside(&self.lane)
    }

    #[inline]
    pub(crate) fn track(&self) -> Result<Guard, Draining> {
        Guard::track(&self.lane)
    }

    /// A handle on the drain.
    pub(crate) fn drain(&self) -> Drain {
        Drain::on_lane(&self.lane)
    }

    /// A guard for a refused request that a fallback serves.
    pub(crate) fn route(&self) -> Guard {
        Guard::route(self.state())
    }

    /// Delegates to `inner` until the drain reaches `closes_at`, and is ready at once from then on.
    #[inline]
    pub(crate) fn poll_ready<E>(
        &mut self,
        cx: &mut Context<'_>,
        closes_at: Phase,
        inner: impl FnOnce(&mut Context<'_>) -> Poll<Result<(), E>>,
    ) -> Poll<Result<(), E>> {
        if self.state().status().reached(closes_at) {
            return Poll::Ready(Ok(()));
        }
        match inner(cx) {
            Poll::Pending => self.park(cx, closes_at).map(Ok),
            ready => ready,
        }
    }

    fn local_lane(&self) -> Arc<Lane<State>> {
        // The other lanes are gone only if every `Drain` handle is.
        self.state().counter().and_then(Counter::local_lane).unwrap_or_else(|| self.lane.clone())
    }

    #[cold]
    fn park(&mut self, cx: &Context<'_>, closes_at: Phase) -> Poll<()> {
        self.lane.owner.waiters.register(&mut self.parked, cx.waker());
        if self.state().status().reached(closes_at) { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Clone for Gate {
    #[inline]
    fn clone(&self) -> Self {
        let lane = if self.lane.is_local() { self.lane.clone() } else { self.local_lane() };
        Self { lane, parked: Key::default() }
    }
}

impl Drop for Gate {
    #[inline]
    fn drop(&mut self) {
        self.lane.owner.waiters.deregister(&mut self.parked);
    }
}

impl fmt::Debug for Gate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gate")
            .field("phase", &self.state().status().phase())
            .field("lane", &self.lane.index)
            .finish()
    }
}
