//! A consumer group on a Redis stream. A pending entry is a lease, which ends when the entry has
//! been idle for too long. Its count of deliveries is its count of attempts.

mod consumer;
mod entry;

use std::sync::Arc;
use std::time::Duration;

use redis::{Client, RedisError, Value, cmd};
use tokio::sync::Mutex;
use tower_drain::BoxError;
use tower_drain::worker::QueueGone;

use self::consumer::{Connection, Consumer, LEAVE, RECLAIM, SETTLE, TRIM};
use self::entry::Entry;
use crate::broker::{Broker, Deliveries, Delivery, Record, Reply, millis, one_line, within};
use crate::reconnect::Supplier;
use crate::settings::{FETCH_WAIT, Settings};

/// At start-up, one of this many of the newest entries must have the payload's field.
const SAMPLE: usize = 100;

pub(crate) struct RedisStreams {
    consumer: Arc<Consumer>,
    /// A blocking read holds up its connection, so fetches have their own.
    fetches: Connection,
    /// How far `reclaim.lua` has got in its round of the parked entries.
    cursor: Mutex<String>,
}

impl RedisStreams {
    pub(crate) async fn connect(
        client: Supplier<Client>,
        settings: Settings,
    ) -> Result<Self, BoxError> {
        let fetches = Connection::to(client.clone(), settings.fetch_timeout());
        let consumer = Arc::new(Consumer::new(client, settings));
        fetches.get().await?;
        check(&consumer).await?;
        Ok(Self { consumer, fetches, cursor: Mutex::new("-".to_owned()) })
    }

    async fn reclaim(&self, room: usize) -> Result<Vec<Value>, BoxError> {
        let Consumer { settings, place, .. } = &*self.consumer;
        let mut cursor = self.cursor.lock().await;
        let mut script = place.script(&RECLAIM);
        script.arg(room).arg(&*cursor).arg(&settings.field).arg(Record::SUSPECT);
        let (next, rows) = self.fetches.run(script).await?;
        *cursor = next;
        // The jobs are claimed, so they must not be dropped for a failure to tidy up.
        if settings.trims
            && let Err(error) = self.fetches.run::<()>(place.script(&TRIM)).await
        {
            tracing::warn!(queue = settings.queue, error = one_line(error), "cannot trim");
        }
        Ok(sequence(rows))
    }

    async fn read_new(&self, room: usize, wait: Duration) -> Result<Vec<Value>, BoxError> {
        let Consumer { settings, place, .. } = &*self.consumer;
        let mut read = cmd("XREADGROUP");
        read.arg("GROUP").arg(&settings.group).arg(&place.name).arg("COUNT").arg(room);
        // A time of zero would mean for ever.
        if !wait.is_zero() {
            read.arg("BLOCK").arg(millis(wait));
        }
        read.arg("STREAMS").arg(&settings.queue).arg(">");
        let reply =
            self.fetches.call(|redis| async move { read.query_async(&mut (*redis).clone()).await });
        // The client's own type for this reply refuses a whole batch for one binary field name.
        let rows = match reply.await? {
            Value::Map(mut streams) => streams.pop().map(|(_, rows)| rows),
            streams => sequence(streams).pop().and_then(|stream| sequence(stream).pop()),
        };
        Ok(rows.map(sequence).unwrap_or_default())
    }

    async fn take(
        &self,
        rows: impl Future<Output = Result<Vec<Value>, BoxError>>,
    ) -> Result<Deliveries, BoxError> {
        let mut jobs = Deliveries::new();
        for row in rows.await.map_err(gone_without_group)? {
            match Entry::parse(&self.consumer, row) {
                Ok(entry) => jobs.push(Arc::new(entry)),
                Err(id) => {
                    let (queue, id) = (&self.consumer.settings.queue, one_line(id));
                    tracing::error!(queue, id, "an unfinished job was trimmed from the stream");
                }
            }
        }
        Ok(jobs)
    }
}

impl Broker for RedisStreams {
    fn take_new(&self, room: usize, wait: Duration) -> Reply<'_, Deliveries> {
        Box::pin(self.take(self.read_new(room, wait)))
    }

    fn take_returned(&self, room: usize) -> Reply<'_, Deliveries> {
        Box::pin(self.take(self.reclaim(room)))
    }

    fn close(&self) -> Reply<'_> {
        let Consumer { place, connection, .. } = &*self.consumer;
        Box::pin(async move {
            // This only tidies up, so it may neither delay the exit nor make it unclean.
            let _ = within(FETCH_WAIT, connection.run::<()>(place.script(&LEAVE))).await;
            Ok(())
        })
    }
}

/// A group is not made again, because nothing says which entries it had finished.
fn gone_without_group(error: BoxError) -> BoxError {
    // Before Redis 7, a script's error has the code only in its text.
    if error.is::<RedisError>() && error.to_string().contains("NOGROUP") {
        return QueueGone::new(error).into();
    }
    error
}

/// Finds now what would otherwise fail at the first job, or at the first burial.
async fn check(consumer: &Arc<Consumer>) -> Result<(), BoxError> {
    let Settings { queue, dead, group, field, .. } = &consumer.settings;
    let mut redis = (*consumer.connection.get().await?).clone();
    // A user who may not ask this is taken to be on a single server.
    let info: Option<String> = cmd("INFO").arg("cluster").query_async(&mut redis).await.ok();
    if info.is_some_and(|info| info.contains("cluster_enabled:1")) {
        return Err("Redis Cluster is not supported: a job's keys may be on several nodes".into());
    }

    let mut pending = cmd("XPENDING");
    pending.arg(queue).arg(group).arg(&["IDLE", "0", "-", "+", "1"]);
    match pending.exec_async(&mut redis).await {
        Err(error) if error.code() == Some("NOGROUP") => Err(format!(
            "the stream or its group '{group}' does not exist; create both with \
             XGROUP CREATE {queue} {group} 0 MKSTREAM"
        ))?,
        other => other?,
    }
    SETTLE.load_async(&mut redis).await?;

    let kind: String = cmd("TYPE").arg(dead).query_async(&mut redis).await?;
    if kind != "none" && kind != "stream" {
        return Err(format!("the dead queue '{dead}' is a {kind}, and must be a stream").into());
    }

    let mut newest = cmd("XREVRANGE");
    newest.arg(queue).arg(&["+", "-", "COUNT"]).arg(SAMPLE);
    let rows = sequence(newest.query_async(&mut redis).await?);
    let has_field = |row| Entry::parse(consumer, row).is_ok_and(|entry| entry.payload().is_ok());
    if !rows.is_empty() && !rows.into_iter().any(has_field) {
        return Err(format!("its entries have no field '{field}'; set Settings::field").into());
    }
    Ok(())
}

fn sequence(value: Value) -> Vec<Value> {
    value.into_sequence().unwrap_or_default()
}
