//! What a connection owes its client. Its task, its service and its bodies share this.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::Waker;

use super::meter::Meter;
use crate::Guard;
use crate::sync::Mutex;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Debt {
    /// A request whose response has not been handed to hyper in full.
    Request,
    /// A part of an HTTP/2 response that has not been written. It may be waiting on flow control.
    Chunk,
    /// A response, or a part of one, that ends when it is dismissed.
    Endless,
    /// A response, or a part of one, that nothing waits for.
    Exempt,
    /// A request that may not have reached the layer, because its future has not been polled.
    Unpolled,
}

#[derive(Clone, Copy)]
pub(super) enum Flag {
    Http2,
    /// The connection's task wants to hear of each debt that is settled.
    Watched,
    /// HTTP/1 responses are to say `Connection: close`.
    Retiring,
    /// The FIN is to be sent, and requests from now on are too late.
    Closed,
    /// A response has been handed to hyper in full.
    Queued,
    /// The last of an HTTP/2 chunk has been handed to the codec.
    Encoded,
    /// An endless HTTP/2 response has made progress.
    Moved,
    Refused,
    /// A body was cut.
    Broken,
}

/// What follows an HTTP/1 upgrade.
pub(super) enum Upgrade {
    Counted(Arc<Guard>),
    Exempt,
}

pub(super) struct Debts {
    pub(super) meter: Arc<Meter>,
    counts: [AtomicUsize; Debt::Unpolled as usize + 1],
    flags: [AtomicBool; Flag::Broken as usize + 1],
    /// Only the connection's task starts requests.
    started: AtomicUsize,
    task: Mutex<Option<Waker>>,
    pub(super) upgrade: Mutex<Option<Upgrade>>,
}

impl Debts {
    pub(super) fn new(meter: Arc<Meter>) -> Self {
        Self {
            meter,
            counts: Default::default(),
            flags: Default::default(),
            started: AtomicUsize::new(0),
            task: Mutex::default(),
            upgrade: Mutex::default(),
        }
    }

    #[inline]
    pub(super) fn owes(&self, debt: Debt) -> bool {
        self.counts[debt as usize].load(SeqCst) > 0
    }

    #[inline]
    pub(super) fn is(&self, flag: Flag) -> bool {
        self.flags[flag as usize].load(SeqCst)
    }

    #[inline]
    pub(super) fn set(&self, flag: Flag) {
        self.flags[flag as usize].store(true, Relaxed);
    }

    #[inline]
    pub(super) fn take(&self, flag: Flag) -> bool {
        self.is(flag) && self.flags[flag as usize].swap(false, SeqCst)
    }

    #[inline]
    pub(super) fn started(&self) -> usize {
        self.started.load(Relaxed)
    }

    /// The task sets the flag and then reads the counts. A token changes its count and then reads the
    /// flag. Both are `SeqCst`, so one of them sees the other.
    pub(super) fn watch(&self, task: &Waker) {
        if !self.is(Flag::Watched) {
            *self.task.lock() = Some(task.clone());
            self.flags[Flag::Watched as usize].store(true, SeqCst);
        }
    }

    /// Without a token, the debt lasts as long as the connection.
    #[inline]
    pub(super) fn add(&self, debt: Debt) {
        self.counts[debt as usize].fetch_add(1, SeqCst);
    }

    #[inline]
    fn settle(&self, debt: Debt) {
        if self.counts[debt as usize].fetch_sub(1, SeqCst) == 1 && self.is(Flag::Watched) {
            self.wake();
        }
    }

    #[cold]
    fn wake(&self) {
        self.task.lock().iter().for_each(Waker::wake_by_ref);
    }
}

/// One debt, until it is dropped.
pub(super) struct Token {
    pub(super) debts: Arc<Debts>,
    debt: Debt,
}

impl Token {
    #[inline]
    pub(super) fn request(debts: &Arc<Debts>) -> Self {
        debts.started.store(debts.started() + 1, Relaxed);
        Self::new(debts, Debt::Request)
    }

    #[inline]
    pub(super) fn new(debts: &Arc<Debts>, debt: Debt) -> Self {
        debts.add(debt);
        Self { debts: debts.clone(), debt }
    }

    /// Makes a request's debt a lesser one.
    pub(super) fn excuse(&mut self, debt: Debt) {
        self.debts.add(debt);
        self.debts.settle(std::mem::replace(&mut self.debt, debt));
    }

    #[inline]
    pub(super) fn for_chunk(&self) -> Self {
        Self::new(&self.debts, if self.debt == Debt::Request { Debt::Chunk } else { self.debt })
    }

    #[inline]
    pub(super) fn note_progress(&self) {
        if self.debt == Debt::Endless {
            self.debts.set(Flag::Moved);
        }
    }
}

impl Drop for Token {
    #[inline]
    fn drop(&mut self) {
        // What is written after the cut only tells of the cut, and is not owed.
        match self.debt {
            _ if self.debts.meter.state().status().is_cut() => {}
            Debt::Request => self.debts.set(Flag::Queued),
            Debt::Chunk => self.debts.set(Flag::Encoded),
            Debt::Endless | Debt::Exempt | Debt::Unpolled => {}
        }
        self.debts.settle(self.debt);
    }
}
