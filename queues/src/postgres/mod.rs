//! The tables of [`Queue::postgres`](crate::Queue::postgres).
//!
//! Put the text of [`schema`] in a migration, or call [`create_tables`] at start-up. Then any client
//! adds a job with `INSERT INTO jobs (payload) VALUES ($1)`, inside its own transaction.

mod connection;
mod row;
mod schema;

use std::sync::Arc;
use std::time::Duration;

use tokio_postgres::error::SqlState;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};
use tokio_postgres::types::Type;
use tokio_postgres::{Config, Socket};
use tower_drain::BoxError;
use tower_drain::worker::QueueGone;

use self::connection::Connection;
use self::row::{Claimed, Table};
use self::schema::Names;
pub use self::schema::{create_tables, schema};
use crate::broker::{Broker, Deliveries, Record, Reply};
use crate::reconnect::Supplier;
use crate::settings::Settings;

/// A table in which `run_at` is when a job may next be claimed, and so also the end of its lease.
pub(crate) struct Postgres {
    table: Arc<Table>,
    /// Claims have a connection of their own, so that they overlap with acknowledgements.
    claims: Connection,
    claim_new: String,
    claim_returned: String,
}

impl Postgres {
    pub(crate) async fn connect<T>(
        config: Supplier<Config>,
        tls: T,
        settings: Settings,
    ) -> Result<Self, BoxError>
    where
        T: MakeTlsConnect<Socket, Stream: Send, TlsConnect: Send> + Clone + Send + Sync + 'static,
        <T::TlsConnect as TlsConnect<Socket>>::Future: Send,
    {
        let names = Names::of(&settings)?;
        let claims = Connection::new(config.clone(), tls.clone(), settings.fetch_timeout());
        let connection = Connection::new(config, tls, settings.call_timeout());
        schema::check(&claims, &names).await?;
        let postgres = Self {
            claim_new: claim(&names, schema::NEW),
            claim_returned: claim(&names, schema::RETURNED),
            table: Arc::new(Table::new(connection, &names, settings)),
            claims,
        };
        // These touch no row, but fail on a replica, and for a user who may not write.
        postgres.claim(&postgres.claim_new, 0).await?;
        postgres.table.try_burial().await?;
        Ok(postgres)
    }

    async fn claim(&self, statement: &str, room: usize) -> Result<Deliveries, BoxError> {
        let room = i64::try_from(room)?;
        let lease = self.table.settings.lease.as_secs_f64();
        let rows =
            self.claims.query(statement, &[(&room, Type::INT8), (&lease, Type::FLOAT8)]).await;
        let rows = rows.map_err(gone_without_table)?;
        rows.iter().map(|row| Ok(Arc::new(Claimed::parse(&self.table, row)?) as _)).collect()
    }
}

/// Nothing waits for a job here. The worker asks again after its poll interval, which needs no
/// trigger and no session of its own behind a pooler.
impl Broker for Postgres {
    fn take_new(&self, room: usize, _: Duration) -> Reply<'_, Deliveries> {
        Box::pin(self.claim(&self.claim_new, room))
    }

    fn take_returned(&self, room: usize) -> Reply<'_, Deliveries> {
        Box::pin(self.claim(&self.claim_returned, room))
    }
}

/// A claim counts its attempt at once, in case the worker dies. It makes `claims` even, and a release
/// makes it odd. So a claim that finds it even has found the job of a dead worker.
fn claim(Names { jobs, .. }: &Names, lane: &str) -> String {
    let suspect = Record::SUSPECT;
    format!(
        "UPDATE {jobs} SET
            run_at = now() + make_interval(secs => $2),
            attempts = attempts + 1,
            strikes = strikes + (claims > 0 AND claims % 2 = 0 AND strikes < {suspect})::integer,
            claims = (claims | 1) + 1
        WHERE id = ANY (ARRAY(
            SELECT id FROM {jobs} WHERE {lane} AND run_at <= now()
            ORDER BY run_at LIMIT $1 FOR UPDATE SKIP LOCKED))
        RETURNING id, claims, attempts, strikes, payload,
            CASE WHEN jsonb_typeof(headers) = 'object' THEN
                ARRAY(SELECT unnest(ARRAY[key, coalesce(value, '')]) FROM jsonb_each_text(headers))
            END"
    )
}

fn gone_without_table(error: BoxError) -> BoxError {
    let code = error.downcast_ref().and_then(tokio_postgres::Error::code);
    if code == Some(&SqlState::UNDEFINED_TABLE) || code == Some(&SqlState::UNDEFINED_COLUMN) {
        return QueueGone::new(error).into();
    }
    error
}
