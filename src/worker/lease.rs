//! Renews a job's lease, and knows when it has run out.

use std::convert::Infallible;
use std::future::pending;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::time::{Instant, sleep, timeout};

use super::job::Shared;
use super::source::{LeaseLost, RENEWALS_PER_LEASE, Source, caught, is_caused_by};
use super::throttle::Backoff;
use crate::BoxError;
use crate::drain::describe_error;

/// This is the resolution of tokio's timer. A shorter period would spin.
const SHORTEST_PERIOD: Duration = Duration::from_millis(1);

const EXPIRED: &str = "it could not be renewed in time";

#[derive(Clone, Copy)]
pub(super) struct Lease {
    /// `None` if the source does not say when a lease ends.
    length: Option<Duration>,
    /// `None` if the source needs no renewals.
    period: Option<Duration>,
    /// When the fetch or the last good renewal began. The queue's clock started no earlier.
    granted_at: Instant,
}

impl Lease {
    pub(super) fn new(source: &impl Source, granted_at: Instant) -> Self {
        let period = source.renew_every().map(|period| period.max(SHORTEST_PERIOD));
        Self { length: source.lease(), period, granted_at }
    }

    /// Whether the queue gives out a job again if this worker never settles it.
    pub(super) fn can_expire(&self) -> bool {
        self.length.or(self.period).is_some()
    }

    /// Renews the lease until it is lost, and then says why.
    pub(super) async fn keep<Q: Source>(
        &mut self,
        source: &Q,
        job: &Shared<Q::Job>,
        name: &str,
    ) -> String {
        let Some(period) = self.period else { return self.expired().await };
        let (mut since, mut pause, mut backoff) = (self.granted_at, period, Backoff::default());
        while !self.time_left().is_zero() {
            sleep(pause.saturating_sub(since.elapsed()).min(self.time_left())).await;
            if self.time_left().is_zero() {
                break;
            }
            (since, pause) = (Instant::now(), period);
            // The box keeps a renewal's state out of the many jobs that end before their first.
            match Box::pin(self.renew(source, job.saved(), period)).await {
                // An answer that is read late may be for a renewal that the queue also got late.
                Ok(()) if self.time_left().is_zero() => break,
                Ok(()) => (self.granted_at, backoff) = (since, Backoff::default()),
                Err(error) if is_caused_by::<LeaseLost>(&error) => return describe_error(&*error),
                Err(error) => {
                    log!(warn, job = name, error = describe_error(&*error), "cannot renew a lease");
                    if self.length.is_some() {
                        pause = backoff.after_failure().min(period);
                    }
                }
            }
        }
        EXPIRED.to_owned()
    }

    async fn renew<Q: Source>(
        &self,
        source: &Q,
        job: Q::Job,
        period: Duration,
    ) -> Result<(), BoxError> {
        let limit = period.max(self.length.unwrap_or_default() / RENEWALS_PER_LEASE);
        timeout(limit.min(self.time_left()), caught(|| source.renew(&job))).await?
    }

    /// Resolves when the lease runs out, if nothing renews it.
    pub(super) async fn expired(&self) -> String {
        match self.length {
            Some(_) => sleep(self.time_left()).await,
            None => pending().await,
        }
        EXPIRED.to_owned()
    }

    fn time_left(&self) -> Duration {
        self.length.map_or(Duration::MAX, |length| length.saturating_sub(self.granted_at.elapsed()))
    }
}

/// Keeps renewals going while a handler blocks its thread, for as long as this value lives.
///
/// One of tokio's threads waits for timers and sockets, and the other idle ones sleep. If that
/// thread wakes and runs a handler that blocks, no other takes its place, and every timer stops.
/// A task that is spawned from outside the runtime wakes one that does.
pub(super) struct RuntimeWaker {
    _stop: mpsc::Sender<Infallible>,
}

impl RuntimeWaker {
    pub(super) fn start(renew_every: Duration) -> Option<Self> {
        let runtime = Handle::current();
        if runtime.runtime_flavor() == RuntimeFlavor::CurrentThread {
            return None;
        }
        // A renewal is then late by half a period at most.
        let interval = (renew_every / 2).max(SHORTEST_PERIOD);
        let (_stop, stopped) = mpsc::channel();
        let wake = move || {
            while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                runtime.spawn(async {});
            }
        };
        if let Err(error) = std::thread::Builder::new().name("drain-leases".to_owned()).spawn(wake)
        {
            log!(warn, %error, "cannot start a thread; a handler that blocks may lose its lease");
        }
        Some(Self { _stop })
    }
}
