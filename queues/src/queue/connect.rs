//! The ways to connect a queue, and why that can fail.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use tokio::sync::Mutex;
#[cfg(feature = "postgres")]
use tokio_postgres::{Socket, tls::MakeTlsConnect, tls::TlsConnect};
use tower_drain::BoxError;

use super::Queue;
use crate::broker::{Broker, describe, lasting_refusal, one_line, within};
#[cfg(any(feature = "postgres", feature = "redis", feature = "rabbitmq"))]
use crate::reconnect::Supplier;
use crate::settings::{REPLY_TIMEOUT, Settings};
use crate::turns::Turns;

/// Start-up makes several calls, and RabbitMQ is slow to create queues.
const CONNECT_TIMEOUT: Duration = REPLY_TIMEOUT.saturating_mul(6);

impl Queue {
    /// Connects to a table in Postgres 12 or later. It opens two connections of its own. For `tls`,
    /// give `tokio_postgres::NoTls`, or the connector of a TLS library.
    ///
    /// # Errors
    ///
    /// If Postgres cannot be reached or refuses the password, or if a
    /// [table](crate::postgres::schema) is missing, has other columns, or cannot be read and
    /// written by this user.
    #[cfg(feature = "postgres")]
    pub async fn postgres<T>(
        config: tokio_postgres::Config,
        tls: T,
        settings: Settings,
    ) -> Result<Self, ConnectError>
    where
        T: MakeTlsConnect<Socket, Stream: Send, TlsConnect: Send> + Clone + Send + Sync + 'static,
        <T::TlsConnect as TlsConnect<Socket>>::Future: Send,
    {
        Self::postgres_with(move || std::future::ready(Ok(config.clone())), tls, settings).await
    }

    /// Like [`postgres`](Self::postgres), but calls `config` for each new connection, so that a
    /// password can rotate. The call has five seconds, and one that fails is made again.
    ///
    /// # Errors
    ///
    /// As for [`postgres`](Self::postgres), and if `config` fails at start-up.
    #[cfg(feature = "postgres")]
    pub async fn postgres_with<F, T>(
        config: impl Fn() -> F + Send + Sync + 'static,
        tls: T,
        settings: Settings,
    ) -> Result<Self, ConnectError>
    where
        F: Future<Output = Result<tokio_postgres::Config, BoxError>> + Send + 'static,
        T: MakeTlsConnect<Socket, Stream: Send, TlsConnect: Send> + Clone + Send + Sync + 'static,
        <T::TlsConnect as TlsConnect<Socket>>::Future: Send,
    {
        let config = Supplier::new(config);
        let connect = crate::postgres::Postgres::connect(config, tls, settings.clone());
        Self::connect("Postgres", connect, settings).await
    }

    /// Connects to a stream on Redis 6.2 or later. It opens two connections of its own.
    ///
    /// # Errors
    ///
    /// If Redis cannot be reached, refuses the password or is a cluster, if the stream or its consumer group does
    /// not exist, or if a setting cannot work.
    #[cfg(feature = "redis")]
    pub async fn redis(client: redis::Client, settings: Settings) -> Result<Self, ConnectError> {
        Self::redis_with(move || std::future::ready(Ok(client.clone())), settings).await
    }

    /// Like [`redis`](Self::redis), but calls `client` for each new connection, so that a password
    /// can rotate, or Sentinel can name the primary. The call has five seconds, and one that fails
    /// is made again.
    ///
    /// # Errors
    ///
    /// As for [`redis`](Self::redis), and if `client` fails at start-up.
    #[cfg(feature = "redis")]
    pub async fn redis_with<F>(
        client: impl Fn() -> F + Send + Sync + 'static,
        settings: Settings,
    ) -> Result<Self, ConnectError>
    where
        F: Future<Output = Result<redis::Client, BoxError>> + Send + 'static,
    {
        let client = Supplier::new(client);
        let connect = crate::redis_streams::RedisStreams::connect(client, settings.clone());
        Self::connect("Redis", connect, settings).await
    }

    /// Connects to a stream on NATS JetStream, and creates its durable consumer if there is none. It
    /// also creates a small stream for notes on jobs that crash their workers.
    ///
    /// # Errors
    ///
    /// If NATS cannot be reached, if the stream does not exist or has other readers, if no other
    /// stream stores the dead subject, or if a setting of a stream or the consumer could lose a job.
    #[cfg(feature = "nats")]
    pub async fn nats(
        jetstream: async_nats::jetstream::Context,
        settings: Settings,
    ) -> Result<Self, ConnectError> {
        let connect = crate::jetstream::JetStream::connect(jetstream, settings.clone());
        Self::connect("NATS", connect, settings).await
    }

    /// Like [`nats`](Self::nats), but `jetstream` makes the client on a thread of this crate's, so
    /// that no stop waits for its tasks. It is called once, since the client reconnects by itself.
    ///
    /// # Errors
    ///
    /// As for [`nats`](Self::nats), and if `jetstream` fails.
    #[cfg(feature = "nats")]
    pub async fn nats_with<F>(
        jetstream: impl FnOnce() -> F + Send + 'static,
        settings: Settings,
    ) -> Result<Self, ConnectError>
    where
        F: Future<Output = Result<async_nats::jetstream::Context, BoxError>> + Send + 'static,
    {
        let own = settings.clone();
        let connect = async {
            let context = crate::apart::apart(async move { jetstream().await }).await?;
            crate::jetstream::JetStream::connect(context, own).await
        };
        Self::connect("NATS", connect, settings).await
    }

    /// Connects to a queue on RabbitMQ 3.10 or later, and declares the queues in which jobs wait
    /// to run again. It opens up to three connections of its own, so leave lapin's automatic recovery off.
    ///
    /// Prefer [`rabbitmq_with`](Self::rabbitmq_with). This builder's heartbeats outlive the queue on
    /// your runtime, where a stop waits for them as it does for any plain task.
    ///
    /// # Errors
    ///
    /// If RabbitMQ cannot be reached or refuses the password, if the queue or the dead queue does
    /// not exist, or if the connection's heartbeat is shorter than the lease.
    #[cfg(feature = "rabbitmq")]
    pub async fn rabbitmq(
        connection: lapin::DefaultConnectionBuilder,
        settings: Settings,
    ) -> Result<Self, ConnectError> {
        Self::rabbitmq_from(Supplier::fixed(connection), settings).await
    }

    /// Like [`rabbitmq`](Self::rabbitmq), but calls `connection` each time that it connects, so that
    /// a password can rotate. The call has five seconds, and one that fails is made again. It runs on
    /// a thread of this crate's, and so do the tasks of a builder that is made in it.
    ///
    /// # Errors
    ///
    /// As for [`rabbitmq`](Self::rabbitmq), and if `connection` fails at start-up.
    #[cfg(feature = "rabbitmq")]
    pub async fn rabbitmq_with<F>(
        connection: impl Fn() -> F + Send + Sync + 'static,
        settings: Settings,
    ) -> Result<Self, ConnectError>
    where
        F: Future<Output = Result<lapin::DefaultConnectionBuilder, BoxError>> + Send + 'static,
    {
        let connection = std::sync::Arc::new(connection);
        let supplier = Supplier::new(move || {
            let connection = connection.clone();
            crate::apart::apart(async move { connection().await })
        });
        Self::rabbitmq_from(supplier, settings).await
    }

    #[cfg(feature = "rabbitmq")]
    async fn rabbitmq_from(
        connection: Supplier<lapin::DefaultConnectionBuilder>,
        settings: Settings,
    ) -> Result<Self, ConnectError> {
        use crate::rabbitmq::{CHECK_EVERY, RabbitMq};
        let connect = RabbitMq::connect(connection, settings.clone());
        let queue = Self::connect("RabbitMQ", connect, settings).await?;
        Ok(Self { renew_every: queue.renew_every.min(CHECK_EVERY), ..queue })
    }

    async fn connect(
        broker: &str,
        connect: impl Future<Output = Result<impl Broker + 'static, BoxError>>,
        settings: Settings,
    ) -> Result<Self, ConnectError> {
        let connected = async {
            settings.check()?;
            within(CONNECT_TIMEOUT, connect).await
        };
        let broker =
            connected.await.map_err(|error| ConnectError::new(&settings, broker, &*error))?;
        Ok(Self {
            broker: Box::new(broker),
            renew_every: settings.lease / 3,
            turns: Mutex::new(Turns::new(1)),
            troubled_at: None.into(),
            settings,
        })
    }
}

/// A [`Queue`] could not be connected or set up. The message names the queue and the cause.
#[derive(Clone, PartialEq, Eq)]
pub struct ConnectError(String);

impl ConnectError {
    pub(crate) fn new(settings: &Settings, broker: &str, cause: &(dyn Error + 'static)) -> Self {
        let queue = one_line(&settings.queue);
        let cause = lasting_refusal(cause).unwrap_or(cause);
        Self(format!("cannot use '{queue}' on {broker}: {}", describe(cause)))
    }
}

impl fmt::Display for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// This is the same as `Display`, because `main` prints it when it returns the error.
impl fmt::Debug for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error for ConnectError {}
