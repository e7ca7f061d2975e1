//! The time before the stop: start-up, and then serving.

use std::future::pending;

use tokio::time::Instant;

use super::inner::{Inner, Startup, Step};
use super::parts::{Outcome, catch_outcome};
use super::untracked::Untracked;
use crate::budget::traffic;
use crate::drain::{Phase, Unready, Until};
use crate::report::{Cause, verdict};

/// Returns when the stop has begun. Only one caller at a time serves, but each start-up is run.
pub(super) async fn serve_once(inner: &Inner, mut startup: Option<impl Future<Output: Outcome>>) {
    let is_first = inner.progress.step.send_if_modified(|step| {
        let is_first = *step == Step::NotCalled;
        *step = (*step).max(Step::StartingUp);
        is_first
    });
    if is_first && inner.parent.is_none() {
        log_budget(inner);
    }
    if let Some(late) = startup.take_if(|_| !is_first) {
        let _hold = inner.stages.hold_readiness(Unready::Starting, "starting");
        start_up(inner, late).await;
    }
    inner.startup.get_or_init(|| serve(inner, startup)).await;
}

/// Starts the parts, runs `startup`, and returns when the stop has begun.
async fn serve(inner: &Inner, startup: Option<impl Future<Output: Outcome>>) -> Startup {
    match startup {
        Some(_) => {
            let hold = inner.stages.hold_readiness(Unready::Starting, "starting");
            *inner.startup_hold.lock() = Some(hold);
        }
        // This comes before the parts start, because what they spawn may be work.
        None => count_residents(inner),
    }
    inner.parts.start(tokio::runtime::Handle::current());

    let life = async {
        let startup = match startup {
            Some(startup) => start_up(inner, startup).await,
            None => Startup::Completed,
        };
        count_residents(inner);
        if startup == Startup::Completed {
            *inner.startup_hold.lock() = None;
            #[cfg(feature = "metrics")]
            inner.metered.get().inspect(|()| crate::report::metrics::warn_if_unheard());
        }
        inner.progress.step.send_replace(Step::Running);
        tokio::select! {
            biased;
            () = inner.drain.reached(Phase::LameDuck) => startup,
            never = follow_untracked(inner) => never,
            never = sample_traffic(inner) => never,
        }
    };
    tokio::select! {
        biased;
        startup = life => startup,
        never = inner.announce_when_ready() => never,
        never = report_readiness(inner) => never,
        never = inner.keep_publishing_metrics() => never,
    }
}

fn log_budget(inner: &Inner) {
    log!(info, "shutdown budget: {}", inner.plan);
    if let Some(shortfall) = &inner.plan.shortfall {
        let advice = verdict::longer_grace(&inner.plan, inner.scope());
        crate::log::warn(&format!("shutdown budget: {shortfall}; {advice}"));
    }
}

async fn start_up(inner: &Inner, startup: impl Future<Output: Outcome>) -> Startup {
    let outcome = tokio::select! {
        biased;
        outcome = catch_outcome(startup) => outcome,
        () = inner.drain.reached(Phase::LameDuck) => return Startup::Incomplete,
    };
    let Some(error) = outcome.error() else { return Startup::Completed };
    inner.fail("start-up", &error);
    inner.begin(Cause::Failed("start-up".to_owned()));
    Startup::Incomplete
}

/// Notes the tasks and threads that start-up has left, the first time that it is called.
fn count_residents(inner: &Inner) {
    // A child shares the runtime with a parent that may serve on, so a count would tell it nothing.
    if inner.parent.is_none() && !inner.plan.patience.short.is_zero() {
        inner.untracked.get_or_init(|| Untracked::new(inner.stages.clone(), inner.scope()));
    }
}

async fn sample_traffic<T>(inner: &Inner) -> T {
    loop {
        inner.drain.next_arrival().await;
        let is_dense = inner.traffic.lock().add(Instant::now());
        if is_dense {
            traffic::rest().await;
        }
    }
}

async fn follow_untracked<T>(inner: &Inner) -> T {
    match inner.untracked.get() {
        Some(untracked) => untracked.keep_lowering_baseline().await,
        None => pending().await,
    }
}

/// Reports each change of readiness. The stop has a line of its own.
async fn report_readiness<T>(inner: &Inner) -> T {
    let child = inner.child_name();
    loop {
        inner.drain.until(Until::Ready(false)).await;
        let Err(reason) = inner.drain.state().readiness() else { continue };
        // What a child inherits is its parent's to report.
        let is_own =
            inner.parent.as_ref().is_none_or(|parent| parent.drain.state().readiness().is_ok())
                && !inner.drain.state().status().is_stopping();
        if is_own {
            log!(info, child, "not ready: {reason}");
            inner.notify_systemd(&format!("STATUS=not ready: {reason}\n"));
        }
        inner.drain.until(Until::Ready(true)).await;
        if is_own {
            log!(info, child, "ready: nothing holds readiness back");
            inner.notify_systemd("STATUS=serving\n");
        }
    }
}
