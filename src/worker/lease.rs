//! Renews a job's lease, and knows when it has run out.

use std::convert::Infallible;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::time::{Instant, sleep, timeout};

use super::attempt::Context;
use super::job::Shared;
use super::source::{LeaseLost, RENEWALS_PER_LEASE, Source, caught, cause};
use super::throttle::Backoff;
use crate::BoxError;
use crate::drain::describe_error;

/// This is the resolution of tokio's timer. A shorter period would spin.
const SHORTEST_PERIOD: Duration = Duration::from_millis(1);

const EXPIRED: &str = "it could not be renewed in time";

#[derive(Clone, Copy)]
pub(super) struct Lease {
    length: Duration,
    period: Duration,
    /// When the fetch or the last good renewal began. The queue's clock started no earlier.
    granted_at: Instant,
}

impl Lease {
    /// Returns `None` if the source has no leases.
    pub(super) fn new(source: &impl Source, granted_at: Instant) -> Option<Self> {
        let length = source.lease()?;
        let period = source.renew_every(length).max(SHORTEST_PERIOD);
        Some(Self { length, period, granted_at })
    }

    /// Renews the lease until it is lost, and then says why.
    pub(super) async fn keep<Q: Source>(
        &mut self,
        context: &Context<Q>,
        job: &Shared<Q::Job>,
        name: &str,
    ) -> String {
        let mut last_try = self.granted_at;
        let mut pause = self.period;
        let mut backoff = Backoff::default();
        // A job whose lease is over must not start, and even a sleep of no length would let it.
        while !self.is_over() {
            sleep(pause.saturating_sub(last_try.elapsed()).min(self.time_left())).await;
            if self.is_over() {
                break;
            }
            last_try = Instant::now();
            // The box keeps a renewal's state out of the many jobs that end before their first.
            let renewed = Box::pin(self.renew(&context.source, job.saved())).await;
            match renewed {
                // An answer that is read late may be for a renewal that the queue also got late.
                Ok(()) if self.is_over() => break,
                Ok(()) => {
                    context.contact.made();
                    self.granted_at = last_try;
                    pause = self.period;
                    backoff = Backoff::default();
                }
                Err(error) if cause::<LeaseLost>(&error).is_some() => {
                    return describe_error(&*error);
                }
                Err(error) => {
                    let error = describe_error(&*error);
                    log!(warn, job = name, error, "cannot renew a lease");
                    context.contact.lost(error);
                    pause = backoff.after_failure().min(self.period);
                }
            }
        }
        EXPIRED.to_owned()
    }

    async fn renew<Q: Source>(&self, source: &Q, job: Q::Job) -> Result<(), BoxError> {
        let limit = self.period.max(self.length / RENEWALS_PER_LEASE);
        timeout(limit.min(self.time_left()), caught(|| source.renew(&job))).await?
    }

    /// Resolves when the lease runs out, if nothing renews it.
    pub(super) async fn expired(&self) -> String {
        sleep(self.time_left()).await;
        EXPIRED.to_owned()
    }

    /// How late a renewal may begin.
    fn tolerance(&self) -> Duration {
        (self.period / 2).max(SHORTEST_PERIOD)
    }

    fn time_left(&self) -> Duration {
        self.length.saturating_sub(self.granted_at.elapsed())
    }

    fn is_over(&self) -> bool {
        self.time_left().is_zero()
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
    pub(super) fn start(lease: Lease) -> Option<Self> {
        let runtime = Handle::current();
        if runtime.runtime_flavor() == RuntimeFlavor::CurrentThread {
            return None;
        }
        let interval = lease.tolerance();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_renewal_that_is_as_late_as_it_may_be_leaves_half_of_the_lease() {
        let length = Duration::from_secs(30);
        let lease =
            Lease { length, period: length / RENEWALS_PER_LEASE, granted_at: Instant::now() };
        assert!(lease.period + lease.tolerance() <= length / 2);
    }
}
