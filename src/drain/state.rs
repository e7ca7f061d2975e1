//! What the handles, guards and futures of one drain share.
//!
//! Each part keeps its own data. This file adds only what passes between a drain and its relatives.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use super::counter::{Counter, Lanes, Owner, Root};
use super::ledger::{Event, Ledger, Name, Tally, UNNAMED};
use super::links::{LinkKind, Links};
use super::reasons::{NotReady, Reason, Reasons};
use super::status::{AtomicStatus, Instant, Move, Phase, Schedule, Status};
use super::text::{MAX_NAME, printable};
use super::waiters::{Key, Waiters};
use crate::sync::{Arc, Mutex, Weak};

/// Keeps a drain from becoming drained, without being counted as work.
pub(crate) type Hold = Arc<Root<State>>;

pub(crate) struct State {
    status: AtomicStatus,
    /// This is set before the state is shared.
    counter: OnceLock<Counter<Self>>,
    pub(super) parent: Option<Arc<Self>>,
    /// A map by address, because a map gives its memory back as children go.
    children: Mutex<BTreeMap<usize, Weak<Self>>>,
    /// Woken when the status changes. Connections and work wait here.
    pub(super) waiters: Waiters,
    /// Also woken when readiness changes, or a count of links falls to zero.
    pub(super) observers: Waiters,
    #[cfg(feature = "tokio-util")]
    pub(super) tokens: super::token::Tokens,
    pub(super) ledger: Ledger,
    links: Links,
    reasons: Reasons,
    schedule: Mutex<Schedule>,
    pub(super) departures: Departures,
    /// Whether the app has shown each prober a route of its own. A layer is cloned for each request,
    /// so it keeps this here rather than share a reference count.
    pub(crate) probers: Mutex<HashMap<u64, bool>>,
}

/// The window in which the streams of a stop leave. The first to book fixes it.
#[derive(Default)]
pub(super) struct Departures {
    pub(super) window: Mutex<Option<(Instant, Duration)>>,
    pub(super) booked: AtomicU32,
    /// The moments that were booked in maintenance and given up. A `select!` loop gives one up at
    /// every turn, and would never leave if each turn had to wait out the pause anew.
    pub(super) unused: Mutex<BinaryHeap<Reverse<Instant>>>,
}

/// The phases, and the count of work.
impl State {
    pub(super) fn create(parent: Option<&Arc<Self>>, lanes: usize) -> (Arc<Self>, Lanes<Self>) {
        let state = Arc::new(Self {
            status: AtomicStatus::default(),
            counter: OnceLock::new(),
            parent: parent.cloned(),
            children: Mutex::default(),
            waiters: Waiters::new(lanes),
            observers: Waiters::new(1),
            #[cfg(feature = "tokio-util")]
            tokens: Default::default(),
            ledger: Ledger::default(),
            links: Links::default(),
            reasons: Reasons::default(),
            schedule: Mutex::default(),
            departures: Departures::default(),
            probers: Mutex::default(),
        });
        let (counter, lanes) = Counter::new(&state, parent.and_then(|parent| parent.hold()), lanes);
        state.counter.get_or_init(|| counter);
        if let Some(parent) = parent {
            state.make(Move::Supervise);
            // It joins before it reads, so a parent that changes in between is seen either way.
            parent.children.lock().insert(state.address(), Arc::downgrade(&state));
            state.raise(parent.status());
            if parent.status().is_paused() {
                state.readiness_changed();
            }
        }
        (state, lanes)
    }

    #[inline]
    pub(crate) fn status(&self) -> Status {
        self.status.load()
    }

    /// Makes a move, in the descendants too if it passes to them. Returns whether it was new here.
    pub(crate) fn make(&self, step: Move) -> bool {
        let bits = Status::after(step);
        if bits.inherited() == bits { self.raise(bits) } else { self.status.set(bits) }
    }

    /// Takes on what a child inherits of `status`, and passes it on.
    pub(super) fn raise(&self, status: Status) -> bool {
        let bits = status.inherited();
        let changed = self.status.set(bits);
        // This runs even if another thread set the bits first, so the effects are in place on return.
        for child in self.children() {
            child.raise(bits);
        }
        if bits.reached(Phase::Draining)
            && let Some(counter) = self.counter()
        {
            counter.release();
        }
        if changed {
            self.wake();
        }
        changed
    }

    /// Tells the connections of this drain and its ancestors that their requests are counted.
    pub(crate) fn mark_gated(&self) {
        self.lineage().for_each(|state| _ = state.make(Move::Gate));
    }

    #[inline]
    pub(super) fn counter(&self) -> Option<&Counter<Self>> {
        self.counter.get()
    }

    /// Returns `None` once drained.
    pub(crate) fn hold(&self) -> Option<Hold> {
        self.counter()?.root()
    }

    pub(crate) fn in_flight(&self) -> usize {
        let mut count = 0;
        self.walk(&mut |state| count += state.counter().map_or(0, Counter::count));
        count
    }

    /// Whether only resident tasks are in flight. It is exact in maintenance and in a stop.
    pub(crate) fn is_idle(&self) -> bool {
        // Shards are read one by one, so work that takes a guard in one and drops its guard in
        // another could be missed. It cannot do that without being counted as acquired.
        let acquired = self.ledger.ever.count(Event::Acquired);
        let residents = self.linked(LinkKind::Resident);
        let is_idle = self.in_flight() <= residents;
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        is_idle
            && acquired == self.ledger.ever.count(Event::Acquired)
            && residents == self.linked(LinkKind::Resident)
    }

    fn wake(&self) {
        self.observers.wake_all();
        self.waiters.wake_all();
        #[cfg(feature = "tokio-util")]
        self.tokens.cancel_reached(self.status());
    }
}

impl Owner for State {
    fn emptied(&self) {
        self.make(Move::Empty);
        self.wake();
    }

    fn detached_ended(&self) {
        self.unlink(LinkKind::Routed);
    }
}

/// The family.
impl State {
    /// This drain, then its parent, and so on.
    pub(super) fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |state| state.parent.as_deref())
    }

    /// Whether the whole process is leaving its load balancer, and not just a part of it stopping.
    pub(crate) fn is_leaving(&self) -> bool {
        let root = self.lineage().last().unwrap_or(self).status();
        root.is_stopping() && !root.has_made(Move::Replace)
    }

    /// Visits this drain and then all its descendants.
    fn walk(&self, visit: &mut impl FnMut(&Self)) {
        visit(self);
        for child in self.children() {
            child.walk(visit);
        }
    }

    fn children(&self) -> Vec<Arc<Self>> {
        self.children.lock().values().filter_map(Weak::upgrade).collect()
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

impl Drop for State {
    fn drop(&mut self) {
        if let Some(parent) = &self.parent {
            parent.children.lock().remove(&self.address());
        }
    }
}

/// The ledger.
impl State {
    /// The ledgers that an event belongs in. A child that stopped last week is no part of its
    /// parent's stop.
    fn ledgers(&self) -> impl Iterator<Item = &Ledger> {
        self.lineage().take_while(|state| state.status().is_stopping()).map(|state| &state.ledger)
    }

    pub(crate) fn record(&self, event: Event) {
        // Ordinary requests bring these, and must not write to shared memory while serving.
        if !matches!(event, Event::Arrived | Event::Finished) {
            self.lineage().for_each(|state| state.ledger.ever.record(event));
        }
        self.ledgers().for_each(|ledger| ledger.in_stop.record(event));
    }

    pub(super) fn record_arrival(&self) {
        self.record(Event::Arrived);
        if self.status().has_made(Move::Sample) && self.status.undo(Move::Sample) {
            self.observers.wake_all();
        }
    }

    /// How often `event` has happened in this drain's stop.
    pub(crate) fn count(&self, event: Event) -> usize {
        self.ledger.in_stop.count(event)
    }

    pub(crate) fn record_cut(&self, name: Option<Name>) {
        let name = name.unwrap_or(UNNAMED);
        self.ledgers().for_each(|ledger| ledger.cut.record(&name));
    }

    /// Records a loss that a guard may record too. It is reported only if no request was cut.
    pub(crate) fn record_suspected(&self, name: &Name) {
        self.ledgers().for_each(|ledger| ledger.suspected.record(name));
    }

    /// Records a stream that the stop waited for until its last call, and that a mark would have
    /// ended at once. Its guard records whether it was dismissed or cut, under the same name.
    pub(crate) fn record_unmarked(&self, name: &Name) {
        self.ledgers().for_each(|ledger| ledger.unmarked.record(name));
    }

    /// Makes the stops that are under way unclean.
    pub(super) fn record_failed_work(&self, name: Option<Name>, why: &str) {
        let name = printable(&name.unwrap_or(UNNAMED).1, MAX_NAME);
        self.ledgers().for_each(|ledger| ledger.record_failure(&name, why));
    }

    /// Makes this drain's stop unclean, and no ancestor's.
    pub(crate) fn record_own_failure(&self, what: &str, why: &str) {
        self.ledger.record_failure(what, why);
    }

    /// Makes the exit unclean, whenever it comes.
    pub(crate) fn record_failure(&self, what: &str, why: &str) {
        self.lineage().for_each(|state| state.ledger.record_failure(what, why));
    }

    /// Adds this drain to `tally`. Work that ends meanwhile may be counted twice, but never missed.
    pub(crate) fn tally(&self, tally: &mut Tally) {
        let mut unnamed = self.in_flight();
        self.walk(&mut |state| unnamed = unnamed.saturating_sub(state.ledger.tally_running(tally)));
        if unnamed > 0 {
            *tally.running.entry(UNNAMED).or_default() += unnamed;
        }
        self.ledger.tally_ended(tally);
    }
}

/// The links.
impl State {
    pub(super) fn link(&self, kind: LinkKind) {
        self.lineage().for_each(|state| state.links.add(kind));
    }

    pub(super) fn unlink(&self, kind: LinkKind) {
        for state in self.lineage().filter(|state| state.links.remove(kind)) {
            state.observers.wake_all();
            // Some connections stay open for routed requests, and wait to hear of the last.
            if kind == LinkKind::Routed && state.status().is_stopping() {
                state.waiters.wake_all();
            }
        }
    }

    pub(crate) fn linked(&self, kind: LinkKind) -> usize {
        self.links.count(kind)
    }
}

/// Readiness.
impl State {
    pub(crate) fn readiness(&self) -> Result<(), NotReady> {
        let status = self.status();
        if status.is_stopping() && !status.has_made(Move::Replace) {
            return Err(NotReady::stopping());
        }
        let reasons = self.lineage().flat_map(|state| state.reasons.list()).collect();
        NotReady::from_reasons(reasons).map_or(Ok(()), Err)
    }

    pub(super) fn add_reason(&self, reason: Reason) -> Key {
        let key = self.reasons.add(reason);
        self.readiness_changed();
        key
    }

    pub(super) fn remove_reason(&self, key: &mut Key) {
        self.reasons.remove(key);
        self.readiness_changed();
    }

    fn readiness_changed(&self) {
        self.walk(&mut |state| {
            // Under the lock, the last of two updates that race sees the reasons of both, and the
            // one that changes the bit knows it. That one must wake the workers, or they sleep on.
            let is_changed = state.reasons.with_maintenance(|own| {
                if own || state.parent.as_ref().is_some_and(|parent| parent.status().is_paused()) {
                    state.make(Move::Pause)
                } else {
                    *state.departures.unused.lock() = BinaryHeap::new();
                    state.status.undo(Move::Pause)
                }
            });
            if is_changed {
                state.wake();
            } else {
                state.observers.wake_all();
            }
        });
    }
}

/// The times of a stop.
impl State {
    pub(crate) fn announce(&self, schedule: Schedule) {
        *self.schedule.lock() = schedule;
    }

    /// A child lives within its ancestors' schedules as well as its own.
    pub(crate) fn schedule(&self) -> Schedule {
        self.lineage()
            .map(|state| *state.schedule.lock())
            .fold(Schedule::default(), Schedule::tightest)
    }

    pub(crate) fn time_left(&self) -> Option<Duration> {
        Some(self.schedule().cut_at?.saturating_duration_since(Instant::now()))
    }
}
