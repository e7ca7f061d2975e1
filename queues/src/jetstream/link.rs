//! What all the messages of one worker share, and what the worker can tell of its connection. The
//! client belongs to the user, and reports its troubles only to them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use async_nats::connection::State;
use async_nats::jetstream::Context;
use async_nats::jetstream::consumer::PullConsumer;
use async_nats::jetstream::stream::Stream;
use async_nats::{Client, Statistics};
use tokio::time::Instant;
use tower_drain::BoxError;
use tower_drain::worker::QueueGone;

use super::notes::Notes;
use super::rights::Right;
use super::setup;
use crate::settings::Settings;

/// By default the client tries to connect at least every four seconds.
const BETWEEN_TRIES: Duration = Duration::from_secs(6);

pub(super) struct Link {
    pub(super) client: Client,
    pub(super) context: Context,
    pub(super) stream: Stream,
    pub(super) consumer: PullConsumer,
    pub(super) notes: Notes,
    pub(super) settings: Settings,
    statistics: Arc<Statistics>,
    failures: AtomicU64,
    outage: Mutex<Option<Outage>>,
    doubt: Mutex<Option<Right>>,
}

/// What was last seen of a client that is not connected.
struct Outage {
    connects: u64,
    bytes_read: u64,
    answered_at: Option<Instant>,
}

impl Link {
    pub(super) async fn new(context: Context, settings: Settings) -> Result<Self, BoxError> {
        let stream = context.get_stream(&settings.queue).await?;
        let consumer = setup::consumer(&context, &stream, &settings).await?;
        let notes = Notes::beside(&context, &stream.cached_info().config).await?;
        let client = context.client();
        let (statistics, failures, outage) = (client.statistics(), 0.into(), Mutex::default());
        Ok(Self {
            client,
            context,
            stream,
            consumer,
            notes,
            settings,
            statistics,
            failures,
            outage,
            doubt: Mutex::default(),
        })
    }

    /// A number that changes whenever the server may have changed: at each new connection, and at
    /// each call that fails.
    pub(super) fn epoch(&self) -> u64 {
        self.statistics.connects.load(Relaxed) + self.failures.load(Relaxed)
    }

    pub(super) fn note_failure(&self) {
        self.failures.fetch_add(1, Relaxed);
    }

    /// A right that a job's call needed when it had no answer. The next fetch tries it, since that
    /// takes longer than a job can wait.
    pub(super) fn doubt(&self) -> MutexGuard<'_, Option<Right>> {
        self.doubt.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The client would keep a request, and send it to whichever server it reaches next.
    pub(super) fn check_is_connected(&self) -> Result<(), BoxError> {
        if self.client.connection_state() == State::Connected {
            Ok(())
        } else if self.is_turned_away() {
            let why =
                "NATS answers, but does not let the client in; check its password or credentials";
            Err(QueueGone::new(why).into())
        } else {
            Err("the client is not connected to NATS".into())
        }
    }

    /// A client that goes on reading without ever connecting is being greeted and then refused.
    fn is_turned_away(&self) -> bool {
        let connects = self.statistics.connects.load(Relaxed);
        let bytes_read = self.statistics.in_bytes.load(Relaxed);
        let mut outage = self.outage.lock().unwrap_or_else(PoisonError::into_inner);
        outage.take_if(|earlier| earlier.connects != connects);
        let outage = outage.get_or_insert(Outage { connects, bytes_read, answered_at: None });
        if std::mem::replace(&mut outage.bytes_read, bytes_read) != bytes_read {
            outage.answered_at = Some(Instant::now());
        }
        outage.answered_at.is_some_and(|at| at.elapsed() < BETWEEN_TRIES)
    }
}
