use std::borrow::Cow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::source::{caught, panic_error};
use super::throttle::Backoff;
use crate::drain::{Until, WorkKind, describe_error};
use crate::sync::Mutex;
use crate::{BoxError, Drain, Guard, Phase};

/// When a repeated step should next run. A step may return `()` for [`Later`](Self::Later).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Again {
    /// The step runs again at once, because there may be more to do.
    Now,
    /// The step runs again when the period is over.
    Later,
}

impl From<()> for Again {
    fn from((): ()) -> Self {
        Self::Later
    }
}

/// Runs `step` now and then once every `period`, until the signal. A step under way counts as work
/// and runs to its end: only the deadline cuts one.
///
/// A step that fails or panics is logged, and tried again with back-off, but no sooner than
/// `period`. During a stop it also makes the exit unclean.
///
/// ```
/// # use std::time::Duration;
/// # use tower_drain::{BoxError, Budget, Shutdown, worker::repeat};
/// # async fn delete_expired_sessions() -> Result<(), BoxError> { Ok(()) }
/// # let shutdown = Shutdown::new(Budget::new())?;
/// let sweep = repeat(&shutdown.drain(), "sweep", Duration::from_secs(60), delete_expired_sessions);
/// shutdown.worker("sweeper", sweep);
/// # Ok::<(), BoxError>(())
/// ```
pub fn repeat<N, F, Fut, T, E>(
    drain: &Drain,
    name: N,
    period: Duration,
    mut step: F,
) -> impl Future<Output = ()> + use<N, F, Fut, T, E>
where
    N: Into<Cow<'static, str>>,
    F: FnMut() -> Fut,
    Fut: Future<Output = Result<T, E>>,
    T: Into<Again>,
    E: Into<BoxError>,
{
    let mut schedule = Schedule::new(drain, name.into(), period);
    async move {
        while let Some(guard) = schedule.next_step().await {
            let result = tokio::select! {
                biased;
                () = schedule.drain.until(Until::CUT) => return,
                result = caught(&mut step) => result,
            };
            schedule.record(guard, result.map(Into::into));
        }
    }
}

/// As [`repeat`], with each step on tokio's blocking pool. A thread cannot be cut: a step that
/// outlasts the deadline is reported and left to run.
pub fn repeat_blocking<N, F, T, E>(
    drain: &Drain,
    name: N,
    period: Duration,
    step: F,
) -> impl Future<Output = ()> + use<N, F, T, E>
where
    N: Into<Cow<'static, str>>,
    F: FnMut() -> Result<T, E> + Send + 'static,
    T: Into<Again>,
    E: Into<BoxError>,
{
    let (mut schedule, step) =
        (Schedule::new(drain, name.into(), period), Arc::new(Mutex::new(step)));
    async move {
        while let Some(guard) = schedule.next_step().await {
            let step = step.clone();
            let running = tokio::task::spawn_blocking(move || {
                let result = catch_unwind(AssertUnwindSafe(|| {
                    (step.lock())().map(Into::into).map_err(Into::into)
                }));
                (guard, result.unwrap_or_else(|payload| Err(panic_error(&*payload))))
            });
            // This fails only if the runtime is gone.
            let Ok((guard, result)) = running.await else { return };
            schedule.record(guard, result);
        }
    }
}

struct Schedule {
    drain: Drain,
    name: Cow<'static, str>,
    period: Duration,
    began: Instant,
    pause: Duration,
    backoff: Backoff,
}

impl Schedule {
    fn new(drain: &Drain, name: Cow<'static, str>, period: Duration) -> Self {
        Self {
            drain: drain.clone(),
            name,
            period,
            began: Instant::now(),
            pause: Duration::ZERO,
            backoff: Backoff::default(),
        }
    }

    /// Waits until the next step is due. Returns `None` once the stop has begun.
    async fn next_step(&mut self) -> Option<Guard> {
        let pause = async {
            // A step that never waits must still let the rest of its thread run.
            if self.pause.is_zero() {
                tokio::task::yield_now().await
            } else {
                sleep(self.pause).await
            }
            // The guard comes first, so maintenance either sees it or is seen here.
            loop {
                let guard = self.drain.guard().ok()?;
                if !guard.status().is_paused() {
                    return Some(guard);
                }
                guard.withdraw();
                self.drain.until(Until::RESUMED).await;
            }
        };
        let guard = tokio::select! {
            biased;
            () = self.drain.reached(Phase::LameDuck) => None,
            guard = pause => guard,
        };
        self.began = Instant::now();
        Some(guard?.named((WorkKind::Job, self.name.clone())))
    }

    fn record(&mut self, mut guard: Guard, result: Result<Again, BoxError>) {
        let rest = self.period.saturating_sub(self.began.elapsed());
        self.pause = match result {
            Ok(again) => {
                self.backoff = Backoff::default();
                if again == Again::Now { Duration::ZERO } else { rest }
            }
            Err(error) => {
                let error = describe_error(&*error);
                log!(warn, job = &*self.name, error, "a step failed");
                guard.mark_failed(&error);
                rest.max(self.backoff.after_failure())
            }
        };
    }
}
