use std::time::Duration;

use tower_drain::BoxError;

/// How long a fetch waits for a job. A stop waits this long for an idle worker.
pub(crate) const FETCH_WAIT: Duration = Duration::from_millis(250);
/// A broker that has not answered in this time is taken for unreachable, however long the lease is.
pub(crate) const REPLY_TIMEOUT: Duration = Duration::from_secs(5);
/// The lease counts from the start of a fetch, so most of it must be left when the fetch ends.
const SHORTEST_LEASE: Duration = FETCH_WAIT.saturating_mul(4);
/// Leases are renewed, so a longer one is a mistake in its unit.
const LONGEST_LEASE: Duration = Duration::from_secs(24 * 60 * 60);
/// The brokers count in milliseconds.
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
/// A job runs within this time of the end of an outage.
const LONGEST_PAUSE: Duration = Duration::from_secs(60 * 60);
/// Steep growth keeps a job that can never work from running often.
const PAUSE_GROWTH: u32 = 4;
/// With the default pauses, these last a little over a day.
const DEFAULT_ATTEMPTS: u32 = 30;

/// Where a [`Queue`](crate::Queue) finds its jobs, and how it retries them.
///
/// The settings are checked when the queue connects.
#[derive(Clone, Debug)]
#[must_use]
pub struct Settings {
    pub(crate) queue: String,
    pub(crate) dead: String,
    pub(crate) group: String,
    pub(crate) field: String,
    pub(crate) lease: Duration,
    pub(crate) attempts: u32,
    pub(crate) trims: bool,
    first_pause: Duration,
}

impl Settings {
    /// Takes jobs from `queue`, and moves those that have used up their attempts to `dead`.
    ///
    /// | broker | `queue` | `dead` |
    /// |---|---|---|
    /// | Postgres | a table | a table |
    /// | Redis | a stream | a stream |
    /// | NATS | a stream | a subject of another stream |
    /// | RabbitMQ | a queue | a queue |
    pub fn new(queue: impl Into<String>, dead: impl Into<String>) -> Self {
        Self {
            queue: queue.into(),
            dead: dead.into(),
            group: "workers".to_owned(),
            field: "job".to_owned(),
            lease: Duration::from_secs(30),
            attempts: DEFAULT_ATTEMPTS,
            trims: false,
            first_pause: Duration::from_secs(1),
        }
    }

    /// The consumer group on Redis, or the durable consumer on NATS. The default is `workers`.
    /// The other brokers do not use it.
    pub fn group(mut self, name: impl Into<String>) -> Self {
        self.group = name.into();
        self
    }

    /// The field of a Redis entry that holds the payload. The default is `job`. The other brokers
    /// do not use it.
    pub fn field(mut self, name: impl Into<String>) -> Self {
        self.field = name.into();
        self
    }

    /// Has the worker trim a Redis stream, as far as every group has finished its entries. Leave it
    /// off if the stream has readers outside a group. The other brokers do not use it.
    pub fn trim_finished(mut self) -> Self {
        self.trims = true;
        self
    }

    /// How long a worker may be out of touch with the broker and still keep its jobs. The default
    /// is 30 s, and it may be from a second to a day. Jobs may take longer, since it is renewed.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = lease;
        self
    }

    /// How many attempts a job has. If the last one fails, the job moves to the dead queue. The
    /// default is 30, which lasts about a day.
    pub fn attempts(mut self, attempts: u32) -> Self {
        self.attempts = attempts;
        self
    }

    /// The pause after a job's first failure. Each later one is four times as long, up to an hour.
    /// The default is 1 s. Up to a quarter is added by chance, so that retries spread out.
    pub fn retry_pause(mut self, first: Duration) -> Self {
        self.first_pause = first;
        self
    }

    /// The pause after this attempt has failed. Attempts count from one.
    pub(crate) fn pause_after(&self, attempt: u32) -> Duration {
        let growth = PAUSE_GROWTH.saturating_pow(attempt.saturating_sub(1));
        let pause = self.first_pause.saturating_mul(growth).min(LONGEST_PAUSE);
        pause.mul_f64(1.0 + fastrand::f64() / 4.0)
    }

    /// How long a fetch may take. The jobs of a longer one would arrive with their lease over.
    pub(crate) fn fetch_timeout(&self) -> Duration {
        self.lease.min(REPLY_TIMEOUT)
    }

    /// How long any other call may take, so that a few tries fit in one lease.
    pub(crate) fn call_timeout(&self) -> Duration {
        (self.lease / 4).min(REPLY_TIMEOUT)
    }

    pub(crate) fn check(&self) -> Result<(), BoxError> {
        let Self { queue, dead, group, field, lease, attempts, first_pause, .. } = self;
        let names = [("queue", queue), ("dead queue", dead), ("group", group), ("field", field)];
        let problem = if let Some((what, _)) = names.iter().find(|(_, name)| name.is_empty()) {
            format!("the name of the {what} is empty")
        } else if queue == dead {
            "the dead queue is the queue itself, so a failing job would run for ever".to_owned()
        } else if !(SHORTEST_LEASE..=LONGEST_LEASE).contains(lease) {
            format!(
                "the lease is {lease:?}, and must be from {SHORTEST_LEASE:?} to {LONGEST_LEASE:?}"
            )
        } else if *attempts == 0 {
            "attempts is 0, so no job would run".to_owned()
        } else if !(SHORTEST_PAUSE..=LONGEST_PAUSE).contains(first_pause) {
            format!(
                "the retry pause is {first_pause:?}, and must be from {SHORTEST_PAUSE:?} to {LONGEST_PAUSE:?}"
            )
        } else {
            return Ok(());
        };
        Err(problem.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_retries_last_about_a_day_and_spread_out() {
        fastrand::seed(1);
        let settings = Settings::new("jobs", "dead");
        let total: Duration = (1..settings.attempts).map(|used| settings.pause_after(used)).sum();
        assert!((24..30).contains(&(total.as_secs() / 3600)), "{total:?}");
        assert_ne!(settings.pause_after(9), settings.pause_after(9));
    }
}
