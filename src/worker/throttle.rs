//! Keeps a worker from taking jobs that its handler would only delay or fail.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// The size of the first fetch, when nothing is known of the handler yet.
const FIRST_BATCH: usize = 4;
/// Fewer failures in a row than this are taken for bad jobs, and not for an outage.
const OUTAGE_FAILURES: u32 = 5;
/// A long run of bad jobs looks like an outage, and the good jobs behind it wait this long for each.
const LONGEST_OUTAGE_PAUSE: Duration = Duration::from_secs(1);

/// The number of jobs that have failed since the last one that succeeded.
#[derive(Clone, Default)]
pub(super) struct FailureStreak(Arc<AtomicU32>);

impl FailureStreak {
    pub(super) fn extend(&self) {
        let _ = self.0.fetch_update(Relaxed, Relaxed, |failures| failures.checked_add(1));
    }

    pub(super) fn reset(&self) {
        self.0.store(0, Relaxed);
    }
}

/// Sizes fetches as TCP's slow start sizes its window. Each job that starts adds one to the next
/// fetch, and any sign of trouble takes it back to a single job.
pub(super) struct Throttle {
    batch: usize,
    streak: FailureStreak,
    backoff: Backoff,
    /// Whether a job has started since the last pause. An idle worker has no reason to pause.
    has_started: bool,
}

impl Throttle {
    pub(super) fn new(streak: FailureStreak) -> Self {
        Self { batch: FIRST_BATCH, streak, backoff: Backoff::default(), has_started: false }
    }

    /// The most jobs that the next fetch should take.
    pub(super) fn batch(&self) -> usize {
        self.batch
    }

    pub(super) fn job_started(&mut self) {
        self.batch = self.batch.saturating_add(1);
        self.has_started = true;
    }

    pub(super) fn handler_was_busy(&mut self) {
        self.batch = 1;
    }

    /// How long to wait before the next job, if jobs keep failing.
    pub(super) fn outage_pause(&mut self) -> Option<Duration> {
        if self.streak.0.load(Relaxed) < OUTAGE_FAILURES {
            self.backoff = Backoff::default();
            return None;
        }
        self.batch = 1;
        std::mem::take(&mut self.has_started)
            .then(|| self.backoff.after_failure().min(LONGEST_OUTAGE_PAUSE))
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
}
