//! A consumer group on a Redis stream. A pending entry is a lease, which ends when the entry has
//! been idle for too long. Its count of deliveries is its count of attempts.

mod consumer;
mod entry;
mod setup;

use std::sync::{Arc, Mutex as SyncMutex, PoisonError, Weak};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{Client, RedisResult, Value, cmd};
use tokio::sync::Mutex;
use tower_drain::BoxError;

use self::consumer::{Connection, Consumer, LEAVE, RECLAIM, RETRY, TRIM, gone_if_refused};
use self::entry::Entry;
use crate::broker::{Broker, Deliveries, Record, Reply, describe, millis, one_line, within};
use crate::reconnect::Supplier;
use crate::settings::{FETCH_WAIT, Settings};

pub(crate) struct RedisStreams {
    /// The consumer, and the connection on which it fetches.
    current: SyncMutex<(Arc<Consumer>, Weak<MultiplexedConnection>)>,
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
        let calls = Arc::new(Connection::to(client, settings.call_timeout()));
        let consumer = Arc::new(Consumer::new(calls, settings));
        let first = Arc::downgrade(&fetches.get().await?);
        setup::check(&consumer).await?;
        Ok(Self { current: (consumer, first).into(), fetches, cursor: Mutex::new("-".to_owned()) })
    }

    fn consumer(&self) -> Arc<Consumer> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner).0.clone()
    }

    /// A new connection may reach a new primary, which can give an id that this worker still holds to
    /// another job. So each connection fetches under a name of its own, which no older claim has.
    fn consumer_on(&self, redis: &Arc<MultiplexedConnection>) -> Arc<Consumer> {
        let (consumer, known) = &mut *self.current.lock().unwrap_or_else(PoisonError::into_inner);
        if known.as_ptr() != Arc::as_ptr(redis) {
            *known = Arc::downgrade(redis);
            let Consumer { connection, settings, .. } = &**consumer;
            *consumer = Arc::new(Consumer::new(connection.clone(), settings.clone()));
        }
        consumer.clone()
    }

    async fn reclaim(
        &self,
        redis: Arc<MultiplexedConnection>,
        room: usize,
    ) -> RedisResult<Deliveries> {
        let consumer = self.consumer_on(&redis);
        let mut cursor = self.cursor.lock().await;
        let mut script = consumer.place.script(&RECLAIM);
        script.arg(room).arg(&*cursor).arg(&consumer.settings.field).arg(Record::SUSPECT);
        let (next, rows) = script.invoke_async(&mut (*redis).clone()).await?;
        *cursor = next;
        Ok(entries(&consumer, rows))
    }

    async fn read_new(
        &self,
        redis: Arc<MultiplexedConnection>,
        room: usize,
        wait: Duration,
    ) -> RedisResult<Deliveries> {
        let consumer = self.consumer_on(&redis);
        let Consumer { settings, place, .. } = &*consumer;
        let mut read = cmd("XREADGROUP");
        read.arg("GROUP").arg(&settings.group).arg(&place.name).arg("COUNT").arg(room);
        // A time of zero would mean for ever.
        if !wait.is_zero() {
            read.arg("BLOCK").arg(millis(wait));
        }
        read.arg("STREAMS").arg(&settings.queue).arg(">");
        // The client's own type for this reply refuses a whole batch for one binary field name.
        let rows = match read.query_async(&mut (*redis).clone()).await? {
            Value::Map(mut streams) => streams.pop().map(|(_, rows)| rows),
            streams => sequence(streams).pop().and_then(|stream| sequence(stream).pop()),
        };
        Ok(entries(&consumer, rows.unwrap_or(Value::Nil)))
    }

    /// This only tidies up, so it does not fail a fetch whose jobs are claimed.
    async fn trim(&self) {
        let Consumer { settings, place, .. } = &*self.consumer();
        if settings.trims
            && let Err(error) = self.fetches.run::<()>(place.script(&TRIM)).await
        {
            tracing::warn!(queue = settings.queue, error = describe(&*error), "cannot trim");
        }
    }
}

impl Broker for RedisStreams {
    fn take_new(&self, room: usize, wait: Duration) -> Reply<'_, Deliveries> {
        Box::pin(async move {
            let jobs = self.fetches.call(|redis| self.read_new(redis, room, wait)).await;
            jobs.map_err(gone_if_refused)
        })
    }

    fn take_returned(&self, room: usize) -> Reply<'_, Deliveries> {
        Box::pin(async move {
            let jobs = self.fetches.call(|redis| self.reclaim(redis, room)).await;
            let jobs = jobs.map_err(gone_if_refused)?;
            self.trim().await;
            Ok(jobs)
        })
    }

    fn retry_buried(&self) -> Reply<'_, u64> {
        Box::pin(async {
            let Consumer { place, connection, .. } = &*self.consumer();
            let (mut total, mut next, mut last) = (0, Some("-".to_owned()), String::new());
            while let Some(cursor) = next {
                let mut script = place.script(&RETRY);
                script.arg(cursor).arg(&last);
                let moved: u64;
                (moved, next, last) = connection.run(script).await?;
                total += moved;
            }
            Ok(total)
        })
    }

    fn close(&self) -> Reply<'_> {
        Box::pin(async {
            let Consumer { place, connection, .. } = &*self.consumer();
            // This only tidies up, so it may neither delay the exit nor make it unclean.
            let _ = within(FETCH_WAIT, connection.run::<()>(place.script(&LEAVE))).await;
            Ok(())
        })
    }
}

fn entries(consumer: &Arc<Consumer>, rows: Value) -> Deliveries {
    let mut jobs = Deliveries::new();
    for row in sequence(rows) {
        match Entry::parse(consumer, row) {
            Ok(entry) => jobs.push(Arc::new(entry)),
            Err(id) => {
                let (queue, id) = (&consumer.settings.queue, one_line(id));
                tracing::error!(queue, id, "an unfinished job was trimmed from the stream");
            }
        }
    }
    jobs
}

fn sequence(value: Value) -> Vec<Value> {
    value.into_sequence().unwrap_or_default()
}
