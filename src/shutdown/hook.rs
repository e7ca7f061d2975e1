use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::parts::{Outcome, catch_outcome, to_outcome};
use crate::budget::{LONGEST, PAUSED_CLOCK_WAIT};
use crate::drain::{Drain, spawn};
use crate::report::{HookOutcome, HookReport};

/// Few hooks take longer, so this much is kept for each that has yet to run. With time to spare,
/// they get a sixth of it between them.
const USUAL_TIME: Duration = Duration::from_secs(2);

/// One step of the clean-up. A plain future converts into one, so this type is needed only for
/// blocking work or a reserve.
///
/// ```
/// # use std::time::Duration;
/// # use tower_drain::{Budget, Shutdown, shutdown::Hook};
/// # let shutdown = Shutdown::new(Budget::new())?;
/// # fn flush_traces() -> std::io::Result<()> { Ok(()) }
/// shutdown.close("traces", Hook::blocking(flush_traces).reserve(Duration::from_secs(3)));
/// # Ok::<(), tower_drain::BoxError>(())
/// ```
#[must_use = "a hook does nothing until it is given to a `Shutdown`"]
pub struct Hook {
    work: HookWork,
    reserve: Option<Duration>,
}

enum HookWork {
    Async(BoxFuture<'static, HookOutcome>),
    Blocking(Box<dyn FnOnce() -> HookOutcome + Send>),
}

impl Hook {
    /// Creates a hook that awaits `future`, and drops it if it runs out of time.
    pub fn new(future: impl Future<Output: Outcome> + Send + 'static) -> Self {
        Self { work: HookWork::Async(Box::pin(catch_outcome(future))), reserve: None }
    }

    /// Creates a hook that calls `work` on a thread of its own. If it runs out of time, the thread
    /// is left running.
    pub fn blocking<T: Outcome>(work: impl FnOnce() -> T + Send + 'static) -> Self {
        let work = move || to_outcome(catch_unwind(AssertUnwindSafe(work)));
        Self { work: HookWork::Blocking(Box::new(work)), reserve: None }
    }

    /// Keeps this much time for the hook, whatever runs before it. It may still use more. Work is
    /// cut that much sooner, though it keeps at least half of its time.
    pub fn reserve(self, time: Duration) -> Self {
        Self { reserve: Some(time.min(LONGEST)), ..self }
    }

    /// Runs until it ends, `limit` passes or `interrupt` resolves.
    pub(crate) async fn run(
        self,
        name: String,
        drain: &Drain,
        limit: Option<Duration>,
        interrupt: impl Future<Output = ()>,
    ) -> HookReport {
        let started = Instant::now();
        let (done, outcome) = oneshot::channel();
        let task = self.work.start(drain, done, limit);
        let outcome = tokio::select! {
            biased;
            outcome = outcome => outcome.unwrap_or_else(|_| HookOutcome::Failed("could not be started".to_owned())),
            () = sleep(limit.unwrap_or(Duration::MAX)), if limit.is_some() => HookOutcome::TimedOut,
            () = interrupt => HookOutcome::TimedOut,
        };
        task.abort();
        HookReport { name, outcome, elapsed: started.elapsed() }
    }
}

impl HookWork {
    fn start(
        self,
        drain: &Drain,
        done: oneshot::Sender<HookOutcome>,
        limit: Option<Duration>,
    ) -> tokio::task::JoinHandle<()> {
        match self {
            // It runs in a task, so that a hook that blocks its thread does not block its timeout.
            Self::Async(future) => {
                spawn(drain.state(), async move { drop(done.send(future.await)) })
            }
            // Tokio's blocking pool is not used. Stuck work may have filled it, and a hung hook
            // there would keep the runtime from being dropped.
            Self::Blocking(work) => {
                let runtime = tokio::runtime::Handle::current();
                let (running, ended) = std::sync::mpsc::channel::<()>();
                let _ =
                    std::thread::Builder::new().name("drain-hook".to_owned()).spawn(move || {
                        let _held = (running, runtime.enter());
                        let _ = done.send(work());
                    });
                // A paused clock waits for the blocking pool. Without this task it would time
                // the hook out at once.
                let real_time = limit.unwrap_or(Duration::MAX).min(PAUSED_CLOCK_WAIT);
                tokio::task::spawn_blocking(move || _ = ended.recv_timeout(real_time))
            }
        }
    }
}

impl<F: Future<Output: Outcome> + Send + 'static> From<F> for Hook {
    fn from(future: F) -> Self {
        Self::new(future)
    }
}

opaque_debug!(Hook, reserve);

/// Named hooks, in the order in which they run.
#[derive(Debug, Default)]
pub(crate) struct Hooks {
    pub(crate) list: VecDeque<(String, Hook)>,
    /// The turn of these hooks has passed, so one that is added now would never run.
    pub(crate) is_over: bool,
}

impl Hooks {
    pub(crate) fn reserves(&self) -> Duration {
        self.list
            .iter()
            .filter_map(|(_, hook)| hook.reserve)
            .fold(Duration::ZERO, Duration::saturating_add)
    }

    /// Returns whether the list was empty, and so is now over.
    pub(crate) fn close_if_empty(&mut self) -> bool {
        self.is_over = self.list.is_empty();
        self.is_over
    }

    /// Takes the next hook, and says how much of the time `left` it may use: what the later ones
    /// are unlikely to need, and at least its reserve or an equal share.
    pub(crate) fn next(
        &mut self,
        left: Option<Duration>,
    ) -> Option<(String, Hook, Option<Duration>)> {
        let reserves = self.reserves();
        let sharers = self.list.iter().filter(|(_, hook)| hook.reserve.is_none()).count();
        let (name, hook) = self.list.pop_front()?;
        let limit = left.map(|left| {
            let reserved = reserves.min(if sharers == 0 { left } else { left * 3 / 4 });
            let share = match hook.reserve {
                Some(own) if reserved < reserves => {
                    reserved.mul_f64(own.div_duration_f64(reserves))
                }
                Some(own) => own,
                None => (left - reserved) / u32::try_from(sharers).unwrap_or(u32::MAX),
            };
            let usual = USUAL_TIME.max(left / 6 / self.list.len().max(1) as u32);
            let kept = self.list.iter().map(|(_, later)| usual.max(later.reserve.unwrap_or(usual)));
            share.max(kept.fold(left, Duration::saturating_sub))
        });
        Some((name, hook, limit))
    }
}
