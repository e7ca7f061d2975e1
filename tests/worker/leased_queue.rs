//! A queue in memory that also uses the optional methods of a source.

use std::time::Duration;

use tower::service_fn;
use tower_drain::worker::{Bury, History, Job, LeaseLost, Progress, QueueGone, Source, Worker};
use tower_drain::{BoxError, Report};

use crate::queue::{Queue, SECOND, Task, shutdown, stop_after, work};

#[derive(Clone, Copy, Default)]
pub enum Answer {
    #[default]
    Yes,
    Lost,
    Error,
    Silence,
    Gone,
}

impl Answer {
    async fn give(self) -> Result<(), BoxError> {
        match self {
            Self::Yes => Ok(()),
            Self::Lost => Err(LeaseLost::new().into()),
            Self::Error => Err("the queue is down".into()),
            Self::Gone => Err(QueueGone::new("no such stream").into()),
            Self::Silence => std::future::pending().await,
        }
    }
}

#[derive(Clone)]
pub struct LeasedQueue {
    pub queue: Queue,
    pub lease: Option<Duration>,
    pub prefetched: Vec<Task>,
    /// A fetch gives this answer once it has taken its time.
    pub fetch: Answer,
    pub renew: Answer,
    pub ack: Answer,
    pub close: Answer,
    pub isolate: Answer,
    /// The history of the job with this id.
    pub history: fn(u32) -> History,
}

impl LeasedQueue {
    /// The lease is 3 s, so it is renewed every second.
    pub fn of(seconds: impl IntoIterator<Item = u32>) -> Self {
        let [fetch, renew, ack, close, isolate] = [Answer::Yes; 5];
        let history = |_| History::Clean;
        let (queue, lease) = (Queue::of(seconds), Some(SECOND * 3));
        Self { queue, lease, prefetched: Vec::new(), fetch, renew, ack, close, isolate, history }
    }

    /// Runs a worker, and stops it after `seconds`.
    pub async fn run(&self, concurrency: usize, listens: bool, seconds: f64) -> Report {
        self.run_with(concurrency, move |job| work(job, listens), seconds).await
    }

    pub async fn run_with<F>(
        &self,
        concurrency: usize,
        handler: impl FnMut(Job<Task>) -> F + Send + 'static,
        seconds: f64,
    ) -> Report
    where
        F: Future<Output = Result<Progress, BoxError>> + Send + 'static,
    {
        let (shutdown, log, handler) = (shutdown(), self.queue.clone(), service_fn(handler));
        let worker = Worker::new(&shutdown.drain(), self.clone(), handler).concurrency(concurrency);
        shutdown.worker("jobs", worker).close("pool", async move { log.note("settled: hook") });
        stop_after(&shutdown, seconds).await
    }
}

impl Source for LeasedQueue {
    type Job = Task;
    type Error = BoxError;

    async fn fetch(&self, room: usize) -> Result<Vec<Task>, BoxError> {
        let jobs = self.queue.fetch(room).await?;
        self.fetch.give().await.map(|()| jobs)
    }

    async fn ack(&self, job: &Task) -> Result<(), BoxError> {
        self.ack.give().await?;
        self.queue.ack(job).await
    }

    async fn fail(&self, job: &Task, error: &BoxError) -> Result<(), BoxError> {
        self.queue.fail(job, error).await
    }

    async fn hand_back(&self, job: &Task) -> Result<(), BoxError> {
        self.queue.hand_back(job).await
    }

    async fn postpone(&self, job: &Task, pause: Duration) -> Result<(), BoxError> {
        self.queue.note(&format!("settled: postpone {job:?} by {pause:?}"));
        Ok(())
    }

    fn buries(&self, _: &Task, error: &BoxError) -> bool {
        error.is::<Bury>()
    }

    fn history(&self, job: &Task) -> History {
        (self.history)(job.0)
    }

    async fn isolate(&self, job: &Task) -> Result<(), BoxError> {
        self.queue.note(&format!("settled: isolate {}", job.0));
        self.isolate.give().await
    }

    fn name(&self, job: &Task) -> String {
        self.queue.name(job)
    }

    fn lease(&self) -> Option<Duration> {
        self.lease
    }

    async fn renew(&self, job: &Task) -> Result<(), BoxError> {
        self.queue.renew(job).await?;
        self.renew.give().await
    }

    fn set_concurrency(&mut self, jobs: usize) {
        self.queue.note(&format!("event: concurrency {jobs}"));
    }

    async fn stop_fetching(&self) -> Result<Vec<Task>, BoxError> {
        self.queue.note("event: stop");
        Ok(self.prefetched.clone())
    }

    async fn close(&self) -> Result<(), BoxError> {
        self.queue.note("event: close");
        self.close.give().await
    }
}
