//! What a `Shutdown` does with a signal, and with the sockets passed in, and what it tells the
//! watchdog.

use std::sync::Arc;

use super::inner::{Inner, Step};
use crate::budget::plan::Plan;
use crate::os::environment::{Environment, Process};
use crate::os::signals::{Disposition, Kind};
use crate::report::cause::Cause;

/// Whether an interrupt comes from a person, who has no load balancer to wait for.
pub(super) fn is_interactive(plan: &Plan) -> bool {
    Process.is_terminal() && !plan.platform.is_some_and(|platform| platform.sends_sigint)
}

/// Takes what was passed to the process. This is done early, before any child could inherit it.
#[cfg(all(unix, feature = "hyper"))]
pub(super) fn inherit(inner: &Inner) {
    inner.sockets.offer(crate::inherit::receive().map(|(sockets, channel)| {
        channel.into_iter().for_each(|channel| inner.predecessor.expect(channel));
        sockets
    }));
}

/// Returns a signal handler that stops `inner`, and does not keep it alive.
pub(super) fn stop_on_signal(
    inner: &Arc<Inner>,
) -> impl FnMut(&'static str, Kind) -> Disposition + Send + use<> {
    let (progress, inner) = (inner.progress.clone(), Arc::downgrade(inner));
    move |name, kind| {
        let Some(inner) = inner.upgrade() else {
            // A `Shutdown` that was dropped unused must not leave a process that ignores signals.
            let has_stopped = progress.stop.get().is_some();
            return if has_stopped { Disposition::Handled } else { Disposition::Default };
        };
        let cause = Cause::Signal(name);
        match kind {
            Kind::Interrupt if is_interactive(&inner.plan) => _ = inner.begin_without_delay(cause),
            Kind::Interrupt | Kind::Plain => _ = inner.begin(cause),
            Kind::RepeatedInterrupt => inner.hurry(),
            #[cfg(windows)]
            Kind::ConsoleClosing => {
                inner.begin_with(cause, &inner.plan.within(crate::budget::times::CONSOLE_GRACE));
            }
        }
        Disposition::Handled
    }
}

/// Returns a function that says why the process is still there at the end of its grace.
pub(super) fn explain_overrun(inner: &Arc<Inner>) -> impl FnOnce() -> String + Send + use<> {
    let (progress, inner) = (inner.progress.clone(), Arc::downgrade(inner));
    move || {
        let step = *progress.step.borrow();
        let why = match step {
            Step::NotCalled => {
                "start-up never reached Shutdown::run; call it, and put a slow start-up in run_with"
            }
            Step::StartingUp => {
                "start-up never yielded to the signal; move its synchronous work to spawn_blocking"
            }
            Step::Running => "a thread is blocked, so move blocking work to spawn_blocking",
            Step::Returned => {
                "the stop was over, but the process did not exit, probably for a blocked thread"
            }
        };
        match inner.upgrade().filter(|_| step == Step::Running) {
            Some(inner) => format!("{why}; {}", inner.snapshot()),
            None => why.to_owned(),
        }
    }
}
