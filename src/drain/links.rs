//! Counts of what a stop has to know about, but is not work that holds up the hooks.

use std::pin::Pin;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::task::{Context, Poll};

use pin_project_lite::pin_project;

use super::state::State;
use crate::sync::{Arc, AtomicUsize};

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

pin_project! {
    /// The future of one of the crate's own tasks, which a stop tells from a plain `tokio::spawn`.
    pub(crate) struct Own<F> {
        // An `async` block would need room for the future twice.
        #[pin]
        future: F,
        link: Link,
    }
}

impl<F> Own<F> {
    pub(crate) fn new(state: &Arc<State>, future: F) -> Self {
        Self { future, link: Link::new(state, LinkKind::Task) }
    }
}

impl<F: Future> Future for Own<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        self.project().future.poll(cx)
    }
}

/// Spawns a task of the crate's [own](Own).
#[cfg(feature = "rt")]
pub(crate) fn spawn<F>(state: &Arc<State>, future: F) -> tokio::task::JoinHandle<F::Output>
where
    F: Future<Output: Send + 'static> + Send + 'static,
{
    tokio::spawn(Own::new(state, future))
}
