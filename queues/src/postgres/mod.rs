//! The tables of [`Queue::postgres`](crate::Queue::postgres).
//!
//! Put the text of [`schema`] in a migration, or call [`create_tables`] at start-up. Then any client
//! adds a job with `INSERT INTO jobs (payload) VALUES ($1)`, inside its own transaction. For text,
//! such as JSON, write `convert_to($1, 'UTF8')`.

mod claims;
mod connection;
mod dead;
mod hosts;
mod names;
mod refusal;
mod row;
mod schema;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};
use tokio_postgres::{Config, Socket};
use tower_drain::BoxError;

use self::claims::{Claims, Lane};
use self::connection::Connection;
use self::hosts::Hosts;
use self::row::Table;
pub use self::schema::{create_tables, schema};
use crate::broker::{Broker, Deliveries, Reply};
use crate::reconnect::Supplier;
use crate::settings::{REPLY_TIMEOUT, Settings};

pub(crate) struct Postgres {
    hosts: Arc<Hosts>,
    table: Arc<Table>,
    claims: Mutex<Claims>,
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
        let hosts = Arc::new(Hosts::new(config, tls));
        let for_claims = Connection::new(hosts.clone(), settings.fetch_timeout());
        let names = schema::find(&for_claims, &settings).await?;
        refusal::check_policies(&for_claims, &names.dead, &["INSERT"]).await?;
        let for_jobs = Connection::new(hosts.clone(), settings.call_timeout());
        let table = Arc::new(Table::new(for_jobs, names, settings));
        // These touch no row, but fail for a user who lacks a right.
        table.try_rights(&for_claims).await?;
        table.connection.open().await?;
        let mut claims = Claims::new(table.clone(), for_claims);
        claims.take(Lane::New, 0).await?;
        Ok(Self { hosts, table, claims: Mutex::new(claims) })
    }
}

/// Nothing waits for a job here. The worker asks again after its poll interval, which needs no
/// trigger and no session of its own behind a pooler.
impl Broker for Postgres {
    fn take_new(&self, room: usize, _: Duration) -> Reply<'_, Deliveries> {
        Box::pin(async move { self.claims.lock().await.take(Lane::New, room).await })
    }

    fn take_returned(&self, room: usize) -> Reply<'_, Deliveries> {
        Box::pin(async move { self.claims.lock().await.take(Lane::Returned, room).await })
    }

    fn retry_buried(&self) -> Reply<'_, u64> {
        Box::pin(async {
            let connection = Connection::new(self.hosts.clone(), REPLY_TIMEOUT);
            dead::retry(&connection, &self.table.names, &self.table.settings.queue).await
        })
    }
}
