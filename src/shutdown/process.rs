//! What a `Shutdown` does when it speaks for its process: signals, the watchdog, systemd, and the
//! process that it replaces.

use std::future::pending;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::Notify;

#[cfg(not(all(unix, feature = "hyper")))]
use self::serverless::{Predecessor, Sockets};
use super::inner::{Inner, Step};
use crate::budget::plan::Plan;
use crate::budget::settings::DELAY_VARIABLE;
use crate::budget::{LONGEST, platform};
use crate::drain::{LinkKind, Move};
#[cfg(all(unix, feature = "hyper"))]
use crate::inherit::{Sockets, takeover::Predecessor};
use crate::os::environment::{Environment, Process};
use crate::os::signals::{Disposition, Kind, Signal};
use crate::os::systemd;
use crate::os::watchdog::Watchdog;
use crate::report::Cause;
use crate::report::verdict::{self, Scope};

/// Windows allows this long after a console closes or the system shuts down.
#[cfg(windows)]
const CONSOLE_GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Host {
    /// This is set once the `Shutdown` catches the signals, and so speaks for the process.
    pub(super) owned: OnceLock<()>,
    pub(super) watchdog: OnceLock<Watchdog>,
    pub(super) sockets: Sockets,
    pub(super) predecessor: Predecessor,
    /// SIGUSR2 goes here once restarts are set up.
    pub(super) restart_signal: OnceLock<Arc<Notify>>,
    /// Otherwise it goes here, because the thread that catches signals must not log.
    stray_signal: Notify,
    /// Each stop signal goes here, even if the stop has another cause.
    pub(super) stop_signal: Notify,
    /// This is set once a person has pressed Ctrl-C.
    pub(super) ctrl_c: OnceLock<()>,
}

impl Inner {
    /// Counts the open listeners of every stage, whoever opened them.
    pub(super) fn listeners(&self) -> usize {
        self.stages.drains().map(|drain| drain.state().linked(LinkKind::Intake)).sum()
    }

    /// The plan for a stop that begins now, with no more delay than this host has a use for.
    pub(super) fn plan_for_host(&self) -> Plan {
        if self.plan.delay_origin.is_none() && self.host.sockets.outlive_process(self.listeners()) {
            self.plan.without_delay()
        } else {
            self.plan.clone()
        }
    }

    /// What to do about requests that outlasted the delay.
    pub(super) fn advice_on_delay(&self) -> String {
        let was_probed =
            self.stages.drains().any(|drain| drain.state().status().has_made(Move::Probe));
        let longer = verdict::longer_delay(&self.plan, self.scope());
        if was_probed {
            return format!("shorten the interval between the load balancer's checks, or {longer}");
        }
        if self.plan.is_orchestrated() || self.scope() == Scope::Embedded {
            return longer;
        }
        // A load balancer may hear of a stop from a script, so this is no reason to skip the delay.
        let remedy = if platform::is_systemd_service(&Process) {
            "let systemd hold the socket, and a restart neither waits nor refuses clients"
                .to_owned()
        } else {
            format!("set {DELAY_VARIABLE}=0; if there is one, have it check /readyz, or {longer}")
        };
        format!("no load balancer has asked for readiness; if there is none, {remedy}")
    }

    pub(super) fn notify_systemd(&self, message: &str) {
        // Of two processes in a restart, only the one that is serving speaks for the service.
        let is_serving = !self.host.predecessor.is_serving()
            && !self.drain.state().status().has_made(Move::Replace);
        if self.host.owned.get().is_some() && is_serving {
            systemd::notify(message);
        }
    }

    /// systemd does not say how long it will wait for a stop, so it is told.
    pub(super) fn stopping_message(&self) -> String {
        let extension = systemd::extend_timeout(self.plan.grace.unwrap_or(LONGEST));
        format!("STOPPING=1\nSTATUS=stopping\n{extension}")
    }

    /// Takes up service once the process is ready. It never returns.
    pub(super) async fn announce_when_ready<T>(&self) -> T {
        let host = &self.host;
        self.ready().await;
        let fitness = host.sockets.check_all_taken();
        if host.predecessor.is_serving() {
            // The predecessor tells systemd, which does not listen to this process until then.
            host.predecessor.take_over(fitness).await;
        } else {
            self.notify_systemd("READY=1\nSTATUS=serving\n");
        }
        if host.owned.get().is_none() {
            return pending().await;
        }
        if let Some(period) = systemd::watchdog_period() {
            self.feed_systemds_watchdog(period);
        }
        loop {
            host.stray_signal.notified().await;
            self.serve_on("restart refused: SIGUSR2 came, but with_restart was not called");
        }
    }

    /// A task does this, so that it ends if the runtime hangs, and goes on through the stop.
    fn feed_systemds_watchdog(&self, period: Duration) {
        let drain = self.drain.clone();
        crate::drain::spawn(self.drain.state(), async move {
            loop {
                tokio::time::sleep(period).await;
                if drain.state().status().has_made(Move::Replace) {
                    return;
                }
                systemd::feed_watchdog();
            }
        });
    }

    /// Says why a restart did not happen.
    pub(super) fn serve_on(&self, why: &str) {
        crate::log::error(&format!("{why}; this process serves on"));
        self.notify_systemd(&format!("STATUS=serving; {why}\n"));
    }
}

/// Whether a debug build is being stopped at its developer's terminal, by hand or by a file watcher.
/// A terminal alone is no sign of that, since a pod, tmux and `docker run -t` have one too.
fn is_developers(plan: &Plan, signal: Signal) -> bool {
    // Whoever has set a delay and sends SIGTERM is trying a deploy.
    let is_trial = signal.kind == Kind::Stop && plan.delay_origin.is_some();
    cfg!(debug_assertions) && Process.is_terminal() && !plan.is_orchestrated() && !is_trial
}

/// Returns a signal handler that acts on `inner`, and does not keep it alive.
pub(super) fn on_signal(inner: &Arc<Inner>) -> impl FnMut(Signal) -> Disposition + Send + use<> {
    let progress = inner.progress.clone();
    let inner = Arc::downgrade(inner);
    move |signal| {
        // A `Shutdown` that was dropped unused, or whose start-up has failed and may be tried again,
        // must not leave a process that cannot be stopped.
        let cause = progress.stop.get().map(|stop| &stop.cause);
        let has_failed =
            matches!(cause, Some(Cause::Failed(_))) && *progress.step.borrow() == Step::Returned;
        let Some(inner) = inner.upgrade().filter(|_| !has_failed) else {
            let is_idle = (cause.is_none() || has_failed) && signal.kind != Kind::Restart;
            return if is_idle { Disposition::Default } else { Disposition::Handled };
        };
        let (host, plan, cause) = (&inner.host, &inner.plan, Cause::Signal(signal.name));
        let is_developers = is_developers(plan, signal);
        // Nothing has started that a stop could save, and `run` may be a long way off.
        let is_unused = *progress.step.borrow() == Step::NotCalled && inner.drain.in_flight() == 0;
        if signal.is_typed {
            host.ctrl_c.get_or_init(|| ());
        }
        match signal.kind {
            Kind::Restart => {
                host.restart_signal.get().map_or(&host.stray_signal, Arc::as_ref).notify_one();
                return Disposition::Handled;
            }
            _ if cfg!(unix) && is_unused && (signal.is_typed || is_developers) => {
                return Disposition::Default;
            }
            Kind::RepeatedInterrupt if inner.stop().is_some() => inner.hurry(),
            #[cfg(windows)]
            Kind::ConsoleClosing => _ = inner.begin_with(cause, &plan.within(CONSOLE_GRACE)),
            _ if is_developers => _ = inner.begin_with(cause, &plan.for_developer()),
            _ if signal.is_typed => _ = inner.begin_with(cause, &plan.without_delay()),
            _ => _ = inner.begin(cause),
        }
        host.stop_signal.notify_one();
        Disposition::Handled
    }
}

pub(super) fn start_watchdog(inner: &Arc<Inner>) -> std::io::Result<Watchdog> {
    let progress = inner.progress.clone();
    Watchdog::start(move || *progress.step.borrow() == Step::Returned, explain_overrun(inner))
}

/// Returns a function that says why the process is still there at the end of its grace.
fn explain_overrun(inner: &Arc<Inner>) -> impl FnOnce() -> String + Send + use<> {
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

/// Without the crate's own server on Unix, a process inherits nothing and replaces none.
#[cfg(not(all(unix, feature = "hyper")))]
mod serverless {
    #[derive(Default)]
    pub(crate) struct Sockets {}

    impl Sockets {
        pub(crate) fn receive(&self, _: &Predecessor) {}

        pub(crate) fn outlive_process(&self, _listeners: usize) -> bool {
            false
        }

        pub(crate) fn check_all_taken(&self) -> Result<(), String> {
            Ok(())
        }
    }

    #[derive(Default)]
    pub(crate) struct Predecessor {}

    impl Predecessor {
        pub(crate) fn is_serving(&self) -> bool {
            false
        }

        pub(crate) fn stand_down(&self) -> bool {
            false
        }

        pub(crate) async fn take_over(&self, _fitness: Result<(), String>) {}

        pub(crate) async fn exited(&self) {}

        pub(crate) fn report(&self, _is_clean: bool) {}
    }
}
