use std::fmt;
use std::time::Duration;

use futures_util::future::join_all;
use tower_drain::BoxError;
use tower_drain::worker::Source;

use crate::broker::{Broker, Delivery, one_line, within};
use crate::error::ConnectError;
use crate::message::Message;
use crate::settings::{REPLY_TIMEOUT, Settings};

/// Start-up makes several calls, and RabbitMQ is slow to create queues.
const CONNECT_TIMEOUT: Duration = REPLY_TIMEOUT.saturating_mul(6);
/// Larger fetches are no faster, and they keep the broker from its other clients.
const MAX_BATCH: usize = 1024;

/// A queue on a broker, as a [`Source`] for one [`Worker`](tower_drain::worker::Worker).
///
/// | when the job | it |
/// |---|---|
/// | is done | is acknowledged, and the broker confirms that |
/// | is stopped by a deploy | goes back with its saved payload, and uses no attempt |
/// | fails | uses an attempt, and runs again after a growing pause |
/// | is held by a worker that dies | uses an attempt, and runs again on another worker |
/// | has no attempt left | moves to the dead queue |
///
/// A broken connection is made again by itself.
pub struct Queue {
    broker: Box<dyn Broker>,
    settings: Settings,
    renew_every: Duration,
}

impl Queue {
    /// Connects to a stream on Redis 6.2 or later. It opens two connections of its own.
    ///
    /// # Errors
    ///
    /// If Redis cannot be reached or refuses the password, if the stream or its consumer group does
    /// not exist, or if a setting cannot work.
    #[cfg(feature = "redis")]
    pub async fn redis(client: redis::Client, settings: Settings) -> Result<Self, ConnectError> {
        let connect = crate::redis_streams::RedisStreams::connect(client, settings.clone());
        Self::connect("Redis", connect, settings).await
    }

    /// Connects to a stream on NATS JetStream, and creates its durable consumer if there is none.
    ///
    /// # Errors
    ///
    /// If NATS cannot be reached, if the stream does not exist or has other readers, if no other
    /// stream stores the dead subject, or if a setting of the consumer could lose a job.
    #[cfg(feature = "nats")]
    pub async fn nats(
        jetstream: async_nats::jetstream::Context,
        settings: Settings,
    ) -> Result<Self, ConnectError> {
        let connect = crate::jetstream::JetStream::connect(jetstream, settings.clone());
        Self::connect("NATS", connect, settings).await
    }

    /// Connects to a queue on RabbitMQ 3.10 or later, and declares the queues in which failed jobs
    /// wait. It opens a connection of its own, so leave lapin's automatic recovery off.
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
        let broker = connected.await.map_err(|error| {
            let queue = &settings.queue;
            ConnectError(one_line(format_args!("cannot use '{queue}' on {broker}: {error}")))
        })?;
        Ok(Self { broker: Box::new(broker), renew_every: settings.lease / 3, settings })
    }

    /// Why a job that has just been delivered must not run.
    fn defect(&self, job: &dyn Delivery) -> Option<String> {
        let is_spent = job.attempt() > self.settings.attempts;
        let spent = || "its last worker died or lost touch with the broker".to_owned();
        job.payload().err().or_else(|| is_spent.then(spent))
    }

    async fn bury(&self, job: &dyn Delivery, attempts: u32, error: String) -> Result<(), BoxError> {
        let (error, id) = (one_line(error), one_line(job.id()));
        job.bury(attempts, &error).await?;
        tracing::error!(queue = self.settings.queue, id, attempts, error, "a job was buried");
        Ok(())
    }
}

impl Source for Queue {
    type Job = Message;
    type Error = BoxError;

    async fn fetch(&self, room: usize) -> Result<Vec<Message>, BoxError> {
        let (mut jobs, mut burials) = (Vec::new(), Vec::new());
        for job in self.broker.fetch(room.clamp(1, MAX_BATCH)).await? {
            match self.defect(&*job) {
                None => jobs.push(Message::new(job)),
                Some(defect) => burials.push(async move {
                    let burial = self.bury(&*job, job.attempt() - 1, defect);
                    within(self.renew_every, burial).await
                }),
            }
        }
        // A job that cannot be buried is delivered again. It must not cost the others an attempt.
        if let Some(error) = join_all(burials).await.into_iter().find_map(Result::err) {
            let error = one_line(format_args!("cannot bury a job: {error}"));
            if jobs.is_empty() {
                return Err(error.into());
            }
            tracing::warn!(queue = self.settings.queue, "{error}");
        }
        Ok(jobs)
    }

    async fn ack(&self, job: &Message) -> Result<(), BoxError> {
        job.delivery.ack().await
    }

    async fn fail(&self, job: &Message, error: &BoxError) -> Result<(), BoxError> {
        match job.attempt() {
            attempt if attempt < self.settings.attempts => {
                job.delivery.retry(self.settings.pause_after(attempt)).await
            }
            attempt => self.bury(&*job.delivery, attempt, error.to_string()).await,
        }
    }

    async fn hand_back(&self, job: &Message) -> Result<(), BoxError> {
        job.delivery.hand_back(job.payload().clone()).await
    }

    fn name(&self, job: &Message) -> String {
        [&self.settings.queue, " ", &job.delivery.id()].concat()
    }

    fn lease(&self) -> Option<Duration> {
        Some(self.settings.lease)
    }

    fn renew_every(&self, _: Duration) -> Duration {
        self.renew_every
    }

    async fn renew(&self, job: &Message) -> Result<(), BoxError> {
        job.delivery.renew().await
    }

    fn set_concurrency(&mut self, jobs: usize) {
        self.broker.set_concurrency(jobs);
    }

    async fn stop_fetching(&self) -> Result<Vec<Message>, BoxError> {
        Ok(self.broker.stop_fetching().await?.into_iter().map(Message::new).collect())
    }

    async fn close(&self) -> Result<(), BoxError> {
        self.broker.close().await
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").field("settings", &self.settings).finish_non_exhaustive()
    }
}
