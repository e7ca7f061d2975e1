//! One job, from its fetch until it is settled.

use std::future::pending;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::handle::{Contact, Origin};
use super::job::{Postpone, Progress, Shared};
use super::lease::Lease;
use super::memory::Permanent;
use super::source::{
    LeaseLost, NO_ANSWER, QUEUE_TIMEOUT, Refusals, Source, answered, caught, cause,
};
use super::throttle::{Backoff, FailureStreak};
use crate::drain::{Event, Own, Until, WorkKind, adopt, describe_error, printable};
use crate::sync::Mutex;
use crate::{BoxError, Drain, Guard, Phase};

/// How long a cut handler gets to be dropped. One that takes longer is blocking its thread.
const ABORT_TIMEOUT: Duration = Duration::from_millis(30);
/// A subprocess can die of a signal before this process has acted on the same signal.
const SIGNAL_LAG: Duration = Duration::from_millis(250);
/// The longest pause between tries at settling once the deadline is near, so that several still fit.
const LAST_TRIES_PAUSE: Duration = Duration::from_millis(100);
/// A job is logged when it has run for this long, and each time that its age has doubled.
const LONG_JOB: Duration = Duration::from_secs(10 * 60);
/// A job's name may come from outside, and goes into logs.
const MAX_NAME: usize = 120;

/// What all the jobs of one worker share.
pub(super) struct Context<Q> {
    pub(super) drain: Drain,
    pub(super) source: Q,
    pub(super) origin: Origin,
    pub(super) contact: Contact,
    pub(super) streak: FailureStreak,
    pub(super) leases_lost: AtomicU64,
    /// Why the queue will settle no job. The worker ends with this error.
    pub(super) refusal: Mutex<Option<BoxError>>,
}

/// What the worker has decided for a fetched job. A job that gets no order is handed back.
pub(super) enum Order {
    Run(Run),
    Postpone(Duration),
    Bury(BoxError),
}

pub(super) struct Run {
    pub(super) work: BoxFuture<'static, Result<Progress, BoxError>>,
    pub(super) slot: Slot,
    /// Whether a failure would be the job's first, and so could be a sign of an outage.
    pub(super) is_new: bool,
}

/// A job's share of the worker's concurrency, and its token from `Patience`.
pub(super) type Slot = (OwnedSemaphorePermit, Arc<()>);

/// What the queue is to be told.
enum Outcome {
    Done,
    Failed {
        error: BoxError,
        is_buried: bool,
    },
    /// The job is buried without having run.
    Hopeless(BoxError),
    Postponed(Duration),
    HandedBack,
    Cut,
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
    task: Task<Q>,
    state: State,
    guard: Guard,
}

/// The part of an attempt that never changes.
struct Task<Q: Source> {
    context: Arc<Context<Q>>,
    job: Arc<Shared<Q::Job>>,
    name: String,
}

impl<Q: Source> Context<Q> {
    /// What logs and reports call the job.
    pub(super) fn name(&self, job: &Q::Job) -> String {
        let name = catch_unwind(AssertUnwindSafe(|| self.source.name(job)));
        let name = name.unwrap_or_else(|_| "unnamed".to_owned());
        // Most names need no escaping, and this runs for every job.
        if name.len() <= MAX_NAME && name.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            return name;
        }
        printable(&name, MAX_NAME)
    }

    fn is_stopping(&self) -> bool {
        self.drain.state().status().is_stopping()
    }
}

impl<Q: Source> Attempt<Q> {
    pub(super) fn new(context: &Arc<Context<Q>>, job: Arc<Shared<Q::Job>>, name: String) -> Self {
        Self {
            guard: adopt(context.drain.state()).named((WorkKind::Job, name.clone().into())),
            task: Task { context: context.clone(), job, name },
            state: State::Unsettled(None),
        }
    }

    /// Carries out the order and settles the job, unless its lease is lost first.
    pub(super) async fn run(mut self, lease: Option<Lease>, order: oneshot::Receiver<Order>) {
        let Self { task, state, .. } = &mut self;
        let is_settling = AtomicBool::new(false);
        let lost = async {
            let Some(mut lease) = lease else { return pending().await };
            let reason = lease.keep(&task.context, &task.job, &task.name).await;
            // A renewal that crosses the settling call finds the job gone, which proves nothing.
            // Then only that call or the clock can say that the lease is lost.
            if is_settling.load(Relaxed) { lease.expired().await } else { reason }
        };
        let attempt = async {
            let (outcome, _slot) = task.obey(order.await.ok()).await;
            is_settling.store(true, Relaxed);
            task.settle(outcome, state).await;
        };
        tokio::select! {
            biased;
            reason = lost => self.state = State::Lost(reason),
            () = attempt => {}
        }
    }
}

impl<Q: Source> Drop for Attempt<Q> {
    fn drop(&mut self) {
        let Self { task, state, guard } = self;
        match state {
            // A job that ended by itself was not cut, however late the queue confirmed it.
            State::Settled(Outcome::Done) => guard.mark(Event::Finished),
            State::Settled(Outcome::HandedBack | Outcome::Postponed(_)) => {
                guard.mark(Event::HandedBack);
            }
            State::Settled(Outcome::Hopeless(_)) => guard.mark(Event::Buried),
            State::Settled(Outcome::Failed { error, is_buried }) => {
                task.report_failed(error, *is_buried);
                guard.mark(Event::Failed);
            }
            State::Settled(Outcome::Cut) => guard.mark_lost(),
            State::Lost(reason) => {
                task.report_lost(reason);
                guard.mark_withdrawn();
            }
            State::Unsettled(error) => {
                task.report_unsettled(error.as_deref().unwrap_or(NO_ANSWER));
                guard.mark_lost();
            }
        }
    }
}

impl<Q: Source> Task<Q> {
    /// Returns the outcome, and the slot if the job keeps it until it is settled.
    async fn obey(&self, order: Option<Order>) -> (Outcome, Option<Slot>) {
        let Run { work, slot, is_new } = match order {
            Some(Order::Run(run)) => run,
            Some(Order::Postpone(pause)) => return (Outcome::Postponed(pause), None),
            Some(Order::Bury(error)) => return (Outcome::Hopeless(error), None),
            None => return (Outcome::HandedBack, None),
        };
        let outcome = match self.work(work).await {
            Some(Ok(progress)) if progress.is_done() => {
                self.context.streak.reset();
                Outcome::Done
            }
            Some(Ok(_)) => Outcome::HandedBack,
            Some(Err(error)) => {
                if is_new && cause::<Postpone>(&error).is_none() {
                    self.context.streak.extend();
                }
                // A queue that takes no more jobs may still give them out, so this job must not
                // keep the others waiting while it is put back.
                drop(slot);
                return (self.judge(error).await, None);
            }
            None => Outcome::Cut,
        };
        (outcome, Some(slot))
    }

    /// Runs the handler, and returns `None` if it is cut. Dropping this aborts the handler.
    async fn work(
        &self,
        work: BoxFuture<'static, Result<Progress, BoxError>>,
    ) -> Option<Result<Progress, BoxError>> {
        let drain = &self.context.drain;
        // The handler has its own task, so that it cannot block the renewals or the hand-back.
        let mut handler = JoinSet::new();
        handler.spawn(Own::new(drain.state(), caught(|| work)));
        let mut age = Duration::ZERO;
        loop {
            let pause = age.max(LONG_JOB);
            tokio::select! {
                biased;
                ended = handler.join_next() => return ended?.ok(),
                () = drain.until(Until::CUT) => break,
                () = sleep(pause) => {
                    age += pause;
                    let minutes = age.as_secs() / 60;
                    log!(warn, job = self.name, "a job has been running for {minutes} minutes");
                }
            }
        }
        handler.abort_all();
        timeout(ABORT_TIMEOUT, handler.join_next()).await.ok()??.ok()
    }

    /// Decides what a handler's error means.
    async fn judge(&self, error: BoxError) -> Outcome {
        let Context { drain, source, origin, .. } = &*self.context;
        // A call through one of the layers is cut at the same moment as the job that made it.
        if drain.state().status().is_cut() {
            return Outcome::Cut;
        }
        let has_queue = *origin == Origin::Queue;
        if let Some(postpone) = cause::<Postpone>(&error).filter(|_| has_queue) {
            return Outcome::Postponed(postpone.pause);
        }
        let buries = AssertUnwindSafe(|| source.buries(&self.job.saved(), &error));
        let is_buried = catch_unwind(buries).unwrap_or(false);
        // One attempt is a small price for missing the signal. A burial is not.
        if is_buried && !self.context.is_stopping() {
            sleep(SIGNAL_LAG).await;
        }
        let text = describe_error(&*error);
        if has_queue && self.context.is_stopping() {
            log!(warn, job = self.name, error = text, "a job failed during the stop; it goes back");
            // A worker in a later stage still fetches, and would run the job again at once.
            drain.reached(Phase::LameDuck).await;
            return Outcome::HandedBack;
        }
        log!(warn, job = self.name, error = text, "a job failed");
        Outcome::Failed { error, is_buried }
    }

    /// Tells the queue the outcome, with retries, and keeps `state` up to date in case it is dropped.
    async fn settle(&self, outcome: Outcome, state: &mut State) {
        let Context { drain, source, refusal, .. } = &*self.context;
        let job = self.job.saved();
        let began = Instant::now();
        let mut backoff = Backoff::default();
        let mut refusals = Refusals::default();
        *state = loop {
            let Err(error) = answered(tell(source, &job, &outcome)).await else {
                break State::Settled(outcome);
            };
            let reason = describe_error(&*error);
            if refusals.have_lasted(&error) {
                *refusal.lock() = Some(error);
                break State::Unsettled(Some(reason));
            }
            let is_late = began.elapsed() >= QUEUE_TIMEOUT;
            // Once the renewals end, a queue with leases takes the job back by itself.
            if cause::<LeaseLost>(&error).is_some() || (is_late && source.lease().is_some()) {
                break State::Lost(reason);
            }
            if is_late || error.is::<Permanent>() {
                break State::Unsettled(Some(reason));
            }
            if drain.phase() < Phase::Cancelling {
                log!(warn, job = self.name, error = reason, "cannot settle a job; trying again");
            }
            *state = State::Unsettled(Some(reason));
            let deadline_is_near = async {
                drain.reached(Phase::Cancelling).await;
                sleep(LAST_TRIES_PAUSE).await;
            };
            let _ = timeout(backoff.after_failure(), deadline_is_near).await;
        };
    }

    fn spoil_the_exit(&self, why: &str) {
        self.context.drain.state().record_failure(&format!("job {}", self.name), why);
    }

    fn report_failed(&self, error: &BoxError, is_buried: bool) {
        if is_buried {
            self.context.drain.state().record(Event::Buried);
        }
        // The stop may have caused the error, and no queue will run the job again.
        if self.context.origin != Origin::Queue && self.context.is_stopping() {
            self.spoil_the_exit(&describe_error(&**error));
        }
    }

    fn report_lost(&self, reason: &str) {
        self.job.mark_lost();
        let total = self.context.leases_lost.fetch_add(1, Relaxed) + 1;
        let job = &self.name;
        log!(warn, job, reason, total, "lost the lease of a job; the queue runs it again");
        #[cfg(feature = "metrics")]
        metrics::counter!("tower_drain_leases_lost_total").increment(1);
        // The queue still has the job, so a loss in the past does not spoil a later stop.
        if self.context.is_stopping() {
            self.spoil_the_exit(&format!("lease lost: {reason}"));
        }
    }

    fn report_unsettled(&self, error: &str) {
        self.spoil_the_exit(&format!("not settled: {error}"));
        // During a stop the verdict says this, once for all jobs.
        if !self.context.is_stopping() {
            log!(error, job = self.name, error, "gave up on settling a job");
        }
    }
}

async fn tell<Q: Source>(source: &Q, job: &Q::Job, outcome: &Outcome) -> Result<(), BoxError> {
    match outcome {
        Outcome::Done => caught(|| source.ack(job)).await,
        Outcome::Failed { error, .. } | Outcome::Hopeless(error) => {
            caught(|| source.fail(job, error)).await
        }
        Outcome::Postponed(pause) => caught(|| source.postpone(job, *pause)).await,
        Outcome::HandedBack | Outcome::Cut => caught(|| source.hand_back(job)).await,
    }
}
