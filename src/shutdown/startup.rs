//! The time before the stop: start-up, and then serving.

use super::inner::{Inner, Startup, Step};
use super::parts::{Outcome, catch_outcome};
use crate::drain::{Phase, Unready, Until};
use crate::report::{Cause, verdict};

/// Starts the parts, runs `startup`, and returns when the stop has begun.
pub(super) async fn serve(inner: &Inner, startup: Option<impl Future<Output: Outcome>>) -> Startup {
    let step = &inner.progress.step;
    if step.send_replace(Step::StartingUp) == Step::NotCalled && inner.parent.is_none() {
        log_budget(inner);
    }
    if startup.is_some() {
        *inner.startup_hold.lock() =
            Some(inner.stages.hold_readiness(Unready::Starting, "starting"));
    }
    inner.parts.start(tokio::runtime::Handle::current());

    let life = async {
        let startup = start_up(inner, startup).await;
        step.send_replace(Step::Running);
        inner.drain.reached(Phase::LameDuck).await;
        startup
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

async fn start_up(inner: &Inner, startup: Option<impl Future<Output: Outcome>>) -> Startup {
    if let Some(startup) = startup {
        let outcome = tokio::select! {
            biased;
            outcome = catch_outcome(startup) => outcome,
            () = inner.drain.reached(Phase::LameDuck) => return Startup::Incomplete,
        };
        if let Some(error) = outcome.error() {
            inner.fail("start-up", &error);
            inner.begin(Cause::Failed("start-up".to_owned()));
            return Startup::Incomplete;
        }
    }
    *inner.startup_hold.lock() = None;
    Startup::Completed
}

/// Reports each change of readiness. The stop has a line of its own.
async fn report_readiness<T>(inner: &Inner) -> T {
    let child = inner.child_name();
    loop {
        inner.drain.until(Until::Ready(false)).await;
        let Err(reason) = inner.drain.readiness() else { continue };
        // What a child inherits is its parent's to report.
        let is_own = inner.parent.as_ref().is_none_or(|parent| parent.drain.readiness().is_ok())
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
