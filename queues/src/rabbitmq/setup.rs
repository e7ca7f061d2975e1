//! The queues that a worker declares. Copies of jobs go there, and never into the user's queue,
//! whose limits RabbitMQ cannot tell a client.

use std::error::Error;
use std::time::Duration;

use lapin::options::QueueDeclareOptions;
use lapin::protocol::{AMQPErrorKind, AMQPHardError, AMQPSoftError};
use lapin::types::{AMQPValue, FieldTable, ShortString};
use lapin::{Channel, Connection, ErrorKind, Queue};
use tower_drain::BoxError;
use tower_drain::worker::QueueGone;

use crate::broker::millis;
use crate::settings::Settings;

/// A `Held` queue that no worker has needed for this long is deleted. Its jobs have left it by then.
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
    /// The names of the `Wait` queues that exist, for the one worker that keeps them in use.
    Index,
    /// The running jobs of the session that has locked this number. If it ends, they expire, and go
    /// on to `Back`.
    Held(u32),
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
            Self::Wait(pause) => format!("{queue}.tower-drain-v1.wait.{}ms", longest_wait(pause)),
            Self::Index => format!("{queue}.tower-drain-v1.index"),
            Self::Held(number) => format!("{queue}.tower-drain-v1.held.{number}"),
            Self::Dead => dead.clone(),
        })?)
    }

    /// Declares the queue, or only checks it if it is the user's.
    pub(super) async fn declare(
        self,
        connection: &Connection,
        settings: &Settings,
    ) -> Result<Queue, BoxError> {
        let mut arguments = FieldTable::default();
        let mut set = |name: &str, value| _ = arguments.insert(name.into(), value);
        set("x-queue-type", text("quorum"));
        set("x-overflow", text("reject-publish"));
        // From version 4, a queue gives up on a message after 20 deliveries unless it is told otherwise.
        set("x-delivery-limit", AMQPValue::LongInt(i32::MAX));
        if let Self::Wait(_) | Self::Held(_) = self {
            set("x-dead-letter-exchange", text(""));
            set("x-dead-letter-routing-key", text(Self::Back.name(settings)?.as_str()));
            // Without this, a job can be dropped on its way.
            set("x-dead-letter-strategy", text("at-least-once"));
        }
        match self {
            Self::Held(_) => {
                set("x-expires", AMQPValue::LongLongInt(millis(ABANDONED).cast_signed()));
            }
            Self::Index => set("x-single-active-consumer", AMQPValue::Boolean(true)),
            _ => {}
        }
        let passive = self == Self::Dead;
        let options = QueueDeclareOptions { durable: true, passive, ..Default::default() };
        // A refusal closes its channel, which must not be the one that holds the jobs.
        let channel = connection.create_channel().await?;
        Ok(channel.queue_declare(self.name(settings)?, options, arguments).await?)
    }
}

/// Messages expire only at the head of a queue, so one holds only pauses that are alike: those up to
/// this many milliseconds.
pub(super) fn longest_wait(pause: Duration) -> u64 {
    millis(pause).max(SHORTEST_WAIT).next_power_of_two()
}

/// Declares a queue that only this connection can use, and that ends with it or with its consumer.
pub(super) async fn declare_private(
    connection: &Connection,
    name: ShortString,
    mut arguments: FieldTable,
) -> lapin::Result<Channel> {
    arguments.insert("x-queue-type".into(), text("classic"));
    let options = QueueDeclareOptions { exclusive: true, auto_delete: true, ..Default::default() };
    let channel = connection.create_channel().await?;
    channel.queue_declare(name, options, arguments).await?;
    Ok(channel)
}

/// Finds now what would otherwise fail at the first burial, or run a job twice at once.
pub(super) async fn check(connection: &Connection, settings: &Settings) -> Result<(), BoxError> {
    // The broker gives up on a silent worker after one heartbeat timeout at the earliest.
    let heartbeat = Duration::from_secs(connection.configuration().heartbeat().into());
    if !heartbeat.is_zero() && heartbeat < settings.lease {
        let lease = settings.lease;
        Err(format!("the lease, {lease:?}, must not exceed the heartbeat timeout, {heartbeat:?}"))?;
    }
    Place::Dead.declare(connection, settings).await.map(drop)
}

/// Finds the rights that would otherwise be missed at the first fetch or the first deploy.
pub(super) async fn check_rights(
    connection: &Connection,
    settings: &Settings,
) -> Result<(), BoxError> {
    // No other name is longer.
    let name = format!("{}.tower-drain-v1.check.{:015x}", settings.queue, fastrand::u64(..) >> 4);
    let name = ShortString::try_new(name)?;
    // A queue with a dead-letter exchange takes the rights to configure and read it, and to write to
    // that exchange. A publish would show the last too, but has no answer under a memory alarm.
    let mut arguments = FieldTable::default();
    arguments.insert("x-dead-letter-exchange".into(), text(""));
    let channel = declare_private(connection, name.clone(), arguments).await?;

    // To undo a binding that does not exist takes the right to read its source. That shows the right
    // to the queue of the same name without an error in anyone's log, but a refusal proves nothing.
    let source = ShortString::try_new(&settings.queue)?;
    if channel.queue_unbind(name.clone(), source, "".into(), FieldTable::default()).await.is_err() {
        check_right_to_consume(connection, settings).await?;
    }
    connection.create_channel().await?.queue_delete(name, Default::default()).await?;
    Ok(())
}

/// The broker checks the right before the arguments, so an invalid one keeps this from taking a job.
async fn check_right_to_consume(
    connection: &Connection,
    settings: &Settings,
) -> Result<(), BoxError> {
    let mut arguments = FieldTable::default();
    arguments.insert("x-priority".into(), text("none: this only tests the right to read"));
    let (queue, channel) =
        (ShortString::try_new(&settings.queue)?, connection.create_channel().await?);
    match channel.basic_consume(queue, "".into(), Default::default(), arguments).await {
        Err(error) if answer(&error) != Some(AMQPSoftError::PRECONDITIONFAILED) => {
            Err(error.into())
        }
        _ => Ok(()),
    }
}

/// Why the broker refused a call, if that is what the error is.
pub(super) fn answer(error: &(dyn Error + 'static)) -> Option<AMQPSoftError> {
    let ErrorKind::ProtocolError(answer) = error.downcast_ref::<lapin::Error>()?.kind() else {
        return None;
    };
    if let AMQPErrorKind::Soft(kind) = answer.kind() { Some(kind.clone()) } else { None }
}

/// The broker gives the same code for a queue whose node is down, so only its words tell.
pub(super) fn is_missing(error: &(dyn Error + 'static)) -> bool {
    answer(error) == Some(AMQPSoftError::NOTFOUND) && error.to_string().contains("- no queue '")
}

/// Marks a wrong password or a missing right as a refusal that will last.
pub(super) fn gone_if_refused(error: BoxError) -> BoxError {
    let Some(ErrorKind::ProtocolError(answer)) = error.downcast_ref().map(lapin::Error::kind)
    else {
        return error;
    };
    match answer.kind() {
        AMQPErrorKind::Soft(AMQPSoftError::ACCESSREFUSED)
        | AMQPErrorKind::Hard(AMQPHardError::NOTALLOWED) => QueueGone::new(error).into(),
        _ => error,
    }
}

pub(super) fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}
