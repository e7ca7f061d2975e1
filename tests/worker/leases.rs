use std::sync::{Arc, Mutex};

use tokio::sync::mpsc;
use tower::{ServiceBuilder, service_fn};
use tower_drain::worker::{Job, Worker};
use tower_drain::{BoxError, Drain};

use crate::leased_queue::{Answer, LeasedQueue};
use crate::queue::{Queue, SECOND, Task, settled};

#[tokio::test(start_paused = true)]
async fn a_job_that_the_queue_took_back_is_stopped_unsettled_and_spoils_no_later_stop() {
    let source = LeasedQueue { renew: Answer::Lost, ..LeasedQueue::of([400, 0]) };
    assert!(source.run(1, true, 10.0).await.is_clean());
    assert_eq!(settled(&source.queue), ["ack 1 at 1", "hook at 10"]);
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_is_not_renewed_in_time_is_lost() {
    for renew in [Answer::Error, Answer::Silence] {
        let source = LeasedQueue { renew, ..LeasedQueue::of([400, 0]) };
        assert!(source.run(1, true, 10.0).await.is_clean());
        assert_eq!(settled(&source.queue), ["ack 1 at 3", "hook at 10"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_renewal_is_tried_again_soon() {
    let source = LeasedQueue::of([5]);
    source.queue.state().failing_settles = 4;
    assert!(source.run(1, true, 10.0).await.is_clean());
    assert_eq!(settled(&source.queue), ["ack 0 at 5", "hook at 10"]);
}

#[tokio::test(start_paused = true)]
async fn a_job_that_arrives_with_its_lease_over_never_starts() {
    // A real clock lies between two ticks, where even a sleep of no length has to wait.
    tokio::spawn(async {
        tokio::time::sleep(SECOND * 4).await;
        tokio::time::advance(SECOND / 10_000).await;
    });
    let source = LeasedQueue::of([0]);
    source.queue.state().fetch_takes = SECOND * 4;
    let log = source.queue.clone();
    let handler = move |_| {
        let log = log.clone();
        async move {
            log.note("settled: started");
            std::future::pending().await
        }
    };
    assert!(source.run_with(1, handler, 7.0).await.is_clean());
    assert_eq!(settled(&source.queue), ["hook at 8"]);
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_is_lost_during_the_stop_makes_the_exit_unclean() {
    let report =
        LeasedQueue { renew: Answer::Lost, ..LeasedQueue::of([9]) }.run(1, true, 0.5).await;
    let failure = &report.failures()[0];
    assert_eq!(
        (failure.name(), failure.error(), report.finished()),
        ("job number 0", "lease lost: the queue has taken the job back", 0)
    );
}

#[tokio::test(start_paused = true)]
async fn an_ack_that_cannot_succeed_frees_its_slot_and_spoils_no_later_stop() {
    for (ack, renew, next_fetch) in [
        (Answer::Lost, Answer::Yes, "fetch 1 at 0"),
        (Answer::Error, Answer::Error, "fetch 1 at 3"),
        (Answer::Silence, Answer::Lost, "fetch 1 at 3"),
        (Answer::Error, Answer::Yes, "fetch 1 at 61.4"),
    ] {
        let source = LeasedQueue { ack, renew, ..LeasedQueue::of([0]) };
        assert!(source.run(1, true, 99.0).await.is_clean());
        assert_eq!(source.queue.calls("fetch")[1], next_fetch);
    }
}

#[tokio::test(start_paused = true)]
async fn renewals_keep_their_pace_while_a_job_is_handed_back() {
    let source = LeasedQueue { lease: Some(SECOND * 6), ..LeasedQueue::of([1]) };
    source.queue.state().settle_takes = SECOND * 8;
    source.queue.state().fetch_takes = SECOND;
    assert!(source.run(1, true, 0.5).await.is_clean());
    let renewals = ["renew 0 at 2", "renew 0 at 4", "renew 0 at 6", "renew 0 at 8"];
    assert_eq!(source.queue.calls("renew"), renewals);
}

#[tokio::test(start_paused = true)]
async fn a_renewal_that_crosses_the_ack_does_not_lose_the_job() {
    let source = LeasedQueue { renew: Answer::Lost, ..LeasedQueue::of([0]) };
    source.queue.state().settle_takes = SECOND * 2;
    let report = source.run(1, true, 0.5).await;
    assert_eq!((report.is_clean(), report.finished()), (true, 1));
}

#[tokio::test(start_paused = true)]
async fn a_job_that_was_moved_to_a_thread_is_told_that_its_lease_is_lost() {
    let (source, kept) = (LeasedQueue::of([0]), Arc::new(Mutex::new(None)));
    let keep = kept.clone();
    let handler = service_fn(move |job: Job<Task>| {
        *keep.lock().unwrap() = Some(job);
        std::future::pending::<Result<(), BoxError>>()
    });
    let source = LeasedQueue { renew: Answer::Lost, ..source };
    tokio::spawn(Worker::new(&Drain::new(), source, handler).into_future());
    for (wait, is_told) in [(SECOND / 2, false), (SECOND, true)] {
        tokio::time::sleep(wait).await;
        assert_eq!(kept.lock().unwrap().as_ref().unwrap().is_cancelling(), is_told);
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn renewals_go_on_while_a_handler_blocks_its_thread() {
    // Which thread a handler blocks is a matter of chance, so several get a turn.

    let (queue, (report, mut reports)) = (Queue::of([0; 5]), mpsc::unbounded_channel());
    queue.state().renew_every = Some(SECOND / 20);
    let log = queue.clone();
    let handler = service_fn(move |_: Job<Task>| {
        let (log, report) = (log.clone(), report.clone());
        async move {
            tokio::time::sleep(SECOND / 100).await;
            let (began, before) = (std::time::Instant::now(), log.calls("renew").len());
            while log.calls("renew").len() < before + 2 && began.elapsed() < SECOND * 20 {
                std::thread::sleep(SECOND / 500);
            }
            report.send(log.calls("renew").len() >= before + 2)
        }
    });
    tokio::spawn(Worker::new(&Drain::new(), queue, handler).into_future());
    for _ in 0..5 {
        assert_eq!(reports.recv().await, Some(true));
    }
}

#[tokio::test(start_paused = true)]
async fn a_renewal_that_hangs_is_given_up_in_time_for_another() {
    let source = LeasedQueue { renew: Answer::Silence, ..LeasedQueue::of([400]) };
    assert!(source.run(1, true, 10.0).await.is_clean());
    assert_eq!(source.queue.calls("renew"), ["renew 0 at 1", "renew 0 at 2"]);
}

#[tokio::test(start_paused = true)]
async fn a_job_whose_lease_is_lost_while_it_waits_never_reaches_the_handler() {
    let source = LeasedQueue { renew: Answer::Lost, ..LeasedQueue::of([0, 0]) };
    let log = source.queue.clone();
    let handler =
        ServiceBuilder::new().rate_limit(1, SECOND * 5).service_fn(move |job: Job<Task>| {
            log.note(&format!("called {}", job.0));
            std::future::ready(Ok::<_, BoxError>(()))
        });
    tokio::spawn(Worker::new(&Drain::new(), source.clone(), handler).concurrency(2).into_future());
    tokio::time::sleep(SECOND * 10).await;
    assert_eq!(source.queue.calls("called"), ["called 0 at 0"]);
}
