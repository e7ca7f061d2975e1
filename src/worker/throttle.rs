//! The pace of a worker: how much it fetches, and how long it waits.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

/// The size of the first fetch, when nothing is known of the handler yet.
const FIRST_BATCH: usize = 4;
/// Fewer failures in a row than this are taken for bad jobs, and not for an outage.
const OUTAGE_FAILURES: u32 = 5;
/// A run of bad jobs looks like an outage, so the pause grows slowly. Fifty cost about a second.
const PAUSE_PER_FAILURE: Duration = Duration::from_millis(1);
const LONGEST_OUTAGE_PAUSE: Duration = Duration::from_secs(1);

/// The number of new jobs that have failed since the last job that succeeded.
#[derive(Default)]
pub(super) struct FailureStreak(AtomicU32);

impl FailureStreak {
    pub(super) fn extend(&self) {
        let _ = self.0.fetch_update(Relaxed, Relaxed, |failures| failures.checked_add(1));
    }

    pub(super) fn reset(&self) {
        self.0.store(0, Relaxed);
    }

    /// How long to wait after starting a new job, if they keep failing.
    pub(super) fn outage_pause(&self) -> Option<Duration> {
        let failures = self.0.load(Relaxed);
        (failures >= OUTAGE_FAILURES)
            .then(|| (PAUSE_PER_FAILURE * failures).min(LONGEST_OUTAGE_PAUSE))
    }
}

/// Sizes fetches as TCP's slow start sizes its window. Each job that starts adds one to the next
/// fetch, and any sign of trouble takes it back to a single job.
pub(super) struct Batch(usize);

impl Batch {
    pub(super) const FIRST: Self = Self(FIRST_BATCH);

    pub(super) fn size(&self) -> usize {
        self.0
    }

    pub(super) fn grow(&mut self) {
        self.0 = self.0.saturating_add(1);
    }

    pub(super) fn shrink(&mut self) {
        self.0 = 1;
    }
}

const FIRST_PATIENCE: Duration = Duration::from_secs(10);

/// How long a worker starts nothing, so that a suspect job can run alone.
///
/// A job that runs for hours must not stall the worker. So after a wait in vain there is no other
/// until the jobs that outlasted it have ended. The next is twice as long, in case all are so slow.
pub(super) struct Patience {
    limit: Duration,
    /// Each job holds a clone while it runs.
    running: Arc<()>,
    outlasted: Weak<()>,
}

impl Patience {
    pub(super) fn new() -> Self {
        Self { limit: FIRST_PATIENCE, running: Arc::new(()), outlasted: Weak::new() }
    }

    pub(super) fn token(&self) -> Arc<()> {
        self.running.clone()
    }

    /// Returns `None` if waiting would be in vain.
    pub(super) fn limit(&self) -> Option<Duration> {
        (self.outlasted.strong_count() == 0).then_some(self.limit)
    }

    pub(super) fn run_out(&mut self) {
        self.outlasted = Arc::downgrade(&std::mem::take(&mut self.running));
        self.limit = self.limit.saturating_mul(2);
    }
}

/// The first pause is short, because most failures are a single broken connection.
const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// The longest pause bounds how late a recovery is noticed.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Pauses that double after each failure.
#[derive(Default)]
pub(super) struct Backoff {
    failures: u32,
}

impl Backoff {
    pub(super) fn after_failure(&mut self) -> Duration {
        let pause = FIRST_PAUSE.saturating_mul(2_u32.saturating_pow(self.failures));
        self.failures = self.failures.saturating_add(1);
        pause.min(LONGEST_PAUSE)
    }

    pub(super) fn is_new(&self) -> bool {
        self.failures == 0
    }
}
