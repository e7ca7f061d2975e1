//! Whether the broker may send a worker all the jobs that it has room for. They share the connection
//! with every answer, so large ones on a slow link would hold up renewals until the leases end.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

/// Smaller payloads are not what delays an answer.
const LARGE: usize = 64 * 1024;
/// An answer that takes this long has waited behind something.
const SLOW: Duration = Duration::from_secs(1);
/// So many harmless jobs in a row bring the full prefetch back.
const PROBATION: u32 = 20;

#[derive(Default)]
pub(super) struct Pace {
    /// Whether a large job has come since the last answer.
    had_large: AtomicBool,
    /// While this is not zero, jobs come one at a time.
    probation: AtomicU32,
}

impl Pace {
    pub(super) fn is_single(&self) -> bool {
        self.probation.load(Relaxed) > 0
    }

    /// Notes how long a short call took.
    pub(super) fn answered(&self, delay: Duration) {
        if self.had_large.swap(false, Relaxed) && delay >= SLOW {
            self.probation.store(PROBATION, Relaxed);
        }
    }

    /// Notes a job, and how long a full prefetch of its like would take if it came singly.
    pub(super) fn received(&self, bytes: usize, in_full: impl FnOnce() -> Duration) {
        if bytes >= LARGE {
            self.had_large.store(true, Relaxed);
        }
        if let left @ 1.. = self.probation.load(Relaxed) {
            let is_harmless = bytes < LARGE || in_full() < SLOW;
            self.probation.store(if is_harmless { left - 1 } else { PROBATION }, Relaxed);
        }
    }
}
