use futures_util::StreamExt;
use tokio::sync::mpsc;
use tower::service_fn;
use tower_drain::Report;
use tower_drain::worker::Worker;

use crate::queue::{Queue, SECOND, shutdown, stop_after, work};

#[tokio::test(start_paused = true)]
async fn a_stream_is_not_polled_after_the_signal() {
    let (shutdown, queue) = (shutdown(), Queue::of([]));
    let taken = queue.clone();
    let stream = futures_util::stream::repeat((0, 2)).inspect(move |_| taken.note("taken"));
    shutdown.worker(
        "jobs",
        Worker::from_stream(&shutdown.drain(), stream, service_fn(|job| work(job, true))),
    );
    let report = stop_after(&shutdown, 3.0).await;
    assert_eq!((report.is_clean(), report.elapsed()), (true, SECOND));
    assert_eq!(queue.calls("taken"), ["taken at 0", "taken at 2"]);
}

#[tokio::test(start_paused = true)]
async fn a_worker_ends_with_its_stream() {
    let (drain, start) = (tower_drain::Drain::new(), tokio::time::Instant::now());
    let stream = futures_util::stream::iter([(0, 2), (1, 3), (2, 2)]);
    Worker::from_stream(&drain, stream, service_fn(|job| work(job, true)))
        .concurrency(2)
        .await
        .unwrap();
    assert_eq!(start.elapsed(), SECOND * 4);
}

/// The stop begins before the worker has been polled at all.
async fn with_backlog(jobs: u32) -> Report {
    let (shutdown, (sender, receiver)) = (shutdown(), mpsc::unbounded_channel());
    (0..jobs).for_each(|id| sender.send((id, 1)).unwrap());
    shutdown.worker(
        "jobs",
        Worker::from_channel(&shutdown.drain(), receiver, service_fn(|job| work(job, true))),
    );
    shutdown.stop("test");
    let report = shutdown.run().await;
    assert!(sender.is_closed());
    report
}

#[tokio::test(start_paused = true)]
async fn a_channel_is_run_dry() {
    let report = with_backlog(10).await;
    assert_eq!((report.is_clean(), report.finished(), report.elapsed()), (true, 10, SECOND * 10));
}

#[tokio::test(start_paused = true)]
async fn what_there_is_no_time_for_in_a_channel_is_reported() {
    let report = with_backlog(500).await;
    assert!(report.failures()[0].error().contains("cannot take a job back"));
    let lost: usize = report.cut().iter().map(|work| work.count()).sum();
    assert_eq!((report.finished() + lost, report.finished() / 2), (500, 12), "{report}");
}

#[tokio::test(start_paused = true)]
async fn an_item_that_comes_with_the_signal_is_run() {
    let shutdown = shutdown();
    let handle = shutdown.clone();
    let stream = futures_util::stream::repeat((0, 2)).inspect(move |_| handle.stop("test"));
    shutdown.worker(
        "jobs",
        Worker::from_stream(&shutdown.drain(), stream, service_fn(|job| work(job, true))),
    );
    let report = shutdown.run().await;
    assert_eq!((report.is_clean(), report.finished()), (true, 1));
}

#[tokio::test(start_paused = true)]
async fn what_a_stream_says_that_it_still_holds_is_reported() {
    let shutdown = shutdown();
    let stream = futures_util::stream::iter([(0, 2); 10]);
    let handler = service_fn(|job| work(job, true));
    shutdown.worker("jobs", Worker::from_stream(&shutdown.drain(), stream, handler));
    let report = stop_after(&shutdown, 3.0).await;
    assert_eq!(report.failures()[0].error(), "the stream was dropped with 8 jobs in it");
}

#[tokio::test(start_paused = true)]
async fn a_job_from_memory_that_fails_during_the_stop_makes_it_unclean() {
    let (shutdown, (sender, receiver)) = (shutdown(), mpsc::unbounded_channel());
    let handler = service_fn(async |_| Err::<(), _>("the pool is closed"));
    shutdown.worker("jobs", Worker::from_channel(&shutdown.drain(), receiver, handler));
    shutdown.stop("test");
    sender.send(7).unwrap();
    let report = shutdown.run().await;
    assert_eq!((report.exit_code(), report.finished(), report.failed()), (1, 0, 1));
    assert_eq!(report.failures()[0].error(), "the pool is closed");
}
