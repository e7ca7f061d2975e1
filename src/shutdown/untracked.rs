//! A net for work that was given to a plain `tokio::spawn`.
//!
//! tokio tells only how many tasks a runtime has. Those beyond the number at the end of start-up,
//! this crate's own aside, may be work. They may also be the idle connections of a pool, so the
//! wait for them lasts only while something happens.

use std::future::pending;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::{Interval, MissedTickBehavior, interval, sleep};

use super::stages::Stages;
use crate::budget::MIN_POLL;
use crate::drain::{Event, LinkKind};

/// The baseline is checked this often while serving.
const BASELINE_PERIOD: Duration = Duration::from_secs(1);
/// A stop looks for signs of progress this often.
const TICK: Duration = Duration::from_millis(100);

pub(super) struct Untracked {
    runtime: Handle,
    stages: Stages,
    /// How many tasks of other code are there for good.
    baseline: AtomicUsize,
    patience: Duration,
}

impl Untracked {
    /// Takes the tasks that the current runtime has now for the baseline.
    pub(super) fn new(stages: Stages, patience: Duration) -> Self {
        let mut untracked =
            Self { runtime: Handle::current(), stages, baseline: AtomicUsize::new(0), patience };
        untracked.baseline = AtomicUsize::new(untracked.foreign());
        untracked
    }

    pub(super) fn count(&self) -> usize {
        self.foreign().saturating_sub(self.baseline.load(Relaxed))
    }

    /// Lowers the baseline as tasks from start-up end, since each would otherwise hide one of work.
    /// It never raises it: pooled connections and older jobs would then hide work too.
    pub(super) async fn keep_lowering_baseline<T>(&self) -> T {
        let mut before = self.baseline.load(Relaxed);
        while self.baseline.load(Relaxed) > 0 {
            sleep(BASELINE_PERIOD).await;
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

    pub(super) fn watch(&self) -> Watch<'_> {
        let mut ticks = interval(TICK);
        // Time in which the process did not run proves nothing, so missed ticks are not made up.
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        ticks.reset();
        Watch { untracked: self, ticks, events: 0, fewest: self.count(), quiet: Duration::ZERO }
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

/// Measures, from the signal on, for how long no request has come and no task has ended.
pub(super) struct Watch<'a> {
    untracked: &'a Untracked,
    ticks: Interval,
    events: usize,
    /// The lowest count since the last request. Tasks that come and go for ever set no new low.
    fewest: usize,
    quiet: Duration,
}

impl Watch<'_> {
    pub(super) async fn keep_watching<T>(&mut self) -> T {
        loop {
            self.tick().await;
        }
    }

    /// Resolves when no untracked task is left, or the quiet has lasted too long.
    pub(super) async fn settled(&mut self) {
        let untracked = self.untracked;
        let given_up = async {
            self.look();
            while self.quiet < untracked.patience {
                self.tick().await;
            }
        };
        tokio::select! {
            biased;
            () = untracked.ended() => {}
            () = given_up => {}
        }
    }

    async fn tick(&mut self) {
        self.ticks.tick().await;
        self.quiet += TICK;
        self.look();
    }

    fn look(&mut self) {
        let stages = &self.untracked.stages;
        let kinds = [
            Event::Arrived,
            Event::Finished,
            Event::Dismissed,
            Event::HandedBack,
            Event::Failed,
            Event::Uploaded,
        ];
        let events = kinds.into_iter().map(|event| stages.count(event)).sum();
        let count = self.untracked.count();
        if events != self.events || count < self.fewest {
            self.events = events;
            self.fewest = count;
            self.quiet = Duration::ZERO;
        }
    }
}
