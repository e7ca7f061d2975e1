//! The rules for retries, crashes and burial, which are the same on every broker.

use std::error::Error;
use std::fmt;
use std::sync::{Mutex as SyncMutex, PoisonError};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;
#[cfg(feature = "postgres")]
use tokio_postgres::{Socket, tls::MakeTlsConnect, tls::TlsConnect};
use tower_drain::BoxError;
use tower_drain::worker::{Bury, History, LeaseLost, QueueGone, Source};

use crate::broker::{
    Broker, Deliveries, Record, causes, describe, lasting_refusal, one_line, within,
};
use crate::message::Message;
#[cfg(any(feature = "postgres", feature = "redis", feature = "rabbitmq"))]
use crate::reconnect::Supplier;
use crate::settings::{REPLY_TIMEOUT, Settings};
use crate::turns::Turns;

/// Start-up makes several calls, and RabbitMQ is slow to create queues.
const CONNECT_TIMEOUT: Duration = REPLY_TIMEOUT.saturating_mul(6);
/// Larger fetches are no faster, and they keep the broker from its other clients.
const MAX_BATCH: usize = 1024;
/// How long a job that could not be buried waits in its queue.
const BURIAL_PAUSE: Duration = Duration::from_secs(60);
/// RabbitMQ cannot keep a message waiting for much longer.
const LONGEST_POSTPONEMENT: Duration = Duration::from_secs(30 * 24 * 60 * 60);

/// A queue on a broker, as a [`Source`] for one [`Worker`](tower_drain::worker::Worker).
///
/// | when the job | it |
/// |---|---|
/// | is done | is acknowledged, and the broker confirms that |
/// | is stopped by a deploy | goes back with its saved payload, and uses no attempt |
/// | fails | uses an attempt, and goes on from its saved payload after a growing pause |
/// | is [postponed](tower_drain::worker::Postpone) | goes on after the pause, 30 days at most, and uses no attempt |
/// | is held by a worker that dies | uses an attempt, and runs again. After two deaths it runs alone |
/// | fails its last attempt, returns [`Bury`], or is alone when its worker dies | moves to the dead queue |
///
/// A broken connection is made again by itself.
pub struct Queue {
    broker: Box<dyn Broker>,
    settings: Settings,
    renew_every: Duration,
    turns: Mutex<Turns>,
    /// When a fetch or a renewal last failed to reach the broker.
    troubled_at: SyncMutex<Option<Instant>>,
}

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

    /// Connects to a queue on RabbitMQ 3.10 or later, and declares the queues in which jobs wait
    /// to run again. It opens two connections of its own, so leave lapin's automatic recovery off.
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
    /// a password can rotate. The call has five seconds, and one that fails is made again.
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
        Self::rabbitmq_from(Supplier::new(connection), settings).await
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
            troubled_at: SyncMutex::new(None),
            settings,
        })
    }

    /// Moves this queue's buried jobs back into it, and returns how many. Each keeps its id, its
    /// headers and its saved payload, and has all its attempts again.
    ///
    /// Workers may run meanwhile, and a job that they bury anew stays buried. It is safe to
    /// interrupt this and to call it again.
    ///
    /// # Errors
    ///
    /// If the broker cannot be reached or refuses. The jobs that were not moved are still buried.
    pub async fn retry_buried(&self) -> Result<u64, BoxError> {
        self.broker.retry_buried().await
    }

    fn note_trouble(&self, error: &BoxError) {
        if !error.is::<LeaseLost>() {
            *self.troubled_at.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
        }
    }

    /// To the broker, an outage looks like the death of every worker. One that has just lived through
    /// it knows better, and excuses each job its latest strike. A crash ends that knowledge.
    fn messages(&self, jobs: Deliveries) -> Vec<Message> {
        let troubled_at = *self.troubled_at.lock().unwrap_or_else(PoisonError::into_inner);
        let is_excused = troubled_at.is_some_and(|at| at.elapsed() < self.settings.lease * 2);
        jobs.into_iter().map(|job| Message::delivered(job, is_excused)).collect()
    }

    /// Returns a job that uses no attempt. Progress shows that it can run, and clears its strikes.
    async fn release(&self, job: &Message, pause: Duration) -> Result<(), BoxError> {
        let delivery = job.delivery()?;
        let mut record = job.record();
        if delivery.payload().is_ok_and(|delivered| delivered != job.payload()) {
            record.strikes = 0;
        }
        delivery.release(job.payload().clone(), record, pause).await
    }

    async fn bury(&self, job: &Message, error: &BoxError) -> Result<(), BoxError> {
        let delivery = job.delivery()?;
        let has_run = defect(job).is_none();
        let attempts = if has_run { job.attempt() } else { delivery.record().attempts };
        let error = describe(&**error);
        let (queue, id) = (&self.settings.queue, one_line(job.id()));
        let bury = || delivery.bury(job.payload().clone(), attempts, error.clone());
        let mut buried = bury().await;
        if buried.as_ref().is_err_and(|trouble| !trouble.is::<LeaseLost>()) {
            // The dead queue is to blame only if the broker takes other calls. Otherwise the worker
            // tries all of this again.
            let renewed = delivery.renew(job.payload().clone()).await;
            buried = bury().await;
            if buried.is_err() {
                renewed?;
            }
        }
        match buried {
            Ok(()) => {
                tracing::error!(queue, id, attempts, error, "a job was buried");
                Ok(())
            }
            Err(trouble) if trouble.is::<LeaseLost>() || trouble.is::<QueueGone>() => Err(trouble),
            // A job that is kept until the dead queue works would fill the worker's prefetch, and
            // one that is dropped would count against the broker's own limit on deliveries.
            Err(trouble) => {
                let trouble = describe(&*trouble);
                tracing::error!(queue, id, error = trouble, "cannot bury a job; it stays queued");
                self.release(job, BURIAL_PAUSE).await?;
                Err(LeaseLost::new().into())
            }
        }
    }
}

/// Why a job must not run.
fn defect(job: &Message) -> Option<String> {
    if job.record().strikes >= Record::GUILTY {
        return Some("it was running alone when its worker died or lost touch".to_owned());
    }
    job.delivery().ok()?.payload().err()
}

impl Source for Queue {
    type Job = Message;
    type Error = BoxError;

    async fn fetch(&self, room: usize) -> Result<Vec<Message>, BoxError> {
        let (room, timeout) = (room.clamp(1, MAX_BATCH), self.settings.fetch_timeout());
        let jobs = self.turns.lock().await.fetch(&*self.broker, room, timeout).await;
        Ok(self.messages(jobs.inspect_err(|error| self.note_trouble(error))?))
    }

    async fn ack(&self, job: &Message) -> Result<(), BoxError> {
        job.delivery()?.ack().await
    }

    async fn fail(&self, job: &Message, error: &BoxError) -> Result<(), BoxError> {
        if self.buries(job, error) {
            // The box keeps this rare, large future out of every job's own.
            return Box::pin(self.bury(job, error)).await;
        }
        let record = Record { attempts: job.attempt(), strikes: 0 };
        let pause = self.settings.pause_after(job.attempt());
        job.delivery()?.release(job.payload().clone(), record, pause).await
    }

    async fn hand_back(&self, job: &Message) -> Result<(), BoxError> {
        self.release(job, Duration::ZERO).await
    }

    async fn postpone(&self, job: &Message, pause: Duration) -> Result<(), BoxError> {
        self.release(job, pause.min(LONGEST_POSTPONEMENT)).await
    }

    fn buries(&self, job: &Message, error: &BoxError) -> bool {
        job.attempt() >= self.settings.attempts || causes(&**error).any(|cause| cause.is::<Bury>())
    }

    fn history(&self, job: &Message) -> History {
        if let Some(defect) = defect(job) {
            return History::Hopeless(defect);
        }
        let Record { attempts, strikes } = job.record();
        let is_last = job.attempt() >= self.settings.attempts;
        if strikes >= Record::SUSPECT || (strikes > 0 && is_last) {
            History::Suspect
        } else if attempts > 0 {
            History::Failed
        } else {
            History::Clean
        }
    }

    async fn isolate(&self, job: &Message) -> Result<(), BoxError> {
        job.delivery()?.isolate().await
    }

    fn name(&self, job: &Message) -> String {
        [&self.settings.queue, " ", &job.id()].concat()
    }

    fn lease(&self) -> Option<Duration> {
        Some(self.settings.lease)
    }

    fn renew_every(&self, _: Duration) -> Duration {
        self.renew_every
    }

    async fn renew(&self, job: &Message) -> Result<(), BoxError> {
        let renewed = job.delivery()?.renew(job.payload().clone()).await;
        renewed.inspect_err(|error| self.note_trouble(error))
    }

    fn set_concurrency(&mut self, jobs: usize) {
        *self.turns.get_mut() = Turns::new(jobs);
        self.broker.set_concurrency(jobs);
    }

    async fn stop_fetching(&self) -> Result<Vec<Message>, BoxError> {
        Ok(self.messages(self.broker.stop_fetching().await?))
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
