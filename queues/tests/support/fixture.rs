//! A fresh queue and dead queue on a broker, which are filled and read as another program would.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use async_nats::jetstream::{self, stream};
use futures_util::future::try_join_all;
use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use redis::cmd;
use tokio_postgres::NoTls;
use tower_drain::BoxError;
use tower_drain_queues::{Queue, Settings, postgres};

use super::server::{Kind, PASSWORD, Server};

pub enum Client {
    Redis(redis::aio::MultiplexedConnection),
    Nats(jetstream::Context),
    RabbitMq(lapin::Channel),
    Postgres(tokio_postgres::Client),
}

impl Client {
    pub async fn connect(kind: Kind, url: &str) -> Result<Self, BoxError> {
        Ok(match kind {
            Kind::Redis => {
                let config = redis::AsyncConnectionConfig::new().set_response_timeout(None);
                let client = redis::Client::open(url)?;
                Self::Redis(client.get_multiplexed_async_connection_with_config(&config).await?)
            }
            Kind::Nats => Self::Nats(jetstream::new(async_nats::connect(url).await?)),
            Kind::RabbitMq => {
                let connection = lapin::Connection::connect(url, Default::default()).await?;
                let channel = connection.create_channel().await?;
                channel.confirm_select(Default::default()).await?;
                Self::RabbitMq(channel)
            }
            Kind::Postgres => {
                let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
                tokio::spawn(connection);
                Self::Postgres(client)
            }
        })
    }
}

pub async fn connect(kind: Kind, url: &str, settings: Settings) -> Result<Queue, BoxError> {
    let connected = match kind {
        Kind::Redis => Queue::redis(redis::Client::open(url)?, settings).await,
        Kind::Nats => Queue::nats(jetstream::new(async_nats::connect(url).await?), settings).await,
        Kind::RabbitMq => {
            let builder = lapin::DefaultConnectionBuilder::new()?.with_uri_str(url.to_owned());
            Queue::rabbitmq(builder, settings).await
        }
        Kind::Postgres => Queue::postgres(url.parse()?, NoTls, settings).await,
    };
    Ok(connected?)
}

/// The value of the header `traceparent` that every job is sent with.
pub const TRACE: &str = "00-trace-01";

#[derive(Debug, PartialEq, Eq)]
pub struct Buried {
    pub payload: Vec<u8>,
    pub id: String,
    pub attempts: String,
    pub error: String,
}

pub struct Fixture {
    pub queue: String,
    pub dead: String,
    pub client: Client,
    pub server: Arc<Server>,
}

impl Fixture {
    pub async fn new(kind: Kind) -> Self {
        Self::on(Server::shared(kind)).await
    }

    pub async fn on(server: Arc<Server>) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let (kind, number) = (server.kind, COUNT.fetch_add(1, Relaxed));
        let client = Client::connect(kind, &kind.url(server.port, PASSWORD)).await.unwrap();
        let (queue, dead) = (format!("jobs{number}"), format!("dead{number}"));
        for name in [&queue, &dead] {
            match &client {
                Client::Redis(redis) => {
                    let mut create = cmd("XGROUP");
                    create.arg(&["CREATE", name, "workers", "0", "MKSTREAM"]);
                    create.exec_async(&mut redis.clone()).await.unwrap();
                }
                Client::Nats(nats) => {
                    let (name, retention) = (name.clone(), stream::RetentionPolicy::WorkQueue);
                    let config = stream::Config { name, retention, ..Default::default() };
                    nats.create_stream(config).await.unwrap();
                }
                Client::RabbitMq(channel) => {
                    let kind = if *name == queue { "quorum" } else { "classic" };
                    let mut arguments = FieldTable::default();
                    arguments.insert("x-queue-type".into(), AMQPValue::LongString(kind.into()));
                    let durable = QueueDeclareOptions { durable: true, ..Default::default() };
                    channel.queue_declare(name.as_str().into(), durable, arguments).await.unwrap();
                }
                Client::Postgres(client) => {
                    postgres::create_tables(client, &Settings::new(&queue, &dead)).await.unwrap();
                }
            }
        }
        Self { queue, dead, client, server }
    }

    pub fn url(&self) -> String {
        self.server.kind.url(self.server.port, PASSWORD)
    }

    pub fn settings(&self) -> Settings {
        Settings::new(&self.queue, &self.dead)
    }

    pub async fn connect(&self, settings: Settings) -> Result<Queue, BoxError> {
        connect(self.server.kind, &self.url(), settings).await
    }

    pub async fn push(&self, jobs: impl IntoIterator<Item = impl Into<Vec<u8>>>) {
        let jobs: Vec<Vec<u8>> = jobs.into_iter().map(Into::into).collect();
        for some in jobs.chunks(500) {
            try_join_all(some.iter().map(|job| self.push_one(job))).await.unwrap();
        }
    }

    async fn push_one(&self, job: &[u8]) -> Result<(), BoxError> {
        match &self.client {
            Client::Redis(redis) => {
                let mut add = cmd("XADD");
                add.arg(&[&self.queue, "*", "traceparent", TRACE, "job"]);
                add.arg(job).exec_async(&mut redis.clone()).await?;
            }
            Client::Nats(nats) => {
                let mut headers = async_nats::HeaderMap::new();
                headers.insert("traceparent", TRACE);
                nats.publish_with_headers(self.queue.clone(), headers, job.to_vec().into())
                    .await?
                    .await?;
            }
            Client::RabbitMq(channel) => {
                let (to, stored) = (self.queue.as_str().into(), lapin::BasicProperties::default());
                let mut headers = FieldTable::default();
                headers.insert("traceparent".into(), AMQPValue::LongString(TRACE.into()));
                let stored = stored.with_delivery_mode(2).with_headers(headers);
                channel
                    .basic_publish("".into(), to, Default::default(), job, stored)
                    .await?
                    .await?;
            }
            Client::Postgres(client) => {
                let headers = format!(r#"'{{"traceparent": "{TRACE}"}}'"#);
                let table = &self.queue;
                let insert =
                    format!("INSERT INTO {table} (payload, headers) VALUES ($1, {headers})");
                client.execute(&insert, &[&job]).await?;
            }
        }
        Ok(())
    }

    /// Deletes a queue, as an operator might.
    pub async fn delete(&self, queue: &str) {
        match &self.client {
            Client::Redis(redis) => {
                cmd("DEL").arg(queue).exec_async(&mut redis.clone()).await.unwrap();
            }
            Client::Nats(nats) => _ = nats.delete_stream(queue).await.unwrap(),
            Client::RabbitMq(channel) => {
                channel.queue_delete(queue.into(), Default::default()).await.unwrap();
            }
            Client::Postgres(client) => {
                client.batch_execute(&format!("DROP TABLE {queue}")).await.unwrap();
            }
        }
    }

    /// The jobs in `queue` that are not done. RabbitMQ leaves out those that a worker holds, and
    /// those that wait for a retry.
    pub async fn count(&self, queue: &str) -> u64 {
        match &self.client {
            Client::Redis(redis) => {
                let unfinished = "local group = redis.call('XINFO', 'GROUPS', KEYS[1])[1]
                    return group[6] + #redis.call('XRANGE', KEYS[1], '(' .. group[8], '+')";
                let script = redis::Script::new(unfinished);
                script.key(queue).invoke_async(&mut redis.clone()).await.unwrap()
            }
            Client::Nats(nats) => {
                nats.get_stream(queue).await.unwrap().cached_info().state.messages
            }
            Client::RabbitMq(_) => {
                let back = self.ready_on_rabbitmq(&format!("{queue}.tower-drain-v1.back")).await;
                self.ready_on_rabbitmq(queue).await.unwrap() + back.unwrap_or(0)
            }
            Client::Postgres(client) => {
                let count = format!("SELECT count(*) FROM {queue}");
                client.query_one(&count, &[]).await.unwrap().get::<_, i64>(0) as u64
            }
        }
    }

    /// Returns `None` if there is no such queue. That closes a channel, so this has its own.
    pub async fn ready_on_rabbitmq(&self, queue: &str) -> Option<u64> {
        let connection = lapin::Connection::connect(&self.url(), Default::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        let found = channel.queue_declare(queue.into(), passive, FieldTable::default()).await;
        Some(found.ok()?.message_count().into())
    }

    /// Waits for a job in the dead queue.
    pub async fn buried(&self) -> Buried {
        super::until(async || self.count(&self.dead).await > 0).await;
        let names = ["tower-drain-v1-id", "tower-drain-v1-attempts", "tower-drain-v1-error"];
        let (payload, [id, attempts, error]) = match &self.client {
            Client::Redis(redis) => {
                let mut read = cmd("XRANGE");
                read.arg(&[&self.dead, "-", "+"]);
                let entries: Vec<(String, HashMap<String, Vec<u8>>)> =
                    read.query_async(&mut redis.clone()).await.unwrap();
                let field = |name| entries[0].1.get(name).cloned().unwrap_or_default();
                (field("job"), names.map(|name| String::from_utf8(field(name)).unwrap()))
            }
            Client::Nats(nats) => {
                let stream = nats.get_stream(&self.dead).await.unwrap();
                let message = stream.get_raw_message(1).await.unwrap();
                let text = |name| message.headers.get(name).map_or("", |value| value.as_str());
                (message.payload.to_vec(), names.map(|name| text(name).to_owned()))
            }
            Client::RabbitMq(channel) => {
                let got = channel.basic_get(self.dead.as_str().into(), Default::default()).await;
                let message = got.unwrap().unwrap().delivery;
                let headers = message.properties.headers().as_ref().unwrap().inner();
                let text = |name| match &headers[name] {
                    AMQPValue::LongLongInt(number) => number.to_string(),
                    text => text.as_long_string().unwrap().to_string(),
                };
                (message.data, names.map(text))
            }
            Client::Postgres(client) => {
                let read =
                    format!("SELECT payload, id::text, attempts::text, error FROM {}", self.dead);
                let row = &client.query(&read, &[]).await.unwrap()[0];
                (row.get(0), [1, 2, 3].map(|column| row.get(column)))
            }
        };
        Buried { payload, id, attempts, error }
    }
}
