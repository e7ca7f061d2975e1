use tokio::time::sleep;
use tokio_util::task::TaskTracker;
use tower_drain::{Budget, Phase};

use crate::support::{Events, forever, seconds, serving, shutdown, stop};

#[tokio::test(start_paused = true)]
async fn a_token_is_cancelled_at_its_phase_and_cannot_stop_the_drain() {
    let (shutdown, events) = (serving(Budget::new()), Events::new());
    let drain = shutdown.task("stuck", forever()).drain();
    for (name, phase) in
        [("signal", Phase::LameDuck), ("closing", Phase::Closing), ("notice", Phase::Cancelling)]
    {
        tokio::spawn(events.after(name, drain.cancellation_token(phase).cancelled_owned()));
    }
    drain.cancellation_token(Phase::LameDuck).cancel();
    sleep(seconds(1.0)).await;
    assert!(!stop(&shutdown).await.is_clean());
    assert_eq!(events.all().await, ["signal at 1", "closing at 6", "notice at 25"]);
    assert!(drain.cancellation_token(Phase::Drained).is_cancelled());
}

#[tokio::test(start_paused = true)]
async fn a_task_that_a_late_request_spawns_is_awaited_only_if_the_stop_has_the_tracker() {
    for by_hand in [false, true] {
        let (shutdown, events, tracker) = (shutdown(), Events::new(), TaskTracker::new());
        let (drain, own) = (shutdown.drain(), tracker.clone());
        if by_hand {
            let signal = drain.reached(Phase::LameDuck);
            shutdown.task("emails", async move {
                signal.await;
                own.close();
                own.wait().await;
            });
        } else {
            shutdown.tracker("emails", &own);
        }
        let (request, email) = (drain.admit().unwrap(), events.hook("sent", 2.0));
        let notice = drain.cancellation_token(Phase::Cancelling);
        tokio::spawn(async move {
            sleep(seconds(3.0)).await;
            tracker.spawn(async move { notice.run_until_cancelled(email).await });
            drop(request);
        });
        assert!(stop(shutdown.close("pool", events.hook("closed", 0.0))).await.is_clean());
        let expected: &[&str] =
            if by_hand { &["closed at 3"] } else { &["sent at 5", "closed at 5"] };
        assert_eq!(events.all().await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_task_that_a_later_stage_spawns_is_awaited_too() {
    let (shutdown, events, tracker) = (shutdown(), Events::new(), TaskTracker::new());
    shutdown.tracker("emails", &tracker).close("pool", events.hook("closed", 0.0));
    let email = events.hook("sent", 2.0);
    let job = async move {
        sleep(seconds(3.0)).await;
        tracker.spawn(email);
    };
    shutdown.stage("jobs").spawn("job", job).unwrap();
    assert!(stop(&shutdown).await.is_clean());
    assert_eq!(events.all().await, ["sent at 5", "closed at 5"]);
}

#[tokio::test(start_paused = true)]
async fn tasks_that_outlast_the_deadline_are_counted_as_cut() {
    let (shutdown, tracker) = (shutdown(), TaskTracker::new());
    tracker.spawn(forever());
    tracker.spawn(forever());
    let report = stop(shutdown.tracker("emails", &tracker)).await;
    assert!(report.to_string().contains("cut 2 tasks (emails x2); raise"), "{report}");
}

#[tokio::test(start_paused = true)]
async fn a_token_for_each_request_leaves_nothing_behind() {
    let drain = shutdown().drain();
    let take_and_drop = || drop(drain.cancellation_token(Phase::Cancelling));
    take_and_drop();
    let kept = allocation_counter::measure(|| (0..1000).for_each(|_| take_and_drop()));
    assert_eq!(kept.bytes_current, 0);
}
