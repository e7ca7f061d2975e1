//! Jobs that fail, crash their workers or run long, and queues that are in trouble.

use std::future::ready;

use tokio::time::sleep;
use tower::service_fn;
use tower_drain::worker::{Bury, History, Job, Postpone, Progress, Worker};
use tower_drain::{BoxError, Drain};

use crate::leased_queue::{Answer, LeasedQueue};
use crate::queue::{Queue, SECOND, Task, settled, shutdown, stop_after, work};

/// Works for the job's seconds, and then fails.
async fn fail_with(job: Job<Task>, error: impl Into<BoxError>) -> Result<Progress, BoxError> {
    work(job, false).await.and(Err(error.into()))
}

#[tokio::test(start_paused = true)]
async fn bad_jobs_barely_delay_a_healthy_one_and_retries_do_not_at_all() {
    let new: fn(u32) -> History = |_| History::Clean;
    for (history, bad, stop_at) in [(new, 50, 2.0), (|_| History::Failed, 2000, 0.1)] {
        let source = LeasedQueue { history, ..LeasedQueue::of(vec![0; bad + 1]) };
        let handler = move |job: Job<Task>| {
            ready(if job.0 < bad as u32 { Err("bad".into()) } else { Ok(Progress::done()) })
        };
        assert!(source.run_with(8, handler, stop_at).await.is_clean());
        assert_eq!(source.queue.calls("settled: ack").len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_job_that_the_queue_is_slow_to_take_keeps_no_other_waiting() {
    let source = LeasedQueue::of([0, 0]);
    source.queue.state().settle_takes = SECOND * 5;
    assert!(source.run_with(1, |job| fail_with(job, "bad"), 9.0).await.is_clean());
    assert_eq!(settled(&source.queue)[..2], ["fail 0 (bad) at 5", "fail 1 (bad) at 5"]);
}

#[tokio::test(start_paused = true)]
async fn any_error_after_the_signal_hands_the_job_back_with_its_progress() {
    let source = LeasedQueue::of([1, 3]);
    let report = source.run_with(2, |job| fail_with(job, "exit status: 255"), 2.0).await;
    let expected = ["fail 0 (exit status: 255) at 1", "back (1, 0) at 3", "hook at 3"];
    assert_eq!(settled(&source.queue), expected);
    assert_eq!((report.is_clean(), report.handed_back(), report.failed()), (true, 1, 0));
}

#[tokio::test(start_paused = true)]
async fn an_error_just_ahead_of_the_signal_buries_no_job() {
    let source = LeasedQueue::of([2]);
    assert!(source.run_with(1, |job| fail_with(job, Bury::new("killed")), 2.1).await.is_clean());
    assert!(settled(&source.queue)[0].starts_with("back (0, 0)"));
}

#[tokio::test(start_paused = true)]
async fn a_later_stage_keeps_a_job_that_failed_until_it_has_stopped_fetching() {
    let (shutdown, queue) = (shutdown(), Queue::of([2]));
    shutdown.task("first stage", sleep(SECOND * 9));
    let handler = service_fn(|job| fail_with(job, "bad"));
    shutdown.worker("jobs", Worker::new(&shutdown.stage("later"), queue.clone(), handler));
    assert!(stop_after(&shutdown, 1.0).await.is_clean());
    assert_eq!(settled(&queue), ["back (0, 0) at 9"]);
}

#[tokio::test(start_paused = true)]
async fn failures_and_burials_that_are_settled_during_the_stop_are_counted() {
    let history = |id| if id == 1 { History::Hopeless("why".into()) } else { History::Clean };
    let source = LeasedQueue { history, ..LeasedQueue::of([0, 0]) };
    source.queue.state().settle_takes = SECOND * 2;
    let report = source.run_with(2, |job| fail_with(job, Bury::new("no")), 1.0).await;
    assert_eq!((report.finished(), report.failed(), report.buried()), (0, 1, 2));
    assert_eq!(settled(&source.queue)[0], "fail 1 (the job cannot succeed) at 2");
}

#[tokio::test(start_paused = true)]
async fn a_postponed_job_goes_back_with_its_progress_and_has_not_failed() {
    let source = LeasedQueue::of([2]);
    let report = source.run_with(1, |job| fail_with(job, Postpone::new(SECOND * 7)), 1.0).await;
    assert_eq!(settled(&source.queue)[0], "postpone (0, 0) by 7s at 2");
    assert_eq!((report.handed_back(), report.failed()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn postponed_jobs_are_not_taken_for_an_outage() {
    let source = LeasedQueue::of([0; 200]);
    assert!(source.run_with(8, |job| fail_with(job, Postpone::new(SECOND)), 0.1).await.is_clean());
    assert_eq!(source.queue.calls("settled: postpone").len(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_source_that_cannot_postpone_retries_the_job() {
    let queue = Queue::of([0]);
    let handler = service_fn(|job| fail_with(job, Postpone::new(SECOND)));
    tokio::spawn(Worker::new(&Drain::new(), queue.clone(), handler).into_future());
    sleep(SECOND).await;
    assert_eq!(settled(&queue), ["fail 0 (postponed for 1s) at 0"]);
}

/// Jobs 1 and 2 are suspects.
fn with_suspects(seconds: impl IntoIterator<Item = u32>) -> LeasedQueue {
    let history = |id| if id == 1 || id == 2 { History::Suspect } else { History::Clean };
    LeasedQueue { history, ..LeasedQueue::of(seconds) }
}

#[tokio::test(start_paused = true)]
async fn a_suspect_runs_alone_and_no_other_suspect_is_held_meanwhile() {
    let source = with_suspects([2, 3, 1, 1, 1]);
    assert!(source.run(4, true, 9.0).await.is_clean());
    let expected = [
        "postpone (2, 1) by 1s at 0",
        "ack 3 at 1",
        "ack 0 at 2",
        "isolate 1 at 2",
        "ack 1 at 5",
        "ack 4 at 6",
        "hook at 9",
    ];
    assert_eq!(settled(&source.queue), expected);
}

#[tokio::test(start_paused = true)]
async fn suspects_behind_a_long_job_stall_the_worker_only_once() {
    let source = with_suspects([999, 1]);
    let queue = source.queue.clone();
    tokio::spawn(async move {
        sleep(SECOND).await;
        queue.state().ready.extend([(2, 1), (3, 1)]);
    });
    assert_eq!(source.run(2, true, 20.0).await.handed_back(), 1);
    let expected = ["postpone (1, 1) by 10s at 10", "postpone (2, 1) by 10s at 10", "ack 3 at 11"];
    assert_eq!(settled(&source.queue)[..3], expected);
}

#[tokio::test(start_paused = true)]
async fn a_suspect_does_not_run_if_the_queue_cannot_store_that_it_is_alone() {
    let source = LeasedQueue { isolate: Answer::Error, ..with_suspects([0, 1]) };
    assert!(source.run(2, true, 5.0).await.is_clean());
    assert_eq!(settled(&source.queue)[1..3], ["isolate 1 at 0", "postpone (1, 1) by 10s at 0"]);
}

#[tokio::test(start_paused = true)]
async fn a_suspect_that_waits_for_its_turn_goes_back_at_the_signal() {
    let source = with_suspects([5, 1]);
    assert!(source.run(2, true, 2.0).await.is_clean());
    assert_eq!(settled(&source.queue), ["back (1, 1) at 2", "ack 0 at 5", "hook at 5"]);
}

#[tokio::test(start_paused = true)]
async fn a_worker_whose_queue_stays_gone_ends_uncleanly_and_says_why() {
    let (shutdown, source) = (shutdown(), LeasedQueue::of([]));
    let source = LeasedQueue { fetch: Answer::Gone, ..source };
    let handler = service_fn(|job| work(job, true));
    shutdown.worker("jobs", Worker::new(&shutdown.drain(), source.clone(), handler));
    let report = crate::common::soon(shutdown.run()).await;
    assert_eq!(report.failures()[0].error(), "the queue cannot be used: no such stream");
    assert!(source.queue.calls("fetch").len() > 1, "a failover can look the same");
}

#[tokio::test(start_paused = true)]
async fn readiness_can_follow_whether_the_queue_answers() {
    let (shutdown, source) = (shutdown(), LeasedQueue::of([]));
    let worker = Worker::new(&shutdown.drain(), source.clone(), service_fn(|job| work(job, true)));
    shutdown.check("queue", worker.health()).worker("jobs", worker);
    tokio::spawn(shutdown.run());
    for (failing_fetches, is_ready) in [(0, true), (u32::MAX, false), (0, true)] {
        source.queue.state().failing_fetches = failing_fetches;
        sleep(SECOND * 10).await;
        assert_eq!(shutdown.drain().readiness().is_ok(), is_ready);
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_that_runs_for_very_long_is_logged_ever_more_rarely() {
    let log = crate::common::Log::capture();
    assert!(crate::queue::run(&Queue::of([3000]), 1, true, 3001.0).await.is_clean());
    let lines = log.lines("has been running");
    assert!(lines.len() == 3 && lines[2].contains("40 minutes"), "{lines:?}");
}

#[tokio::test(start_paused = true)]
async fn a_worker_whose_queue_refuses_to_settle_ends_uncleanly_and_says_why() {
    let (shutdown, source) =
        (shutdown(), LeasedQueue { ack: Answer::Gone, ..LeasedQueue::of([1, 1]) });
    let handler = service_fn(|job| work(job, true));
    shutdown.worker("jobs", Worker::new(&shutdown.drain(), source, handler));
    let report = crate::common::soon(shutdown.run()).await;
    let errors: Vec<_> = report.failures().iter().map(|failure| failure.error()).collect();
    assert!(errors.contains(&"the queue cannot be used: no such stream"), "{errors:?}");
}
