use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::parts::{Outcome, catch_outcome, to_outcome};
use super::stages::Stages;
use crate::budget::{CHECK_TIME, MIN_POLL};
use crate::drain::{Drain, Own, Unready};
use crate::report::HookOutcome;

/// A [readiness check](crate::Shutdown::check). A closure that returns a future converts into one,
/// so this type is needed only to change the period or the timeout.
///
/// ```
/// # use std::time::Duration;
/// # use tower_drain::{Budget, Shutdown, shutdown::Check};
/// # let shutdown = Shutdown::new(Budget::new())?;
/// # async fn ping_cache() -> std::io::Result<()> { Ok(()) }
/// shutdown.check("cache", Check::new(ping_cache).period(Duration::from_secs(10)));
/// # Ok::<(), tower_drain::BoxError>(())
/// ```
#[must_use = "a check does nothing until it is given to a `Shutdown`"]
pub struct Check {
    attempt: Box<dyn FnMut() -> BoxFuture<'static, HookOutcome> + Send>,
    period: Duration,
    timeout: Duration,
}

impl Check {
    /// Creates a check that passes when the future from `attempt` returns `()` or `Ok`.
    pub fn new<F>(mut attempt: impl FnMut() -> F + Send + 'static) -> Self
    where
        F: Future<Output: Outcome> + Send + 'static,
    {
        Self {
            attempt: Box::new(move || Box::pin(catch_outcome(attempt()))),
            period: CHECK_TIME,
            timeout: CHECK_TIME,
        }
    }

    /// Sets the pause between one attempt and the next. The default is 2 s, and the least is 10 ms.
    pub fn period(self, period: Duration) -> Self {
        Self { period: period.max(MIN_POLL), ..self }
    }

    /// Sets how long an attempt may take before it is dropped and counts as failed. The default
    /// is 2 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Fails readiness from this call on, except while the returned future sees the check pass.
    pub(crate) fn run(
        mut self,
        name: String,
        stages: Stages,
        drain: Drain,
    ) -> impl Future<Output = ()> + Send {
        // Anyone may be shown the reason, so the error itself goes only to the log.
        let reason = format!("check \"{name}\" is not passing");
        let mut hold = Some(stages.hold_readiness(Unready::Check, &reason));
        async move {
            let mut attempts = JoinSet::new();
            let mut was_failing = false;
            loop {
                let error = self.attempt(&drain, &mut attempts).await.error();
                match &error {
                    None => drop(hold.take()),
                    Some(_) if was_failing => {}
                    Some(error) => {
                        log!(warn, "check \"{name}\" failed: {error}");
                        hold.get_or_insert_with(|| stages.hold_readiness(Unready::Check, &reason));
                    }
                }
                was_failing = error.is_some();
                // An attempt that blocks its thread cannot be aborted, so the next waits for it.
                attempts.shutdown().await;
                sleep(self.period).await;
            }
        }
    }

    /// The attempt runs in a task, so that one that blocks its thread does not block its timeout.
    async fn attempt(&mut self, drain: &Drain, attempts: &mut JoinSet<HookOutcome>) -> HookOutcome {
        match catch_unwind(AssertUnwindSafe(&mut self.attempt)) {
            Ok(future) => attempts.spawn(Own::new(drain.state(), future)),
            Err(panic) => return to_outcome::<()>(Err(panic)),
        };
        match timeout(self.timeout, attempts.join_next()).await {
            Ok(Some(Ok(outcome))) => outcome,
            _ => HookOutcome::TimedOut,
        }
    }
}

impl<A, F> From<A> for Check
where
    A: FnMut() -> F + Send + 'static,
    F: Future<Output: Outcome> + Send + 'static,
{
    fn from(attempt: A) -> Self {
        Self::new(attempt)
    }
}

opaque_debug!(Check, period, timeout);
