//! What the clones of a `Shutdown` share, and what must happen at once when its stop begins.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::{OnceCell, watch};
use tokio::time::Instant;

use super::hook::Hooks;
use super::parts::Registry;
use super::process::Host;
use super::stages::{Stages, StagesHold};
use super::untracked::Untracked;
use crate::budget::HURRIED_CLEANUP;
use crate::budget::plan::Plan;
use crate::budget::timeline::Timeline;
use crate::budget::traffic::Samples;
use crate::drain::{Drain, LinkKind, Move, Phase, Tally, Until, printable};
use crate::report::verdict::Scope;
use crate::report::{Cause, Snapshot, Work};
use crate::sync::Mutex;

pub(super) struct Inner {
    pub(super) plan: Plan,
    /// The drain of the first stage.
    pub(super) drain: Drain,
    pub(super) parent: Option<Parent>,
    pub(super) stages: Stages,
    pub(super) parts: Registry,
    #[cfg(feature = "tokio-util")]
    pub(super) trackers: super::trackers::Trackers,
    pub(super) before_close: Mutex<Hooks>,
    pub(super) hooks: Mutex<Hooks>,
    /// This is set when start-up ends, unless plain tasks are not to be waited for.
    pub(super) untracked: OnceLock<Untracked>,
    pub(super) traffic: Mutex<Samples>,
    /// This fails readiness while start-up runs.
    pub(super) startup_hold: Mutex<Option<StagesHold>>,
    /// This is set once serving is over, by whichever call of `run` was driving it.
    pub(super) startup: OnceCell<Startup>,
    /// The signal and watchdog threads share this, and outlive the rest.
    pub(super) progress: Arc<Progress>,
    /// When a second Ctrl-C came.
    pub(super) hurried: watch::Sender<Option<Instant>>,
    pub(super) host: Host,
    pub(super) metered: OnceLock<()>,
}

/// What a child knows of the drain that it belongs to.
pub(super) struct Parent {
    pub(super) drain: Drain,
    pub(super) child_name: String,
}

pub(super) struct Progress {
    pub(super) step: watch::Sender<Step>,
    /// A stop can begin at any step.
    pub(super) stop: OnceLock<Stop>,
}

/// How far `run` has come.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Step {
    NotCalled,
    StartingUp,
    Running,
    Returned,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Startup {
    Completed,
    /// It failed or was interrupted, so the service was never ready.
    Incomplete,
}

/// A stop that has begun.
pub(super) struct Stop {
    pub(super) cause: Cause,
    pub(super) timeline: Timeline,
}

impl Inner {
    pub(super) fn new(plan: Plan, parent: Option<Parent>) -> Self {
        let stages = Stages::default();
        let progress =
            Progress { step: watch::Sender::new(Step::NotCalled), stop: OnceLock::new() };
        let drain = stages.add("main".to_owned(), parent.as_ref().map(|parent| &parent.drain));
        Self {
            plan,
            parts: Registry::new(drain.clone()),
            drain,
            parent,
            stages,
            #[cfg(feature = "tokio-util")]
            trackers: Default::default(),
            before_close: Mutex::default(),
            hooks: Mutex::default(),
            untracked: OnceLock::new(),
            traffic: Mutex::default(),
            startup_hold: Mutex::default(),
            startup: OnceCell::new(),
            progress: Arc::new(progress),
            hurried: watch::Sender::new(None),
            host: Host::default(),
            metered: OnceLock::new(),
        }
    }

    /// Resolves when start-up has ended and every readiness check passes.
    pub(super) async fn ready(&self) {
        let _ = self.progress.step.subscribe().wait_for(|&step| step >= Step::Running).await;
        self.drain.until(Until::Ready(true)).await;
    }

    pub(super) fn stop(&self) -> Option<&Stop> {
        self.progress.stop.get()
    }

    /// Begins the stop, unless it has begun. Any thread may call this.
    pub(super) fn begin(&self, cause: Cause) -> &Stop {
        self.begin_with(cause, &self.plan_for_host())
    }

    /// This never logs, because that could block the thread that catches signals.
    pub(super) fn begin_with(&self, cause: Cause, plan: &Plan) -> &Stop {
        let stop = self.progress.stop.get_or_init(|| {
            // This comes before any task hears of the stop, ends, and so hides another.
            self.untracked.get().inspect(|untracked| untracked.look());
            let mut plan = plan.clone();
            if cause == Cause::Replaced || self.host.predecessor.stand_down() {
                self.leave_queues();
                plan = plan.without_delay();
            }
            let reserves = self.hooks.lock().reserves();
            let stages = self.stages.list().len() as u32;
            let mut timeline = Timeline::new(&plan, Instant::now(), reserves, stages);
            if let (Cause::Parent, Some(parent)) = (&cause, &self.parent) {
                timeline = timeline.following(parent.drain.state().schedule());
            }
            Stop { cause, timeline }
        });
        self.arm_watchdog();
        self.stages.announce(&stop.timeline);
        self.drain.advance(Phase::LameDuck);
        self.stages.mark_stopping();
        stop
    }

    /// Another process serves on the same sockets, so their accept queues are its to empty.
    fn leave_queues(&self) {
        self.stages.drains().for_each(|drain| _ = drain.state().make(Move::Replace));
    }

    /// Ends every wait that comes before the cut.
    pub(super) fn hurry(&self) {
        self.hurried.send_modify(|at| _ = at.get_or_insert_with(Instant::now));
        self.arm_watchdog();
    }

    /// When the process has to be gone.
    pub(super) fn ends_at(&self) -> Option<Instant> {
        let hurried = self.hurried.borrow().map(|at| at + self.plan.cleanup.max(HURRIED_CLEANUP));
        self.stop()?.timeline.ends_at.into_iter().chain(hurried).min()
    }

    /// The time that is left, less what the hooks have reserved.
    pub(super) fn spare_time(&self) -> Duration {
        let left = self.ends_at().map(|end| end.saturating_duration_since(Instant::now()));
        left.unwrap_or(Duration::MAX).saturating_sub(self.hooks.lock().reserves())
    }

    pub(super) fn arm_watchdog(&self) {
        if let (Some(watchdog), Some(ends_at)) = (self.host.watchdog.get(), self.ends_at()) {
            watchdog.arm(ends_at.into_std());
        }
    }

    /// Makes the exit unclean.
    pub(super) fn fail(&self, name: &str, error: &str) {
        self.drain.state().record_own_failure(name, error);
        if *self.progress.step.borrow() == Step::Returned {
            // No verdict will tell of it, so it must be seen even with no subscriber.
            crate::log::error(&format!("{name} failed: {error}"));
        } else {
            log!(error, child = self.child_name(), "{name} failed: {error}");
        }
    }

    pub(super) fn child_name(&self) -> Option<&str> {
        self.parent.as_ref().map(|parent| parent.child_name.as_str())
    }

    pub(super) fn scope(&self) -> Scope {
        match (self.host.owned.get(), &self.parent) {
            (Some(()), None) => Scope::Process,
            _ => Scope::Embedded,
        }
    }

    /// What has become of all the work so far.
    pub(super) fn tally(&self) -> Tally {
        let mut tally = Tally::default();
        self.stages.drains().for_each(|drain| drain.state().tally(&mut tally));
        #[cfg(feature = "tokio-util")]
        self.trackers.tally(&mut tally);
        tally
    }

    pub(super) fn snapshot(&self) -> Snapshot {
        let stages = self.stages.list();
        let current =
            stages.iter().find(|stage| stage.drain.phase() != Phase::Drained).or(stages.last());
        let drain = current.map_or(&self.drain, |stage| &stage.drain);
        let tally = self.tally();
        Snapshot {
            // A stage that waits for its turn is still serving, but the process is not.
            phase: drain.phase().max(self.drain.phase().min(Phase::LameDuck)),
            stage: current.map(|stage| stage.name.clone()).unwrap_or_default(),
            readiness: self.drain.state().readiness(),
            cause: self.stop().map(|stop| stop.cause.clone()),
            time_left: drain.time_left(),
            in_flight: tally.running.values().sum(),
            connections: self.stages.linked(LinkKind::Connection),
            in_stop: tally.in_stop,
            ever: tally.ever,
            cut: tally.cut.values().sum(),
            work: Work::list(tally.running),
        }
    }

    /// Publishes the metrics, if they were asked for.
    pub(super) fn publish_metrics(&self) {
        #[cfg(feature = "metrics")]
        if self.metered.get().is_some() {
            let elapsed = self.stop().map(|stop| stop.timeline.start.elapsed()).unwrap_or_default();
            crate::report::metrics::publish(&self.snapshot(), self.child_name(), elapsed);
        }
    }

    /// Publishes the metrics regularly, if they were asked for. It never returns.
    pub(super) async fn keep_publishing_metrics<T>(&self) -> T {
        #[cfg(feature = "metrics")]
        if self.metered.get().is_some() {
            crate::report::metrics::describe();
            loop {
                self.publish_metrics();
                tokio::time::sleep(crate::budget::METRICS_PERIOD).await;
            }
        }
        std::future::pending().await
    }
}

/// Makes a name from the user safe for the log.
pub(super) fn label(name: impl fmt::Display) -> String {
    printable(&name.to_string(), 120)
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.host.predecessor.stand_down() {
            self.leave_queues();
        }
        if let Some((name, _)) = self.hooks.lock().list.front() {
            crate::log::warn(&format!(
                "a Shutdown was dropped before its hook \"{name}\" ran; put a start-up that can fail in run_with"
            ));
        }
    }
}
