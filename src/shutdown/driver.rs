//! The order of a stop. Times are the latest for the default budget.
//!
//! ```text
//!  0 s  signal: LameDuck ─┬─ the delay, 5 s or up to 15 s with traffic ─┐
//!                         └─ before_close hooks ────────────────────────┤
//!  5 s  for each stage:                                                 ▼
//!         Closing      until what has arrived is admitted, usually 1 s
//!         Draining     until no work is left, at most to 24 s
//!         Cancelling   the same; the last call at 24.5 s, and the cut at 25 s
//!       jobs are handed back, at most 2 s; workers are dropped
//!       Drained ─┬─ plain and background tasks end, in half of what is left ─┐
//!                │  actors end, then clean-up hooks, at most to 29 s         │
//!                └─ servers and connections end, at most to 25 s, or cut ────┤
//!       admin servers are dropped; a predecessor exits; the verdict          ▼
//! 29 s  the watchdog
//! ```
//!
//! A second Ctrl-C ends every wait that comes before the cut.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::hook::Hooks;
use super::inner::{Inner, Startup, Step};
use super::leftovers::{self, Leftovers};
use super::parts::Role;
use super::stages::Stage;
use super::untracked::Untracked;
use crate::budget::parse::{Delay, rounded};
use crate::budget::timeline::{Timeline, earlier};
use crate::budget::traffic::{Arrived, Traffic, wait_out};
use crate::budget::{ABORT_WAIT, MIN_SHARE, PROGRESS_PERIOD, VERDICT_TIME};
use crate::drain::{Drain, Event, LinkKind, Move, Phase, Until, WorkKind, printable};
use crate::report::{Cause, HookOutcome, Observed, PhaseTime, Report, verdict};
use crate::sync::Mutex;

/// Sees a stop through. The first stage must have reached `LameDuck`.
pub(super) async fn drive(inner: Arc<Inner>) -> Report {
    // If no cause is known, someone advanced this drain or an ancestor.
    let stop = inner.begin(match &inner.parent {
        Some(parent) if parent.drain.phase() > Phase::Serving => Cause::Parent,
        _ => Cause::Requested("the drain was started".to_owned()),
    });
    let driver = Driver {
        inner: &inner,
        cause: &stop.cause,
        timeline: &stop.timeline,
        phases: Mutex::default(),
        observed: Mutex::default(),
        missed_deadline: AtomicBool::new(false),
    };
    tokio::select! {
        biased;
        report = driver.run() => report,
        never = driver.report_progress() => never,
        never = inner.keep_publishing_metrics() => never,
    }
}

struct Driver<'a> {
    inner: &'a Inner,
    cause: &'a Cause,
    timeline: &'a Timeline,
    /// Each phase that was entered, and when.
    phases: Mutex<Vec<(Phase, Instant)>>,
    observed: Mutex<Observed>,
    /// Whether anything was still running when the time for the cut came.
    missed_deadline: AtomicBool,
}

/// The phases, in order.
impl Driver<'_> {
    async fn run(&self) -> Report {
        match self.inner.untracked.get() {
            Some(untracked) => self.end_work_and(untracked).await,
            None => self.end_work().await,
        }
        self.drained().await;
        // A supervisor kills what is left of a service when its newest process ends.
        self.wait(self.verdict_due(), self.inner.host.predecessor.exited()).await;
        self.conclude()
    }

    async fn end_work(&self) {
        self.lame_duck().await;
        let mut next = 0;
        // The list is read each time, because stages can still be added.
        while let [stage, later @ ..] = &self.inner.stages.list()[next..] {
            let later = later.len() as u32;
            self.closing(stage, later).await;
            if !self.draining(stage, later).await && !self.cancelling(stage, later).await {
                self.cut(stage, later).await;
            }
            next += 1;
        }
        // A worker need not hold guards, so it may be all that is left.
        if !self.wait_until_cut(0, self.work_ended()).await
            && timeout(self.timeline.settle, self.work_ended()).await.is_err()
        {
            self.abort_as_cut(Role::Worker);
        }
    }

    /// Ends the work, and watches for what it gives to a plain `tokio::spawn`.
    async fn end_work_and(&self, untracked: &Untracked) {
        tokio::select! {
            biased;
            () = self.end_work() => untracked.look(),
            never = untracked.keep_looking() => never,
        }
    }

    async fn lame_duck(&self) {
        let inner = self.inner;
        let stages = inner.stages.list();
        let has_server =
            inner.parts.has(Role::Server) || stages.iter().any(|stage| listens(&stage.drain));
        let had_traffic = has_server && inner.startup.get() == Some(&Startup::Completed);
        let delay = if had_traffic { self.timeline.delay } else { Delay::NONE };

        let cut = inner.drain.time_left().map(|left| format!(", work is cut in {}", rounded(left)));
        let hint = inner.host.ctrl_c.get().map_or("", |()| "; press Ctrl-C again to hurry");
        let cut = cut.unwrap_or_default();
        let cause = self.cause;
        let readiness = if *cause == Cause::Replaced { "holds" } else { "fails" };
        inner.notify_systemd(&inner.stopping_message());
        self.enter(
            Phase::LameDuck,
            None,
            &format!("{cause}; readiness {readiness}, delay {delay}{cut}{hint}"),
        );

        let reserves = inner.before_close.lock().reserves();
        let hooks_end = self.timeline.before_close_ends(reserves, stages.len() as u32 - 1);
        let hooks_end = || inner.hurried.borrow().or(hooks_end);
        let hooks = self.run_hooks(&inner.before_close, hooks_end);
        tokio::join!(self.wait(None, self.delay(delay)), hooks);
        self.run_last_hooks(&inner.before_close, hooks_end).await;
    }

    async fn closing(&self, stage: &Stage, later: u32) {
        let drain = &stage.drain;
        let timeline = self.timeline;
        self.advance(stage, Phase::Closing, "only requests already sent are let in");
        if *self.cause == Cause::Parent {
            self.wait(timeline.checkpoint_of(later), drain.reached(Phase::Draining)).await;
            return;
        }
        // Requests get the closing window to arrive. Those that have arrived are admitted however
        // long that takes, up to half of the time that is left for work.
        let gone = |kinds| drain.until(Until::Gone(kinds));
        let admitted = async {
            let _ =
                timeout(timeline.closing, gone(&[LinkKind::Intake, LinkKind::Connection])).await;
            gone(&[LinkKind::Admitting]).await;
        };
        self.wait(timeline.closing_ends(Instant::now(), later), admitted).await;
    }

    /// Returns whether the work ended.
    async fn draining(&self, stage: &Stage, later: u32) -> bool {
        self.advance(stage, Phase::Draining, "new work is refused");
        self.wait(self.timeline.checkpoint_of(later), stage.drain.drained()).await
    }

    /// Returns whether the work ended.
    async fn cancelling(&self, stage: &Stage, later: u32) -> bool {
        self.advance(stage, Phase::Cancelling, "work is told to checkpoint");
        if self.wait(self.timeline.last_call_of(later), stage.drain.drained()).await {
            return true;
        }
        stage.drain.state().make(Move::LastCall);
        self.wait_until_cut(later, stage.drain.drained()).await
    }

    async fn cut(&self, stage: &Stage, later: u32) {
        let child = self.inner.child_name();
        let in_flight = stage.drain.in_flight();
        log!(warn, child, stage = stage.name, in_flight, "shutdown: time is up: work is cut");
        stage.drain.cut();
        if later > 0 {
            // Work that is being dropped may still need the next stage.
            let deadline = Instant::now() + self.timeline.stagger / 3;
            self.wait(Some(deadline), stage.drain.drained()).await;
        }
    }

    /// Ends the last parts that could still use a resource, as far as that can be done. Returns
    /// how many threads are still busy.
    async fn end_leftovers(&self) -> usize {
        let parts = &self.inner.parts;
        let moment = ABORT_WAIT.max(self.timeline.settle / 8);
        // Work that was cut is being dropped, and its senders with it.
        let _ = timeout(moment, self.work_ended()).await;
        let mut leftovers = Leftovers::new(self.inner, self.timeline);
        let has_actors = parts.has(Role::Actor);
        leftovers.wait().await;
        let dropped =
            async { tokio::join!(parts.ended(Role::Loop), parts.ended(Role::Background)) };
        if timeout(moment, dropped).await.is_err() {
            self.abort_as_cut(Role::Loop);
            self.abort_as_cut(Role::Background);
        }
        self.end_actors().await;
        if has_actors {
            leftovers.wait_again().await;
        }
        leftovers.busy_threads()
    }

    async fn drained(&self) {
        self.enter(Phase::Drained, None, "ending other tasks, and closing resources");
        let hooks_end = || self.verdict_due();
        let close_resources = async {
            let threads = self.end_leftovers().await;
            // A task may fail and end because a hook closes its pool, so it is counted before that.
            let untracked = threads + self.count_untracked().await;
            if untracked > 0 {
                leftovers::warn_of(untracked);
            }
            self.run_hooks(&self.inner.hooks, hooks_end).await;
            untracked
        };
        let (before_hooks, ()) = tokio::join!(close_resources, self.end_servers());
        self.run_last_hooks(&self.inner.hooks, hooks_end).await;
        self.inner.parts.abort(Role::Admin);
        let plain = if before_hooks > 0 { before_hooks } else { self.count_untracked().await };
        self.observed.lock().untracked = plain + self.inner.stages.count(Event::Abandoned);
    }

    /// The connections of a client that has just been dropped get a moment to end.
    async fn count_untracked(&self) -> usize {
        let Some(untracked) = self.inner.untracked.get() else { return 0 };
        let moment = MIN_SHARE.min(self.inner.spare_time() / 8);
        timeout(moment, untracked.ended()).await.map_or_else(|_| untracked.count(), |()| 0)
    }

    fn conclude(&self) -> Report {
        let inner = self.inner;
        let entered = self.phases.lock().clone();
        let ends = entered.iter().skip(1).map(|&(_, at)| at).chain([Instant::now()]);
        let phases = entered.iter().zip(ends);
        let phases = phases.map(|(&(phase, at), end)| PhaseTime { phase, elapsed: end - at });
        let mut observed = std::mem::take(&mut *self.observed.lock());
        observed.phases = phases.collect();
        observed.more_time = self.advice();
        observed.was_hurried = inner.hurried.borrow().is_some();
        let report = Report::new(self.cause.clone(), inner.tally(), observed);

        inner.publish_metrics();
        report.log(inner.child_name());
        inner.host.predecessor.report(report.is_clean());
        // A parent that is stopping answers for its child.
        if let Some(parent) = &inner.parent
            && parent.drain.state().status().is_stopping()
            && !report.is_clean()
        {
            let verdict = printable(&report.to_string(), 400);
            parent.drain.state().record_failure(&parent.child_name, &verdict);
        }
        inner.progress.step.send_replace(Step::Returned);
        report
    }
}

/// The steps inside the phases.
impl Driver<'_> {
    /// Serves on until the load balancer has stopped sending, or someone closes the drain.
    async fn delay(&self, delay: Delay) {
        let inner = self.inner;
        let closing = inner.drain.reached(Phase::Closing);
        if *self.cause == Cause::Parent {
            // A child admits requests for as long as its parent does.
            closing.await;
            return;
        }
        // What a later stage admits is traffic only if it has a port.
        let arrived = || {
            let count = |drain: &Drain| drain.state().count(Event::Arrived);
            let later: Vec<Drain> = inner.stages.drains().skip(1).filter(listens).collect();
            let first = later.first().filter(|_| !listens(&inner.drain)).unwrap_or(&inner.drain);
            Arrived {
                first: count(first),
                all: later.iter().chain([&inner.drain]).map(count).sum(),
            }
        };
        let earlier = inner.traffic.lock().clone();
        let traffic = tokio::select! {
            biased;
            () = closing => return,
            traffic = wait_out(self.timeline.start, delay, earlier, arrived) => traffic,
        };
        if traffic != Traffic::Stopped {
            let (waited, advice) = (rounded(delay.max), inner.advice_on_delay());
            crate::log::warn(&format!(
                "shutdown: requests were still arriving when the delay ended after {waited}, so some may be lost; {advice}"
            ));
            self.observed.lock().traffic = traffic;
        }
    }

    async fn work_ended(&self) {
        for drain in self.inner.stages.drains() {
            drain.drained().await;
        }
        self.inner.parts.ended(Role::Worker).await;
        #[cfg(feature = "tokio-util")]
        self.inner.trackers.emptied().await;
    }

    /// Waits for actors, which end when the servers have dropped their senders.
    async fn end_actors(&self) {
        let parts = &self.inner.parts;
        if self.wait_until_cut(0, parts.ended(Role::Actor)).await {
            return;
        }
        // The cut has only now freed the last senders, so the actors share the time of the hooks.
        let share = time_until(self.verdict_due()).unwrap_or_default() / 2;
        if timeout(share, parts.ended(Role::Actor)).await.is_err() {
            for name in parts.abort(Role::Actor) {
                let why = "it did not end; does main, a hook or an admin server still hold a sender, \
                           or is its backlog too long?";
                self.inner.fail(&name, why);
            }
        }
    }

    /// Waits for the last responses to reach their sockets.
    async fn end_servers(&self) {
        let inner = self.inner;
        let ended = || async {
            inner.parts.ended(Role::Server).await;
            for drain in inner.stages.drains() {
                drain.until(Until::Gone(&[LinkKind::Connection, LinkKind::Routed])).await;
            }
        };
        if self.wait_until_cut(0, ended()).await {
            return;
        }
        inner.stages.drains().for_each(|drain| drain.cut());
        if timeout(ABORT_WAIT.max(self.timeline.settle / 2), ended()).await.is_ok() {
            return;
        }
        // A connection that ignores the cut is on a blocked thread, and may owe anything.
        for drain in inner.stages.drains() {
            for _ in 0..drain.state().linked(LinkKind::Connection) {
                drain.state().record_cut(Some((WorkKind::Connection, "did not close".into())));
            }
        }
        for name in inner.parts.abort(Role::Server) {
            inner.fail(&name, "it did not end; was it given its listener's closed() future?");
        }
    }

    fn abort_as_cut(&self, role: Role) {
        for name in self.inner.parts.abort(role) {
            self.inner.drain.state().record_cut(Some((WorkKind::Task, name.into())));
        }
    }

    /// Runs the hooks that were added after the others had run, and takes no more.
    async fn run_last_hooks(&self, hooks: &Mutex<Hooks>, end: impl Fn() -> Option<Instant>) {
        while !hooks.lock().close_if_empty() {
            self.run_hooks(hooks, &end).await;
        }
    }

    async fn run_hooks(&self, hooks: &Mutex<Hooks>, end: impl Fn() -> Option<Instant>) {
        let child = self.inner.child_name();
        loop {
            let was_hurried = self.inner.hurried.borrow().is_some();
            let left = time_until(end());
            let Some((name, hook, limit)) = hooks.lock().next(left) else { return };
            // A limit that was set before the hurry may be more than there now is for all hooks.
            let interrupt = async {
                if was_hurried {
                    pending().await
                } else {
                    self.hurried().await
                }
                sleep(time_until(end()).unwrap_or_default() / 2).await;
            };
            let report = hook.run(name, &self.inner.drain, limit, interrupt).await;
            match report.outcome() {
                HookOutcome::Succeeded => log!(info, child, "shutdown: {report}"),
                _ => log!(error, child, "shutdown: {report}"),
            }
            self.observed.lock().hooks.push(report);
        }
    }
}

/// Waiting and reporting.
impl Driver<'_> {
    /// Returns whether `event` came before the deadline and before a second Ctrl-C.
    async fn wait(&self, deadline: Option<Instant>, event: impl Future<Output = ()>) -> bool {
        let expired = async {
            match deadline {
                Some(deadline) => sleep_until(deadline).await,
                None => pending().await,
            }
        };
        tokio::select! {
            biased;
            () = event => true,
            () = expired => false,
            () = self.hurried() => false,
        }
    }

    /// Waits until the cut of the stage that has `later` stages after it.
    async fn wait_until_cut(&self, later: u32, event: impl Future<Output = ()>) -> bool {
        let in_time = self.wait(self.timeline.cut_of(later), event).await;
        self.missed_deadline.fetch_or(!in_time, Relaxed);
        in_time
    }

    fn verdict_due(&self) -> Option<Instant> {
        self.inner.ends_at().map(|end| earlier(end, VERDICT_TIME))
    }

    async fn hurried(&self) {
        let _ = self.inner.hurried.subscribe().wait_for(Option::is_some).await;
    }

    /// A longer grace helps only if it was this stop's own deadline that cut the work.
    fn advice(&self) -> Option<String> {
        if self.inner.hurried.borrow().is_some() {
            return Some("the stop was hurried".to_owned());
        }
        (self.missed_deadline.load(Relaxed) && *self.cause != Cause::Parent)
            .then(|| verdict::longer_grace(&self.inner.plan, self.inner.scope()))
    }

    fn advance(&self, stage: &Stage, phase: Phase, what: &str) {
        self.enter(phase, Some(stage), what);
        stage.drain.advance(phase);
    }

    fn enter(&self, phase: Phase, stage: Option<&Stage>, what: &str) {
        let at = if phase == Phase::LameDuck { self.timeline.start } else { Instant::now() };
        self.phases.lock().push((phase, at));
        let stages = self.inner.stages.list();
        let stage = stage.filter(|_| stages.len() > 1).map(|stage| stage.name.as_str());
        let in_flight: usize = stages.iter().map(|stage| stage.drain.in_flight()).sum();
        log!(info, child = self.inner.child_name(), stage, in_flight, "shutdown: {phase}: {what}");
        self.inner.publish_metrics();
    }

    async fn report_progress<T>(&self) -> T {
        loop {
            sleep(PROGRESS_PERIOD).await;
            let snapshot = format!("{}{}", self.inner.snapshot(), leftovers::describe(self.inner));
            self.inner.notify_systemd(&format!("STATUS=stopping: {snapshot}\n"));
            log!(info, child = self.inner.child_name(), "shutdown: waiting: {snapshot}");
        }
    }
}

fn listens(drain: &Drain) -> bool {
    drain.state().linked(LinkKind::Intake) > 0
}

fn time_until(deadline: Option<Instant>) -> Option<Duration> {
    deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
}
