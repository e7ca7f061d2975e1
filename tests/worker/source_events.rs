//! What a source hears of a stop, and what its failures then mean.

use crate::leased_queue::{Answer, LeasedQueue};
use crate::queue::{SECOND, settled};

#[tokio::test(start_paused = true)]
async fn a_source_gives_up_what_it_prefetched_at_the_signal_and_is_closed_before_the_hooks() {
    let source = LeasedQueue { prefetched: vec![(7, 1)], ..LeasedQueue::of([5]) };
    let report = source.run(2, true, 1.5).await;
    assert_eq!((report.is_clean(), report.finished(), report.handed_back()), (true, 1, 1));
    let calls = source.queue.calls("");
    let calls =
        calls.iter().filter(|call| !call.starts_with("fetch") && !call.starts_with("renew"));
    let expected = [
        "event: concurrency 2 at 0",
        "event: stop at 1.5",
        "settled: back (7, 1) at 1.5",
        "settled: ack 0 at 5",
        "event: close at 5",
        "settled: hook at 5",
    ];
    assert_eq!(calls.collect::<Vec<_>>(), expected);
}

#[tokio::test(start_paused = true)]
async fn a_checkpoint_counts_as_handed_back_and_a_cut_as_lost() {
    for (listens, counts) in [(true, (0, 1, 0)), (false, (0, 0, 1))] {
        let report = LeasedQueue::of([99]).run(1, listens, 0.5).await;
        assert_eq!((report.finished(), report.handed_back(), report.cut().len()), counts);
    }
}

#[tokio::test(start_paused = true)]
async fn a_source_that_cannot_flush_makes_the_exit_unclean_and_the_hooks_still_run() {
    for close in [Answer::Error, Answer::Silence] {
        let source = LeasedQueue { close, ..LeasedQueue::of([]) };
        let report = source.run(1, true, 0.1).await;
        assert!(!report.is_clean() && report.to_string().contains("closing the queue"), "{report}");
        assert_eq!(settled(&source.queue).len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_fetch_that_breaks_is_unclean_unless_a_lease_brings_its_jobs_back() {
    for (lease, stop_at) in [(None, 1.0), (None, 2.01), (Some(SECOND * 30), 1.0)] {
        let source = LeasedQueue { fetch: Answer::Error, lease, ..LeasedQueue::of([1]) };
        source.queue.state().fetch_takes = SECOND * 2;
        let report = source.run(1, true, stop_at).await;
        assert_eq!(report.is_clean(), lease.is_some());
        assert_eq!(report.to_string().contains("may have stranded a job"), lease.is_none());
    }
}

#[tokio::test(start_paused = true)]
async fn a_fetch_that_hangs_and_a_lost_lease_are_logged() {
    let log = crate::common::Log::capture();
    assert!(
        !LeasedQueue { fetch: Answer::Silence, ..LeasedQueue::of([]) }
            .run(1, true, 40.0)
            .await
            .is_clean()
    );
    assert_eq!(log.lines("has had no answer").len(), 2);
    assert!(
        LeasedQueue { renew: Answer::Lost, ..LeasedQueue::of([9, 9]) }
            .run(1, true, 9.0)
            .await
            .is_clean()
    );
    assert!(log.lines("lost the lease")[1].ends_with("total=2"), "{:?}", log.lines(""));
}
