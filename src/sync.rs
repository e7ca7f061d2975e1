//! Everything that `drain` and `http::debts` synchronise with. The loom models swap this module for their own.

use std::cell::Cell;
use std::num::NonZero;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
pub(crate) use std::sync::{Arc, Weak};
use std::sync::{LazyLock, MutexGuard, PoisonError};

/// A mutex that ignores poison: a stop has to go on after a panic.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(std::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(std::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// How many lanes keep this machine's busy threads apart. A power of two.
pub(crate) fn lane_count() -> usize {
    static COUNT: LazyLock<usize> = LazyLock::new(|| {
        let cores = std::thread::available_parallelism().map_or(4, NonZero::get);
        (cores.min(32) * 2).next_power_of_two()
    });
    *COUNT
}

/// A number that differs between threads. It needs no destructor, so a thread leaves nothing behind.
#[inline]
pub(crate) fn thread_number() -> usize {
    thread_local!(static NUMBER: Cell<usize> = const { Cell::new(0) });

    #[cold]
    fn assign() -> usize {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        let number = NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        NUMBER.set(number);
        number
    }

    match NUMBER.get() {
        0 => assign(),
        number => number,
    }
}
