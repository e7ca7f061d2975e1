//! The names of work in flight, and what became of work during a stop.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use slab::Slab;

use super::waiters::{self, Key};
use crate::sync::Mutex;

/// Failures can pile up for months. One is enough to make the exit unclean, and all are logged.
const MAX_FAILURES: usize = 100;
/// Clients choose the names of requests, so only this many different ones are kept.
const MAX_REQUEST_NAMES: usize = 1000;

/// What sort of work something is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum WorkKind {
    /// A request, or a bare [`Guard`](crate::Guard).
    Request,
    /// A tracked future, a task or a server.
    Task,
    /// A worker's job, or one step of a loop.
    Job,
    /// A connection with bytes that its client has yet to receive.
    Connection,
}

impl fmt::Display for WorkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Request => "request",
            Self::Task => "task",
            Self::Job => "job",
            Self::Connection => "connection",
        })
    }
}

pub(crate) type Name = (WorkKind, Cow<'static, str>);

pub(super) const UNNAMED: Name = (WorkKind::Request, Cow::Borrowed("unnamed"));
const OTHERS: Name = (WorkKind::Request, Cow::Borrowed("other paths"));

/// Something that is counted during a stop.
#[derive(Clone, Copy)]
pub(crate) enum Event {
    /// New work was admitted.
    Arrived,
    /// A guard was taken for work that follows from other work.
    Acquired,
    Finished,
    Refused,
    /// A stream that never ends by itself was ended, and its client will reconnect.
    Dismissed,
    /// A job went back to its queue, with no attempt used.
    HandedBack,
    /// A job's handler failed.
    Failed,
    /// A job was given up on.
    Buried,
    /// A background task that could have ended was dropped.
    Abandoned,
    /// A request came on a connection that had already been closed.
    TooLate,
}

/// How often each event has happened.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub(crate) struct Counts {
    pub(crate) finished: usize,
    pub(crate) refused: usize,
    pub(crate) dismissed: usize,
    pub(crate) handed_back: usize,
    pub(crate) failed: usize,
    pub(crate) buried: usize,
    pub(crate) too_late: usize,
}

#[derive(Default)]
pub(super) struct Counters([AtomicUsize; Event::TooLate as usize + 1]);

impl Counters {
    pub(super) fn record(&self, event: Event) {
        self.0[event as usize].fetch_add(1, SeqCst);
    }

    pub(super) fn count(&self, event: Event) -> usize {
        self.0[event as usize].load(SeqCst)
    }

    fn add_to(&self, counts: &mut Counts) {
        counts.finished += self.count(Event::Finished);
        counts.refused += self.count(Event::Refused);
        counts.dismissed += self.count(Event::Dismissed);
        counts.handed_back += self.count(Event::HandedBack);
        counts.failed += self.count(Event::Failed);
        counts.buried += self.count(Event::Buried);
        counts.too_late += self.count(Event::TooLate);
    }
}

/// How much work there is of each name.
#[derive(Default)]
pub(super) struct Names(Mutex<BTreeMap<Name, usize>>);

impl Names {
    pub(super) fn record(&self, name: &Name) {
        let mut names = self.0.lock();
        let is_full = name.0 == WorkKind::Request && names.len() >= MAX_REQUEST_NAMES;
        let name = if is_full && !names.contains_key(name) { OTHERS } else { name.clone() };
        *names.entry(name).or_default() += 1;
    }

    fn has(&self, kind: WorkKind) -> bool {
        self.0.lock().keys().any(|name| name.0 == kind)
    }

    fn add_to(&self, sums: &mut BTreeMap<Name, usize>) {
        for (name, count) in self.0.lock().iter() {
            *sums.entry(name.clone()).or_default() += count;
        }
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    pub(super) in_stop: Counters,
    /// The events that are rare enough to be counted while serving too.
    pub(super) ever: Counters,
    running: Mutex<Slab<Name>>,
    pub(super) cut: Names,
    /// Losses that may be the same as a request in `cut`.
    pub(super) suspected: Names,
    /// Streams with no mark that the stop had to wait for, and then ended or cut.
    pub(super) unmarked: Names,
    failures: Mutex<Vec<(String, String)>>,
}

/// The ledgers of one or more drains, added up.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    pub(crate) in_stop: Counts,
    pub(crate) ever: Counts,
    pub(crate) running: BTreeMap<Name, usize>,
    pub(crate) cut: BTreeMap<Name, usize>,
    pub(crate) unmarked: BTreeMap<Name, usize>,
    /// What failed, and why.
    pub(crate) failures: Vec<(String, String)>,
}

impl Ledger {
    pub(super) fn enter_name(&self, name: Name) -> Key {
        Key::at(self.running.lock().insert(name))
    }

    pub(super) fn remove_name(&self, key: &mut Key) -> Option<Name> {
        let index = key.take()?;
        waiters::remove(&mut self.running.lock(), index)
    }

    pub(super) fn record_failure(&self, what: &str, why: &str) {
        let mut failures = self.failures.lock();
        if failures.len() < MAX_FAILURES {
            failures.push((what.to_owned(), why.to_owned()));
        }
    }

    /// Adds the named work in flight to `tally`, and returns how much there is.
    pub(super) fn tally_running(&self, tally: &mut Tally) -> usize {
        let running = self.running.lock();
        for (_, name) in running.iter() {
            *tally.running.entry(name.clone()).or_default() += 1;
        }
        running.len()
    }

    pub(super) fn tally_ended(&self, tally: &mut Tally) {
        self.in_stop.add_to(&mut tally.in_stop);
        self.ever.add_to(&mut tally.ever);
        if !self.cut.has(WorkKind::Request) {
            self.suspected.add_to(&mut tally.cut);
        }
        self.cut.add_to(&mut tally.cut);
        self.unmarked.add_to(&mut tally.unmarked);
        tally.failures.extend(self.failures.lock().iter().cloned());
    }
}
