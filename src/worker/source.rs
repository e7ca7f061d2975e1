//! What a worker asks of a queue, and how it calls code of the user's.

use std::any::Any;
use std::error::Error;
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, timeout};

use super::job::Postpone;
use crate::BoxError;
use crate::drain::{describe_panic, error_chain};

/// Renewing this often leaves time for a renewal that hangs, and for another after it.
pub(super) const RENEWALS_PER_LEASE: u32 = 3;
/// How long the worker waits for a queue that does not answer. A failover fits within it.
pub(super) const QUEUE_TIMEOUT: Duration = Duration::from_secs(60);
/// A queue is gone for good once every try has said so for this long.
const GONE_FOR_GOOD: Duration = Duration::from_secs(10);

pub(super) const NO_ANSWER: &str = "the queue did not answer in time";

/// A queue, as a [`Worker`](super::Worker) sees it.
///
/// Every job that [`fetch`](Self::fetch) returns is settled by exactly one of [`ack`](Self::ack),
/// [`fail`](Self::fail), [`hand_back`](Self::hand_back) and [`postpone`](Self::postpone), unless
/// its lease is lost. Each should return only when the queue has confirmed it. A call that fails is
/// retried, so make them safe to repeat, and return [`LeaseLost`] from one that can never succeed.
/// Calls for different jobs run at the same time.
///
/// Settling goes on after the cut, so keep this crate's layers off the queue's client.
///
/// Return jobs unparsed if parsing can fail, and let the handler fail them.
pub trait Source: Send + Sync + 'static {
    /// A job, with whatever is needed to settle it. The worker keeps a copy, to hand back if the
    /// handler is cut.
    type Job: Clone + Send + Sync + 'static;
    /// Why the queue could not be reached.
    type Error: Into<BoxError> + Send;

    /// Takes up to `room` jobs, at least one if there are any.
    ///
    /// It may wait for a job, but a stop waits for it in turn, so keep that to a second or so.
    /// After an empty fetch the worker [pauses](super::Worker::poll_interval).
    ///
    /// A failure is logged and tried again. With no [`lease`](Self::lease) it also makes the exit
    /// unclean, because the lost answer may have held a job. See also [`QueueGone`].
    fn fetch(
        &self,
        room: usize,
    ) -> impl Future<Output = Result<Vec<Self::Job>, Self::Error>> + Send;

    /// Tells the queue that the job is done.
    fn ack(&self, job: &Self::Job) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Tells the queue that the handler failed or panicked. Retry the job after a pause, with its
    /// [saved](super::Job::save) progress, or bury it. The error may be a [`Bury`](super::Bury).
    fn fail(
        &self,
        job: &Self::Job,
        error: &BoxError,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Returns an unfinished job to the queue. Put it back as it is given here, with its
    /// [saved](super::Job::save) progress, and do not count an attempt.
    fn hand_back(&self, job: &Self::Job) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Returns a job to the queue, to run no sooner than after `pause`, and counts no attempt. By
    /// default it calls [`fail`](Self::fail), which does count one.
    fn postpone(
        &self,
        job: &Self::Job,
        pause: Duration,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send {
        async move { self.fail(job, &Postpone::new(pause).into()).await }
    }

    /// Whether [`fail`](Self::fail) buries the job for this error, so that the report can count it.
    fn buries(&self, _job: &Self::Job, _error: &BoxError) -> bool {
        false
    }

    /// What became of the job's earlier runs. It is asked once, when the job has been fetched.
    fn history(&self, _job: &Self::Job) -> History {
        History::Clean
    }

    /// Stores that a [suspect](History::Suspect) job is about to run alone. If this worker now dies
    /// without settling it, the job is to blame.
    fn isolate(&self, _job: &Self::Job) -> impl Future<Output = Result<(), Self::Error>> + Send {
        async { Ok(()) }
    }

    /// What logs and reports call the job.
    fn name(&self, job: &Self::Job) -> String;

    /// How long a job stays with this worker after a fetch or a renewal. By default it has no limit.
    ///
    /// The worker counts from the start of that call, so a fetch must wait for much less than this.
    /// When the time is up, it acts as on [`LeaseLost`].
    fn lease(&self) -> Option<Duration> {
        None
    }

    /// How often to [`renew`](Self::renew) a lease of this length. The default is a third of it.
    fn renew_every(&self, lease: Duration) -> Duration {
        lease / RENEWALS_PER_LEASE
    }

    /// Extends the job's lease. Return [`LeaseLost`] if the job is no longer this worker's. Any
    /// other failure is logged, and the job runs on while its lease lasts.
    ///
    /// The job has its saved progress: store that too, and it survives a crash. Renewals go on
    /// until the job is settled, so one can reach the queue just after that.
    fn renew(&self, _job: &Self::Job) -> impl Future<Output = Result<(), Self::Error>> + Send {
        async { Ok(()) }
    }

    /// Whether dropping a `fetch` under way can never lose a job. If so, a stop drops it. By
    /// default it is awaited, and the jobs that it brings are handed back.
    fn is_fetch_cancel_safe(&self) -> bool {
        false
    }

    /// Called once before the first fetch, with the number of jobs that the worker runs at once.
    /// A queue that pushes jobs should send no more than that.
    fn set_concurrency(&mut self, _jobs: usize) {}

    /// Called once after the last fetch, while jobs may still run. Stop the flow of jobs, and
    /// return those that were prefetched: the worker hands them back.
    ///
    /// A failure makes the exit unclean.
    fn stop_fetching(&self) -> impl Future<Output = Result<Vec<Self::Job>, Self::Error>> + Send {
        async { Ok(Vec::new()) }
    }

    /// Called once after the last job is settled, and before the clean-up hooks. Flush here.
    ///
    /// A failure makes the exit unclean.
    fn close(&self) -> impl Future<Output = Result<(), Self::Error>> + Send {
        async { Ok(()) }
    }
}

/// What a queue knows of a job's earlier runs. See [`Source::history`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum History {
    /// Nothing is known against the job.
    Clean,
    /// The job has failed before, so another failure is no sign of an outage.
    Failed,
    /// Workers have died while they held the job. It runs with no other job of this worker beside
    /// it, and is [postponed](Source::postpone) while the worker cannot arrange that.
    Suspect,
    /// The job must not run, for this reason. The worker fails it with a [`Bury`](super::Bury).
    Hopeless(String),
}

/// The error by which a [`Source`] says that a job is no longer this worker's, and that the queue
/// will run it again. It may also be the [source](Error::source) of another error.
///
/// The worker drops the job's handler, leaves the job unsettled, and logs that. During a stop it
/// makes the exit unclean, because a part of the job may run twice.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LeaseLost;

impl LeaseLost {
    /// Makes the error.
    pub const fn new() -> Self {
        Self
    }
}

impl fmt::Display for LeaseLost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the queue has taken the job back")
    }
}

impl Error for LeaseLost {}

/// The error by which a [`Source`] says that the queue no longer exists, or refuses this worker in a
/// way that will last, as for a wrong password.
///
/// A failover can look like this, so the worker goes on trying to fetch, or to settle the job, for
/// about ten seconds. Then it ends with the error, which makes the exit unclean.
#[derive(Debug)]
pub struct QueueGone(BoxError);

impl QueueGone {
    /// Makes the error from what the queue answered.
    pub fn new(cause: impl Into<BoxError>) -> Self {
        Self(cause.into())
    }
}

impl fmt::Display for QueueGone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the queue cannot be used")
    }
}

impl Error for QueueGone {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.0)
    }
}

/// How long the tries of one call have all failed with [`QueueGone`].
#[derive(Default)]
pub(super) struct Refusals {
    since: Option<Instant>,
}

impl Refusals {
    /// Notes a failure, and returns whether it is time to give up.
    pub(super) fn have_lasted(&mut self, error: &BoxError) -> bool {
        self.since = cause::<QueueGone>(error).map(|_| self.since.unwrap_or_else(Instant::now));
        self.since.is_some_and(|since| since.elapsed() >= GONE_FOR_GOOD)
    }
}

pub(super) fn panic_error(payload: &(dyn Any + Send)) -> BoxError {
    format!("panicked: {}", describe_panic(payload)).into()
}

/// Makes and awaits a future of the user's. A panic in either step becomes an error.
pub(super) async fn caught<F, T, E>(call: impl FnOnce() -> F) -> Result<T, BoxError>
where
    F: Future<Output = Result<T, E>>,
    E: Into<BoxError>,
{
    match AssertUnwindSafe(async { call().await }).catch_unwind().await {
        Ok(result) => result.map_err(Into::into),
        Err(payload) => Err(panic_error(&*payload)),
    }
}

/// Gives up on a call to the queue that gets no answer.
pub(super) async fn answered<T>(
    call: impl Future<Output = Result<T, BoxError>>,
) -> Result<T, BoxError> {
    timeout(QUEUE_TIMEOUT, call).await.unwrap_or_else(|_| Err(NO_ANSWER.into()))
}

/// Finds an `E` among the error and its causes.
pub(super) fn cause<E: Error + 'static>(error: &BoxError) -> Option<&E> {
    error_chain(&**error).find_map(|cause| cause.downcast_ref())
}
