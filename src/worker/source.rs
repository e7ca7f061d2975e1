//! What a worker asks of a queue, and how it calls code of the user's.

use std::any::Any;
use std::error::Error;
use std::fmt;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;

use crate::BoxError;
use crate::drain::{describe_panic, error_chain};

/// Renewing this often leaves time for a renewal that hangs, and for another after it.
pub(super) const RENEWALS_PER_LEASE: u32 = 3;

/// A queue, as a [`Worker`](super::Worker) sees it.
///
/// Every job that [`fetch`](Self::fetch) returns is settled by exactly one of [`ack`](Self::ack),
/// [`fail`](Self::fail) and [`hand_back`](Self::hand_back), unless its lease is lost. Each should
/// return only when the queue has confirmed it. A call that fails is retried, so make them safe to
/// repeat, and return [`LeaseLost`] from one that can never succeed. Calls for different jobs run
/// at the same time.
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
    fn fetch(
        &self,
        room: usize,
    ) -> impl Future<Output = Result<Vec<Self::Job>, Self::Error>> + Send;

    /// Tells the queue that the job is done.
    fn ack(&self, job: &Self::Job) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Tells the queue that the handler failed or panicked. Retry the job after a pause, or set it
    /// aside for good.
    fn fail(
        &self,
        job: &Self::Job,
        error: &BoxError,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Returns an unfinished job to the queue. Put it back as it is given here, with its
    /// [saved](super::Job::save) progress, and do not count an attempt.
    fn hand_back(&self, job: &Self::Job) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Returns an unfinished job, and says why it is unfinished. The worker calls this, and by
    /// default it calls [`hand_back`](Self::hand_back).
    fn hand_back_because(
        &self,
        job: &Self::Job,
        _reason: Unfinished,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send {
        self.hand_back(job)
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

    /// How often to [`renew`](Self::renew) each job's lease. The default is a third of
    /// [`lease`](Self::lease), or never if there is none.
    fn renew_every(&self) -> Option<Duration> {
        self.lease().map(|lease| lease / RENEWALS_PER_LEASE)
    }

    /// Extends the job's lease. Return [`LeaseLost`] if the job is no longer this worker's. Any
    /// other failure is logged, and the job runs on while its lease lasts.
    ///
    /// Renewals go on until the job is settled, so one can reach the queue just after that.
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

/// Why a job is [handed back](Source::hand_back_because).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unfinished {
    /// The handler never saw the job.
    NotStarted,
    /// The handler returned a [checkpoint](super::Job::checkpoint).
    Checkpointed,
    /// The handler failed because of the stop: a service that it calls had drained, or the stop's
    /// signal ended its subprocess.
    Interrupted,
    /// The handler was dropped at the deadline.
    Cut,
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

/// A chain of causes can be a cycle, so only this many are read.
const MAX_CAUSES: usize = 8;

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

/// The error, followed by its causes.
pub(super) fn causes(error: &BoxError) -> impl Iterator<Item = &(dyn Error + 'static)> {
    error_chain(&**error).take(MAX_CAUSES)
}

pub(super) fn is_caused_by<E: Error + 'static>(error: &BoxError) -> bool {
    causes(error).any(|cause| cause.is::<E>())
}
