use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tower::service_fn;
use tower_drain::worker::{Job, Progress, Source, Worker};
use tower_drain::{BoxError, Budget, Report, Shutdown};

pub const SECOND: Duration = Duration::from_secs(1);

/// An id, and the seconds of work that are left.
pub type Task = (u32, u32);

#[derive(Default)]
pub struct State {
    pub ready: VecDeque<Task>,
    /// Such as "ack (1, 0) at 3".
    pub calls: Vec<String>,
    /// A fetch takes its jobs at once, and returns them this much later.
    pub fetch_takes: Duration,
    pub settle_takes: Duration,
    pub failing_fetches: u32,
    pub failing_settles: u32,
    /// How many more jobs than there is room for a fetch returns.
    pub surplus: usize,
    pub cancel_safe: bool,
    pub name_ending: String,
    /// The lease is a hundred times this, so that only the renewals show.
    pub renew_every: Option<Duration>,
}

#[derive(Clone)]
pub struct Queue(Arc<Mutex<State>>, Instant);

impl Queue {
    pub fn of(seconds: impl IntoIterator<Item = u32>) -> Self {
        Self(
            Arc::new(Mutex::new(State { ready: (0..).zip(seconds).collect(), ..State::default() })),
            Instant::now(),
        )
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn note(&self, call: &str) {
        self.state()
            .calls
            .push(format!("{call} at {}", (self.1.elapsed().as_secs_f64() * 10.0).round() / 10.0));
    }

    pub fn calls(&self, prefix: &str) -> Vec<String> {
        self.state().calls.iter().filter(|call| call.starts_with(prefix)).cloned().collect()
    }

    fn fails(count: &mut u32) -> Result<(), BoxError> {
        let Some(left) = count.checked_sub(1) else { return Ok(()) };
        *count = left;
        Err("the queue is down".into())
    }

    async fn settle(&self, call: String) -> Result<(), BoxError> {
        let takes = self.state().settle_takes;
        sleep(takes).await;
        Self::fails(&mut self.state().failing_settles)?;
        self.note(&format!("settled: {call}"));
        Ok(())
    }
}

impl Source for Queue {
    type Job = Task;
    type Error = BoxError;

    async fn fetch(&self, room: usize) -> Result<Vec<Task>, BoxError> {
        self.note(&format!("fetch {room}"));
        let (jobs, takes) = {
            let mut state = self.state();
            Self::fails(&mut state.failing_fetches)?;
            let count = state.ready.len().min(room + state.surplus);
            (state.ready.drain(..count).collect(), state.fetch_takes)
        };
        sleep(takes).await;
        Ok(jobs)
    }

    async fn ack(&self, job: &Task) -> Result<(), BoxError> {
        self.settle(format!("ack {}", job.0)).await
    }

    async fn fail(&self, job: &Task, error: &BoxError) -> Result<(), BoxError> {
        self.settle(format!("fail {} ({error})", job.0)).await
    }

    async fn hand_back(&self, job: &Task) -> Result<(), BoxError> {
        self.settle(format!("back {job:?}")).await
    }

    fn name(&self, job: &Task) -> String {
        format!("number {}{}", job.0, self.state().name_ending)
    }

    fn lease(&self) -> Option<Duration> {
        self.state().renew_every.map(|period| period * 100)
    }

    fn renew_every(&self, lease: Duration) -> Duration {
        lease / 100
    }

    async fn renew(&self, job: &Task) -> Result<(), BoxError> {
        self.note(&format!("renew {}", job.0));
        Self::fails(&mut self.state().failing_settles)
    }

    fn is_fetch_cancel_safe(&self) -> bool {
        self.state().cancel_safe
    }
}

/// Works a second at a time, and heeds the notice if it `listens`.
pub async fn work(mut job: Job<Task>, listens: bool) -> Result<Progress, BoxError> {
    while job.1 > 0 {
        if listens && job.is_cancelling() {
            return Ok(job.checkpoint());
        }
        sleep(SECOND).await;
        job.1 -= 1;
        job.save();
    }
    Ok(Progress::done())
}

pub fn shutdown() -> Shutdown {
    Shutdown::new(Budget::new()).unwrap()
}

pub async fn stop_after(shutdown: &Shutdown, seconds: f64) -> Report {
    assert!(
        timeout(Duration::from_secs_f64(seconds), shutdown.run()).await.is_err(),
        "it stopped by itself"
    );
    shutdown.stop("test");
    timeout(SECOND * 3600, shutdown.run()).await.expect("the stop never ended")
}

/// Runs a worker on `queue`, and stops it after `seconds`. A hook notes when the pool would close.
pub async fn run(queue: &Queue, concurrency: usize, listens: bool, seconds: f64) -> Report {
    let (shutdown, pool) = (shutdown(), queue.clone());
    let worker =
        Worker::new(&shutdown.drain(), queue.clone(), service_fn(move |job| work(job, listens)));
    shutdown
        .worker("jobs", worker.concurrency(concurrency))
        .close("pool", async move { pool.note("settled: pool closed") });
    stop_after(&shutdown, seconds).await
}

pub fn settled(queue: &Queue) -> Vec<String> {
    queue.calls("settled: ").iter().map(|call| call.replace("settled: ", "")).collect()
}
