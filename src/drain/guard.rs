use std::error::Error;
use std::fmt;
use std::task::Context;

use super::counter::{Lane, Shard};
use super::ledger::{Event, Name};
use super::links::LinkKind;
use super::state::State;
use super::status::{Phase, Status};
use super::waiters::Key;
use crate::sync::Arc;

/// One piece of work in flight. The drain is not drained while a guard exists.
///
/// Dropping a guard is the only way to release it, so a cancelled future or a panic leaks nothing.
/// A panic that drops one during a stop makes that stop unclean.
/// A clone counts as one more piece of work, and cloning never fails.
///
/// ```
/// # use tower_drain::{Drain, Phase};
/// let drain = Drain::new();
/// let guard = drain.admit()?;
/// drain.start();
/// assert_eq!(drain.phase(), Phase::Draining);
/// drop(guard);
/// assert_eq!(drain.phase(), Phase::Drained);
/// # Ok::<(), tower_drain::Draining>(())
/// ```
#[must_use = "the work stops counting as soon as its guard is dropped"]
pub struct Guard {
    shard: Arc<Shard<State>>,
    waiter: Key,
    name: Key,
}

/// The ways to get a guard.
impl Guard {
    #[inline]
    fn new(shard: Arc<Shard<State>>) -> Self {
        Self { shard, waiter: Key::default(), name: Key::default() }
    }

    /// Counts new work. The phase only decides whether to try. The upgrade is what counts: if it
    /// succeeds the drain is not drained, however stale the phase was.
    #[inline]
    pub(super) fn admit(lane: &Lane<State>) -> Result<Self, Draining> {
        let shard = if lane.owner.status().follows_traffic() { None } else { lane.shard.upgrade() };
        shard.or_else(|| Self::admit_and_record(lane, true)).map(Self::new).ok_or(Draining)
    }

    /// Counts new work that did not come through the load balancer, and so is no traffic.
    pub(super) fn admit_aside(lane: &Lane<State>) -> Result<Self, Draining> {
        Self::admit_and_record(lane, false).map(Self::new).ok_or(Draining)
    }

    /// Counts work that follows from other work.
    #[inline]
    pub(super) fn track(lane: &Lane<State>) -> Result<Self, Draining> {
        let shard = if lane.owner.status().is_in_service() { lane.shard.upgrade() } else { None };
        shard.or_else(|| Self::track_and_record(lane)).map(Self::new).ok_or(Draining)
    }

    #[cold]
    fn admit_and_record(lane: &Lane<State>, is_traffic: bool) -> Option<Arc<Shard<State>>> {
        let is_open = !lane.owner.status().reached(Phase::Draining);
        let shard = if is_open { lane.shard.upgrade() } else { None };
        if shard.is_none() {
            lane.owner.record(Event::Refused);
        } else if is_traffic {
            lane.owner.record_arrival();
        }
        shard
    }

    #[cold]
    fn track_and_record(lane: &Lane<State>) -> Option<Arc<Shard<State>>> {
        let shard = lane.shard.upgrade().or_else(|| lane.owner.counter()?.late_shard());
        lane.owner.record(if shard.is_some() { Event::Acquired } else { Event::Refused });
        shard
    }

    /// Counts a refused request that a fallback serves. It holds up the exit, but not `drained()`.
    pub(super) fn route(mut state: &Arc<State>) -> Self {
        // A child's fallback goes on serving after the child's cut, so it answers to an ancestor.
        while state.status().is_cut()
            && let Some(parent) = &state.parent
        {
            state = parent;
        }
        state.link(LinkKind::Routed);
        Self::new(Shard::detached(state.clone()))
    }
}

/// Counts work that is under way already: in the drain if it is not too late, else in the exit.
pub(crate) fn adopt(state: &Arc<State>) -> Guard {
    let shard = state.counter().and_then(|counter| counter.late_shard());
    state.record(Event::Acquired);
    shard.map_or_else(|| Guard::route(state), Guard::new)
}

impl Guard {
    #[inline]
    pub(crate) fn state(&self) -> &Arc<State> {
        &self.shard.owner
    }

    #[inline]
    pub(crate) fn status(&self) -> Status {
        self.state().status()
    }

    #[inline]
    pub(crate) fn is_cut(&self) -> bool {
        self.status().is_cut()
    }

    /// Gives the work a name in progress lines and reports, unless it has one.
    pub(crate) fn name_with(&mut self, name: impl FnOnce() -> Name) {
        if !self.name.is_set() {
            self.name = self.state().ledger.enter_name(name());
        }
    }

    pub(crate) fn named(mut self, name: Name) -> Self {
        self.name_with(|| name);
        self
    }

    /// Has the task woken by the cut.
    pub(crate) fn listen(&mut self, cx: &Context<'_>) {
        self.shard.owner.waiters.register(&mut self.waiter, cx.waker());
        if self.is_cut() {
            cx.waker().wake_by_ref();
        }
    }

    /// As `listen`, but it does nothing until something has shown that the drain may be cut.
    #[inline]
    pub(crate) fn listen_as_request(&mut self, cx: &Context<'_>) {
        if self.status().may_be_cut() {
            self.listen(cx);
        }
    }

    /// Records now what became of the work, whenever the guard is dropped.
    pub(crate) fn mark(&mut self, outcome: Event) {
        self.record_as(|state, _| state.record(outcome));
    }

    /// Records the work as lost now, even if the cut has not come.
    pub(crate) fn mark_lost(&mut self) {
        self.record_as(State::record_cut);
    }

    /// Records that the work failed, which makes a stop that is under way unclean.
    pub(crate) fn mark_failed(&mut self, why: &str) {
        self.record_as(|state, name| state.record_failed_work(name, why));
    }

    /// Releases a guard that was only there to name a wait.
    pub(crate) fn withdraw(mut self) {
        self.mark_withdrawn();
    }

    /// Leaves the work out of the ledger, whenever the guard is dropped.
    pub(crate) fn mark_withdrawn(&mut self) {
        self.record_as(|_, _| ());
    }

    #[inline(never)]
    fn record_end(&mut self) {
        if !self.name.is_set() && !self.status().is_stopping() {
            self.shard.owner.waiters.deregister(&mut self.waiter);
            return;
        }
        let is_routed = self.shard.is_detached();
        self.record_as(|state, name| {
            if state.status().is_cut() {
                state.record_cut(name);
            } else if std::thread::panicking() {
                state.record_failed_work(name, "panicked");
            } else if !is_routed {
                state.record(Event::Finished);
            }
        });
    }

    fn record_as(&mut self, record: impl FnOnce(&State, Option<Name>)) {
        let state = &self.shard.owner;
        state.waiters.deregister(&mut self.waiter);
        if self.name != Key::RETIRED {
            record(state, state.ledger.remove_name(&mut self.name));
            self.name = Key::RETIRED;
        }
    }
}

impl Clone for Guard {
    #[inline]
    fn clone(&self) -> Self {
        Self::new(self.shard.clone())
    }
}

impl Drop for Guard {
    #[inline]
    fn drop(&mut self) {
        if self.status().is_stopping() || self.waiter.is_set() || self.name.is_set() {
            self.record_end();
        }
    }
}

opaque_debug!(Guard);

/// Counts as one of its kind, in its drain and every ancestor, until it is dropped.
pub(crate) struct Link {
    state: Arc<State>,
    kind: LinkKind,
}

impl Link {
    pub(crate) fn new(state: &Arc<State>, kind: LinkKind) -> Self {
        state.link(kind);
        Self { state: state.clone(), kind }
    }

    #[inline]
    pub(crate) fn state(&self) -> &Arc<State> {
        &self.state
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.state.unlink(self.kind);
    }
}

/// Work was refused because the drain is stopping. It never began, so it is safe to retry elsewhere.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Draining;

impl Draining {
    /// Makes the error, for a mock or a gate of your own.
    pub const fn new() -> Self {
        Self
    }
}

impl fmt::Display for Draining {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("refused: the service is draining")
    }
}

impl Error for Draining {}

/// Work was dropped at the deadline. It had begun, so some of its effects may have happened.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cut;

impl Cut {
    /// Makes the error, for a mock.
    pub const fn new() -> Self {
        Self
    }
}

impl fmt::Display for Cut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("cut: the work was still running at the shutdown deadline")
    }
}

impl Error for Cut {}
