//! Lists of tasks to wake, and the keys of this folder's slabs.

use std::num::NonZero;
use std::task::Waker;

use slab::Slab;

use crate::sync::{Mutex, thread_number};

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
