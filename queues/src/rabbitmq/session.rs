//! A worker's two connections. Every job that it has received ends with the one channel that
//! consumes. Copies are published on the other connection, because a broker that is short of memory
//! stops reading from a publisher, and would then miss the acknowledgements that free its memory.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex as SyncMutex, OnceLock, PoisonError};

use futures_util::future::try_join_all;
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicPublishOptions, QueueDeclareOptions};
use lapin::protocol::constants::REPLY_SUCCESS;
use lapin::types::{FieldTable, ShortString};
use lapin::{
    BasicProperties, Channel, Confirmation, Connection, Consumer, DefaultConnectionBuilder,
};
use tokio::sync::{Mutex, Semaphore, watch};
use tokio::task::JoinHandle;
use tower_drain::BoxError;
use tower_drain::worker::{LeaseLost, QueueGone};

use super::held::{Locks, Trail};
use super::keeper::{self, Key};
use super::pace::Pace;
use super::setup::{Place, check_rights, is_missing};
use crate::batch::Batcher;
use crate::reconnect::Supplier;
use crate::settings::Settings;

/// How many copies can be on their way at once. Each needs a channel.
const PUBLISHERS: usize = 32;

/// What a worker knows from one session to the next.
pub(super) struct Worker {
    pub(super) id: String,
    pub(super) trail: Trail,
    pub(super) pace: Pace,
    /// How jobs were lost, if they were.
    pub(super) loss: OnceLock<String>,
}

impl Worker {
    pub(super) fn new() -> Arc<Self> {
        let id = format!("{:016x}", fastrand::u64(..));
        Arc::new(Self { id, trail: Trail::default(), pace: Pace::default(), loss: OnceLock::new() })
    }
}

pub(super) struct Session {
    pub(super) worker: Arc<Worker>,
    pub(super) builder: Supplier<DefaultConnectionBuilder>,
    pub(super) settings: Settings,
    pub(super) id: u64,
    pub(super) connection: Connection,
    pub(super) channel: Channel,
    /// Takes a delivery tag, and answers when the channel has handled its acknowledgement.
    acks: Batcher<u64, ()>,
    pub(super) has_acked: AtomicBool,
    pub(super) publisher: Connection,
    idle_publishers: SyncMutex<Vec<Channel>>,
    publishing: Semaphore,
    /// Each errand holds a receiver.
    errands: watch::Sender<()>,
    /// One job at a time moves to this session's own queue, so that it gets its own copy back.
    pub(super) held: Mutex<Locks>,
    /// The `Wait` queues for which this session has added a ticket to the index.
    announced: SyncMutex<HashSet<Key>>,
    /// Whether a job was ever taken from `Back`.
    pub(super) has_taken_back: AtomicBool,
    /// Whether the worker has read `Back` since the keeper last looked.
    pub(super) has_read_back: AtomicBool,
}

impl Session {
    pub(super) async fn open(
        supplier: &Supplier<DefaultConnectionBuilder>,
        settings: &Settings,
        worker: &Arc<Worker>,
    ) -> Result<Arc<Self>, BoxError> {
        let builder = supplier.get().await?;
        let connection = builder.connect().await?;
        let publisher = builder.connect().await?;
        let channel = connection.create_channel().await?;
        let for_acks = channel.clone();
        let session = Self {
            worker: worker.clone(),
            builder: supplier.clone(),
            settings: settings.clone(),
            id: fastrand::u64(..),
            connection,
            channel,
            acks: Batcher::spawn(move |tags| acknowledge(for_acks.clone(), tags)),
            has_acked: false.into(),
            publisher,
            idle_publishers: SyncMutex::default(),
            publishing: Semaphore::new(PUBLISHERS),
            errands: watch::Sender::new(()),
            held: Mutex::default(),
            announced: SyncMutex::default(),
            has_taken_back: false.into(),
            has_read_back: false.into(),
        };
        let queue = ShortString::try_new(&settings.queue)?;
        Self::count(&session.channel, queue).await.map_err(gone_if_not_found)?;
        check_rights(&session.connection, settings).await?;
        Place::Back.declare(&session.connection, settings).await?;
        Ok(Arc::new(session))
    }

    pub(super) fn is_open(&self) -> bool {
        self.channel.status().connected() && self.publisher.status().connected()
    }

    /// Whether the broker has said that it takes no messages for now.
    pub(super) fn is_blocked(&self) -> bool {
        self.publisher.status().blocked()
    }

    /// Closes the channel, so that the broker takes every job back and their renewals fail.
    pub(super) fn abandon(&self) {
        let channel = self.channel.clone();
        tokio::spawn(async move { channel.close(REPLY_SUCCESS, "abandoned".into()).await });
    }

    /// Runs steps that must not stop half-way, whether or not their caller goes on waiting.
    pub(super) fn errand<T: Send + 'static>(
        &self,
        steps: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        let running = self.errands.subscribe();
        tokio::spawn(async move {
            let output = steps.await;
            drop(running);
            output
        })
    }

    pub(super) fn errands(&self) -> usize {
        self.errands.receiver_count()
    }

    pub(super) async fn errands_done(&self) {
        self.errands.closed().await;
    }

    /// The number of messages that are ready in a queue.
    pub(super) async fn count(channel: &Channel, queue: ShortString) -> lapin::Result<u32> {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        Ok(channel.queue_declare(queue, passive, FieldTable::default()).await?.message_count())
    }

    pub(super) async fn get(&self, place: Place) -> Result<Option<Delivery>, BoxError> {
        let got = self.channel.basic_get(place.name(&self.settings)?, Default::default()).await?;
        self.has_taken_back.fetch_or(place == Place::Back && got.is_some(), Relaxed);
        Ok(got.map(|message| message.delivery))
    }

    pub(super) async fn consume(
        &self,
        queue: ShortString,
        prefetch: u16,
    ) -> lapin::Result<Consumer> {
        self.channel.basic_qos(prefetch, Default::default()).await?;
        self.channel
            .basic_consume(queue, "".into(), Default::default(), FieldTable::default())
            .await
    }

    pub(super) async fn ack(&self, tag: u64) -> Result<(), LeaseLost> {
        self.has_acked.store(true, Relaxed);
        self.acks.call(tag).await.map_err(lost)
    }

    /// Stores a copy of a job, and sees to it that the keeper knows of its queue.
    pub(super) async fn store_copy(
        self: &Arc<Self>,
        place: Place,
        properties: BasicProperties,
        payload: &[u8],
    ) -> Result<(), BoxError> {
        let is_new_queue = self.store(place, properties, payload).await?;
        let Some(key) = keeper::key(place) else { return Ok(()) };
        if self.announced().insert(key) || is_new_queue {
            let session = self.clone();
            self.errand(async move {
                if keeper::announce(&session, key).await.is_err() {
                    session.announced().remove(&key);
                }
            });
        }
        Ok(())
    }

    fn announced(&self) -> std::sync::MutexGuard<'_, HashSet<Key>> {
        self.announced.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns when the broker has stored the message, and says whether its queue had to be made.
    pub(super) async fn store(
        &self,
        place: Place,
        properties: BasicProperties,
        payload: &[u8],
    ) -> Result<bool, BoxError> {
        let queue = place.name(&self.settings)?;
        let mut answer = self.publish(&queue, properties.clone(), payload).await?;
        let is_new = matches!(answer, Confirmation::Ack(Some(_)));
        if is_new {
            place.declare(&self.connection, &self.settings).await?;
            answer = self.publish(&queue, properties, payload).await?;
        }
        match answer {
            Confirmation::Ack(None) => Ok(is_new),
            _ => Err(format!("the queue '{queue}' refused the job; it may be full").into()),
        }
    }

    /// Finds out by sending the queue an empty message, since any other way fails if it is missing.
    pub(super) async fn exists(&self, queue: &ShortString) -> Result<bool, BoxError> {
        let answer = self.publish(queue, BasicProperties::default(), b"").await?;
        Ok(matches!(answer, Confirmation::Ack(None)))
    }

    /// A returned message does not say which publish it answers, so a channel carries one at a time.
    async fn publish(
        &self,
        queue: &ShortString,
        properties: BasicProperties,
        payload: &[u8],
    ) -> Result<Confirmation, BoxError> {
        let _turn = self.publishing.acquire().await?;
        let idle = || self.idle_publishers.lock().unwrap_or_else(PoisonError::into_inner);
        let channel = idle().pop();
        let channel = match channel {
            Some(channel) => channel,
            None => {
                let channel = self.publisher.create_channel().await?;
                channel.confirm_select(Default::default()).await?;
                channel
            }
        };
        // Without `mandatory`, the broker confirms a message for a missing queue and drops it.
        let options = BasicPublishOptions { mandatory: true, ..Default::default() };
        let sent = channel.basic_publish("".into(), queue.clone(), options, payload, properties);
        let answer = sent.await?.await?;
        idle().push(channel);
        Ok(answer)
    }
}

/// Returns when the channel has handled all that was sent before. An acknowledgement has no reply of
/// its own. This call has one, and changes nothing.
pub(super) async fn round_trip(channel: &Channel) -> lapin::Result<()> {
    let prefetch = channel.status().qos().prefetch_count.unwrap_or(1);
    channel.basic_qos(prefetch, Default::default()).await
}

async fn acknowledge(channel: Channel, tags: Vec<u64>) -> Result<Vec<()>, BoxError> {
    let acks = tags.into_iter().map(|tag| channel.basic_ack(tag, BasicAckOptions::default()));
    let written = try_join_all(acks).await?;
    round_trip(&channel).await?;
    Ok(written)
}

/// Any error closes the channel, and the broker then requeues every job that the channel holds.
pub(super) fn lost(error: impl std::fmt::Display) -> LeaseLost {
    tracing::debug!(%error, "the channel to RabbitMQ has closed");
    LeaseLost::new()
}

/// The user's queue is not made again, because nothing says how it was declared.
fn gone_if_not_found(error: lapin::Error) -> BoxError {
    if is_missing(&error) { QueueGone::new(error).into() } else { error.into() }
}
