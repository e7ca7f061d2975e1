//! The loop that fetches jobs and starts them.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::ops::ControlFlow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::task::{JoinSet, unconstrained};
use tokio::time::{Instant, sleep, timeout};
use tower_service::Service;

use super::attempt::{Attempt, Context, NO_ANSWER, QUEUE_TIMEOUT, Started};
use super::handle::{Origin, Settings};
use super::job::{Job, Progress};
use super::lease::{Lease, RuntimeWaker};
use super::memory::Permanent;
use super::source::{Source, caught, panic_error};
use super::throttle::{Backoff, FailureStreak, Throttle};
use crate::drain::{Until, WorkKind, adopt, describe_error};
use crate::{BoxError, Drain, Guard};

/// A fetch that takes this long is logged. The time is above the 20 s of a long poll on SQS.
const SLOW_FETCH: Duration = Duration::from_secs(30);

const FETCH: &str = "a fetch from the queue";

pub(super) struct Feed<Q: Source> {
    context: Arc<Context<Q>>,
    settings: Settings,
    slots: Arc<Semaphore>,
    throttle: Throttle,
    /// Jobs that are fetched but not started. Dropping a sender has its job handed back.
    waiting: VecDeque<(Job<Q::Job>, oneshot::Sender<Started>)>,
    attempts: JoinSet<()>,
    fetch_backoff: Backoff,
}

impl<Q: Source> Feed<Q> {
    pub(super) fn new(drain: Drain, mut source: Q, settings: Settings) -> Self {
        source.set_concurrency(settings.concurrency);
        let streak = FailureStreak::default();
        Self {
            throttle: Throttle::new(streak.clone()),
            context: Arc::new(Context { drain, source, streak, leases_lost: 0.into() }),
            settings,
            slots: Arc::new(Semaphore::new(settings.concurrency)),
            waiting: VecDeque::new(),
            attempts: JoinSet::new(),
            fetch_backoff: Backoff::default(),
        }
    }

    pub(super) async fn run<H>(mut self, handler: H) -> Result<(), BoxError>
    where
        H: Service<Job<Q::Job>, Response: Into<Progress>, Error: Into<BoxError>>,
        H::Future: Send + 'static,
    {
        let context = self.context.clone();
        let _waker = context.source.renew_every().and_then(RuntimeWaker::start);
        let result = self.start_jobs(handler).await;
        if let Err(error) = &result {
            // The error is logged now, because the jobs that still run may take a while.
            let error = describe_error(&**error);
            log!(error, error, "a worker's handler is broken; no more jobs are fetched");
        }

        self.waiting.clear();
        let began = Instant::now();
        let prefetched = caught(|| context.source.stop_fetching());
        let prefetched = self.call_once("stopping the queue's deliveries", prefetched).await;
        self.accept(prefetched.unwrap_or_default(), began);
        self.waiting.clear();

        while self.attempts.join_next().await.is_some() {}
        self.call_once("closing the queue", caught(|| context.source.close())).await;
        result
    }

    /// Fetches and starts jobs until the stop. It drops the handler when it returns, since that may
    /// have reserved capacity which a running job needs.
    async fn start_jobs<H>(&mut self, mut handler: H) -> Result<(), BoxError>
    where
        H: Service<Job<Q::Job>, Response: Into<Progress>, Error: Into<BoxError>>,
        H::Future: Send + 'static,
    {
        let mut stop = self.context.drain.reached(self.settings.stops_at());
        loop {
            let slot = tokio::select! {
                biased;
                () = &mut stop => return Ok(()),
                slot = self.ready(&mut handler) => slot?,
            };
            let may_fetch = self.waiting.is_empty() && !self.is_stopped() && !self.is_paused();
            if may_fetch && self.fetch().await.is_break() {
                return Ok(());
            }
            // Maintenance may have seen no work while the fetch was under way, so its jobs go back.
            if self.is_paused() && self.settings.origin == Origin::Queue {
                self.waiting.clear();
            }
            // A job from memory has no queue to go back to, so it starts even after the signal.
            if (!self.is_stopped() || self.settings.origin != Origin::Queue)
                && let Some((job, start)) = self.waiting.pop_front()
                && !start.is_closed()
            {
                let work = match catch_unwind(AssertUnwindSafe(|| handler.call(job))) {
                    Ok(work) => work.map(|ended| ended.map(Into::into).map_err(Into::into)).boxed(),
                    Err(payload) => std::future::ready(Err(panic_error(&*payload))).boxed(),
                };
                let _ = start.send(Started { work, slot });
                self.throttle.job_started();
            }
            while self.attempts.try_join_next().is_some() {}
        }
    }

    /// Waits until the worker may fetch or start another job. Every reason to hold back is here,
    /// so that no job is taken from the queue only to wait in this process.
    async fn ready<H>(&mut self, handler: &mut H) -> Result<OwnedSemaphorePermit, BoxError>
    where
        H: Service<Job<Q::Job>, Error: Into<BoxError>>,
    {
        if self.is_paused() && self.waiting.is_empty() {
            self.context.drain.until(Until::RESUMED).await;
        }
        let slot = self.slots.clone().acquire_owned().await?;
        // A pause in a worker for a stream or a channel would block the senders.
        if self.settings.origin == Origin::Queue
            && let Some(pause) = self.throttle.outage_pause()
        {
            log!(warn, "jobs keep failing; the next one starts in {pause:?}");
            sleep(pause).await;
        }
        let mut ready = pin!(caught(|| poll_fn(|cx| handler.poll_ready(cx))));
        // Without `unconstrained`, tokio's cooperative yield would look like a busy handler.
        match unconstrained(&mut ready).now_or_never() {
            Some(result) => result?,
            None => {
                self.throttle.handler_was_busy();
                ready.await?;
            }
        }
        Ok(slot)
    }

    /// Fetches once, and pauses if that brought nothing. It breaks if no job will ever come.
    async fn fetch(&mut self) -> ControlFlow<()> {
        let (began, context) = (Instant::now(), self.context.clone());
        // The caller holds one slot already.
        let room = (self.slots.available_permits() + 1).min(self.throttle.batch());
        let mut fetch = pin!(fetch_or_warn(&context.source, room));
        let fetched = match self.unless_stopped(&mut fetch).await {
            Some(fetched) => fetched,
            None if context.source.is_fetch_cancel_safe() => return ControlFlow::Break(()),
            None => {
                // The queue may have handed a job over already. If it hangs, the report says so.
                let guard = self.name_wait(FETCH);
                let fetched = tokio::select! {
                    biased;
                    fetched = fetch => fetched,
                    () = context.drain.until(Until::CUT) => return ControlFlow::Break(()),
                };
                guard.withdraw();
                fetched
            }
        };
        let pause = match fetched {
            Ok(jobs) => {
                self.fetch_backoff = Backoff::default();
                if !jobs.is_empty() {
                    self.accept(jobs, began);
                    return ControlFlow::Continue(());
                }
                self.settings.poll_interval.saturating_sub(began.elapsed())
            }
            Err(error) if error.is::<Permanent>() => return ControlFlow::Break(()),
            // The lost answer may have held a job, and without a lease nothing brings that back.
            Err(error) if self.is_stopped() && !Lease::new(&context.source, began).can_expire() => {
                let error = format!("it may have stranded a job: {}", describe_error(&*error));
                context.drain.state().record_failure(FETCH, &error);
                return ControlFlow::Break(());
            }
            Err(error) => {
                let (pause, error) = (self.fetch_backoff.after_failure(), describe_error(&*error));
                log!(warn, error, "cannot fetch jobs; trying again in {pause:?}");
                pause
            }
        };
        self.unless_stopped(sleep(pause)).await;
        ControlFlow::Continue(())
    }

    /// Gives each job a task that will settle it, even if it is never started.
    fn accept(&mut self, jobs: Vec<Q::Job>, fetch_began: Instant) {
        let lease = Lease::new(&self.context.source, fetch_began);
        for job in jobs {
            let (attempt, job) = Attempt::new(&self.context, job);
            let (start, started) = oneshot::channel();
            self.attempts.spawn(attempt.run(lease, started));
            self.waiting.push_back((job, start));
        }
    }

    /// Awaits a call that is not retried. If it fails or hangs, the report gives it this name.
    fn call_once<T, F: Future<Output = Result<T, BoxError>>>(
        &self,
        name: &'static str,
        call: F,
    ) -> impl Future<Output = Option<T>> + use<T, F, Q> {
        let (guard, drain) = (self.name_wait(name), self.context.drain.clone());
        async move {
            let result =
                timeout(QUEUE_TIMEOUT, call).await.unwrap_or_else(|_| Err(NO_ANSWER.into()));
            if let Err(error) = &result {
                drain.state().record_failure(name, &describe_error(&**error));
            }
            guard.withdraw();
            result.ok()
        }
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

    fn unless_stopped<F: Future>(
        &self,
        future: F,
    ) -> impl Future<Output = Option<F::Output>> + use<F, Q> {
        let stop = self.context.drain.reached(self.settings.stops_at());
        async {
            tokio::select! {
                biased;
                () = stop => None,
                output = future => Some(output),
            }
        }
    }
}

/// Fetches, and logs now and then if that hangs. It never gives up, since that could drop a job.
async fn fetch_or_warn<Q: Source>(source: &Q, room: usize) -> Result<Vec<Q::Job>, BoxError> {
    let (began, mut fetch) = (Instant::now(), pin!(caught(|| source.fetch(room))));
    // A fetch that is safe to drop is allowed to wait for ever.
    if source.is_fetch_cancel_safe() {
        return fetch.await;
    }
    loop {
        match timeout(SLOW_FETCH, &mut fetch).await {
            Ok(fetched) => return fetched,
            Err(_) => log!(warn, "{FETCH} has had no answer for {}s", began.elapsed().as_secs()),
        }
    }
}
