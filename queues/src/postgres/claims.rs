//! Takes jobs from the table. `run_at` is when a job may next be claimed, and so also the end of its
//! lease.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;
use tokio_postgres::Row;
use tokio_postgres::types::Type;
use tower_drain::BoxError;
use tower_drain::worker::LeaseLost;

use super::connection::{Connection, Values};
use super::refusal::check_policies;
use super::row::{Claimed, Table};
use super::schema::{NEW, RETURNED};
use crate::broker::{Deliveries, Delivery, Record, describe};

/// A claim brings no more than this, so that it arrives in time on a slow link. A larger job comes
/// by itself, and its payload is read afterwards.
const MAX_BYTES: i64 = 1 << 20;
/// Workers of version 0.2 count up from the token that they find, and never come this far.
const TOKEN_STEP: i64 = 1 << 20;
/// A policy can be dropped at any time, and the table then merely looks empty.
const CHECK_POLICIES_EVERY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(super) enum Lane {
    New,
    Returned,
}

pub(super) struct Claims {
    table: Arc<Table>,
    /// Claims have a connection of their own, so that they overlap with acknowledgements.
    connection: Connection,
    claim_new: String,
    claim_returned: String,
    /// What the latest claim stored in `claims`. After a failover an id can be another job's, so
    /// this begins at random.
    token: i64,
    /// Whether the latest claim may have been stored, although its answer never came.
    is_in_doubt: bool,
    /// For each lane, whether its latest claim ran out of time. Headers can be of any size, and a link
    /// of any speed, so the next claim brings only one id.
    was_late: [bool; 2],
    next_check: Instant,
}

impl Claims {
    pub(super) fn new(table: Arc<Table>, connection: Connection) -> Self {
        Self {
            claim_new: claim(&table.names.jobs, NEW),
            claim_returned: claim(&table.names.jobs, RETURNED),
            table,
            connection,
            token: fastrand::i64(TOKEN_STEP..1 << 60) * 2,
            is_in_doubt: false,
            was_late: [false; 2],
            next_check: Instant::now(),
        }
    }

    pub(super) async fn take(&mut self, lane: Lane, room: usize) -> Result<Deliveries, BoxError> {
        if self.is_in_doubt
            || self.table.connection.is_broken()
            || Instant::now() >= self.next_check
        {
            // The box keeps this rare, large future out of every fetch's own.
            Box::pin(self.prepare()).await?;
        }
        self.token += TOKEN_STEP;
        self.is_in_doubt = true;
        let (room, lease) = (i64::try_from(room)?, self.table.settings.lease.as_secs_f64());
        let bytes = if self.was_late[lane as usize] { 0 } else { MAX_BYTES };
        let values: Values<'_> = &[
            (&room, Type::INT8),
            (&lease, Type::FLOAT8),
            (&self.token, Type::INT8),
            (&bytes, Type::INT8),
        ];
        let statement = match lane {
            Lane::New => &self.claim_new,
            Lane::Returned => &self.claim_returned,
        };
        let late = Instant::now() + self.connection.statement_timeout();
        let rows = self.connection.query(statement, values).await;
        self.was_late[lane as usize] = rows.is_err() && Instant::now() >= late;
        let rows = rows?;
        self.is_in_doubt = false;

        let mut jobs = Deliveries::with_capacity(rows.len());
        for row in &rows {
            let job = Claimed::parse(&self.table, self.token, row)?;
            let job = if is_whole(row)? { job } else { Box::pin(self.complete(job)).await? };
            jobs.push(Arc::new(job));
        }
        Ok(jobs)
    }

    /// Sees to it that the jobs of the next claim can start and be settled.
    async fn prepare(&mut self) -> Result<(), BoxError> {
        let (began, Table { names, settings, connection, .. }) = (Instant::now(), &*self.table);
        if connection.is_broken() {
            connection.open().await?;
        }
        if self.is_in_doubt {
            // Nobody has started these jobs, so they go back as if they were handed back.
            let undo = format!(
                "UPDATE {} SET claims = claims + 1, attempts = attempts - 1, run_at = created_at
                WHERE {RETURNED} AND run_at <= now() + make_interval(secs => $2) AND claims = $1",
                names.jobs
            );
            let lease = settings.lease.as_secs_f64();
            self.connection.open().await?;
            // This has one try. If it fails, the jobs come back when their lease ends.
            self.is_in_doubt = false;
            self.connection
                .query(&undo, &[(&self.token, Type::INT8), (&lease, Type::FLOAT8)])
                .await?;
        }
        if Instant::now() >= self.next_check {
            check_policies(&self.connection, &names.jobs, &["SELECT", "UPDATE", "DELETE"]).await?;
            self.next_check = Instant::now() + CHECK_POLICIES_EVERY;
        }
        // The lease counts from the start of the fetch.
        if began.elapsed() > settings.lease / 2 {
            return Err("it took most of a lease to reach Postgres".into());
        }
        Ok(())
    }

    /// Reads what the claim left out. A job that cannot be read in time has failed, so that it waits for
    /// longer each time and the others go ahead.
    async fn complete(&self, job: Claimed) -> Result<Claimed, BoxError> {
        let Table { names, settings, .. } = &*self.table;
        let read = format!(
            "SELECT payload, headers::text FROM {} WHERE id = $1 AND claims = $2",
            names.jobs
        );
        let values: Values<'_> = &[(&job.key.0, Type::INT8), (&job.key.1, Type::INT8)];
        let timeout = settings.fetch_timeout().max(settings.lease / 2);
        let error = match self.connection.query_within(timeout, &read, values).await {
            Ok(rows) => return job.with_contents(rows.first().ok_or(LeaseLost::new())?),
            Err(error) => describe(&*error),
        };
        let attempts = job.record().attempts.saturating_add(1);
        let error = format!("job {} may be too large to arrive in half a lease: {error}", job.id());
        // The payload is the one that `job` has, so none is stored.
        if attempts >= settings.attempts {
            job.bury(Bytes::new(), attempts, error.clone()).await?;
        } else {
            let record = Record { attempts, ..job.record() };
            job.release(Bytes::new(), record, settings.pause_after(attempts)).await?;
        }
        Err(error.into())
    }
}

fn is_whole(row: &Row) -> Result<bool, BoxError> {
    Ok(row.try_get::<_, Option<&[u8]>>(0)?.is_some())
}

/// A claim counts its attempt at once, in case the worker dies. It makes `claims` even, and a release
/// makes it odd. So a claim that finds it even has found the job of a dead worker.
fn claim(jobs: &str, lane: &str) -> String {
    let suspect = Record::SUSPECT;
    format!(
        "UPDATE {jobs} SET
            run_at = now() + make_interval(secs => $2),
            attempts = attempts + 1,
            strikes = strikes + (claims > 0 AND claims % 2 = 0 AND strikes < {suspect})::integer,
            claims = $3
        WHERE id = ANY (ARRAY(
            SELECT id FROM (
                SELECT id, size, sum(size) OVER (ROWS UNBOUNDED PRECEDING) AS total FROM (
                    SELECT id, coalesce(octet_length(payload), 0) + 1 AS size FROM {jobs}
                    WHERE {lane} AND run_at <= now()
                    ORDER BY run_at LIMIT $1 FOR UPDATE SKIP LOCKED) AS due) AS summed
            WHERE total <= $4 OR total = size))
        RETURNING CASE WHEN coalesce(octet_length(payload), 0) < $4 THEN coalesce(payload, '') END,
            CASE WHEN $4 > 0 THEN headers::text END, id, attempts, strikes"
    )
}
