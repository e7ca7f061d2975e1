//! Handlers that keep failing, that are slow to be ready, or that have Tower layers on them.

use std::future::{Ready, ready};

use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tower::{ServiceBuilder, service_fn};
use tower_drain::BoxError;
use tower_drain::worker::{Job, Progress, Worker};

use crate::queue::{Queue, SECOND, Task, settled, shutdown, stop_after, work};

#[tokio::test(start_paused = true)]
async fn an_outage_fails_few_jobs_and_the_rest_run_when_it_is_over() {
    let (shutdown, queue, began) = (shutdown(), Queue::of([0; 1000]), Instant::now());
    let handler = service_fn(move |_: Job<Task>| async move {
        if began.elapsed() < SECOND * 2 { Err("the database is down") } else { Ok(()) }
    });
    shutdown.worker("jobs", Worker::new(&shutdown.drain(), queue.clone(), handler).concurrency(8));
    assert!(stop_after(&shutdown, 3.0).await.is_clean());
    let failed = queue.calls("settled: fail").len();
    assert!((5..100).contains(&failed), "{failed} failed");
    assert_eq!(settled(&queue).len(), 1000);
}

#[tokio::test(start_paused = true)]
async fn a_channel_is_not_held_up_by_failures() {
    let (shutdown, (sender, receiver)) = (shutdown(), tokio::sync::mpsc::unbounded_channel());
    (0..500).for_each(|job| sender.send(job).unwrap());
    let handler = service_fn(async |_: Job<u32>| Err::<(), _>("no"));
    shutdown.worker("jobs", Worker::from_channel(&shutdown.drain(), receiver, handler));
    assert!(stop_after(&shutdown, 0.1).await.is_clean(), "some were left for the stop");
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_keeps_the_jobs_in_the_queue() {
    let (shutdown, queue) = (shutdown(), Queue::of([0; 200]));
    let handler = ServiceBuilder::new().rate_limit(1, SECOND).service_fn(|job| work(job, true));
    shutdown
        .worker("jobs", Worker::new(&shutdown.drain(), queue.clone(), handler).concurrency(100));
    assert!(stop_after(&shutdown, 5.5).await.is_clean());
    assert_eq!(queue.calls("fetch"), ["fetch 4 at 0", "fetch 2 at 3", "fetch 2 at 5"]);
}

#[tokio::test(start_paused = true)]
async fn fetches_grow_to_the_room_that_there_is() {
    let queue = Queue::of([1; 100]);
    assert!(crate::queue::run(&queue, 40, true, 0.5).await.is_clean());
    let expected = ["fetch 4 at 0", "fetch 8 at 0", "fetch 16 at 0", "fetch 12 at 0"];
    assert_eq!(queue.calls("fetch"), expected);
}

#[tokio::test(start_paused = true)]
async fn one_fetch_fills_the_slots_of_jobs_that_end_together() {
    let (shutdown, queue, turn) = (shutdown(), Queue::of([1; 100]), watch::Sender::new(0));
    // Each job wakes the one before it, so they end at one time but not in one turn of the runtime.
    let handler = service_fn(move |job: Job<Task>| {
        let (id, turn) = (job.0, turn.clone());
        async move {
            let progress = work(job, true).await;
            turn.subscribe().wait_for(|&turn| turn + id >= 3).await?;
            turn.send_modify(|turn| *turn += 1);
            progress
        }
    });
    shutdown.worker("jobs", Worker::new(&shutdown.drain(), queue.clone(), handler).concurrency(4));
    assert!(stop_after(&shutdown, 1.5).await.is_clean());
    assert_eq!(queue.calls("fetch"), ["fetch 4 at 0", "fetch 4 at 1"]);
}

#[tokio::test(start_paused = true)]
async fn an_idle_worker_holds_no_permit_of_a_shared_limit() {
    let (shutdown, busy) = (shutdown(), Queue::of([1, 1]));
    let limited = ServiceBuilder::new().concurrency_limit(1).service_fn(|job| work(job, true));
    for queue in [Queue::of([]), busy.clone()] {
        shutdown.worker("jobs", Worker::new(&shutdown.drain(), queue, limited.clone()));
    }
    assert!(stop_after(&shutdown, 3.0).await.is_clean());
    assert_eq!(settled(&busy), ["ack 0 at 1", "ack 1 at 2"]);
}

#[derive(Clone)]
struct RetryErrors;

impl tower::retry::Policy<Job<Task>, Progress, BoxError> for RetryErrors {
    type Future = Ready<()>;

    fn retry(
        &mut self,
        _: &mut Job<Task>,
        result: &mut Result<Progress, BoxError>,
    ) -> Option<Ready<()>> {
        result.is_err().then(|| ready(()))
    }

    fn clone_request(&mut self, job: &Job<Task>) -> Option<Job<Task>> {
        Some(job.clone())
    }
}

#[tokio::test(start_paused = true)]
async fn each_try_of_a_retry_goes_on_from_the_last_save() {
    let (shutdown, queue) = (shutdown(), Queue::of([100]));
    let handler =
        ServiceBuilder::new().retry(RetryErrors).service_fn(async |mut job: Job<Task>| {
            if job.is_cancelling() {
                return Ok(job.checkpoint());
            }
            sleep(SECOND).await;
            job.1 -= 1;
            job.save();
            Err::<_, BoxError>("try again".into())
        });
    shutdown.worker("jobs", Worker::new(&shutdown.drain(), queue.clone(), handler));
    assert!(stop_after(&shutdown, 0.5).await.is_clean());
    assert_eq!(settled(&queue), ["back (0, 87) at 13"]);
}
