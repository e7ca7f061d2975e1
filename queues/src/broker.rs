//! What each broker has to do. The rules for retries and burial are the same for all, in `queue`.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tower_drain::BoxError;
use tower_drain::worker::{LeaseLost, QueueGone};

use crate::settings::Settings;

/// The names of the headers and fields that this crate stores start with their format's version.
pub(crate) const PREFIX: &str = "tower-drain-v1-";
pub(crate) const ATTEMPTS: &str = "tower-drain-v1-attempts";
pub(crate) const STRIKES: &str = "tower-drain-v1-strikes";
pub(crate) const ERROR: &str = "tower-drain-v1-error";
/// The queue that a buried job came from, since several may share a dead queue.
pub(crate) const QUEUE: &str = "tower-drain-v1-queue";
/// The id that a job had before it was first copied.
pub(crate) const ID: &str = "tower-drain-v1-id";

pub(crate) type Reply<'a, T = ()> = BoxFuture<'a, Result<T, BoxError>>;
pub(crate) type Deliveries = Vec<Arc<dyn Delivery>>;

/// The last three methods mean what those of `Source` do.
///
/// Any call, here or on a `Delivery`, fails with `QueueGone` for a refusal that will last, such as a
/// wrong password or a missing right. The worker then ends, unless that passes in a few seconds.
pub(crate) trait Broker: Send + Sync {
    /// Takes jobs that no worker has had. It waits up to `wait` for one, if the broker can.
    fn take_new(&self, room: usize, wait: Duration) -> Reply<'_, Deliveries>;

    /// Takes jobs that are due again, and does not wait for any. A broker that cannot keep these
    /// apart gives them out with the new ones.
    fn take_returned(&self, _room: usize) -> Reply<'_, Deliveries> {
        Box::pin(async { Ok(Vec::new()) })
    }

    /// Moves this queue's jobs back from the dead queue, and counts them. It leaves those that are
    /// buried after it began, so that it ends.
    fn retry_buried(&self) -> Reply<'_, u64>;

    fn set_concurrency(&mut self, _jobs: usize) {}

    fn stop_fetching(&self) -> Reply<'_, Deliveries> {
        Box::pin(async { Ok(Vec::new()) })
    }

    fn close(&self) -> Reply<'_> {
        Box::pin(async { Ok(()) })
    }
}

/// One job, as one worker received it. Each call returns when the broker has confirmed it, is safe
/// to repeat, and fails with `LeaseLost` if the broker says that the job is no longer ours.
pub(crate) trait Delivery: Send + Sync {
    /// What identifies the job on its broker. A copy keeps it.
    fn id(&self) -> String;

    /// The payload as it was delivered, or why the job has none.
    fn payload(&self) -> Result<Bytes, String>;

    fn headers(&self) -> Vec<(String, String)>;

    /// The job's record before this delivery.
    fn record(&self) -> Record;

    fn ack(&self) -> Reply<'_>;

    /// Extends the lease, and stores the payload if the broker can.
    fn renew(&self, payload: Bytes) -> Reply<'_>;

    /// Sees to it that the job comes back with `Record::GUILTY` strikes, unless it is settled.
    fn isolate(&self) -> Reply<'_>;

    /// Has the job delivered again with this payload and record, no sooner than after `pause`.
    fn release(&self, payload: Bytes, record: Record, pause: Duration) -> Reply<'_>;

    /// Moves the job to the dead queue.
    fn bury(&self, payload: Bytes, attempts: u32, error: String) -> Reply<'_>;
}

/// What is stored about a job's earlier deliveries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Record {
    /// The deliveries that ended in a failure, or in the death of their worker.
    pub(crate) attempts: u32,
    /// The workers in a row that died while they held the job, as far as `SUSPECT`.
    pub(crate) strikes: u32,
}

impl Record {
    /// One death is most often an ordinary kill, which must not make all of a worker's jobs run in
    /// series. After this many, a job runs alone.
    pub(crate) const SUSPECT: u32 = 2;
    /// The strikes of a job that was running alone when its worker died.
    pub(crate) const GUILTY: u32 = 3;

    /// Whether a renewal that stores a changed payload also clears the job's strikes. On the last
    /// attempt it does not, or a job that saves something new before each crash would never be buried.
    pub(crate) fn is_cleared_by_progress(self, settings: &Settings) -> bool {
        self.attempts.saturating_add(1) < settings.attempts
    }

    pub(crate) fn after_deaths(self, deaths: u32) -> Self {
        let strikes = self.strikes.saturating_add(deaths).min(Self::SUSPECT);
        Self { attempts: self.attempts.saturating_add(deaths), strikes: strikes.max(self.strikes) }
    }
}

/// Gives up on a call after `limit`.
pub(crate) async fn within<T, E: Into<BoxError>>(
    limit: Duration,
    call: impl Future<Output = Result<T, E>>,
) -> Result<T, BoxError> {
    match tokio::time::timeout(limit, call).await {
        Ok(reply) => reply.map_err(Into::into),
        Err(_) => Err(format!("the broker did not answer in {limit:?}").into()),
    }
}

pub(crate) fn owned(is_ours: bool) -> Result<(), BoxError> {
    if is_ours { Ok(()) } else { Err(LeaseLost::new().into()) }
}

/// What the broker said, if the error is a refusal that will last.
pub(crate) fn lasting_refusal<'a>(
    error: &'a (dyn Error + 'static),
) -> Option<&'a (dyn Error + 'static)> {
    error.downcast_ref::<QueueGone>()?.source()
}

pub(crate) fn millis(time: Duration) -> u64 {
    u64::try_from(time.as_millis()).unwrap_or(u64::MAX)
}

/// Makes text from outside fit for a header or for one line of a log.
pub(crate) fn one_line(text: impl ToString) -> String {
    const MAX_CHARACTERS: usize = 400;
    let visible = |character: char| if character.is_control() { ' ' } else { character };
    text.to_string().chars().take(MAX_CHARACTERS).map(visible).collect()
}

/// The error, followed by its causes. A chain can be a cycle, so it is bounded.
pub(crate) fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    const MAX_CAUSES: usize = 16;
    std::iter::successors(Some(error), |&error| error.source()).take(MAX_CAUSES)
}

/// The error and its causes on one line. Each is cut by itself, so a long one hides no other.
pub(crate) fn describe(error: &(dyn Error + 'static)) -> String {
    let mut lines: Vec<String> = causes(error).map(one_line).collect();
    // Many errors print their cause as well.
    lines.dedup_by(|cause, error| error.ends_with(cause.as_str()));
    lines.join(": ")
}

#[cfg(test)]
mod tests {
    use super::Record;

    #[test]
    fn no_number_of_deaths_in_company_makes_a_job_guilty_or_acquits_it() {
        let after = |strikes, deaths| Record { attempts: 0, strikes }.after_deaths(deaths).strikes;
        assert_eq!([after(0, 1), after(1, u32::MAX), after(Record::GUILTY, 1)], [1, 2, 3]);
    }
}
