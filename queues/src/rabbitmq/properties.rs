//! What a message's properties say of its job, and what a copy keeps of them.

use std::time::{Duration, SystemTime};

use lapin::BasicProperties;
use lapin::types::{AMQPValue, FieldTable};

use super::held;
use super::session::Session;
use super::setup::Place;
use crate::broker::{ATTEMPTS, ERROR, ID, PREFIX, QUEUE, Record, STRIKES, millis};

/// The header that holds when a waiting copy is due, in Unix milliseconds.
const DUE: &str = "tower-drain-v1-due";
/// The header that holds the id of the worker that runs the job of a held copy.
const HOLDER: &str = "tower-drain-v1-holder";
/// A copy that seems early by less than this may only have met another clock.
const SKEW: Duration = Duration::from_secs(1);
/// A quorum queue sets this to the number of earlier deliveries.
const DELIVERY_COUNT: &str = "x-delivery-count";
/// Headers that start so are not the producer's. On a copy they would count its attempts twice, or
/// have it dropped as a dead-letter cycle.
const NOT_THE_PRODUCERS: [&str; 6] =
    [PREFIX, DELIVERY_COUNT, "x-acquired-count", "x-death", "x-first-death-", "x-last-death-"];
/// These would route a copy to other queues too.
const ROUTING_HEADERS: [&str; 2] = ["CC", "BCC"];
/// The delivery mode of a message that survives a restart of the broker.
pub(super) const PERSISTENT: u8 = 2;

pub(super) struct Properties(pub(super) BasicProperties);

impl Properties {
    fn header(&self, name: &str) -> Option<&AMQPValue> {
        self.0.headers().as_ref()?.inner().get(name)
    }

    fn count(&self, name: &str) -> Option<u32> {
        text(self.header(name)?)?.parse().ok()
    }

    /// How often a message that is marked as redelivered was delivered before, if its queue counts.
    pub(super) fn earlier_deliveries(&self) -> Option<u32> {
        // From version 4 the count follows a message out of a `Held` queue, whose copy has that death
        // in its record already.
        let source = self.header("x-first-death-queue").and_then(text);
        let was_held = source.is_some_and(|queue| queue.contains(".tower-drain-v1.held."));
        Some(self.count(DELIVERY_COUNT)?.max(1) - u32::from(was_held))
    }

    /// What is left of the pause of a copy that a policy has sent on too early.
    pub(super) fn pause_left(&self) -> Option<Duration> {
        let due: u64 = text(self.header(DUE)?)?.parse().ok()?;
        // No pause is longer than the largest of these.
        let left = u32::try_from(due.checked_sub(millis(now()))?).ok()?;
        Some(Duration::from_millis(left.into())).filter(|left| *left > SKEW)
    }

    /// Versions before 0.3 did not note the queue.
    pub(super) fn is_buried_from(&self, queue: &str) -> bool {
        self.header(ERROR).is_some()
            && self.header(QUEUE).and_then(text).is_none_or(|noted| noted == queue)
    }

    pub(super) fn holder(&self) -> Option<String> {
        text(self.header(HOLDER)?)
    }

    pub(super) fn record(&self) -> Record {
        let count = |name| self.count(name).unwrap_or(0);
        Record { attempts: count(ATTEMPTS), strikes: count(STRIKES) }
    }

    pub(super) fn id(&self) -> Option<String> {
        let own = self.0.message_id().as_ref().map(ToString::to_string);
        own.or_else(|| text(self.header(ID)?))
    }

    fn producers_headers(&self) -> impl Iterator<Item = (&str, &AMQPValue)> {
        let all = self.0.headers().iter().flat_map(FieldTable::inner);
        all.map(|(name, value)| (name.as_str(), value)).filter(|(name, _)| {
            !NOT_THE_PRODUCERS.iter().any(|start| name.starts_with(start))
                && !ROUTING_HEADERS.contains(name)
        })
    }

    /// The producer's headers that are text, whole numbers or truth values.
    pub(super) fn headers(&self) -> Vec<(String, String)> {
        let headers = self.producers_headers();
        headers.filter_map(|(name, value)| Some((name.to_owned(), text(value)?))).collect()
    }

    /// The producer's properties. It leaves out `expiration`, which would delete a buried job, and
    /// `user_id`, which the broker accepts only from that user.
    pub(super) fn for_copy(
        &self,
        session: &Session,
        to: Place,
        id: &str,
        record: Record,
        error: Option<&str>,
    ) -> BasicProperties {
        let mut headers = FieldTable::default();
        for (name, value) in self.producers_headers() {
            headers.insert(name.into(), value.clone());
        }
        headers.insert(ID.into(), AMQPValue::LongString(id.into()));
        headers.insert(ATTEMPTS.into(), AMQPValue::LongLongInt(record.attempts.into()));
        match error {
            Some(error) => {
                headers.insert(
                    QUEUE.into(),
                    AMQPValue::LongString(session.settings.queue.as_str().into()),
                );
                headers.insert(ERROR.into(), AMQPValue::LongString(error.into()))
            }
            None => headers.insert(STRIKES.into(), AMQPValue::LongLongInt(record.strikes.into())),
        };
        let lifetime = match to {
            Place::Wait(pause) => {
                headers.insert(
                    DUE.into(),
                    AMQPValue::LongLongInt(millis(now() + pause).cast_signed()),
                );
                Some(pause)
            }
            Place::Held(_) => {
                headers.insert(
                    HOLDER.into(),
                    AMQPValue::LongString(session.worker.id.as_str().into()),
                );
                Some(held::lifetime(&session.settings))
            }
            _ => None,
        };
        let copy = self.with_headers(headers);
        match lifetime {
            Some(lifetime) => copy.with_expiration(millis(lifetime).to_string().into()),
            None => copy,
        }
    }

    /// The properties for a copy of a message that is not this worker's to change.
    pub(super) fn unchanged(&self) -> BasicProperties {
        let mut headers = FieldTable::default();
        for (name, value) in self.0.headers().iter().flat_map(FieldTable::inner) {
            if !ROUTING_HEADERS.contains(&name.as_str()) {
                headers.insert(name.clone(), value.clone());
            }
        }
        self.with_headers(headers)
    }

    fn with_headers(&self, headers: FieldTable) -> BasicProperties {
        let mut copy =
            BasicProperties::default().with_headers(headers).with_delivery_mode(PERSISTENT);
        macro_rules! keep {
            ($($get:ident $set:ident),*) => {$(
                if let Some(value) = self.0.$get() {
                    copy = copy.$set(value.to_owned());
                }
            )*};
        }
        keep!(
            content_type with_content_type, content_encoding with_content_encoding,
            priority with_priority, correlation_id with_correlation_id, reply_to with_reply_to,
            message_id with_message_id, timestamp with_timestamp, kind with_type, app_id with_app_id
        );
        copy
    }
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn text(value: &AMQPValue) -> Option<String> {
    macro_rules! printed {
        ($($kind:ident)*) => {
            match value {
                $(AMQPValue::$kind(value) => Some(value.to_string()),)*
                AMQPValue::ByteArray(bytes) => Some(String::from_utf8_lossy(bytes.as_slice()).into()),
                _ => None,
            }
        };
    }
    printed!(
        LongString ShortString Boolean ShortShortInt ShortShortUInt ShortInt ShortUInt LongInt
        LongUInt LongLongInt Timestamp
    )
}
