use std::fmt;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};

use super::inner::{Inner, Parent, label};
use super::parts::Outcome;
use super::{driver, process, startup};
use crate::budget::SetupError;
use crate::budget::plan::Plan;
use crate::budget::settings::Budget;
use crate::drain::{Drain, Link, LinkKind, WorkKind};
use crate::os::signals;
use crate::report::{Cause, Report};

/// Runs servers, workers and tasks, and stops them in order within one deadline.
///
/// ```no_run
/// use tower_drain::{BoxError, Report, Shutdown};
/// # async fn close_pool() {}
/// # async fn refresh_cache() -> ! { loop { std::future::pending::<()>().await } }
///
/// #[tokio::main]
/// async fn main() -> Result<Report, BoxError> {
///     let shutdown = Shutdown::from_env()?;
///     shutdown.serve("http", "0.0.0.0:8080", axum::Router::new()).await?;
///     shutdown.background("cache refresh", refresh_cache());
///     shutdown.close("database", close_pool());
///     Ok(shutdown.run().await)
/// }
/// ```
///
/// Clones refer to the same stop, so any of them can add to it or [start](Self::stop) it. Only
/// [`run`](Self::run) needs a runtime, and that must have timers enabled.
#[derive(Clone)]
pub struct Shutdown {
    pub(super) inner: Arc<Inner>,
    /// The stop itself lives here and not in `run`, so dropping that future loses nothing.
    stop: Shared<BoxFuture<'static, Report>>,
}

impl Shutdown {
    /// Creates the stop of a whole process. It reads its [budget](Budget::with_env) from the
    /// environment, [catches signals](Self::with_signals) from this call on, and has a
    /// [watchdog](Self::with_watchdog).
    ///
    /// # Errors
    ///
    /// Fails if `DRAIN_GRACE` or `DRAIN_DELAY` is invalid, or if a thread or a signal handler cannot
    /// be set up.
    pub fn from_env() -> Result<Self, SetupError> {
        Self::from_env_or(Budget::new())
    }

    /// Works as [`from_env`](Self::from_env) does, with `budget` for what the environment leaves out.
    ///
    /// # Errors
    ///
    /// Fails as `from_env` and [`new`](Self::new) do.
    pub fn from_env_or(budget: Budget) -> Result<Self, SetupError> {
        Self::new(budget.with_env()?)?.with_watchdog()?.with_signals()
    }

    /// Creates a stop for tests and host programs. It reads no environment, catches no signals and
    /// never ends the process.
    ///
    /// # Errors
    ///
    /// Fails if the budget leaves no time for work.
    pub fn new(budget: Budget) -> Result<Self, SetupError> {
        Self::create(budget, None)
    }

    /// Creates a stop for a [child](Drain::child) of `parent`, such as a tenant, a pipeline or one
    /// generation of a configuration.
    ///
    /// When the child is stopped alone, it follows `budget`. The parent serves on, whatever the
    /// child's report says.
    ///
    /// When the parent stops, all of the child's stages follow the parent's phases and deadline.
    /// If the child is [running](Self::run), the parent waits for its hooks and reports its
    /// failures.
    ///
    /// # Errors
    ///
    /// Fails if the budget leaves no time for work.
    pub fn child(
        parent: &Drain,
        name: impl fmt::Display,
        budget: Budget,
    ) -> Result<Self, SetupError> {
        Self::create(budget, Some(Parent { drain: parent.clone(), child_name: label(name) }))
    }

    fn create(budget: Budget, parent: Option<Parent>) -> Result<Self, SetupError> {
        let inner = Arc::new(Inner::new(Plan::new(&budget)?, parent));
        Ok(Self { stop: driver::drive(inner.clone()).boxed().shared(), inner })
    }

    /// Stops on SIGTERM, SIGINT or SIGQUIT, or on a console event on Windows. They are caught on a thread of
    /// their own, so a blocked runtime does not miss them.
    ///
    /// A repeated SIGTERM changes nothing. Ctrl-C skips the delay, and before [`run`](Self::run) it
    /// ends the process. So does a file watcher's signal to a debug build. A second SIGINT jumps to the cut, and hooks still run. One that comes within half a second of the first is
    /// taken for a copy of it, because wrappers such as `timeout` pass Ctrl-C on.
    ///
    /// This `Shutdown` then speaks for the process, so its servers get the sockets that systemd or
    /// a restart in place has passed in. SIGUSR2, which a unit sends for a reload, no longer kills.
    ///
    /// # Errors
    ///
    /// Fails if the thread or the handlers cannot be set up.
    pub fn with_signals(self) -> Result<Self, SetupError> {
        let host = &self.inner.host;
        if host.owned.set(()).is_ok() {
            host.sockets.receive(&host.predecessor);
            signals::catch_defaults(process::on_signal(&self.inner))
                .map_err(|error| SetupError::system("catch signals", error))?;
        }
        Ok(self)
    }

    /// Also stops on `signal`, as it does on SIGTERM. The other signals keep their meaning.
    ///
    /// ```no_run
    /// use tokio::signal::unix::SignalKind;
    ///
    /// let shutdown = tower_drain::Shutdown::from_env()?.with_stop_signal(SignalKind::hangup())?;
    /// # Ok::<(), tower_drain::BoxError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Fails if the signal cannot be caught, as SIGKILL cannot.
    #[cfg(unix)]
    pub fn with_stop_signal(
        self,
        signal: tokio::signal::unix::SignalKind,
    ) -> Result<Self, SetupError> {
        signals::catch(signal.as_raw_value(), process::on_signal(&self.inner))
            .map_err(|error| SetupError::system("catch the stop signal", error))?;
        Ok(self)
    }

    /// Ends the process with exit code 2 if it is still there just before the grace ends, even if
    /// the runtime or the log is blocked.
    ///
    /// It stays armed after [`run`](Self::run) returns, because dropping a runtime waits for its
    /// blocked threads. Leave it out if the process is to live on.
    ///
    /// # Errors
    ///
    /// Fails if its thread cannot be started.
    pub fn with_watchdog(self) -> Result<Self, SetupError> {
        if self.inner.host.watchdog.get().is_some() {
            return Ok(self);
        }
        let watchdog = process::start_watchdog(&self.inner)
            .map_err(|error| SetupError::system("start the watchdog", error))?;
        self.inner.host.watchdog.get_or_init(|| watchdog);
        self.inner.arm_watchdog();
        Ok(self)
    }

    /// Publishes to the `metrics` facade while [`run`](Self::run) runs: once a second, and on each
    /// change of phase, so the figures are final before the hooks. Requests do no extra work for it.
    ///
    /// | metric | type | |
    /// |---|---|---|
    /// | `tower_drain_in_flight` | gauge | work in flight |
    /// | `tower_drain_connections` | gauge | wrapped connections |
    /// | `tower_drain_phase` | gauge | 0 for `Serving` to 5 for `Drained` |
    /// | `tower_drain_finished_total` | counter | work that ended in the stop |
    /// | `tower_drain_refused_total` | counter | work rejected or routed in the stop |
    /// | `tower_drain_cut_total` | counter | work dropped at the deadline |
    /// | `tower_drain_dismissed_total` | counter | streams that were ended, in the stop or before it |
    /// | `tower_drain_handed_back_total` | counter | jobs that were handed back, likewise |
    /// | `tower_drain_failed_total` | counter | runs of a job that failed, likewise |
    /// | `tower_drain_buried_total` | counter | jobs that were given up on, likewise |
    /// | `tower_drain_duration_seconds` | gauge | time since the signal |
    ///
    /// A child's metrics carry its name in the label `child`. It works with `metrics` 0.24 or 0.25,
    /// and warns if the version that cargo chose for it has no recorder.
    #[must_use]
    #[cfg(feature = "metrics")]
    pub fn with_metrics(self) -> Self {
        self.inner.metered.get_or_init(|| ());
        self
    }

    /// Returns a service for the admin port that shows the state of the stop in JSON. It names
    /// clients' paths, so keep it off the public port.
    ///
    /// ```json
    /// {"phase": "draining", "stage": "main", "ready": false, "not_ready_because": "shutting down",
    ///  "cause": {"kind": "signal", "detail": "SIGTERM"}, "seconds_left": 17.2,
    ///  "in_flight": 2, "connections": 2, "finished": 40, "refused": 0, "dismissed": 0,
    ///  "handed_back": 0, "failed": 0, "buried": 0, "cut": 0,
    ///  "work": [{"kind": "request", "name": "GET /export", "count": 2}]}
    /// ```
    #[cfg(feature = "serde")]
    pub fn status_service(&self) -> super::StatusService {
        let inner = self.inner.clone();
        super::StatusService(Arc::new(move || inner.snapshot()))
    }

    /// Returns the drain to give to layers, listeners and workers.
    pub fn drain(&self) -> Drain {
        self.inner.drain.clone()
    }

    /// Starts the stop, as SIGTERM would. It does nothing if the stop has begun.
    pub fn stop(&self, reason: impl fmt::Display) {
        self.inner.begin(Cause::Requested(label(reason)));
    }

    /// Returns what started the stop, once it has begun.
    pub fn cause(&self) -> Option<Cause> {
        self.inner.stop().map(|stop| stop.cause.clone())
    }

    /// Starts everything that was added, waits for the stop to begin, and sees it through.
    ///
    /// It can be awaited more than once. The stop runs once, and each caller gets the report.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe. If the future is dropped, the stop pauses, though a hook that has
    /// started runs on. Another call on the same runtime takes the stop up where it was.
    pub fn run(&self) -> impl Future<Output = Report> + Send + use<> {
        self.drive(None::<std::future::Ready<()>>)
    }

    /// Works as [`run`](Self::run) does, with a start-up that opens resources and adds parts.
    ///
    /// Readiness fails until `startup` has ended. If it fails or panics, or a signal comes first and
    /// it is dropped, the hooks added so far still run. It runs even if `run` has been called.
    ///
    /// ```
    /// # use tower_drain::{BoxError, Budget, Shutdown};
    /// async fn start(shutdown: &Shutdown) -> Result<(), BoxError> {
    ///     shutdown.close("database", async { /* ... */ });
    ///     Err("the cache is unreachable".into())
    /// }
    ///
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), BoxError> {
    /// let shutdown = Shutdown::new(Budget::new())?;
    /// let report = shutdown.run_with(start(&shutdown)).await;
    /// assert_eq!((report.hooks().len(), report.exit_code()), (1, 1));
    /// # Ok(()) }
    /// ```
    pub fn run_with<F: Future<Output: Outcome>>(
        &self,
        startup: F,
    ) -> impl Future<Output = Report> + use<F> {
        self.drive(Some(startup))
    }

    fn drive<F: Future<Output: Outcome>>(
        &self,
        startup: Option<F>,
    ) -> impl Future<Output = Report> + use<F> {
        let Self { inner, stop } = self.clone();
        // The hold is taken before the first poll, so that a parent that stops in between waits.
        let hold = inner.parent.as_ref().and_then(|parent| parent.drain.state().hold());
        // A task that runs a stop is no plain task. A child's may end in its parent's stop.
        let link = |drain: &Drain| Link::new(drain.state(), LinkKind::Task);
        let task = inner.parent.as_ref().map(|parent| link(&parent.drain));
        async move {
            let _held = (hold, task.or_else(|| tokio::task::try_id().map(|_| link(&inner.drain))));
            startup::serve_once(&inner, startup).await;
            // This guard lets a parent that runs out of time say what it was waiting for.
            let guard = inner.parent.as_ref().and_then(|parent| {
                let name = (WorkKind::Task, parent.child_name.clone().into());
                Some(parent.drain.guard().ok()?.named(name))
            });
            let report = stop.await;
            if let Some(guard) = guard {
                guard.withdraw();
            }
            report
        }
    }
}

impl fmt::Debug for Shutdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shutdown")
            .field("drain", &self.inner.drain)
            .field("cause", &self.cause())
            .finish_non_exhaustive()
    }
}
