//! One row of the table, from its claim until it is settled.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use serde_json::value::RawValue;
use tokio_postgres::Row;
use tokio_postgres::types::Type;
use tower_drain::BoxError;

use super::connection::{Connection, Values};
use super::dead::{self, Burial};
use super::names::Names;
use crate::batch::Batcher;
use crate::broker::{Delivery, Record, Reply, owned};
use crate::settings::Settings;

/// What all the rows of one worker share. Each statement takes a row's id and its `claims`, which
/// no other claim has, and returns a row if the job was still ours.
pub(super) struct Table {
    pub(super) settings: Settings,
    pub(super) names: Names,
    pub(super) connection: Arc<Connection>,
    acks: Batcher<(i64, i64), bool>,
    renew: String,
    isolate: String,
    release: String,
}

impl Table {
    pub(super) fn new(connection: Connection, names: Names, settings: Settings) -> Self {
        let jobs = &names.jobs;
        let connection = Arc::new(connection);
        let (for_acks, table) = (connection.clone(), Arc::<str>::from(&**jobs));
        let acks = Batcher::spawn(move |rows| acknowledge(for_acks.clone(), table.clone(), rows));
        let renew = format!(
            "UPDATE {jobs} SET payload = coalesce($3, payload), run_at = now() + make_interval(secs => $4),
                strikes = CASE WHEN $5 THEN 0 ELSE strikes END
            WHERE id = $1 AND claims = $2 RETURNING id"
        );
        let isolate = format!(
            "UPDATE {jobs} SET strikes = {} WHERE id = $1 AND claims = $2 RETURNING id",
            Record::GUILTY
        );
        // A job that is handed back goes ahead of the retries that are due.
        let release = format!(
            "UPDATE {jobs} SET payload = coalesce($3, payload), attempts = $5, strikes = $6,
                run_at = CASE WHEN $4 = 0 THEN created_at ELSE now() + make_interval(secs => $4) END,
                claims = $2 + 1
            WHERE id = $1 AND claims IN ($2, $2 + 1) RETURNING id"
        );
        Self { settings, names, connection, acks, renew, isolate, release }
    }

    /// Saves and buries a row that cannot exist, since no claim is negative.
    pub(super) async fn try_rights(&self, connection: &Connection) -> Result<(), BoxError> {
        let save =
            format!("UPDATE {} SET payload = '' WHERE id = 0 AND claims = -1", self.names.jobs);
        connection.query(&save, &[]).await?;
        let burial = Burial { queue: "", payload: None, attempts: 0, error: "" };
        dead::bury(connection, &self.names, (0, -1), burial).await.map(drop)
    }

    /// Returns whether the job was still ours.
    async fn run(
        &self,
        statement: &str,
        (id, claims): (i64, i64),
        rest: Values<'_>,
    ) -> Result<bool, BoxError> {
        let key: Values<'_> = &[(&id, Type::INT8), (&claims, Type::INT8)];
        Ok(!self.connection.query(statement, &[key, rest].concat()).await?.is_empty())
    }
}

async fn acknowledge(
    connection: Arc<Connection>,
    jobs: Arc<str>,
    rows: Vec<(i64, i64)>,
) -> Result<Vec<bool>, BoxError> {
    // The statement reads the first claim of each id. Only the latest can still be good.
    let mut latest_first = rows.clone();
    latest_first.sort_unstable_by(|a, b| b.cmp(a));
    let (ids, claims): (Vec<i64>, Vec<i64>) = latest_first.into_iter().unzip();
    let values: Values<'_> = &[(&ids, Type::INT8_ARRAY), (&claims, Type::INT8_ARRAY)];
    let delete = format!(
        "DELETE FROM {jobs} WHERE id = ANY ($1) AND claims = $2[array_position($1, id)] RETURNING 1"
    );
    if connection.query(&delete, values).await?.len() == rows.len() {
        return Ok(vec![true; rows.len()]);
    }
    // A row that is gone was settled by an earlier try of the same call.
    let left = format!("SELECT id FROM {jobs} WHERE id = ANY ($1)");
    let left = connection.query(&left, &values[..1]).await?;
    let left: Vec<i64> = left.iter().map(|row| row.try_get(0)).collect::<Result<_, _>>()?;
    Ok(rows.iter().map(|(id, _)| !left.contains(id)).collect())
}

pub(super) struct Claimed {
    table: Arc<Table>,
    /// The id, and the value of `claims`.
    pub(super) key: (i64, i64),
    record: Record,
    payload: Bytes,
    /// This is JSON. Few handlers read it, so it is parsed only then.
    headers: String,
    /// Whether a renewal may have stored another payload than the delivered one.
    has_saved: AtomicBool,
}

impl Claimed {
    pub(super) fn parse(table: &Arc<Table>, token: i64, row: &Row) -> Result<Self, BoxError> {
        let count = |column| row.try_get(column).map(|count: i32| count.max(0).unsigned_abs());
        let job = Self {
            table: table.clone(),
            key: (row.try_get(2)?, token),
            record: Record { attempts: count(3)?.saturating_sub(1), strikes: count(4)? },
            payload: Bytes::new(),
            headers: String::new(),
            has_saved: false.into(),
        };
        job.with_contents(row)
    }

    /// Takes the payload and the headers from the first two columns.
    pub(super) fn with_contents(self, row: &Row) -> Result<Self, BoxError> {
        let payload = row.try_get::<_, Option<Vec<u8>>>(0)?.unwrap_or_default().into();
        Ok(Self { payload, headers: row.try_get::<_, Option<_>>(1)?.unwrap_or_default(), ..self })
    }

    /// Returns `None` if the row has this payload already.
    fn to_store<'a>(&self, payload: &'a Bytes) -> Option<&'a [u8]> {
        let is_new = self.has_saved.load(Relaxed) || *payload != self.payload;
        self.has_saved.fetch_or(is_new, Relaxed);
        is_new.then_some(payload)
    }
}

impl Delivery for Claimed {
    fn id(&self) -> String {
        self.key.0.to_string()
    }

    fn payload(&self) -> Result<Bytes, String> {
        Ok(self.payload.clone())
    }

    fn headers(&self) -> Vec<(String, String)> {
        let all: BTreeMap<String, &RawValue> =
            serde_json::from_str(&self.headers).unwrap_or_default();
        let text = |value: &RawValue| match serde_json::from_str::<Option<String>>(value.get()) {
            Ok(text) => text.unwrap_or_default(),
            Err(_) => value.get().to_owned(),
        };
        all.into_iter().map(|(name, value)| (name, text(value))).collect()
    }

    fn record(&self) -> Record {
        self.record
    }

    fn ack(&self) -> Reply<'_> {
        Box::pin(async { owned(self.table.acks.call(self.key).await?) })
    }

    fn renew(&self, payload: Bytes) -> Reply<'_> {
        Box::pin(async move {
            let settings = &self.table.settings;
            let is_cleared =
                payload != self.payload && self.record.is_cleared_by_progress(settings);
            let values: Values<'_> = &[
                (&self.to_store(&payload), Type::BYTEA),
                (&settings.lease.as_secs_f64(), Type::FLOAT8),
                (&is_cleared, Type::BOOL),
            ];
            owned(self.table.run(&self.table.renew, self.key, values).await?)
        })
    }

    fn isolate(&self) -> Reply<'_> {
        Box::pin(async { owned(self.table.run(&self.table.isolate, self.key, &[]).await?) })
    }

    fn release(&self, payload: Bytes, record: Record, pause: Duration) -> Reply<'_> {
        Box::pin(async move {
            let values: Values<'_> = &[
                (&self.to_store(&payload), Type::BYTEA),
                (&pause.as_secs_f64(), Type::FLOAT8),
                (&i64::from(record.attempts), Type::INT8),
                (&i64::from(record.strikes), Type::INT8),
            ];
            owned(self.table.run(&self.table.release, self.key, values).await?)
        })
    }

    fn bury(&self, payload: Bytes, attempts: u32, error: String) -> Reply<'_> {
        Box::pin(async move {
            let Table { connection, names, settings, .. } = &*self.table;
            let (queue, payload) = (&*settings.queue, self.to_store(&payload));
            let burial = Burial { queue, payload, attempts, error: &error };
            owned(dead::bury(connection, names, self.key, burial).await?)
        })
    }
}
