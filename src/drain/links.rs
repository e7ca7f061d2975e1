//! Counts of what a stop has to know about, but is not work that holds up the hooks.

use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::sync::AtomicUsize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkKind {
    /// Something that can still bring new connections.
    Intake,
    Connection,
    /// A connection that may have a request which has arrived but has not been admitted.
    Admitting,
    /// A request that a fallback is serving.
    Routed,
    /// A request that is neither counted nor refused.
    Exempt,
    /// A task that holds a guard for the whole life of the process.
    Resident,
    /// A task that this crate spawned, other than that of a connection.
    Task,
    /// A stock server that has not yet been told to shut down.
    Untold,
    /// A stream that waits to be dismissed.
    Stream,
}

#[derive(Default)]
pub(super) struct Links([AtomicUsize; LinkKind::Stream as usize + 1]);

impl Links {
    pub(super) fn add(&self, kind: LinkKind) {
        self.0[kind as usize].fetch_add(1, AcqRel);
    }

    /// Returns whether it was the last of its kind.
    pub(super) fn remove(&self, kind: LinkKind) -> bool {
        // AcqRel: whoever sees zero sees that the sockets are done with.
        self.0[kind as usize].fetch_sub(1, AcqRel) == 1
    }

    pub(super) fn count(&self, kind: LinkKind) -> usize {
        self.0[kind as usize].load(Acquire)
    }
}
