//! One job, from its fetch until it is settled.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::job::{Job, Progress, Shared};
use super::lease::Lease;
use super::memory::Permanent;
use super::source::{LeaseLost, Source, Unfinished, caught, causes, is_caused_by};
use super::throttle::{Backoff, FailureStreak};
use crate::drain::{Until, WorkKind, adopt, describe_error, printable};
use crate::{BoxError, Drain, Draining, Guard, Phase};

/// How long a cut handler gets to be dropped. One that takes longer is blocking its thread.
const ABORT_TIMEOUT: Duration = Duration::from_millis(30);
/// How long the worker waits for a queue that does not answer. A failover fits within it.
pub(super) const QUEUE_TIMEOUT: Duration = Duration::from_secs(60);
/// The longest pause between tries at settling once the deadline is near, so that several still fit.
const LAST_TRIES_PAUSE: Duration = Duration::from_millis(100);
/// A job's name may come from outside, and goes into logs.
const MAX_NAME: usize = 120;

pub(super) const NO_ANSWER: &str = "the queue did not answer in time";

/// What all the jobs of one worker share.
pub(super) struct Context<Q> {
    pub(super) drain: Drain,
    pub(super) source: Q,
    pub(super) streak: FailureStreak,
    pub(super) leases_lost: AtomicU64,
}

/// The handler's future, and the slot that the job occupies until it is settled.
pub(super) struct Started {
    pub(super) work: BoxFuture<'static, Result<Progress, BoxError>>,
    pub(super) slot: OwnedSemaphorePermit,
}

/// How the handler ended.
enum Outcome {
    Done,
    Failed(BoxError),
    Unfinished(Unfinished),
}

/// What the queue knows of the job. It is reported when the attempt is dropped.
enum State {
    /// The queue has confirmed nothing. This holds its last error, if there was one.
    Unsettled(Option<String>),
    /// The queue has taken the job back, for this reason.
    Lost(String),
    Settled(Outcome),
}

pub(super) struct Attempt<Q: Source> {
    context: Arc<Context<Q>>,
    job: Arc<Shared<Q::Job>>,
    name: String,
    state: State,
    /// This is `None` only while the attempt is being dropped.
    guard: Option<Guard>,
}

impl<Q: Source> Attempt<Q> {
    pub(super) fn new(context: &Arc<Context<Q>>, value: Q::Job) -> (Self, Job<Q::Job>) {
        let name = catch_unwind(AssertUnwindSafe(|| context.source.name(&value)));
        let mut name = name.unwrap_or_else(|_| "unnamed".to_owned());
        // Most names need no escaping, and this runs for every job.
        if name.len() > MAX_NAME || !name.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            name = printable(&name, MAX_NAME);
        }
        let job = Job::new(&context.drain, value);
        let attempt = Self {
            guard: Some(adopt(context.drain.state()).named((WorkKind::Job, name.clone().into()))),
            context: context.clone(),
            job: job.shared(),
            name,
            state: State::Unsettled(None),
        };
        (attempt, job)
    }

    /// Runs the job once `started` brings its handler. If the sender is dropped, it hands the job back.
    pub(super) async fn run(mut self, mut lease: Lease, started: oneshot::Receiver<Started>) {
        let Self { context, job, name, state, .. } = &mut self;
        let is_settling = AtomicBool::new(false);
        let lost = async {
            let reason = lease.keep(&context.source, job, name).await;
            // A renewal that crosses the settling call finds the job gone, which proves nothing.
            // Then only that call or the clock can say that the lease is lost.
            if is_settling.load(Relaxed) { lease.expired().await } else { reason }
        };
        let attempt = async {
            let (outcome, _slot) = work(&context.drain, started).await;
            match &outcome {
                Outcome::Done => context.streak.reset(),
                Outcome::Failed(error) => {
                    context.streak.extend();
                    log!(warn, job = *name, error = describe_error(&**error), "a job failed");
                }
                Outcome::Unfinished(_) => {}
            }
            is_settling.store(true, Relaxed);
            settle(context, job.saved(), name, outcome, state).await;
        };
        tokio::select! {
            biased;
            reason = lost => self.state = State::Lost(reason),
            () = attempt => {}
        }
    }

    fn report_lost(&self, reason: &str) {
        let (state, name) = (self.context.drain.state(), &self.name);
        self.job.mark_lost();
        let total = self.context.leases_lost.fetch_add(1, Relaxed) + 1;
        log!(warn, job = name, reason, total, "lost the lease of a job; the queue runs it again");
        #[cfg(feature = "metrics")]
        metrics::counter!("tower_drain_leases_lost_total").increment(1);
        // The queue still has the job, so a loss in the past does not spoil a later stop.
        if state.status().is_stopping() {
            state.record_failure(&format!("job {name}"), &format!("lease lost: {reason}"));
        }
    }

    fn report_unsettled(&self, error: &str) {
        let (state, name) = (self.context.drain.state(), &self.name);
        state.record_failure(&format!("job {name}"), &format!("not settled: {error}"));
        // During a stop the verdict says this, once for all jobs.
        if !state.status().is_stopping() {
            log!(error, job = name, error, "gave up on settling a job");
        }
    }
}

impl<Q: Source> Drop for Attempt<Q> {
    fn drop(&mut self) {
        let Some(guard) = self.guard.take() else { return };
        match &self.state {
            State::Settled(Outcome::Unfinished(Unfinished::NotStarted)) => guard.withdraw(),
            State::Settled(Outcome::Unfinished(Unfinished::Cut)) => guard.abandon(),
            // A job that ended by itself was not cut, however late the queue confirmed it.
            State::Settled(_) => guard.complete(),
            State::Lost(reason) => {
                self.report_lost(reason);
                guard.withdraw();
            }
            State::Unsettled(error) => {
                self.report_unsettled(error.as_deref().unwrap_or(NO_ANSWER));
                guard.abandon();
            }
        }
    }
}

/// Waits for the job to be started, and then for its handler. Dropping this aborts the handler.
async fn work(
    drain: &Drain,
    started: oneshot::Receiver<Started>,
) -> (Outcome, Option<OwnedSemaphorePermit>) {
    let Ok(Started { work, slot }) = started.await else {
        return (Outcome::Unfinished(Unfinished::NotStarted), None);
    };
    // The handler has its own task, so that it cannot block the renewals or the hand-back.
    let mut task = JoinSet::new();
    task.spawn(caught(|| work));
    let ended = tokio::select! {
        biased;
        ended = task.join_next() => ended,
        () = drain.until(Until::CUT) => {
            task.abort_all();
            timeout(ABORT_TIMEOUT, task.join_next()).await.ok().flatten()
        }
    };
    let outcome = match ended {
        Some(Ok(Ok(progress))) if progress.is_done() => Outcome::Done,
        Some(Ok(Ok(_))) => Outcome::Unfinished(Unfinished::Checkpointed),
        Some(Ok(Err(error))) => {
            if is_caused_by_stop(drain, &error).await {
                Outcome::Unfinished(Unfinished::Interrupted)
            } else if drain.state().status().is_cut() {
                // A call through one of the layers is cut at the same moment as the job that made it.
                Outcome::Unfinished(Unfinished::Cut)
            } else {
                Outcome::Failed(error)
            }
        }
        _ => Outcome::Unfinished(Unfinished::Cut),
    };
    (outcome, Some(slot))
}

/// Tells the queue the outcome, with retries, and keeps `state` up to date in case it is dropped.
async fn settle<Q: Source>(
    Context { drain, source, .. }: &Context<Q>,
    job: Q::Job,
    name: &str,
    outcome: Outcome,
    state: &mut State,
) {
    let (began, mut backoff) = (Instant::now(), Backoff::default());
    loop {
        let call = async {
            match &outcome {
                Outcome::Done => caught(|| source.ack(&job)).await,
                Outcome::Failed(error) => caught(|| source.fail(&job, error)).await,
                Outcome::Unfinished(why) => caught(|| source.hand_back_because(&job, *why)).await,
            }
        };
        let settled = timeout(QUEUE_TIMEOUT, call).await.unwrap_or_else(|_| Err(NO_ANSWER.into()));
        let Err(error) = settled else { return *state = State::Settled(outcome) };
        let reason = describe_error(&*error);
        if is_caused_by::<LeaseLost>(&error) {
            return *state = State::Lost(reason);
        }
        *state = State::Unsettled(Some(reason.clone()));
        if error.is::<Permanent>() {
            return;
        }
        if began.elapsed() >= QUEUE_TIMEOUT {
            // Once the renewals end, a queue with leases takes the job back by itself.
            if source.lease().is_some() {
                *state = State::Lost(reason);
            }
            return;
        }
        if drain.phase() < Phase::Cancelling {
            log!(warn, job = name, error = reason, "cannot settle a job; trying again");
        }
        let deadline_is_near = async {
            drain.reached(Phase::Cancelling).await;
            sleep(LAST_TRIES_PAUSE).await;
        };
        let _ = timeout(backoff.after_failure(), deadline_is_near).await;
    }
}

/// A subprocess can die of a signal before this process has acted on the same signal.
const SIGNAL_LAG: Duration = Duration::from_millis(250);

pub(super) async fn is_caused_by_stop(drain: &Drain, error: &BoxError) -> bool {
    let is_stopping = || drain.state().status().is_stopping();
    if !names_stop_signal(error) {
        return is_stopping() && is_caused_by::<Draining>(error);
    }
    if !is_stopping() {
        tokio::time::sleep(SIGNAL_LAG).await;
    }
    is_stopping()
}

/// An `ExitStatus` is not an error, so it reaches us only as text, such as "signal: 15 (SIGTERM)".
fn names_stop_signal(error: &BoxError) -> bool {
    causes(error)
        .map(ToString::to_string)
        .any(|text| text.contains("(SIGTERM)") || text.contains("(SIGINT)"))
}
