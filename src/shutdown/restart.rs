//! The old process's side of a restart in place.

use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix::process::Signal;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::handle::Shutdown;
use super::inner::{Inner, Step};
use super::parts::Role;
use crate::budget::{DEFAULT_GRACE, LONGEST, SetupError};
use crate::drain::Phase;
use crate::inherit::successor::{Heir, Program, Successor, lost_nothing};
use crate::inherit::takeover::Channel;
use crate::os::systemd;
use crate::report::Cause;

/// A successor has this long to become ready. Waiting costs little, as the old process serves on.
const RESTART_TIMEOUT: Duration = Duration::from_secs(60);
/// systemd has this long to confirm that it has read the new process's id.
const CONFIRMATION: Duration = Duration::from_secs(3);
/// A signal that has been sent is seen within this time, on a busy machine too.
const SIGNAL_TRANSIT: Duration = Duration::from_secs(1);

impl Shutdown {
    /// Restarts in place on SIGUSR2, with no refused connection and no load balancer.
    ///
    /// The process starts the program that is now at its path, with the same arguments and
    /// environment, and passes it the sockets that [`serve`](Self::serve) opened. Once the new
    /// process has started up and passed its readiness checks, it takes over. This one then stops
    /// with [`Cause::Replaced`] and no delay. Under systemd, the new one becomes the main process.
    ///
    /// If the new process fails, or is not ready in 60 s, it is ended and this one serves on. Where
    /// a restart cannot work, as in a container's first process, the signal is refused. The log says
    /// why in either case. A signal that comes during a restart starts another one afterwards, so
    /// the newest program ends up running.
    ///
    /// This also [catches the stop signals](Self::with_signals). The runtime must have I/O enabled.
    ///
    /// ```no_run
    /// let shutdown = tower_drain::Shutdown::from_env()?.with_restart()?;
    /// # Ok::<(), tower_drain::BoxError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if the signal cannot be caught, the program's path cannot be found, or restarts have
    /// been set up already.
    pub fn with_restart(self) -> Result<Self, SetupError> {
        self.with_restart_timeout(RESTART_TIMEOUT)
    }

    /// Works as [`with_restart`](Self::with_restart) does, and gives the new process `timeout` to
    /// become ready. Call one or the other.
    ///
    /// # Errors
    ///
    /// Fails as `with_restart` does, and if `timeout` is zero or more than a year.
    pub fn with_restart_timeout(self, timeout: Duration) -> Result<Self, SetupError> {
        if timeout.is_zero() || timeout > LONGEST {
            let problem = "it must be more than zero, and at most a year";
            return Err(SetupError::setting("restart timeout", &format!("{timeout:?}"), problem));
        }
        let signal = Arc::new(Notify::new());
        if self.inner.host.restart_signal.set(signal.clone()).is_err() {
            let problem = "call with_restart or with_restart_timeout, and only once";
            return Err(SetupError::system("set up restarts twice", problem));
        }
        let program = Program::current()
            .map_err(|error| SetupError::system("find the program's path", error))?;
        let shutdown = self.with_signals()?;
        let restarts = Restarts { program, timeout, signal };
        // A stop waits for a worker, so it also waits for a successor that has to be ended.
        shutdown.worker("restart", restarts.run(Arc::downgrade(&shutdown.inner)));
        Ok(shutdown)
    }
}

struct Restarts {
    program: Program,
    timeout: Duration,
    signal: Arc<Notify>,
}

impl Restarts {
    /// Answers each signal until the stop begins.
    async fn run(self, owner: Weak<Inner>) -> Result<(), String> {
        while let Some(next) = owner.upgrade().map(|inner| self.next_signal(&inner)) {
            let (true, Some(inner)) = (next.await, owner.upgrade()) else { break };
            let mut is_asked_again = false;
            let heir = tokio::select! {
                biased;
                outcome = self.restart(&inner) => outcome?,
                never = self.note_signals(&mut is_asked_again) => never,
            };
            if is_asked_again {
                self.signal.notify_one();
            }
            if let Some(heir) = heir {
                return self.give_way(&inner, heir).await;
            }
        }
        Ok(())
    }

    /// Resolves to `false` if the stop begins first. A signal during start-up waits for its end,
    /// because there may be more sockets to come.
    fn next_signal(&self, inner: &Inner) -> impl Future<Output = bool> + use<> {
        let mut step = inner.progress.step.subscribe();
        let gave_way = inner.host.predecessor.gave_way();
        let signal = self.signal.clone();
        let signalled = async move {
            let _ = step.wait_for(|&step| step >= Step::Running).await;
            gave_way.await;
            signal.notified().await;
        };
        let stopping = inner.drain.reached(Phase::LameDuck);
        async {
            tokio::select! {
                biased;
                () = stopping => false,
                () = signalled => true,
            }
        }
    }

    /// The program may have changed since the successor was started, so no signal is dropped.
    async fn note_signals<T>(&self, is_asked_again: &mut bool) -> T {
        loop {
            self.signal.notified().await;
            *is_asked_again = true;
            log!(info, "restart: another one will follow this one");
        }
    }

    /// Returns the new process if it has taken over. Fails only if the restart is cut short by a
    /// stop, and makes that stop unclean.
    async fn restart(&self, inner: &Inner) -> Result<Option<Heir>, String> {
        // This is not `RELOADING=1`, which would put the unit's `TimeoutStartSec=` on the restart.
        inner.notify_systemd("STATUS=restarting\n");
        let mut successor = match self.start(inner).await {
            Ok(successor) => successor,
            Err(reason) => {
                inner.serve_on(&format!("restart refused: {reason}"));
                return Ok(None);
            }
        };
        let id = successor.id;
        log!(info, "restart: started {} as process {id}", self.program);

        let outcome = tokio::select! {
            biased;
            () = inner.drain.reached(Phase::LameDuck) => Err("was stopped".to_owned()),
            outcome = successor.take_over(self.timeout) => outcome,
        };
        let Err(reason) = outcome else { return Ok(Some(successor.release().await)) };

        log!(info, "restart: waiting for process {id} to end: it {reason}");
        let status = successor.end(inner.plan.grace.unwrap_or(DEFAULT_GRACE)).await;
        let is_clean = status.as_ref().is_ok_and(|&status| lost_nothing(status));
        let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
        let story = format!("the new process {id} {reason} ({status})");
        if !inner.drain.state().status().is_stopping() {
            inner.serve_on(&format!("restart failed: {story}"));
        } else if is_clean {
            log!(info, "restart abandoned: {story}");
        } else {
            return Err(story);
        }
        Ok(None)
    }

    async fn start(&self, inner: &Inner) -> Result<Successor, String> {
        self.program.obstacle.clone().map_or(Ok(()), Err)?;
        if inner.parts.has(Role::Admin) {
            return Err("the port of an admin server cannot be passed on; \
                        run it with Shutdown::serve, in the last stage"
                .to_owned());
        }
        let sockets = inner.host.sockets.for_successor(inner.listeners())?;
        let started = self.program.start(sockets).await;
        started.map_err(|error| format!("cannot start {}: {error}", self.program))
    }

    /// Stops this process, and passes on the signals that were meant for whichever one serves.
    async fn give_way(&self, inner: &Inner, heir: Heir) -> Result<(), String> {
        let id = heir.id;
        if inner.stop().is_none() {
            inner.notify_systemd(&format!("MAINPID={id}\nREADY=1\nWATCHDOG=1\nSTATUS=serving\n"));
        }
        if inner.begin(Cause::Replaced).cause == Cause::Replaced {
            log!(info, "restart: process {id} has taken over");
            let serves_on = async {
                if self.program.is_systemd_service && stop_crossed_takeover(inner).await {
                    return false;
                }
                work_ended(inner).await;
                true
            };
            let serves_on = tokio::select! {
                biased;
                never = self.pass_on_signals(&heir) => never,
                serves_on = serves_on => serves_on,
            };
            if serves_on {
                return Ok(());
            }
            // systemd may still take this process for the main one, and time the stop by it.
            systemd::notify(&inner.stopping_message());
        }

        log!(info, "restart: the service is stopping, so process {id} is stopped too");
        heir.signal(Signal::TERM);
        // The stop is over for systemd when either process exits, so each waits for the other's work.
        work_ended(inner).await;
        match heir.outlast().await {
            true => Ok(()),
            false => Err(format!("the new process {id} did not stop cleanly")),
        }
    }

    async fn pass_on_signals<T>(&self, heir: &Heir) -> T {
        loop {
            self.signal.notified().await;
            heir.signal(Signal::USR2);
        }
    }
}

/// Whether systemd began to stop the service before it heard of the new process. It then signals
/// this process and never the new one.
async fn stop_crossed_takeover(inner: &Inner) -> bool {
    let too_late = async {
        if let Ok(mut barrier) = systemd::socket::barrier().and_then(Channel::new) {
            let _ = timeout(CONFIRMATION, barrier.hear()).await;
        }
        sleep(SIGNAL_TRANSIT).await;
    };
    tokio::select! {
        biased;
        () = inner.host.stop_signal.notified() => true,
        () = too_late => false,
    }
}

/// Resolves when this process's work has ended, or is about to be cut.
async fn work_ended(inner: &Inner) {
    tokio::select! {
        () = inner.drain.drained() => {}
        () = inner.drain.reached(Phase::Cancelling) => {}
    }
}
