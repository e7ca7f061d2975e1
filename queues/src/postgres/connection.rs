//! A connection to Postgres that keeps no state between statements, so that it works behind a pooler.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio_postgres::tls::{MakeTlsConnect, TlsConnect};
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Config, Error, Row, Socket};
use tower_drain::BoxError;

use crate::broker::within;
use crate::reconnect::{Reconnecting, Supplier};
use crate::settings::REPLY_TIMEOUT;

pub(super) type Values<'a> = &'a [(&'a (dyn ToSql + Sync), Type)];

/// It runs one statement at a time, because a pooler may switch servers between any two.
pub(super) struct Connection(Mutex<Reconnecting<Session>>);

struct Session {
    client: Client,
    /// The statements that were sent and have had no answer.
    unanswered: AtomicUsize,
    cancel: Box<dyn Fn() -> BoxFuture<'static, Result<(), Error>> + Send + Sync>,
    /// Dropping this closes the socket. The client alone would wait for a silent server.
    _socket: JoinSet<Result<(), Error>>,
}

impl Connection {
    pub(super) fn new<T>(config: Supplier<Config>, tls: T, timeout: Duration) -> Self
    where
        T: MakeTlsConnect<Socket, Stream: Send, TlsConnect: Send> + Clone + Send + Sync + 'static,
        <T::TlsConnect as TlsConnect<Socket>>::Future: Send,
    {
        Self(Mutex::new(Reconnecting::new(timeout, move || {
            let (config, tls) = (config.get(), tls.clone());
            Box::pin(async move {
                let (client, socket) = config.await?.connect(tls.clone()).await?;
                let mut _socket = JoinSet::new();
                _socket.spawn(socket);
                let token = client.cancel_token();
                let cancel = Box::new(move || -> BoxFuture<'static, _> {
                    let (token, tls) = (token.clone(), tls.clone());
                    Box::pin(async move { token.cancel_query(tls).await })
                });
                Ok(Session { client, unanswered: 0.into(), cancel, _socket })
            })
        })))
    }

    pub(super) async fn query(&self, sql: &str, values: Values<'_>) -> Result<Vec<Row>, BoxError> {
        let query = |session: Arc<Session>| async move {
            session.unanswered.fetch_add(1, Relaxed);
            // This prepares no named statement, which a pooler would leave on another server.
            let rows = session.client.query_typed(sql, values).await;
            session.unanswered.fetch_sub(1, Relaxed);
            rows
        };
        self.0.lock().await.call(query).await
    }
}

/// A statement that waits for a lock outlives its socket. Without this, each new try during a long
/// migration would take another of the server's connections.
impl Drop for Session {
    fn drop(&mut self) {
        if *self.unanswered.get_mut() > 0
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(within(REPLY_TIMEOUT, (self.cancel)()));
        }
    }
}
