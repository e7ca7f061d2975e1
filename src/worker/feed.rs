//! The loop that fetches jobs and starts them.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::{pending, poll_fn};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::task::{JoinSet, unconstrained};
use tokio::time::{Instant, sleep, timeout};
use tower_service::Service;

use super::attempt::{Attempt, Context, Order, Run};
use super::handle::{Contact, Origin, Settings};
use super::job::{Bury, Job, Progress};
use super::lease::{Lease, RuntimeWaker};
use super::memory::Permanent;
use super::source::{History, NO_ANSWER, Refusals, Source, answered, caught, panic_error};
use super::throttle::{Backoff, Batch, FailureStreak, Patience};
use crate::drain::{Own, Until, WorkKind, adopt, describe_error};
use crate::{BoxError, Drain, Guard, Phase, Wait};

/// A fetch that takes this long is logged. The time is above the 20 s of a long poll on SQS.
const SLOW_FETCH: Duration = Duration::from_secs(30);
/// How long a suspect job waits in the queue if another suspect is ahead of it.
const SUSPECT_TURN: Duration = Duration::from_secs(1);
/// How long a suspect job waits in the queue if this worker cannot run it alone.
const SUSPECT_REST: Duration = Duration::from_secs(10);

const FETCH: &str = "a fetch from the queue";

pub(super) struct Feed<Q: Source> {
    context: Arc<Context<Q>>,
    settings: Settings,
    /// The drain that jobs watch.
    jobs_drain: Drain,
    slots: Arc<Semaphore>,
    batch: Batch,
    patience: Patience,
    waiting: VecDeque<Waiting<Q::Job>>,
    attempts: JoinSet<()>,
    fetch_backoff: Backoff,
    refusals: Refusals,
}

/// A job that is fetched but not started. Dropping this has it handed back.
struct Waiting<T> {
    job: Job<T>,
    history: History,
    order: oneshot::Sender<Order>,
}

enum Fetched {
    /// The fetch brought jobs or none, and the next may bring more.
    GoOn,
    /// The worker has stopped, or its source has ended.
    Last,
}

impl<Q: Source> Feed<Q> {
    pub(super) fn new(drain: Drain, mut source: Q, settings: Settings, contact: Contact) -> Self {
        source.set_concurrency(settings.concurrency);
        // A child's notice can come sooner. A job from memory is lost if it checkpoints, so its
        // notice stays late.
        let has_queue = settings.origin == Origin::Queue;
        Self {
            jobs_drain: if has_queue { drain.child() } else { drain.clone() },
            context: Arc::new(Context {
                drain,
                source,
                origin: settings.origin,
                contact,
                streak: FailureStreak::default(),
                leases_lost: 0.into(),
                refusal: Default::default(),
            }),
            settings,
            slots: Arc::new(Semaphore::new(settings.concurrency)),
            batch: Batch::FIRST,
            patience: Patience::new(),
            waiting: VecDeque::new(),
            attempts: JoinSet::new(),
            fetch_backoff: Backoff::default(),
            refusals: Refusals::default(),
        }
    }

    pub(super) async fn run<H>(mut self, handler: H) -> Result<(), BoxError>
    where
        H: Service<Job<Q::Job>, Response: Into<Progress>, Error: Into<BoxError>>,
        H::Future: Send + 'static,
    {
        let _waker = Lease::new(&self.context.source, Instant::now()).and_then(RuntimeWaker::start);
        // A drain with no work is soon drained, and jobs would take that for the notice.
        let _hold = self.jobs_drain.state().hold();
        let notice = give_notice(self.jobs_drain.clone(), self.settings.origin);
        let work = async {
            let result = self.start_jobs(handler).await;
            if let Err(error) = &result {
                // The error is logged now, because the jobs that still run may take a while.
                let error = describe_error(&**error);
                log!(error, error, "a worker cannot go on; no more jobs are fetched");
                self.context.contact.lost(error);
            }
            self.finish().await;
            result
        };
        tokio::select! {
            biased;
            never = notice => match never {},
            result = work => result,
        }
    }

    /// Fetches and starts jobs until the stop. It drops the handler when it returns, since that may
    /// have reserved capacity which a running job needs.
    async fn start_jobs<H>(&mut self, mut handler: H) -> Result<(), BoxError>
    where
        H: Service<Job<Q::Job>, Response: Into<Progress>, Error: Into<BoxError>>,
        H::Future: Send + 'static,
    {
        let mut stop = self.stop();
        loop {
            while self.attempts.try_join_next().is_some() {}
            let slot = tokio::select! {
                biased;
                () = &mut stop => return Ok(()),
                slot = self.free_slot() => slot?,
            };
            if self.waiting.is_empty() && self.settings.origin == Origin::Queue {
                // Jobs often end together. This lets one fetch fill all their slots.
                tokio::task::yield_now().await;
            }
            if let Some(refusal) = self.context.refusal.lock().take() {
                return Err(refusal);
            }
            if self.waiting.is_empty()
                && !self.is_paused()
                && !self.is_stopped()
                && let Fetched::Last = self.fetch().await?
            {
                return Ok(());
            }
            if self.must_hand_back() {
                self.waiting.clear();
            }
            if let Some(waiting) = self.waiting.pop_front() {
                self.start(waiting, slot, &mut handler).await?;
            }
        }
    }

    /// Hands back what has not started, waits for the rest, and closes the source.
    async fn finish(&mut self) {
        let context = self.context.clone();
        self.waiting.clear();
        let began = Instant::now();
        let prefetched = caught(|| context.source.stop_fetching());
        let prefetched = self.call_once("stopping the queue's deliveries", prefetched).await;
        self.accept(prefetched.unwrap_or_default(), began);
        self.waiting.clear();

        while self.attempts.join_next().await.is_some() {}
        self.call_once("closing the queue", caught(|| context.source.close())).await;
    }

    async fn free_slot(&mut self) -> Result<OwnedSemaphorePermit, BoxError> {
        if self.is_paused() && self.waiting.is_empty() {
            self.context.drain.until(Until::RESUMED).await;
        }
        Ok(self.slots.clone().acquire_owned().await?)
    }

    /// Starts a job once the handler is ready. The handler is asked only now, because it may
    /// reserve a permit that other workers share, and an idle worker would keep that for ever.
    async fn start<H>(
        &mut self,
        Waiting { job, history, order }: Waiting<Q::Job>,
        mut slot: OwnedSemaphorePermit,
        handler: &mut H,
    ) -> Result<(), BoxError>
    where
        H: Service<Job<Q::Job>, Response: Into<Progress>, Error: Into<BoxError>>,
        H::Future: Send + 'static,
    {
        if history == History::Suspect {
            self.batch.shrink();
            match unless(self.interruption(), self.other_slots()).await {
                Some(Some(others)) => slot.merge(others),
                Some(None) => {
                    let _ = order.send(Order::Postpone(SUSPECT_REST));
                    return Ok(());
                }
                None => return Ok(()),
            }
        }
        if order.is_closed() || !self.await_handler(handler).await? {
            return Ok(());
        }
        if history == History::Suspect && !self.isolate(job.shared().saved()).await {
            let _ = order.send(Order::Postpone(SUSPECT_REST));
            return Ok(());
        }
        // The lease may have been lost meanwhile.
        if order.is_closed() || self.must_hand_back() {
            return Ok(());
        }

        let work = match catch_unwind(AssertUnwindSafe(|| handler.call(job))) {
            Ok(work) => work.map(|ended| ended.map(Into::into).map_err(Into::into)).boxed(),
            Err(payload) => std::future::ready(Err(panic_error(&*payload))).boxed(),
        };
        let is_new = history == History::Clean;
        let _ = order.send(Order::Run(Run { work, slot: (slot, self.patience.token()), is_new }));
        self.batch.grow();
        // A pause in a worker for a stream or a channel would block the senders.
        if is_new
            && self.settings.origin == Origin::Queue
            && let Some(pause) = self.context.streak.outage_pause()
        {
            self.batch.shrink();
            unless(self.interruption(), sleep(pause)).await;
        }
        Ok(())
    }

    /// Returns whether the handler became ready before the job had to be given up.
    async fn await_handler<H>(&mut self, handler: &mut H) -> Result<bool, BoxError>
    where
        H: Service<Job<Q::Job>, Error: Into<BoxError>>,
    {
        let mut ready = pin!(caught(|| poll_fn(|cx| handler.poll_ready(cx))));
        // Without `unconstrained`, tokio's cooperative yield would look like a busy handler.
        if let Some(result) = unconstrained(&mut ready).now_or_never() {
            return result.map(|()| true);
        }
        self.batch.shrink();
        Ok(unless(self.interruption(), ready).await.transpose()?.is_some())
    }

    /// Waits for every job to end, and takes all the slots but the caller's. It gives up if that
    /// would stall the worker for too long.
    async fn other_slots(&mut self) -> Option<OwnedSemaphorePermit> {
        let others = u32::try_from(self.settings.concurrency - 1).ok()?;
        let taken = timeout(self.patience.limit()?, self.slots.clone().acquire_many_owned(others));
        let Ok(taken) = taken.await else {
            self.patience.run_out();
            return None;
        };
        self.patience = Patience::new();
        taken.ok()
    }

    /// Has the queue store that the job runs alone, and returns whether it did.
    fn isolate(&self, job: Q::Job) -> impl Future<Output = bool> + use<Q> {
        let context = self.context.clone();
        let interruption = self.interruption();
        async move {
            let name = context.name(&job);
            let stored = answered(caught(|| context.source.isolate(&job)));
            if let Some(Err(error)) = unless(interruption, stored).await {
                let error = describe_error(&*error);
                log!(warn, job = name, error, "cannot isolate a job; it is postponed");
                return false;
            }
            log!(warn, job = name, "workers died while they held this job, so it runs alone");
            true
        }
    }

    /// Fetches once, and pauses if that brought nothing.
    async fn fetch(&mut self) -> Result<Fetched, BoxError> {
        let context = self.context.clone();
        let began = Instant::now();
        // The caller holds one slot already.
        let room = (self.slots.available_permits() + 1).min(self.batch.size());
        let mut fetch = pin!(fetch_or_warn(&context, room));
        let fetched = match unless(self.stop(), &mut fetch).await {
            Some(fetched) => fetched,
            None if context.source.is_fetch_cancel_safe() => return Ok(Fetched::Last),
            None => {
                // The queue may have handed a job over already. If it hangs, the report says so.
                let guard = self.name_wait(FETCH);
                let fetched = tokio::select! {
                    biased;
                    fetched = fetch => fetched,
                    () = context.drain.until(Until::CUT) => return Ok(Fetched::Last),
                };
                guard.withdraw();
                fetched
            }
        };
        let pause = match fetched {
            Ok(jobs) => {
                context.contact.made();
                self.fetch_backoff = Backoff::default();
                self.refusals = Refusals::default();
                if !jobs.is_empty() {
                    let _guard = self.outlast_maintenance().await;
                    self.accept(jobs, began);
                    return Ok(Fetched::GoOn);
                }
                self.settings.poll_interval.saturating_sub(began.elapsed())
            }
            Err(error) if error.is::<Permanent>() => return Ok(Fetched::Last),
            Err(error) => self.fetch_failed(error)?,
        };
        unless(self.stop(), sleep(pause)).await;
        Ok(Fetched::GoOn)
    }

    /// Returns the pause before the next fetch, or the error if there is to be none.
    fn fetch_failed(&mut self, error: BoxError) -> Result<Duration, BoxError> {
        let Context { drain, source, contact, .. } = &*self.context;
        if self.refusals.have_lasted(&error) {
            return Err(error);
        }
        let error = describe_error(&*error);
        // The lost answer may have held a job, and without a lease nothing brings that back.
        if self.fetch_backoff.is_new() && source.lease().is_none() && !source.is_fetch_cancel_safe()
        {
            drain.state().record_failure(FETCH, &format!("it may have stranded a job: {error}"));
        }
        let pause = self.fetch_backoff.after_failure();
        log!(warn, error, "cannot fetch jobs; trying again in {pause:?}");
        contact.lost(error);
        Ok(pause)
    }

    /// A stream cannot take back an item that it gave during maintenance, so the item waits here.
    /// The guard comes before the look, so maintenance either sees it or is seen.
    async fn outlast_maintenance(&mut self) -> Option<Guard> {
        while self.settings.origin == Origin::Stream && !self.is_stopped() {
            let mut guard = self.name_wait(FETCH);
            guard.mark_withdrawn();
            if !self.is_paused() {
                return Some(guard);
            }
            drop(guard);
            unless(self.stop(), self.context.drain.until(Until::RESUMED)).await;
        }
        None
    }

    /// Gives each job a task that will settle it, even if it is never started.
    fn accept(&mut self, jobs: Vec<Q::Job>, fetch_began: Instant) {
        let lease = Lease::new(&self.context.source, fetch_began);
        let mut suspect = None;
        for job in jobs {
            let name = self.context.name(&job);
            let history = catch_unwind(AssertUnwindSafe(|| self.context.source.history(&job)));
            let history = history.unwrap_or(History::Clean);
            let job = Job::new(&self.jobs_drain, job);
            let (order, orders) = oneshot::channel();
            let attempt = Attempt::new(&self.context, job.shared(), name).run(lease, orders);
            self.attempts.spawn(Own::new(self.context.drain.state(), attempt));
            match history {
                History::Hopeless(why) => _ = order.send(Order::Bury(Bury::new(why).into())),
                // If the first suspect kills this worker, the others must not be in its hands.
                History::Suspect if suspect.is_some() => {
                    let _ = order.send(Order::Postpone(SUSPECT_TURN));
                }
                History::Suspect => suspect = Some(Waiting { job, history, order }),
                _ => self.waiting.push_back(Waiting { job, history, order }),
            }
        }
        self.waiting.extend(suspect);
    }

    /// Awaits a call that is not retried. If it fails or hangs, the report gives it this name.
    async fn call_once<T>(
        &mut self,
        name: &'static str,
        call: impl Future<Output = Result<T, BoxError>>,
    ) -> Option<T> {
        let guard = self.name_wait(name);
        let result = answered(call).await;
        if let Err(error) = &result {
            self.context.drain.state().record_failure(name, &describe_error(&**error));
        }
        guard.withdraw();
        result.ok()
    }

    fn name_wait(&self, name: &'static str) -> Guard {
        adopt(self.context.drain.state()).named((WorkKind::Job, name.into()))
    }

    /// A channel's jobs were accepted by work in flight, so maintenance lets them run.
    fn is_paused(&self) -> bool {
        self.settings.origin != Origin::Channel && self.context.drain.state().status().is_paused()
    }

    fn is_stopped(&self) -> bool {
        self.context.drain.phase() >= self.settings.stops_at()
    }

    fn stop(&self) -> Wait {
        self.context.drain.reached(self.settings.stops_at())
    }

    /// A job from memory has no queue to go back to, so it starts even after the signal.
    fn must_hand_back(&self) -> bool {
        self.settings.origin == Origin::Queue && (self.is_stopped() || self.is_paused())
    }

    /// Resolves when a job that has not started can wait no longer.
    fn interruption(&self) -> Wait {
        self.context.drain.until(match self.settings.origin {
            Origin::Queue => Until::Status(|now| now.reached(Phase::LameDuck) || now.is_paused()),
            Origin::Stream | Origin::Channel => Until::Phase(Phase::Cancelling),
        })
    }
}

/// Gives a queue's jobs their notice half-way from the worker's stop to the cut, so that a long
/// step can still end.
async fn give_notice(jobs: Drain, origin: Origin) -> Infallible {
    jobs.reached(Phase::LameDuck).await;
    if let Some(left) = jobs.time_left().filter(|_| origin == Origin::Queue) {
        sleep(left / 2).await;
        jobs.advance(Phase::Cancelling);
    }
    pending().await
}

async fn unless<F: Future>(interruption: Wait, future: F) -> Option<F::Output> {
    tokio::select! {
        biased;
        () = interruption => None,
        output = future => Some(output),
    }
}

/// Fetches, and logs now and then if that hangs. It never gives up, since that could drop a job.
async fn fetch_or_warn<Q: Source>(
    Context { source, contact, .. }: &Context<Q>,
    room: usize,
) -> Result<Vec<Q::Job>, BoxError> {
    let began = Instant::now();
    let mut fetch = pin!(caught(|| source.fetch(room)));
    // A fetch that is safe to drop is allowed to wait for ever.
    if source.is_fetch_cancel_safe() {
        return fetch.await;
    }
    loop {
        if let Ok(fetched) = timeout(SLOW_FETCH, &mut fetch).await {
            return fetched;
        }
        log!(warn, "{FETCH} has had no answer for {}s", began.elapsed().as_secs());
        contact.lost(NO_ANSWER.to_owned());
    }
}
