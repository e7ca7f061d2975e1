//! The rules for retries, crashes and burial, which are the same on every broker.

mod connect;

use std::fmt;
use std::sync::{Mutex as SyncMutex, PoisonError};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;
use tower_drain::BoxError;
use tower_drain::worker::{Bury, History, LeaseLost, QueueGone, Source};

pub use self::connect::ConnectError;
use crate::broker::{Broker, Deliveries, Record, causes, describe, one_line};
use crate::message::Message;
use crate::settings::Settings;
use crate::turns::Turns;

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
/// A broken connection is made again by itself. If the broker refuses the worker's password or rights
/// for ten seconds, the worker ends uncleanly.
pub struct Queue {
    broker: Box<dyn Broker>,
    settings: Settings,
    renew_every: Duration,
    turns: Mutex<Turns>,
    /// When a fetch or a renewal last failed to reach the broker.
    troubled_at: SyncMutex<Option<Instant>>,
}

impl Queue {
    /// Moves this queue's buried jobs back into it, and returns how many. Each keeps its id, its
    /// headers and its saved payload, and has all its attempts again.
    ///
    /// Workers may run meanwhile, and a job that they bury anew stays buried. It is safe to
    /// interrupt this and to call it again.
    ///
    /// On Redis and RabbitMQ, versions before 0.3 did not note a buried job's queue, so this takes
    /// all of theirs. Do not call it while a dead queue that several queues share has such jobs.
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
