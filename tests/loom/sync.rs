//! Stands in for `src/sync.rs`.

use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

pub use loom::sync::atomic::{AtomicU32, AtomicUsize};

/// loom orders a `SeqCst` load only against `SeqCst` stores, and an atomic's first value is none.
pub struct AtomicBool(loom::sync::atomic::AtomicBool);

impl Default for AtomicBool {
    fn default() -> Self {
        let flag = loom::sync::atomic::AtomicBool::new(false);
        flag.store(false, SeqCst);
        Self(flag)
    }
}

impl Deref for AtomicBool {
    type Target = loom::sync::atomic::AtomicBool;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

#[derive(Default)]
pub struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

pub fn lane_count() -> usize {
    2
}

pub fn thread_number() -> usize {
    usize::from(format!("{:?}", loom::thread::current().id()) != "ThreadId(0)")
}

/// loom's `Arc` has no `Weak`. This one keeps std's strong count a second time, in a loom atomic and
/// with std's orderings. loom switches threads only before its own operations, so the two agree.
pub struct Arc<T> {
    strong: std::sync::Arc<AtomicUsize>,
    value: std::sync::Arc<T>,
}

pub struct Weak<T> {
    strong: std::sync::Arc<AtomicUsize>,
    value: std::sync::Weak<T>,
}

impl<T> Arc<T> {
    pub fn new(value: T) -> Self {
        Self { strong: AtomicUsize::new(1).into(), value: value.into() }
    }

    pub fn downgrade(this: &Self) -> Weak<T> {
        Weak { strong: this.strong.clone(), value: std::sync::Arc::downgrade(&this.value) }
    }
}

impl<T> Clone for Arc<T> {
    fn clone(&self) -> Self {
        self.strong.fetch_add(1, Relaxed);
        Self { strong: self.strong.clone(), value: self.value.clone() }
    }
}

impl<T> Drop for Arc<T> {
    fn drop(&mut self) {
        if self.strong.fetch_sub(1, Release) == 1 {
            loom::sync::atomic::fence(Acquire);
        }
    }
}

impl<T> Deref for Arc<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Weak<T> {
    pub fn upgrade(&self) -> Option<Arc<T>> {
        self.strong
            .fetch_update(Acquire, Relaxed, |count| (count > 0).then_some(count + 1))
            .ok()?;
        Some(Arc { strong: self.strong.clone(), value: self.value.upgrade().unwrap() })
    }

    pub fn strong_count(&self) -> usize {
        self.strong.load(Relaxed)
    }
}

impl<T> Clone for Weak<T> {
    fn clone(&self) -> Self {
        Self { strong: self.strong.clone(), value: self.value.clone() }
    }
}
