//! The limit on connections, and how a full server makes room.
//!
//! Connections stand in a line, with the longest idle at the front. While a client waits, the accept
//! loop picks those at the front. One that is idle closes, and any other goes to the back.
//!
//! A request must not take a lock, so the line is kept in order only while the server is crowded.
//! Those that have been idle since before then stand in the order in which they connected.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::task::Waker;

use tokio::sync::Notify;

use crate::sync::Mutex;

/// A close takes up to 1.5 s, so several are picked at once: a sixteenth of all, up to this many.
const MAX_PICKED: usize = 1024;

pub(super) struct Slots {
    taken: AtomicUsize,
    pub(super) limit: usize,
    crowded_at: AtomicUsize,
    /// Notified when a full server gets room, and when the last connection closes.
    pub(super) freed: Notify,
    line: Mutex<Line>,
    /// The connections with tickets up to this one have been picked.
    picked_through: AtomicU64,
}

#[derive(Default)]
struct Line {
    tasks: BTreeMap<u64, Waker>,
    last_ticket: u64,
}

fn nearly(count: usize) -> usize {
    count / 8 * 7
}

impl Slots {
    pub(super) fn new(limit: usize) -> Self {
        Self {
            taken: AtomicUsize::new(0),
            limit,
            crowded_at: AtomicUsize::new(nearly(limit)),
            freed: Notify::new(),
            line: Mutex::default(),
            picked_through: AtomicU64::new(0),
        }
    }

    pub(super) fn taken(&self) -> usize {
        self.taken.load(Acquire)
    }

    pub(super) fn take(self: &Arc<Self>) -> Slot {
        self.taken.fetch_add(1, AcqRel);
        self.crowded_at.store(nearly(self.limit), Relaxed);
        Slot { slots: self.clone(), ticket: None }
    }

    /// Call this again and again while a client waits. It picks no more while the last are closing.
    pub(super) fn make_room(&self) {
        let taken = self.taken();
        // The descriptors may have run out below the limit.
        self.crowded_at.store(nearly(taken.min(self.limit)), Relaxed);
        let line = self.line.lock();
        let front = line.tasks.iter().take((taken / 16).clamp(1, MAX_PICKED));
        let picked: Vec<_> = front.map(|(&ticket, task)| (ticket, task.clone())).collect();
        drop(line);
        for (ticket, task) in picked {
            self.picked_through.fetch_max(ticket, Relaxed);
            task.wake();
        }
    }
}

/// A connection's place in its server. Drop it once the socket has closed.
pub(super) struct Slot {
    slots: Arc<Slots>,
    ticket: Option<u64>,
}

impl Slot {
    #[inline]
    pub(super) fn is_crowded(&self) -> bool {
        self.slots.taken.load(Relaxed) >= self.slots.crowded_at.load(Relaxed)
    }

    pub(super) fn is_picked(&self) -> bool {
        self.ticket.is_some_and(|ticket| ticket <= self.slots.picked_through.load(Relaxed))
    }

    /// Joins the line, or goes to its back if the connection is in use and the order matters.
    pub(super) fn keep_place(&mut self, is_in_use: bool, task: &Waker) {
        if self.ticket.is_none() || (is_in_use && (self.is_crowded() || self.is_picked())) {
            let line = &mut *self.slots.line.lock();
            line.last_ticket += 1;
            let old = self.ticket.replace(line.last_ticket);
            let known = old.and_then(|ticket| line.tasks.remove(&ticket));
            line.tasks.insert(line.last_ticket, known.unwrap_or_else(|| task.clone()));
        }
    }

    pub(super) fn leave_line(&mut self) {
        let _task = self.ticket.take().map(|ticket| self.slots.line.lock().tasks.remove(&ticket));
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.leave_line();
        let taken = self.slots.taken.fetch_sub(1, AcqRel);
        if taken >= self.slots.limit || taken == 1 {
            self.slots.freed.notify_waiters();
        }
    }
}
