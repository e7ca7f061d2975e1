//! Shares a worker between new jobs and those that have come back.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::Instant;
use tower_drain::BoxError;

use crate::broker::{Broker, Deliveries, Delivery};
use crate::settings::FETCH_WAIT;

/// Returned jobs are older, so they come first. But after an outage there can be a flood of them,
/// so while there are new jobs they get only every other fetch, and retries only half of the slots.
pub(crate) struct Turns {
    /// Half of the worker's concurrency.
    share: usize,
    /// A look that finds too few returned jobs is not repeated at once.
    next_look: Instant,
    had_last_turn: bool,
    /// The retries that the worker has taken. Each is gone once it is settled.
    retries: Vec<Weak<dyn Delivery>>,
    /// The most jobs that the link to the broker seems able to carry in one fetch.
    limit: usize,
}

impl Turns {
    pub(crate) fn new(concurrency: usize) -> Self {
        let share = concurrency.div_ceil(2).max(1);
        let (next_look, retries) = (Instant::now(), Vec::new());
        Self { share, next_look, had_last_turn: false, retries, limit: usize::MAX }
    }

    /// A fetch of large jobs on a slow link can outlast its timeout, and would do so again at the same
    /// size. So the size falls after a slow or failed fetch, and doubles after a quick one that is full.
    pub(crate) async fn fetch(
        &mut self,
        broker: &dyn Broker,
        room: usize,
        timeout: Duration,
    ) -> Result<Deliveries, BoxError> {
        let began = Instant::now();
        let jobs = self.take_turn(broker, room.min(self.limit)).await;
        let count = jobs.as_ref().map_or(0, Vec::len);
        let transfer = began.elapsed().saturating_sub(FETCH_WAIT);
        if jobs.is_err() || transfer > timeout / 2 {
            self.limit = (count / 2).max(1);
        } else if count >= self.limit && transfer < timeout / 8 {
            self.limit = self.limit.saturating_mul(2);
        } else if count > 0 && transfer >= timeout / 8 {
            self.limit = count;
        }
        jobs
    }

    async fn take_turn(
        &mut self,
        broker: &dyn Broker,
        room: usize,
    ) -> Result<Deliveries, BoxError> {
        if Instant::now() < self.next_look {
            return broker.take_new(room, FETCH_WAIT).await;
        }
        self.retries.retain(|job| job.strong_count() > 0);
        if std::mem::take(&mut self.had_last_turn) || self.retries.len() >= self.share {
            let jobs = broker.take_new(room, Duration::ZERO).await?;
            if !jobs.is_empty() {
                return Ok(jobs);
            }
        }
        let wanted = room.min(self.share);
        let jobs = broker.take_returned(wanted).await?;
        if jobs.len() < wanted {
            self.next_look = Instant::now() + FETCH_WAIT;
        }
        if jobs.is_empty() {
            return broker.take_new(room, FETCH_WAIT).await;
        }
        self.had_last_turn = true;
        let retries = jobs.iter().filter(|job| job.record().attempts > 0);
        self.retries.extend(retries.map(Arc::downgrade));
        Ok(jobs)
    }
}
