//! One RabbitMQ message, from its delivery until it is settled.
//!
//! A requeue would count as a death, and cannot carry a payload. So a job moves by storing a copy and
//! then acknowledging the original. A fault between the two can repeat the job, but cannot lose it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use lapin::options::BasicRejectOptions;
use tokio::sync::Mutex;
use tokio::time::Instant;
use tower_drain::BoxError;
use tower_drain::worker::LeaseLost;

use super::properties::Properties;
use super::session::{Session, lost, round_trip};
use super::setup::{Place, gone_if_refused};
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
    /// Whether the broker's count of deliveries is missing or could soon reach a queue's limit, or
    /// the job has come before its time.
    needs_copy: bool,
    /// This is `None` once the job is settled. A second acknowledgement would close the channel.
    hold: Mutex<Option<Hold>>,
}

/// The message that stands for the job on the broker.
struct Hold {
    tag: u64,
    since: Instant,
    payload: Bytes,
    /// Whether it is in a `Held` queue.
    is_held: bool,
    is_alone: bool,
}

impl Received {
    pub(super) fn new(session: &Arc<Session>, delivery: lapin::message::Delivery) -> Self {
        let properties = Properties(delivery.properties);
        // A classic queue says only that it has delivered a message before, and not how often.
        let deaths = if delivery.redelivered { properties.earlier_deliveries() } else { Some(0) };
        let record = properties.record().after_deaths(deaths.unwrap_or(1));
        let needs_copy =
            deaths.is_none_or(|deaths| deaths > 1) || properties.pause_left().is_some();
        let job = Job::new(session, delivery.delivery_tag, properties, delivery.data, record);
        Self(Arc::new(Job { needs_copy, ..job }))
    }

    /// Moves a copy that an ended session left in a `Held` queue to `Back`. Its record counts the
    /// death of its worker, which is wrong if that is this one.
    pub(super) fn send_back(session: &Arc<Session>, copy: lapin::message::Delivery) {
        let properties = Properties(copy.properties);
        let mut record = properties.record();
        if properties.holder().is_some_and(|holder| holder == session.worker.id) {
            record.attempts = record.attempts.saturating_sub(1);
            record.strikes = record.strikes.saturating_sub(1);
        }
        let mut job = Job::new(session, copy.delivery_tag, properties, copy.data, record);
        job.hold.get_mut().iter_mut().for_each(|hold| hold.is_held = true);
        drop(Self(Arc::new(job)));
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
        Box::pin(async { errand.await?.map_err(gone_if_refused) })
    }
}

impl Job {
    fn new(
        session: &Arc<Session>,
        tag: u64,
        properties: Properties,
        payload: Vec<u8>,
        record: Record,
    ) -> Self {
        let (payload, since) = (Bytes::from(payload), Instant::now());
        let hold = Hold { tag, since, payload: payload.clone(), is_held: false, is_alone: false };
        Self {
            session: session.clone(),
            properties,
            payload,
            record,
            first_tag: tag,
            received_at: since,
            needs_copy: false,
            hold: Mutex::new(Some(hold)),
        }
    }

    fn id(&self) -> String {
        let random = || format!("{:016x}-{}", self.session.id, self.first_tag);
        self.properties.id().unwrap_or_else(random)
    }

    async fn ack(&self, hold: Option<Hold>) -> Result<(), BoxError> {
        // An earlier try has sent the acknowledgement, but may not have waited for the broker.
        let Some(Hold { tag, .. }) = hold else { return self.ping().await };
        Ok(self.session.ack(tag).await?)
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
            let copy =
                self.properties.for_copy(&self.session, to, &self.id(), record, error.as_deref());
            self.session.store_copy(to, copy, &payload).await?;
        }
        self.ack(hold.take()).await
    }

    /// Swaps the message for a copy in the session's own queue, while the job runs on. That restarts
    /// the broker's `consumer_timeout`. The copy has what is true of the job if this worker dies.
    async fn hold_anew(&self, payload: Bytes, is_alone: bool) -> Result<(), BoxError> {
        let session = &self.session;
        let mut locks = session.held.lock().await;
        let mut hold = self.hold.lock().await;
        let Some(old) = &*hold else { return Ok(()) };
        self.check_is_ours()?;
        let is_alone = is_alone || old.is_alone;
        let record =
            if payload != self.payload && self.record.is_cleared_by_progress(&session.settings) {
                Record { strikes: 0, ..self.record }.after_deaths(1)
            } else if is_alone {
                Record { strikes: Record::GUILTY, ..self.record }.after_deaths(1)
            } else {
                self.record.after_deaths(1)
            };
        let (place, id) = (locks.place(session).await?, self.id());
        let copy = self.properties.for_copy(session, place, &id, record, None);
        session.store(place, copy, &payload).await?;

        let tag = loop {
            let Some(copy) = session.get(place).await.map_err(lost)? else {
                session.abandon();
                return Err(LeaseLost::new().into());
            };
            // The queue's last session may have ended so lately that its copies were not yet there.
            if !copy.redelivered && Properties(copy.properties.clone()).id().as_ref() == Some(&id) {
                break copy.delivery_tag;
            }
            Received::send_back(session, copy);
        };
        let new = Hold { tag, since: Instant::now(), payload, is_held: true, is_alone };
        self.ack(hold.replace(new)).await
    }

    /// Returns a job that the worker will not settle.
    async fn put_back(&self) -> Result<(), BoxError> {
        let Some(payload) = self.hold.lock().await.as_ref().map(|hold| hold.payload.clone()) else {
            return Ok(());
        };
        if !self.session.is_blocked() {
            let to = self.properties.pause_left().map_or(Place::Back, Place::Wait);
            let _ = self.replace(to, payload, self.record, None).await;
        }
        if let Some(Hold { tag, is_held, .. }) = self.hold.lock().await.take() {
            // A `Held` queue passes what is rejected on to `Back`.
            let options = BasicRejectOptions { requeue: !is_held };
            self.session.channel.basic_reject(tag, options).await?;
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
