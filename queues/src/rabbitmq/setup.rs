//! The queues that a worker declares. Copies of jobs go there, and never into the user's queue,
//! whose limits RabbitMQ cannot tell a client.

use std::time::Duration;

use lapin::Connection;
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable, ShortString};
use tower_drain::BoxError;

use crate::broker::millis;
use crate::settings::Settings;

/// A copy that was stored for a worker which then died goes on after this long.
const UNCLAIMED: Duration = Duration::from_secs(30);
/// The queue of a worker that died is deleted after this long. Its jobs have left it by then.
const ABANDONED: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// Shorter pauses share a queue.
const SHORTEST_WAIT: u64 = 256;

/// Where a copy of a job can go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    /// Jobs that can run again now.
    Back,
    /// Jobs that go on to `Back` after this pause.
    Wait(Duration),
    /// The running jobs of the session with this id. They go on to `Back` when it ends.
    Held(u64),
    /// The user's dead queue.
    Dead,
}

impl Place {
    pub(super) fn name(
        self,
        Settings { queue, dead, .. }: &Settings,
    ) -> Result<ShortString, BoxError> {
        Ok(ShortString::try_new(match self {
            Self::Back => format!("{queue}.tower-drain-v1.back"),
            // Messages expire only at the head of a queue, so one holds only pauses that are alike.
            Self::Wait(pause) => {
                let longest = millis(pause).max(SHORTEST_WAIT).next_power_of_two();
                format!("{queue}.tower-drain-v1.wait.{longest}ms")
            }
            Self::Held(session) => format!("{queue}.tower-drain-v1.held.{session:016x}"),
            Self::Dead => dead.clone(),
        })?)
    }

    /// Declares the queue, or only checks it if it is the user's.
    pub(super) async fn declare(
        self,
        connection: &Connection,
        settings: &Settings,
    ) -> Result<(), BoxError> {
        let text = |value: &str| AMQPValue::LongString(value.into());
        let time = |value| AMQPValue::LongLongInt(millis(value).cast_signed());
        let mut arguments = FieldTable::default();
        let mut set = |name: &str, value| _ = arguments.insert(name.into(), value);
        set("x-queue-type", text("quorum"));
        set("x-overflow", text("reject-publish"));
        if self == Self::Back {
            // From version 4, a queue deletes a message after 20 deliveries unless it is told otherwise.
            set("x-delivery-limit", AMQPValue::LongInt(i32::MAX));
        } else {
            set("x-dead-letter-exchange", text(""));
            set("x-dead-letter-routing-key", text(Self::Back.name(settings)?.as_str()));
            // Without this, a job can be dropped on its way.
            set("x-dead-letter-strategy", text("at-least-once"));
        }
        if let Self::Held(_) = self {
            set("x-delivery-limit", AMQPValue::LongInt(0));
            set("x-message-ttl", time(UNCLAIMED));
            set("x-expires", time(ABANDONED));
        }
        let passive = self == Self::Dead;
        let options = QueueDeclareOptions { durable: true, passive, ..Default::default() };
        // A refusal closes its channel, which must not be the one that holds the jobs.
        let channel = connection.create_channel().await?;
        channel.queue_declare(self.name(settings)?, options, arguments).await?;
        Ok(())
    }
}

/// Finds now what would otherwise fail at the first burial, or run a job twice at once.
pub(super) async fn check(connection: &Connection, settings: &Settings) -> Result<(), BoxError> {
    // The broker gives up on a silent worker after one heartbeat timeout at the earliest.
    let heartbeat = Duration::from_secs(connection.configuration().heartbeat().into());
    if !heartbeat.is_zero() && heartbeat < settings.lease {
        let lease = settings.lease;
        Err(format!("the lease, {lease:?}, must not exceed the heartbeat timeout, {heartbeat:?}"))?;
    }
    // This is the longest of the names.
    Place::Held(0).name(settings)?;
    Place::Dead.declare(connection, settings).await
}
