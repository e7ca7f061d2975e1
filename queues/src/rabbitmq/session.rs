//! A worker's two connections. Every job that it has received ends with the one channel that
//! consumes. Copies are published on the other connection, because a broker that is short of memory
//! stops reading from a publisher, and would then miss the acknowledgements that free its memory.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex as SyncMutex, PoisonError};

use futures_util::future::try_join_all;
use lapin::message::Delivery;
use lapin::options::{BasicAckOptions, BasicPublishOptions, QueueDeclareOptions};
use lapin::protocol::constants::REPLY_SUCCESS;
use lapin::protocol::{AMQPErrorKind, AMQPSoftError};
use lapin::types::{FieldTable, ShortString};
use lapin::{
    BasicProperties, Channel, Confirmation, Connection, Consumer, DefaultConnectionBuilder,
    ErrorKind,
};
use tokio::sync::{Mutex, Semaphore, watch};
use tokio::task::JoinHandle;
use tower_drain::BoxError;
use tower_drain::worker::{LeaseLost, QueueGone};

use super::setup::Place;
use crate::batch::Batcher;
use crate::reconnect::Supplier;
use crate::settings::Settings;

/// How many copies can be on their way at once. Each needs a channel.
const PUBLISHERS: usize = 32;

pub(super) struct Session {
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
    /// One job at a time moves to this session's own queue, so that it gets its own copy back. This
    /// says whether any has.
    pub(super) moving: Mutex<bool>,
    /// The jobs that may be in that queue.
    pub(super) held: AtomicUsize,
}

impl Session {
    pub(super) async fn open(
        builder: &Supplier<DefaultConnectionBuilder>,
        settings: &Settings,
    ) -> Result<Arc<Self>, BoxError> {
        let builder = builder.get().await?;
        let connection = builder.connect().await?;
        let publisher = builder.connect().await?;
        let channel = connection.create_channel().await?;
        let for_acks = channel.clone();
        let session = Self {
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
            moving: Mutex::new(false),
            held: 0.into(),
        };
        session.count(ShortString::try_new(&settings.queue)?).await.map_err(gone_if_not_found)?;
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
    pub(super) async fn count(&self, queue: ShortString) -> lapin::Result<u32> {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        Ok(self.channel.queue_declare(queue, passive, FieldTable::default()).await?.message_count())
    }

    pub(super) async fn get(&self, place: Place) -> Result<Option<Delivery>, BoxError> {
        let got = self.channel.basic_get(place.name(&self.settings)?, Default::default()).await?;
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

    /// Returns when the broker has stored the message. A queue of ours is made when it is needed.
    pub(super) async fn store(
        &self,
        place: Place,
        properties: BasicProperties,
        payload: &[u8],
    ) -> Result<(), BoxError> {
        let queue = place.name(&self.settings)?;
        let mut answer = self.publish(&queue, properties.clone(), payload).await?;
        if let Confirmation::Ack(Some(_unroutable)) = answer {
            place.declare(&self.connection, &self.settings).await?;
            answer = self.publish(&queue, properties, payload).await?;
        }
        match answer {
            Confirmation::Ack(None) => Ok(()),
            _ => Err(format!("the queue '{queue}' refused the job; it may be full").into()),
        }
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
    match error.kind() {
        ErrorKind::ProtocolError(answer)
            if *answer.kind() == AMQPErrorKind::Soft(AMQPSoftError::NOTFOUND) =>
        {
            QueueGone::new(error).into()
        }
        _ => error.into(),
    }
}
