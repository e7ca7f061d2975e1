//! Two workers that are replaced in turn, and restarted if they end, as an orchestrator would.

use std::collections::BTreeSet;
use std::time::Duration;

use rustix::process::Signal;
use tokio::time::{sleep, timeout};

use crate::support::server::Kind;
use crate::support::worker::WorkerProcess;

const JOBS: usize = 240;
const STEPS: usize = 10;
/// Turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(240);

/// Enough jobs to keep the workers busy through a failover. Each takes longer than a stop waits.
pub fn jobs() -> impl Iterator<Item = String> {
    (0..JOBS).map(|id| format!("j{id}:0:{STEPS}:{}", if id % 8 == 0 { 400 } else { 50 }))
}

pub struct Deploys {
    kind: Kind,
    settings: Vec<(String, String)>,
    /// The last two are running.
    workers: Vec<WorkerProcess>,
}

impl Deploys {
    /// `settings` are those of `drill_queue`: at least `URL`, `QUEUE` and `DEAD`.
    pub async fn start(kind: Kind, settings: &[(&str, &str)]) -> Self {
        let defaults = [("LEASE_MS", "10000"), ("ATTEMPTS", "30"), ("DRAIN_GRACE", "4s")];
        let settings = defaults.iter().chain(settings);
        let settings = settings.map(|&(name, value)| (name.to_owned(), value.to_owned())).collect();
        let mut deploys = Self { kind, settings, workers: Vec::new() };
        deploys.add().await;
        deploys.add().await;
        deploys
    }

    /// Deploys until a quarter of the jobs have ended, all through `failover`, and until every job
    /// has ended. No step may be missing. Returns how many steps ran twice.
    ///
    /// `failover` must not block the thread: give such calls to `spawn_blocking`.
    pub async fn through(mut self, failover: impl Future<Output = ()>) -> usize {
        let all = async {
            while self.ended() < JOBS / 4 {
                self.roll().await;
            }
            assert_eq!(
                self.lines("step ").len(),
                self.distinct("step "),
                "a deploy repeated a step"
            );
            let is_over = std::cell::Cell::new(false);
            let rolling = async {
                while !is_over.get() {
                    self.roll().await;
                }
            };
            tokio::join!(async { (failover.await, is_over.set(true)) }, rolling);
            assert!(self.ended() < JOBS, "the jobs had ended before the failover");
            while self.ended() < JOBS {
                self.roll().await;
            }
        };
        let is_in_time = timeout(PATIENCE, all).await.is_ok();
        let last = self.workers.last().unwrap().output();
        assert!(is_in_time, "{} of {JOBS} jobs have ended:\n{last}", self.ended());

        // These two began after the last job ended, so the failover is no excuse for them.
        self.roll().await;
        self.roll().await;
        for worker in self.workers.iter_mut().rev().take(2) {
            worker.stops_with(0).await;
        }
        assert_eq!(self.distinct("step "), JOBS * STEPS);
        assert!(!self.workers.iter().any(|worker| worker.output().contains("a job was buried")));
        self.lines("step ").len() - JOBS * STEPS
    }

    /// Starts a worker, and stops the oldest.
    async fn roll(&mut self) {
        sleep(Duration::from_millis(500)).await;
        self.add().await;
        let oldest = self.workers.iter_mut().nth_back(2).unwrap();
        if !oldest.has_ended() {
            oldest.signal(Signal::TERM);
        }
        assert!(oldest.exit().await.is_some(), "{}", oldest.output());
    }

    /// A worker does not start while the broker has no leader, so this tries until one does.
    async fn add(&mut self) {
        let settings: Vec<_> =
            self.settings.iter().map(|(name, value)| (&**name, &**value)).collect();
        loop {
            let mut worker = WorkerProcess::example("drill_queue", self.kind.name(), &settings);
            while !worker.has_ended() {
                if !worker.lines("working").is_empty() {
                    return self.workers.push(worker);
                }
                sleep(Duration::from_millis(20)).await;
            }
            sleep(Duration::from_millis(500)).await;
        }
    }

    fn lines(&self, start: &str) -> Vec<String> {
        self.workers.iter().flat_map(|worker| worker.lines(start)).collect()
    }

    fn distinct(&self, start: &str) -> usize {
        BTreeSet::from_iter(self.lines(start)).len()
    }

    fn ended(&self) -> usize {
        self.distinct("end ")
    }
}
