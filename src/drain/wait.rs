use std::fmt;
use std::num::NonZero;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use slab::Slab;

use super::links::LinkKind;
use super::state::State;
use super::status::{Move, Phase, Status};
use crate::sync::{Arc, Mutex, thread_number};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Until {
    Phase(Phase),
    /// Closing has begun, and no link of these kinds is left.
    Gone(&'static [LinkKind]),
    /// Readiness is this.
    Ready(bool),
    /// A request has answered the call for a sample.
    Sampled,
    /// The status passes this test.
    Status(fn(Status) -> bool),
}

/// Resolves when a drain gets to some point in its stop. Returned by
/// [`Drain::reached`](crate::Drain::reached) and [`Drain::drained`](crate::Drain::drained).
///
/// It does not hold the drain up.
///
/// # Cancel safety
///
/// Dropping it loses nothing: a new one resolves at once if the moment has passed.
#[must_use = "futures do nothing unless awaited"]
pub struct Wait {
    state: Arc<State>,
    until: Until,
    key: Key,
}

impl Wait {
    pub(crate) fn new(state: &Arc<State>, until: Until) -> Self {
        Self { state: state.clone(), until, key: Key::default() }
    }

    fn is_over(&self) -> bool {
        let status = self.state.status();
        match self.until {
            Until::Phase(phase) => status.reached(phase),
            Until::Gone(kinds) => {
                status.reached(Phase::Closing)
                    && kinds.iter().all(|&kind| self.state.linked(kind) == 0)
            }
            Until::Ready(ready) => self.state.readiness().is_ok() == ready,
            Until::Sampled => !status.has_made(Move::Sample),
            Until::Status(test) => test(status),
        }
    }
}

impl Until {
    pub(crate) const CUT: Self = Self::Status(Status::is_cut);
    /// Maintenance is over, or has not begun.
    pub(crate) const RESUMED: Self = Self::Status(|status| !status.is_paused());

    fn list(self, state: &State) -> &Waiters {
        match self {
            Self::Phase(_) | Self::Status(_) => state.waiters(),
            Self::Gone(_) | Self::Ready(_) | Self::Sampled => state.observers(),
        }
    }
}

impl Future for Wait {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        if !this.is_over() {
            this.until.list(&this.state).register(&mut this.key, cx.waker());
            if !this.is_over() {
                return Poll::Pending;
            }
        }
        Poll::Ready(())
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.until.list(&self.state).deregister(&mut self.key);
    }
}

impl fmt::Debug for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Wait").field("until", &self.until).finish_non_exhaustive()
    }
}

/// Has a task woken whenever the status of a drain changes. It is for code that is polled all the
/// time, so it takes a lock only when the task changes.
pub(crate) struct Watcher {
    state: Arc<State>,
    waker: Option<Waker>,
    key: Key,
}

impl Watcher {
    pub(crate) fn new(state: &Arc<State>) -> Self {
        Self { state: state.clone(), waker: None, key: Key::default() }
    }

    #[inline]
    pub(crate) fn is_watching(&self, cx: &Context<'_>) -> bool {
        self.waker.as_ref().is_some_and(|known| known.will_wake(cx.waker()))
    }

    #[inline]
    pub(crate) fn status(&mut self, cx: &Context<'_>) -> Status {
        if !self.is_watching(cx) {
            self.register(cx.waker());
        }
        self.state.status()
    }

    #[cold]
    fn register(&mut self, waker: &Waker) {
        self.waker = Some(waker.clone());
        self.state.waiters().register(&mut self.key, waker);
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.state.waiters().deregister(&mut self.key);
    }
}

#[derive(Default)]
#[repr(align(128))]
struct List(Mutex<Slab<Waker>>);

/// The tasks to wake on an event. Each thread registers in a list of its own, so none contends.
///
/// A waiter registers and *then* checks its condition. A waker changes the condition and *then*
/// calls `wake_all`. The list's lock orders the two, so no wake-up is lost. A registration outlasts
/// wake-ups, so a connection registers once in its life.
///
/// Waking or dropping a waker can run a task's destructors, so neither happens under a lock.
pub(super) struct Waiters(Box<[List]>);

impl Waiters {
    /// `lists` is a power of two.
    pub(super) fn new(lists: usize) -> Self {
        Self((0..lists).map(|_| List::default()).collect())
    }

    /// The low bits of a key pick the list, and the rest the place in it.
    fn locate(&self, index: usize) -> (&List, usize) {
        (&self.0[index & (self.0.len() - 1)], index >> self.0.len().trailing_zeros())
    }

    pub(super) fn register(&self, key: &mut Key, waker: &Waker) {
        let Some((list, place)) = key.index().map(|index| self.locate(index)) else {
            let list = thread_number() & (self.0.len() - 1);
            let place = self.0[list].0.lock().insert(waker.clone());
            *key = Key::at(place * self.0.len() + list);
            return;
        };
        let mut slab = list.0.lock();
        let stale = slab.get_mut(place).filter(|known| !known.will_wake(waker));
        let _stale = stale.map(|known| std::mem::replace(known, waker.clone()));
        drop(slab);
    }

    #[inline]
    pub(super) fn deregister(&self, key: &mut Key) {
        if let Some(index) = key.take() {
            self.remove(index);
        }
    }

    #[inline(never)]
    fn remove(&self, index: usize) {
        let (list, place) = self.locate(index);
        let _stale = remove(&mut list.0.lock(), place);
    }

    pub(super) fn wake_all(&self) {
        for list in &self.0 {
            let wakers: Vec<Waker> = list.0.lock().iter().map(|(_, waker)| waker.clone()).collect();
            wakers.into_iter().for_each(Waker::wake);
        }
    }
}

/// A slab that grew past this in a burst gives its memory back once it is empty.
const KEPT_CAPACITY: usize = 4096;

/// A place in a slab, or none. It takes four bytes, because every guard carries two.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Key(Option<NonZero<u32>>);

impl Key {
    /// Stands for an entry that has been removed for good. No slab grows this far.
    pub(super) const RETIRED: Self = Self(Some(NonZero::<u32>::MAX));

    pub(super) fn at(index: usize) -> Self {
        Self(u32::try_from(index + 1).ok().and_then(NonZero::new))
    }

    #[inline]
    pub(super) fn is_set(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub(super) fn index(&self) -> Option<usize> {
        self.0.map(|number| number.get() as usize - 1)
    }

    /// Returns the index, and leaves the key unset.
    #[inline]
    pub(super) fn take(&mut self) -> Option<usize> {
        std::mem::take(self).index()
    }
}

#[inline]
pub(super) fn remove<T>(slab: &mut Slab<T>, index: usize) -> Option<T> {
    let entry = slab.try_remove(index);
    if slab.is_empty() && slab.capacity() > KEPT_CAPACITY {
        *slab = Slab::new();
    }
    entry
}
