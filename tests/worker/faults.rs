use std::task::{Context, Poll};

use tower::{Service, service_fn};
use tower_drain::BoxError;
use tower_drain::worker::{Job, Worker};

use crate::queue::{Queue, SECOND, Task, run, settled, shutdown, stop_after};

#[tokio::test(start_paused = true)]
async fn a_job_that_fails_or_panics_does_not_stop_the_worker() {
    let (shutdown, queue) = (shutdown(), Queue::of([0; 4]));
    let handler = service_fn(|job: Job<Task>| {
        assert!(job.0 != 0, "in call");
        async move {
            assert!(job.0 != 1, "in the future");
            if job.0 == 2 { Err("unparsable") } else { Ok(()) }
        }
    });
    shutdown.worker("jobs", Worker::new(&shutdown.drain(), queue.clone(), handler));
    assert!(stop_after(&shutdown, 1.0).await.is_clean());
    let expected = [
        "fail 0 (panicked: in call) at 0",
        "fail 1 (panicked: in the future) at 0",
        "fail 2 (unparsable) at 0",
        "ack 3 at 0",
    ];
    assert_eq!(settled(&queue), expected);
}

#[tokio::test(start_paused = true)]
async fn a_failing_source_is_retried_with_a_back_off_that_the_signal_ends() {
    let queue = Queue::of([]);
    queue.state().failing_fetches = u32::MAX;
    queue.state().renew_every = Some(SECOND);
    let report = run(&queue, 1, true, 12.0).await;
    assert!(report.is_clean() && report.elapsed().is_zero());
    let fetches = queue.calls("fetch");
    assert_eq!(
        fetches[5..],
        ["fetch 1 at 1.6", "fetch 1 at 3.2", "fetch 1 at 6.4", "fetch 1 at 11.4"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_run_of_failed_fetches_is_one_failure() {
    let queue = Queue::of([]);
    queue.state().failing_fetches = 3;
    let report = run(&queue, 1, true, 9.0).await;
    assert_eq!(report.failures().len(), 1, "{report}");
}

#[tokio::test(start_paused = true)]
async fn failed_acks_are_retried() {
    let queue = Queue::of([5]);
    queue.state().failing_settles = 3;
    assert!(run(&queue, 1, true, 1.0).await.is_clean());
    assert_eq!(settled(&queue), ["ack 0 at 5.4", "pool closed at 5.4"]);
}

#[tokio::test(start_paused = true)]
async fn a_job_that_could_not_be_settled_frees_its_slot_and_makes_the_exit_unclean() {
    let (log, queue) = (crate::common::Log::capture(), Queue::of([0, 0]));
    queue.state().failing_settles = 19;
    let report = run(&queue, 1, true, 999.0).await;
    assert_eq!(log.lines("gave up on settling a job").len(), 1);
    assert_eq!(settled(&queue)[0], "ack 1 at 61.4");
    let failure = &report.failures()[0];
    assert_eq!(
        (failure.name(), failure.error(), report.exit_code()),
        ("job number 0", "not settled: the queue is down", 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_queue_that_hangs_defeats_neither_the_deadline_nor_the_hooks() {
    let (acks, fetches) = (Queue::of([1]), Queue::of([1]));
    acks.state().settle_takes = SECOND * 999;
    let report = run(&acks, 1, true, 2.0).await;
    assert_eq!(
        (settled(&acks), report.failures()[0].name()),
        (vec!["pool closed at 29".to_owned()], "job number 0")
    );

    fetches.state().fetch_takes = SECOND * 9999;
    let report = run(&fetches, 1, true, 2.0).await;
    assert_eq!(
        (report.cut()[0].name(), report.hooks().len(), report.elapsed()),
        ("a fetch from the queue", 1, SECOND * 25)
    );
}

/// Ready once, and then broken.
struct Breaks(bool);

impl Service<Job<Task>> for Breaks {
    type Response = ();
    type Error = BoxError;
    type Future = std::future::Ready<Result<(), BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(if std::mem::replace(&mut self.0, true) {
            Err("broken".into())
        } else {
            Ok(())
        })
    }

    fn call(&mut self, _: Job<Task>) -> Self::Future {
        std::future::ready(Ok(()))
    }
}

#[tokio::test(start_paused = true)]
async fn a_broken_handler_hands_back_what_waits_and_stops_the_process() {
    let (shutdown, queue) = (shutdown(), Queue::of([0, 0]));
    shutdown.worker(
        "jobs",
        Worker::new(&shutdown.drain(), queue.clone(), Breaks(false)).concurrency(2),
    );
    assert_eq!(shutdown.run().await.failures()[0].error(), "broken");
    let mut calls = settled(&queue);
    calls.sort();
    assert_eq!(calls, ["ack 0 at 0", "back (1, 0) at 0"]);
}

#[tokio::test(start_paused = true)]
async fn a_job_that_is_refused_during_the_stop_goes_back_and_has_not_failed() {
    let (shutdown, queue) = (shutdown(), Queue::of([0, 2]));
    let handler = service_fn(async |job: Job<Task>| {
        tokio::time::sleep(SECOND * job.1).await;
        Err::<(), _>(tower_drain::Draining::new())
    });
    shutdown.worker("jobs", Worker::new(&shutdown.drain(), queue.clone(), handler));
    assert!(stop_after(&shutdown, 1.0).await.is_clean());
    assert_eq!(
        settled(&queue),
        ["fail 0 (refused: the service is draining) at 0", "back (1, 2) at 2"]
    );
}

#[tokio::test(start_paused = true)]
async fn an_ack_that_hangs_keeps_its_lease_and_frees_its_slot_in_the_end() {
    let queue = Queue::of([0; 200]);
    queue.state().settle_takes = SECOND * 999;
    queue.state().renew_every = Some(SECOND * 25);
    assert!(!run(&queue, 1, true, 99.0).await.is_clean());
    assert_eq!(
        [&queue.calls("renew")[1], &queue.calls("fetch")[1]],
        ["renew 0 at 50", "fetch 1 at 60"]
    );
}

#[tokio::test(start_paused = true)]
async fn the_list_of_jobs_that_were_never_settled_is_bounded() {
    let queue = Queue::of([0; 200]);
    queue.state().settle_takes = SECOND * 999;
    let report = run(&queue, 1, true, 60.0 * 150.0).await;
    assert!((1..150).contains(&report.failures().len()));
}

#[tokio::test(start_paused = true)]
async fn a_stopped_worker_gives_back_the_capacity_that_it_had_reserved() {
    let (shutdown, queue) = (shutdown(), Queue::of([]));
    let limited = tower::limit::ConcurrencyLimit::new(
        service_fn(async |_: Job<Task>| Ok::<_, BoxError>(())),
        2,
    );
    let other_user = limited.clone();
    // Once the stop has begun, the job needs both permits.
    let handler = tower::ServiceExt::and_then(limited, move |()| async move {
        tokio::time::sleep(SECOND * 2).await;
        let (mut first, mut second) = (other_user.clone(), other_user);
        tower::ServiceExt::ready(&mut first).await?;
        tower::ServiceExt::ready(&mut second).await.map(drop)
    });
    queue.state().ready.push_back((0, 0));
    shutdown.worker("jobs", Worker::new(&shutdown.drain(), queue.clone(), handler).concurrency(2));
    assert!(stop_after(&shutdown, 1.0).await.is_clean());
}

#[tokio::test(start_paused = true)]
async fn each_failed_try_to_settle_is_logged_under_a_name_of_bounded_length() {
    let (log, queue) = (crate::common::Log::capture(), Queue::of([0]));
    queue.state().failing_settles = 2;
    queue.state().name_ending = "x".repeat(9999);
    assert!(run(&queue, 1, true, 10.0).await.is_clean());
    let lines = log.lines("cannot settle a job; trying again");
    assert!(lines.len() == 2 && lines[0].len() < 400, "{lines:?}");
}
