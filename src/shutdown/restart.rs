//! The old process's side of a restart in place.

use std::os::unix::process::ExitStatusExt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use signal_hook::consts::{SIGTERM, SIGUSR2};
use tokio::sync::Notify;

use super::handle::Shutdown;
use super::inner::{Inner, Step};
use super::parts::registry::Role;
use crate::budget::error::SetupError;
use crate::budget::times::{DEFAULT_GRACE, LONGEST, RESTART_TIMEOUT};
use crate::drain::Phase;
use crate::inherit::successor::{Program, Successor};
use crate::os::signals::{self, Disposition};
use crate::report::cause::Cause;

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
    /// why in either case.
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
        if self.inner.restarts.set(()).is_err() {
            let problem = "call with_restart or with_restart_timeout, and only once";
            return Err(SetupError::system("set up restarts twice", problem));
        }
        let program = Program::current()
            .map_err(|error| SetupError::system("find the program's path", error))?;
        let (shutdown, signal) = (self.with_signals()?, Arc::new(Notify::new()));
        let restarts = Restarts { program, timeout, signal: signal.clone() };
        signals::catch(&[SIGUSR2], move |_, _| {
            signal.notify_one();
            Disposition::Handled
        })
        .map_err(|error| SetupError::system("catch SIGUSR2", error))?;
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
            tokio::select! {
                biased;
                outcome = self.restart(&inner) => outcome?,
                never = self.refuse_signals() => never,
            }
        }
        Ok(())
    }

    /// Resolves to `false` if the stop begins first. A signal during start-up waits for its end,
    /// because there may be more sockets to come.
    fn next_signal(&self, inner: &Inner) -> impl Future<Output = bool> + use<> {
        let (mut step, signal) = (inner.progress.step.subscribe(), self.signal.clone());
        let (gave_way, stopping) =
            (inner.predecessor.gave_way(), inner.drain.reached(Phase::LameDuck));
        let signalled = async move {
            let _ = step.wait_for(|&step| step >= Step::Running).await;
            gave_way.await;
            signal.notified().await;
        };
        async {
            tokio::select! {
                biased;
                () = stopping => false,
                () = signalled => true,
            }
        }
    }

    async fn refuse_signals<T>(&self) -> T {
        loop {
            self.signal.notified().await;
            crate::log::warn("restart refused: another one is under way");
        }
    }

    /// Fails only if the restart is cut short by a stop, and makes that stop unclean.
    async fn restart(&self, inner: &Inner) -> Result<(), String> {
        // This is not `RELOADING=1`, because a stop in that state skips the unit's `ExecStop=`.
        inner.notify_systemd("STATUS=restarting\n");
        let mut successor = match self.start(inner) {
            Ok(successor) => successor,
            Err(reason) => {
                serve_on(inner, &format!("restart refused: {reason}"));
                return Ok(());
            }
        };
        let id = successor.id;
        log!(info, "restart: started {} as process {id}", self.program);

        let outcome = tokio::select! {
            biased;
            () = inner.drain.reached(Phase::LameDuck) => Err("was stopped".to_owned()),
            outcome = successor.take_over(self.timeout) => outcome,
        };
        if outcome.is_ok() && inner.stop().is_none() {
            inner.notify_systemd(&format!("MAINPID={id}\nREADY=1\nSTATUS=serving\n"));
            if inner.begin(Cause::Replaced).cause == Cause::Replaced {
                successor.release();
                log!(info, "restart: process {id} has taken over");
                return Ok(());
            }
        }

        let reason = outcome.err().unwrap_or_else(|| "was stopped".to_owned());
        log!(info, "restart: waiting for process {id} to end: it {reason}");
        let status = successor.end(inner.plan.grace.unwrap_or(DEFAULT_GRACE)).await;
        // A process that SIGTERM killed had not yet made its `Shutdown`, so it had no work.
        let is_clean = status
            .as_ref()
            .is_ok_and(|status| status.success() || status.signal() == Some(SIGTERM));
        let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
        let story = format!("the new process {id} {reason} ({status})");
        if !inner.drain.state().status().is_stopping() {
            serve_on(inner, &format!("restart failed: {story}"));
        } else if is_clean {
            log!(info, "restart abandoned: {story}");
        } else {
            return Err(story);
        }
        Ok(())
    }

    fn start(&self, inner: &Inner) -> Result<Successor, String> {
        self.program.obstacle.clone().map_or(Ok(()), Err)?;
        if inner.parts.has(Role::Admin) {
            return Err("the port of an admin server cannot be passed on; \
                        run it with Shutdown::serve, in the last stage"
                .to_owned());
        }
        self.program.start(inner.sockets.for_successor(inner.listeners())?)
    }
}

fn serve_on(inner: &Inner, why: &str) {
    crate::log::error(&format!("{why}; this process serves on"));
    inner.notify_systemd(&format!("STATUS=serving; {why}\n"));
}
