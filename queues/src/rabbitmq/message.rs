//! One RabbitMQ message, from its delivery until it is settled.
//!
//! A requeue would count as a death, and cannot carry a payload. So a job moves by storing a copy and
//! then acknowledging the original. A fault between the two can repeat the job, but cannot lose it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use lapin::options::BasicRejectOptions;
use tokio::sync::Mutex;
use tokio::time::Instant;
use tower_drain::BoxError;
use tower_drain::worker::LeaseLost;

use super::properties::Properties;
use super::session::{Session, lost, round_trip};
use super::setup::Place;
use crate::broker::{Delivery, Record, Reply};

/// Dropping this puts the job back, unless it is settled: a lease lasts as long as its channel.
pub(super) struct Received(Arc<Job>);

struct Job {
    session: Arc<Session>,
    properties: Properties,
    payload: Bytes,
    record: Record,
    first_tag: u64,
    received_at: Instant,
    /// Whether the broker's count of deliveries is missing, or could soon reach a queue's limit.
    needs_copy: bool,
    /// This is `None` once the job is settled. A second acknowledgement would close the channel.
    hold: Mutex<Option<Hold>>,
}

/// The message that stands for the job on the broker.
struct Hold {
    tag: u64,
    since: Instant,
    payload: Bytes,
    /// The record that it has if it is a copy in the session's own queue.
    moved: Option<Record>,
}

impl Received {
    pub(super) fn new(session: &Arc<Session>, delivery: lapin::message::Delivery) -> Self {
        let properties = Properties(delivery.properties);
        let payload = Bytes::from(delivery.data);
        // A classic queue says only that it has delivered a message before, and not how often.
        let deaths = if delivery.redelivered { properties.earlier_deliveries() } else { Some(0) };
        let (tag, since) = (delivery.delivery_tag, Instant::now());
        Self(Arc::new(Job {
            session: session.clone(),
            record: properties.record().after_deaths(deaths.unwrap_or(1)),
            needs_copy: deaths.is_none_or(|deaths| deaths > 1),
            properties,
            first_tag: tag,
            received_at: since,
            hold: Mutex::new(Some(Hold { tag, since, payload: payload.clone(), moved: None })),
            payload,
        }))
    }

    /// Whether the job should go back as a copy that has its record, and run only then.
    pub(super) fn needs_copy(&self) -> bool {
        self.0.needs_copy && !self.0.session.is_blocked()
    }

    pub(super) fn age(&self) -> Duration {
        self.0.received_at.elapsed()
    }

    fn errand<F>(&self, steps: impl FnOnce(Arc<Job>) -> F) -> Reply<'static>
    where
        F: Future<Output = Result<(), BoxError>> + Send + 'static,
    {
        let errand = self.0.session.errand(steps(self.0.clone()));
        Box::pin(async { errand.await? })
    }
}

impl Job {
    fn id(&self) -> String {
        let random = || format!("{:016x}-{}", self.session.id, self.first_tag);
        self.properties.id().unwrap_or_else(random)
    }

    async fn ack(&self, hold: Option<Hold>) -> Result<(), BoxError> {
        // An earlier try has sent the acknowledgement, but may not have waited for the broker.
        let Some(Hold { tag, moved, .. }) = hold else { return self.ping().await };
        self.session.ack(tag).await?;
        self.session.held.fetch_sub(moved.is_some().into(), Relaxed);
        Ok(())
    }

    async fn ping(&self) -> Result<(), BoxError> {
        self.check_is_ours()?;
        Ok(round_trip(&self.session.channel).await.map_err(lost)?)
    }

    fn check_is_ours(&self) -> Result<(), BoxError> {
        if self.session.is_open() {
            return Ok(());
        }
        self.session.abandon();
        Err(LeaseLost::new().into())
    }

    async fn replace(
        &self,
        to: Place,
        payload: Bytes,
        record: Record,
        error: Option<String>,
    ) -> Result<(), BoxError> {
        let mut hold = self.hold.lock().await;
        self.check_is_ours()?;
        if hold.is_some() {
            let copy = self.properties.for_copy(to, &self.id(), record, error.as_deref());
            self.session.store(to, copy, &payload).await?;
        }
        self.ack(hold.take()).await
    }

    /// Swaps the message for a copy in the session's own queue, while the job runs on. That restarts
    /// the broker's `consumer_timeout`. The copy has what is true of the job if this worker dies.
    async fn hold_anew(&self, payload: Bytes, is_alone: bool) -> Result<(), BoxError> {
        let session = &self.session;
        let mut has_moved = session.moving.lock().await;
        let mut hold = self.hold.lock().await;
        let Some(old) = &*hold else { return Ok(()) };
        self.check_is_ours()?;
        let mut record = old.moved.unwrap_or(self.record.after_deaths(1));
        if is_alone {
            record.strikes = Record::GUILTY;
        }
        let (place, id) = (Place::Held(session.id), self.id());
        *has_moved = true;
        session.held.fetch_add(1, Relaxed);
        session.store(place, self.properties.for_copy(place, &id, record, None), &payload).await?;

        let copy = session.get(place).await.map_err(lost)?;
        let copy = copy.filter(|copy| Properties(copy.properties.clone()).id() == Some(id));
        let Some(copy) = copy else {
            session.abandon();
            return Err(LeaseLost::new().into());
        };
        let new =
            Hold { tag: copy.delivery_tag, since: Instant::now(), payload, moved: Some(record) };
        self.ack(hold.replace(new)).await
    }

    /// Returns a job that the worker will not settle.
    async fn put_back(&self) -> Result<(), BoxError> {
        let Some(payload) = self.hold.lock().await.as_ref().map(|hold| hold.payload.clone()) else {
            return Ok(());
        };
        if !self.session.is_blocked() {
            let _ = self.replace(Place::Back, payload, self.record, None).await;
        }
        if let Some(Hold { tag, .. }) = self.hold.lock().await.take() {
            self.session.channel.basic_reject(tag, BasicRejectOptions { requeue: true }).await?;
        }
        Ok(())
    }
}

impl Delivery for Received {
    fn id(&self) -> String {
        self.0.id()
    }

    fn payload(&self) -> Result<Bytes, String> {
        Ok(self.0.payload.clone())
    }

    fn headers(&self) -> Vec<(String, String)> {
        self.0.properties.headers()
    }

    fn record(&self) -> Record {
        self.0.record
    }

    fn ack(&self) -> Reply<'_> {
        match self.0.hold.try_lock() {
            Ok(mut hold) => Box::pin(self.0.ack(hold.take())),
            // The job is moving, which can take longer than the worker waits.
            Err(_) => self.errand(async |job| job.ack(job.hold.lock().await.take()).await),
        }
    }

    fn renew(&self, payload: Bytes) -> Reply<'_> {
        let Job { session, hold, .. } = &*self.0;
        if let Ok(mut hold) = hold.try_lock()
            && let Some(hold) = &mut *hold
            && hold.since.elapsed() >= session.settings.lease
            && !session.is_blocked()
        {
            hold.since = Instant::now();
            // The job is ours while its channel is open, however this ends.
            drop(self.errand(async |job| job.hold_anew(payload, false).await));
        }
        Box::pin(self.0.ping())
    }

    fn isolate(&self) -> Reply<'_> {
        self.errand(async |job| job.hold_anew(job.payload.clone(), true).await)
    }

    fn release(&self, payload: Bytes, record: Record, pause: Duration) -> Reply<'_> {
        let to = if pause.is_zero() { Place::Back } else { Place::Wait(pause) };
        self.errand(async move |job| job.replace(to, payload, record, None).await)
    }

    fn bury(&self, payload: Bytes, attempts: u32, error: String) -> Reply<'_> {
        let record = Record { attempts, strikes: 0 };
        self.errand(async move |job| job.replace(Place::Dead, payload, record, Some(error)).await)
    }
}

impl Drop for Received {
    fn drop(&mut self) {
        let is_settled = self.0.hold.try_lock().is_ok_and(|hold| hold.is_none());
        if !is_settled && tokio::runtime::Handle::try_current().is_ok() {
            drop(self.errand(async |job| job.put_back().await));
        }
    }
}
