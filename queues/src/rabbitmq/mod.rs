//! A consumer on a RabbitMQ queue. A job is a worker's for as long as its channel is open, so a
//! renewal mostly checks that it still is.

mod buried;
mod held;
mod intake;
mod keeper;
mod message;
mod pace;
mod properties;
mod session;
mod setup;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use lapin::protocol::constants::REPLY_SUCCESS;
use lapin::{Connection, DefaultConnectionBuilder};
use tokio::sync::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tower_drain::BoxError;

use self::intake::Intake;
use self::message::Received;
use self::session::{Session, Worker};
use crate::broker::{Broker, Deliveries, Reply, describe, within};
use crate::reconnect::Supplier;
use crate::settings::{FETCH_WAIT, REPLY_TIMEOUT, Settings};

/// The broker hands a job on as soon as its connection breaks. The old run of it goes on until
/// this check, so it is frequent however long the lease is.
pub(crate) const CHECK_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct RabbitMq {
    builder: Supplier<DefaultConnectionBuilder>,
    settings: Settings,
    worker: Arc<Worker>,
    prefetch: u16,
    /// This is `None` while there is no connection.
    intake: Arc<Mutex<Option<Intake>>>,
    _tending: JoinSet<()>,
}

impl RabbitMq {
    pub(crate) async fn connect(
        builder: Supplier<DefaultConnectionBuilder>,
        settings: Settings,
    ) -> Result<Self, BoxError> {
        start_lapins_last_thread();
        let worker = Worker::new();
        let session = Session::open(&builder, &settings, &worker).await?;
        setup::check(&session.connection, &settings).await?;
        let intake = Arc::new(Mutex::new(Some(Intake::new(session))));
        let mut _tending = JoinSet::new();
        _tending.spawn(tend(intake.clone()));
        Ok(Self { builder, settings, worker, prefetch: 1, intake, _tending })
    }

    /// Connects again if it has to.
    async fn intake(&self) -> Result<MappedMutexGuard<'_, Intake>, BoxError> {
        let mut slot = self.intake.lock().await;
        if let Some(broken) = slot.take_if(|intake| !intake.session.is_open()) {
            broken.session.abandon();
            return Err("the channel to RabbitMQ has closed".into());
        }
        let mut intake = match slot.take() {
            Some(intake) => intake,
            None => {
                // The box keeps this rare, large future out of every fetch's own.
                let session = Box::pin(Session::open(&self.builder, &self.settings, &self.worker));
                Intake::new(within(REPLY_TIMEOUT, session).await.map_err(setup::gone_if_refused)?)
            }
        };
        intake.begin();
        Ok(MutexGuard::map(slot, |slot| slot.insert(intake)))
    }
}

impl Broker for RabbitMq {
    fn take_new(&self, room: usize, wait: Duration) -> Reply<'_, Deliveries> {
        Box::pin(async move {
            Ok(runnable(self.intake().await?.take_new(room, wait, self.prefetch).await?))
        })
    }

    fn take_returned(&self, room: usize) -> Reply<'_, Deliveries> {
        Box::pin(async move { Ok(runnable(self.intake().await?.take_returned(room).await?)) })
    }

    fn retry_buried(&self) -> Reply<'_, u64> {
        // A session of its own leaves the worker's alone, whatever fails.
        Box::pin(async {
            let session = Session::open(&self.builder, &self.settings, &self.worker);
            buried::retry(within(REPLY_TIMEOUT * 2, session).await?).await
        })
    }

    fn set_concurrency(&mut self, jobs: usize) {
        self.prefetch = u16::try_from(jobs).unwrap_or(u16::MAX).max(1);
    }

    fn stop_fetching(&self) -> Reply<'_, Deliveries> {
        Box::pin(async {
            let mut slot = self.intake.lock().await;
            slot.take_if(|intake| !intake.session.is_open());
            let Some(intake) = &mut *slot else { return Ok(Vec::new()) };
            intake.chores.abort_all();
            // If this fails, the broker takes the jobs back when the channel ends.
            Ok(runnable(intake.stop().await.unwrap_or_default()))
        })
    }

    fn close(&self) -> Reply<'_> {
        Box::pin(async {
            let verdict =
                || self.worker.loss.get().map_or(Ok(()), |loss| Err(loss.as_str().into()));
            let Some(mut intake) = self.intake.lock().await.take() else { return verdict() };
            within(REPLY_TIMEOUT, intake.flush()).await.map_err(|error| {
                format!("the last acknowledgements may not have been stored: {error}")
            })?;
            // This only spares the broker's log a warning.
            let goodbye = async |of: &Connection| of.close(REPLY_SUCCESS, "stopped".into()).await;
            let Session { connection, publisher, .. } = &*intake.session;
            let _ = timeout(FETCH_WAIT, join(goodbye(connection), goodbye(publisher))).await;
            verdict()
        })
    }
}

/// The jobs that are left out go back as they are dropped.
fn runnable(jobs: Vec<Received>) -> Deliveries {
    jobs.into_iter().filter(|job| !job.needs_copy()).map(|job| Arc::new(job) as _).collect()
}

async fn tend(intake: Arc<Mutex<Option<Intake>>>) {
    loop {
        sleep(FETCH_WAIT).await;
        if let Some(intake) = &mut *intake.lock().await
            && let Err(error) = intake.tend().await
        {
            let (queue, error) = (&intake.session.settings.queue, describe(&*error));
            tracing::warn!(queue, error, "lost the consumer; it will be made again");
        }
    }
}

/// lapin drops its socket outside any runtime, for which a library of its own starts a thread that
/// never ends. A stop would take that for new work, unless it has been there since start-up.
fn start_lapins_last_thread() {
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| {
        let outside = std::thread::Builder::new().spawn(|| drop(async_compat::Compat::new(())));
        drop(outside.map(std::thread::JoinHandle::join));
    });
}
