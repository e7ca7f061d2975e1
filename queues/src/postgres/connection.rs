//! A connection to Postgres that keeps no state between transactions, so that it works behind a pooler.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join3;
use tokio::sync::Mutex;
use tokio_postgres::Row;
use tokio_postgres::types::{ToSql, Type};
use tower_drain::BoxError;

use super::hosts::{Hosts, Session};
use super::refusal::classify;
use crate::broker::{millis, within};

pub(super) type Values<'a> = &'a [(&'a (dyn ToSql + Sync), Type)];

/// The server gives up on a statement after this many tenths of the timeout.
const STATEMENT_TENTHS: u32 = 9;

/// It runs one transaction at a time, because a pooler may switch servers between any two.
pub(super) struct Connection {
    hosts: Arc<Hosts>,
    timeout: Duration,
    /// The text is this connection's alone, so the server can say whether it still runs one.
    commit: String,
    session: Mutex<Option<Session>>,
    /// Whether a call has failed, and there has been no new session since.
    is_broken: AtomicBool,
}

impl Connection {
    /// A statement that has no answer within `timeout` has failed.
    pub(super) fn new(hosts: Arc<Hosts>, timeout: Duration) -> Self {
        let commit = format!("COMMIT /* tower-drain {:016x} */", fastrand::u64(..));
        Self { hosts, timeout, commit, session: Mutex::new(None), is_broken: false.into() }
    }

    pub(super) fn is_broken(&self) -> bool {
        self.is_broken.load(Relaxed)
    }

    /// How long the server lets a statement of [`query`](Self::query) run.
    pub(super) fn statement_timeout(&self) -> Duration {
        self.timeout * STATEMENT_TENTHS / 10
    }

    /// Connects, unless it is connected.
    pub(super) async fn open(&self) -> Result<(), BoxError> {
        self.opened(&mut *self.session.lock().await).await.map(drop)
    }

    pub(super) async fn query(&self, sql: &str, values: Values<'_>) -> Result<Vec<Row>, BoxError> {
        self.query_within(self.timeout, sql, values).await
    }

    /// Runs a statement in a transaction of its own, in one round trip.
    pub(super) async fn query_within(
        &self,
        timeout: Duration,
        sql: &str,
        values: Values<'_>,
    ) -> Result<Vec<Row>, BoxError> {
        let mut slot = self.session.lock().await;
        let Session { client, .. } = self.opened(&mut slot).await?;
        let transaction = async {
            // Each is sent when it is first polled. None prepares a named statement, which a pooler
            // would leave on another server.
            let (began, rows, committed) = join3(
                client.batch_execute(&begin(timeout)),
                client.query_typed(sql, values),
                client.batch_execute(&self.commit),
            )
            .await;
            began.and(rows).and_then(|rows| committed.map(|()| rows)).map_err(classify)
        };
        let rows = within(timeout, transaction).await;
        if rows.is_err() {
            *slot = None;
            self.is_broken.store(true, Relaxed);
        }
        rows
    }

    async fn opened<'a>(&self, slot: &'a mut Option<Session>) -> Result<&'a Session, BoxError> {
        if let Some(open) = slot.take().filter(|session| !session.client.is_closed()) {
            return Ok(slot.insert(open));
        }
        let was_broken = self.is_broken.swap(true, Relaxed);
        // The box keeps this rare, large future out of every call's own.
        let session = Box::pin(self.hosts.connect()).await?;
        if was_broken && self.awaits_standby(&session).await {
            return Err("an earlier commit still waits for a synchronous standby".into());
        }
        self.is_broken.store(false, Relaxed);
        Ok(slot.insert(session))
    }

    /// No timeout ends that wait. Each new try would take another of the server's connections, and
    /// claim more jobs that it cannot start. A user who may not ask goes on trying.
    async fn awaits_standby(&self, session: &Session) -> bool {
        let waiting = "SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query = $1";
        let values: Values<'_> = &[(&self.commit, Type::TEXT)];
        let rows = within(self.timeout, session.client.query_typed(waiting, values)).await;
        rows.is_ok_and(|rows| !rows.is_empty())
    }
}

/// A statement outlives its socket, and a request to cancel it may not get through a pooler. So the
/// server gives up by itself, a little before the worker does. At a stricter level of isolation,
/// workers that claim at the same time would fail.
fn begin(timeout: Duration) -> String {
    let tenth = millis(timeout) / 10;
    format!(
        "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = {}; \
         SET LOCAL statement_timeout = {}; SET LOCAL idle_in_transaction_session_timeout = {}",
        tenth * 8,
        tenth * u64::from(STATEMENT_TENTHS),
        tenth * 10,
    )
}
