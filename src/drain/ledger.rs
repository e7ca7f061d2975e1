//! The names of work in flight, and what became of work during a stop.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use slab::Slab;

use super::wait::{self, Key};
use crate::sync::Mutex;

/// Failures can pile up for months. One is enough to make the exit unclean, and all are logged.
const MAX_FAILURES: usize = 100;
/// Clients choose the names of requests, so only this many different ones are kept.
const MAX_REQUEST_NAMES: usize = 1000;

/// What sort of work something is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "snake_case"))]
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
    /// A request came on a connection that had already been closed.
    TooLate,
}

#[derive(Default)]
pub(super) struct Ledger {
    events: [AtomicUsize; Event::TooLate as usize + 1],
    running: Mutex<Slab<Name>>,
    cut: Mutex<BTreeMap<Name, usize>>,
    /// Losses that may be the same as a request in `cut`.
    suspected: Mutex<BTreeMap<Name, usize>>,
    /// Streams with no mark that the stop had to wait for, and then ended or cut.
    unmarked: Mutex<BTreeMap<Name, usize>>,
    failures: Mutex<Vec<(String, String)>>,
}

/// The ledgers of one or more drains, added up.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    pub(crate) finished: usize,
    pub(crate) refused: usize,
    pub(crate) too_late: usize,
    pub(crate) dismissed: usize,
    pub(crate) handed_back: usize,
    pub(crate) failed: usize,
    pub(crate) buried: usize,
    pub(crate) unmarked: BTreeMap<Name, usize>,
    pub(crate) running: BTreeMap<Name, usize>,
    pub(crate) cut: BTreeMap<Name, usize>,
    /// What failed, and why.
    pub(crate) failures: Vec<(String, String)>,
}

impl Ledger {
    pub(super) fn record(&self, event: Event) {
        self.events[event as usize].fetch_add(1, SeqCst);
    }

    pub(super) fn count(&self, event: Event) -> usize {
        self.events[event as usize].load(SeqCst)
    }

    pub(super) fn enter_name(&self, name: Name) -> Key {
        Key::at(self.running.lock().insert(name))
    }

    pub(super) fn remove_name(&self, key: &mut Key) -> Option<Name> {
        let index = key.take()?;
        wait::remove(&mut self.running.lock(), index)
    }

    pub(super) fn record_cut(&self, name: &Name) {
        let mut cut = self.cut.lock();
        let is_full = name.0 == WorkKind::Request && cut.len() >= MAX_REQUEST_NAMES;
        let name = if is_full && !cut.contains_key(name) { OTHERS } else { name.clone() };
        *cut.entry(name).or_default() += 1;
    }

    pub(super) fn record_unmarked(&self, name: &Name) {
        let mut unmarked = self.unmarked.lock();
        if unmarked.len() < MAX_REQUEST_NAMES || unmarked.contains_key(name) {
            *unmarked.entry(name.clone()).or_default() += 1;
        }
    }

    pub(super) fn record_suspected(&self, name: &Name) {
        *self.suspected.lock().entry(name.clone()).or_default() += 1;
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
        let cut = self.cut.lock();
        let suspected = self.suspected.lock();
        let is_explained = cut.keys().any(|(kind, _)| *kind == WorkKind::Request);
        for (name, count) in cut.iter().chain(suspected.iter().filter(|_| !is_explained)) {
            *tally.cut.entry(name.clone()).or_default() += count;
        }
        tally.finished += self.count(Event::Finished);
        tally.refused += self.count(Event::Refused);
        tally.too_late += self.count(Event::TooLate);
        tally.dismissed += self.count(Event::Dismissed);
        tally.handed_back += self.count(Event::HandedBack);
        tally.failed += self.count(Event::Failed);
        tally.buried += self.count(Event::Buried);
        for (name, count) in self.unmarked.lock().iter() {
            *tally.unmarked.entry(name.clone()).or_default() += count;
        }
        tally.failures.extend(self.failures.lock().iter().cloned());
    }
}
