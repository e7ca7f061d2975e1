//! A job as its handler sees it.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use tower_drain::BoxError;

use crate::broker::{Delivery, PREFIX, Record};

/// A job from a [`Queue`](crate::Queue). A handler is called with a `Job<Message>`.
#[derive(Clone)]
pub struct Message {
    payload: Bytes,
    origin: Origin,
}

#[derive(Clone)]
enum Origin {
    /// The flag says that the job is excused its latest strike.
    Broker(Arc<dyn Delivery>, bool),
    Test(Box<Envelope>),
}

#[derive(Clone)]
struct Envelope {
    id: String,
    headers: Vec<(String, String)>,
    attempt: u32,
}

impl Message {
    /// Makes a message for testing a handler. Its id is `1`, and it is on its first attempt.
    ///
    /// ```
    /// use tower_drain::{Drain, worker::Job};
    /// use tower_drain_queues::Message;
    ///
    /// let message = Message::new("hello").with_id("7").with_header("tenant", "acme").with_attempt(3);
    /// let job = Job::new(&Drain::new(), message);
    /// assert_eq!((job.id(), job.attempt()), ("7".to_owned(), 3));
    /// assert_eq!(job.header("tenant").as_deref(), Some("acme"));
    /// ```
    pub fn new(payload: impl Into<Bytes>) -> Self {
        let envelope = Envelope { id: "1".to_owned(), headers: Vec::new(), attempt: 1 };
        Self { payload: payload.into(), origin: Origin::Test(Box::new(envelope)) }
    }

    /// Makes a test's message like this one, with another id.
    pub fn with_id(self, id: impl Into<String>) -> Self {
        self.with(|envelope| envelope.id = id.into())
    }

    /// Makes a test's message like this one, with one more header.
    pub fn with_header(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.with(|envelope| envelope.headers.push((name.into(), value.into())))
    }

    /// Makes a test's message like this one, on another attempt.
    pub fn with_attempt(self, attempt: u32) -> Self {
        self.with(|envelope| envelope.attempt = attempt)
    }

    fn with(self, change: impl FnOnce(&mut Envelope)) -> Self {
        let mut envelope =
            Envelope { id: self.id(), headers: self.headers().collect(), attempt: self.attempt() };
        change(&mut envelope);
        Self { payload: self.payload, origin: Origin::Test(Box::new(envelope)) }
    }

    pub(crate) fn delivered(delivery: Arc<dyn Delivery>, is_excused: bool) -> Self {
        let payload = delivery.payload().unwrap_or_default();
        Self { payload, origin: Origin::Broker(delivery, is_excused) }
    }

    /// The record by which the job is judged.
    pub(crate) fn record(&self) -> Record {
        let Origin::Broker(delivery, is_excused) = &self.origin else { return Record::default() };
        let stored = delivery.record();
        Record { strikes: stored.strikes.saturating_sub((*is_excused).into()), ..stored }
    }

    pub(crate) fn delivery(&self) -> Result<&dyn Delivery, BoxError> {
        match &self.origin {
            Origin::Broker(delivery, _) => Ok(&**delivery),
            Origin::Test(_) => Err("the message did not come from a queue".into()),
        }
    }

    /// The bytes that the producer sent, or those that the job last saved.
    pub fn payload(&self) -> &Bytes {
        &self.payload
    }

    /// Replaces the payload, to record progress. Then call the job's `save` or `checkpoint`. A job
    /// that is handed back, postponed or retried goes on from this payload.
    pub fn set_payload(&mut self, payload: impl Into<Bytes>) {
        self.payload = payload.into();
    }

    /// The job's id, which stays the same through retries and deploys.
    ///
    /// | broker | id |
    /// |---|---|
    /// | Postgres | the column `id` |
    /// | Redis | the entry's id |
    /// | NATS | the producer's `Nats-Msg-Id`, or else the sequence number in the stream |
    /// | RabbitMQ | the producer's `message_id`, or else a random one, which a crash can change |
    pub fn id(&self) -> String {
        match &self.origin {
            Origin::Broker(delivery, _) => delivery.id(),
            Origin::Test(envelope) => envelope.id.clone(),
        }
    }

    /// The first header with exactly this name, such as `traceparent`.
    pub fn header(&self, name: &str) -> Option<String> {
        self.headers().find(|(found, _)| found == name).map(|(_, value)| value)
    }

    /// The names and values of the headers, as text. On Redis they are the entry's other fields,
    /// and on Postgres the column `headers`.
    pub fn headers(&self) -> impl Iterator<Item = (String, String)> + use<> {
        let headers = match &self.origin {
            Origin::Broker(delivery, _) => delivery.headers(),
            Origin::Test(envelope) => envelope.headers.clone(),
        };
        headers.into_iter().filter(|(name, _)| !name.starts_with(PREFIX))
    }

    /// The number of this attempt, from one. Failures and crashes raise it, and deploys do not.
    pub fn attempt(&self) -> u32 {
        match &self.origin {
            Origin::Broker(delivery, _) => delivery.record().attempts.saturating_add(1),
            Origin::Test(envelope) => envelope.attempt,
        }
    }
}

/// Leaves the payload and the headers out, since they may be large or secret.
impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("id", &self.id())
            .field("attempt", &self.attempt())
            .finish_non_exhaustive()
    }
}
