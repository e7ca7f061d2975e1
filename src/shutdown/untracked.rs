//! Counts the tasks that were given to a plain `tokio::spawn`.
//!
//! tokio tells only how many tasks a runtime has. Those beyond the number at the end of start-up
//! are *newer*, and likely to be work. The others are likely to be pools, clients and loops, but a
//! writer with a backlog looks the same.

use std::future::pending;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::sleep;

use super::stages::Stages;
use crate::budget::MIN_POLL;
use crate::drain::LinkKind;
use crate::os::threads::Threads;
use crate::report::verdict::Scope;

/// The baseline is checked this often while serving.
const BASELINE_PERIOD: Duration = Duration::from_secs(1);
/// A stop looks for newer tasks this often while work runs.
const LOOK_PERIOD: Duration = Duration::from_millis(100);

/// tokio counts a task of ours for an instant after it has ended, and it looks newer for so long.
const TASK_RELEASE: Duration = Duration::from_micros(500);

pub(super) struct Untracked {
    runtime: Handle,
    stages: Stages,
    /// How many tasks of other code are there for good.
    baseline: AtomicUsize,
    /// The stop has seen a newer task. A count that falls does not say which task ended, so from
    /// then on any that is left may be that one.
    has_seen_newer: AtomicBool,
    /// This is `None` in a host's runtime, where the threads and the older tasks are the host's.
    pub(super) threads: Option<Threads>,
}

impl Untracked {
    /// Takes the tasks that the current runtime has now for the baseline.
    pub(super) fn new(stages: Stages, scope: Scope) -> Self {
        let runtime = Handle::current();
        let untracked = Self {
            threads: (scope == Scope::Process).then(|| Threads::new(runtime.clone())),
            runtime,
            stages,
            baseline: AtomicUsize::new(0),
            has_seen_newer: AtomicBool::new(false),
        };
        untracked.baseline.store(untracked.foreign(), Relaxed);
        untracked
    }

    /// The tasks that would be lost if the process ended now.
    pub(super) fn count(&self) -> usize {
        if self.threads.is_some() { self.foreign() } else { self.newer() }
    }

    fn newer(&self) -> usize {
        self.foreign().saturating_sub(self.baseline.load(Relaxed))
    }

    pub(super) fn has_seen_newer(&self) -> bool {
        self.has_seen_newer.load(Relaxed)
    }

    pub(super) fn look(&self) {
        if !self.has_seen_newer() && self.newer() > 0 {
            // Awaiting would let an older task end and hide this one.
            std::thread::sleep(TASK_RELEASE);
            self.has_seen_newer.fetch_or(self.newer() > 0, Relaxed);
        }
    }

    pub(super) async fn keep_looking<T>(&self) -> T {
        let look = async {
            loop {
                self.look();
                sleep(LOOK_PERIOD).await;
            }
        };
        tokio::select! {
            biased;
            never = look => never,
            never = self.lower_baseline(LOOK_PERIOD) => never,
        }
    }

    pub(super) async fn keep_lowering_baseline<T>(&self) -> T {
        self.lower_baseline(BASELINE_PERIOD).await
    }

    /// Lowers the baseline as tasks from start-up end, since each would otherwise hide one of work.
    /// It never raises it: pooled connections and older jobs would then hide work too.
    async fn lower_baseline<T>(&self, period: Duration) -> T {
        let mut before = self.baseline.load(Relaxed);
        // Most that end do so at once, before any work has come to take their place in the count.
        let mut pause = MIN_POLL;
        while self.baseline.load(Relaxed) > 0 {
            sleep(pause).await;
            pause = period.min(pause * 2);
            // One look can be too low, if it falls between a connection's accept and its spawn.
            let now = self.foreign();
            self.baseline.fetch_min(now.max(before), Relaxed);
            before = now;
        }
        pending().await
    }

    /// Resolves when no untracked task is left.
    pub(super) async fn ended(&self) {
        while self.count() > 0 {
            sleep(MIN_POLL).await;
        }
    }

    fn foreign(&self) -> usize {
        // One of our tasks may start or end between the two counts, and must not hide another.
        let before = self.own();
        let alive = self.runtime.metrics().num_alive_tasks();
        alive.saturating_sub(before.min(self.own()))
    }

    /// Exempt requests are left out: over HTTP/1 they have no task, and each would hide one.
    fn own(&self) -> usize {
        self.stages.linked(LinkKind::Task) + self.stages.linked(LinkKind::Connection)
    }
}
