use tower::{ServiceBuilder, service_fn};
use tower_drain::shutdown::WorkKind;
use tower_drain::worker::{Job, Worker};
use tower_drain::{BoxError, Drain, Phase};

use crate::queue::{Queue, SECOND, Task, run, settled, shutdown, stop_after, work};

#[tokio::test(start_paused = true)]
async fn it_fetches_only_what_it_has_room_for_and_running_jobs_finish() {
    let queue = Queue::of([1, 5, 6, 3, 9, 9]);
    assert!(run(&queue, 3, true, 2.5).await.is_clean());
    assert_eq!(queue.calls("fetch"), ["fetch 3 at 0", "fetch 1 at 1"]);
    assert_eq!(
        settled(&queue),
        ["ack 0 at 1", "ack 3 at 4", "ack 1 at 5", "ack 2 at 6", "pool closed at 6"]
    );
}

#[tokio::test(start_paused = true)]
async fn fetching_stops_at_the_signal_while_a_server_waits_out_its_delay() {
    let (shutdown, queue) = (shutdown(), Queue::of([]));
    let drain = shutdown.drain();
    shutdown.server("http", drain.reached(Phase::Closing));
    shutdown.worker(
        "jobs",
        Worker::new(&drain, queue.clone(), service_fn(|job| work(job, true))).poll_interval(SECOND),
    );
    assert_eq!(stop_after(&shutdown, 2.5).await.elapsed(), SECOND * 5);
    assert_eq!(queue.calls("fetch"), ["fetch 1 at 0", "fetch 1 at 1", "fetch 1 at 2"]);
}

#[tokio::test(start_paused = true)]
async fn a_fetch_under_way_is_awaited_and_its_jobs_are_handed_back() {
    let queue = Queue::of([1, 1]);
    queue.state().fetch_takes = SECOND * 3;
    assert!(run(&queue, 2, true, 1.0).await.is_clean());
    assert_eq!(settled(&queue), ["back (0, 1) at 3", "back (1, 1) at 3", "pool closed at 3"]);
}

#[tokio::test(start_paused = true)]
async fn a_fetch_that_is_safe_to_drop_is_dropped() {
    let queue = Queue::of([]);
    queue.state().fetch_takes = SECOND * 999;
    queue.state().cancel_safe = true;
    let report = run(&queue, 1, true, 1.0).await;
    assert!(report.is_clean() && report.elapsed().is_zero());
}

#[tokio::test(start_paused = true)]
async fn jobs_that_wait_for_room_keep_their_lease_and_go_back_at_the_signal() {
    let queue = Queue::of([5, 1]);
    queue.state().surplus = 1;
    queue.state().renew_every = Some(SECOND * 2);
    assert!(run(&queue, 1, true, 2.5).await.is_clean());
    assert_eq!(settled(&queue), ["back (1, 1) at 2.5", "ack 0 at 5", "pool closed at 5"]);
    assert_eq!(
        [queue.calls("renew 0"), queue.calls("renew 1")],
        [&["renew 0 at 2", "renew 0 at 4"][..], &["renew 1 at 2"]]
    );
}

#[tokio::test(start_paused = true)]
async fn a_checkpoint_is_clean_even_if_the_queue_takes_it_after_the_cut() {
    let queue = Queue::of([100]);
    queue.state().settle_takes = SECOND * 13;
    assert!(run(&queue, 1, true, 0.7).await.is_clean());
    assert_eq!(settled(&queue), ["back (0, 86) at 27", "pool closed at 27"]);
}

#[tokio::test(start_paused = true)]
async fn the_notice_comes_half_way_to_the_cut_and_can_be_awaited() {
    let (shutdown, queue) = (shutdown(), Queue::of([1]));
    let handler = service_fn(async |job: Job<Task>| {
        job.cancelling().await;
        assert_eq!(job.time_left(), Some(SECOND * 25 / 2));
        Ok::<_, BoxError>(job.checkpoint())
    });
    shutdown.worker("jobs", Worker::new(&shutdown.drain(), queue.clone(), handler));
    assert!(stop_after(&shutdown, 1.0).await.is_clean());
    assert_eq!(settled(&queue), ["back (0, 1) at 13.5"]);
}

#[tokio::test(start_paused = true)]
async fn jobs_that_ignore_the_notice_are_all_handed_back_in_time_with_their_progress() {
    let queue = Queue::of([100; 5000]);
    queue.state().settle_takes = SECOND;
    let report = run(&queue, 5000, false, 0.5).await;
    let calls = settled(&queue);
    assert!(
        calls.len() == 5001 && calls[..5000].iter().all(|call| call.ends_with(", 75) at 26.5")),
        "{}",
        calls[0]
    );
    assert_eq!((report.cut().len(), report.failures().len()), (5000, 0));
    assert_eq!((report.cut()[0].kind(), report.cut()[0].name()), (WorkKind::Job, "number 0"));
}

#[tokio::test(start_paused = true)]
async fn tower_layers_stack_on_the_handler_and_its_readiness_holds_jobs_back() {
    let (shutdown, queue) = (shutdown(), Queue::of([9, 1]));
    let handler = ServiceBuilder::new()
        .rate_limit(1, SECOND * 3)
        .timeout(SECOND * 2)
        .service_fn(|job| work(job, true));
    shutdown.worker("jobs", Worker::new(&shutdown.drain(), queue.clone(), handler));
    assert!(stop_after(&shutdown, 5.0).await.is_clean());
    assert_eq!(queue.calls("fetch")[..2], ["fetch 1 at 0", "fetch 1 at 2"]);
    assert_eq!(settled(&queue), ["fail 0 (request timed out) at 2", "ack 1 at 4"]);
}

#[tokio::test(start_paused = true)]
async fn a_worker_needs_no_shutdown() {
    let (drain, queue) = (Drain::new(), Queue::of([3]));
    tokio::spawn(
        Worker::new(&drain, queue.clone(), service_fn(|job| work(job, true)))
            .concurrency(0)
            .into_future(),
    );
    tokio::time::sleep(SECOND).await;
    drain.start();
    drain.drained().await;
    assert_eq!(settled(&queue), ["ack 0 at 3"]);
}

#[tokio::test(start_paused = true)]
async fn a_job_knows_the_time_to_the_cut_once_there_is_one() {
    let (shutdown, queue) = (shutdown(), Queue::of([0]));
    let log = queue.clone();
    let handler = service_fn(move |job: Job<Task>| {
        let log = log.clone();
        async move {
            let before = job.time_left();
            tokio::time::sleep(SECOND * 3).await;
            log.note(&format!("left: {before:?}, then {:?}", job.time_left()));
            Ok::<_, BoxError>(())
        }
    });
    shutdown.worker("jobs", Worker::new(&shutdown.drain(), queue.clone(), handler));
    shutdown.close("pool", async {});
    assert!(stop_after(&shutdown, 1.0).await.is_clean());
    assert_eq!(queue.calls("left"), ["left: None, then Some(23s) at 3"]);
}
