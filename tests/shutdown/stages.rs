use tower_drain::shutdown::Task;
use tower_drain::{Budget, Phase};

use crate::support::{Events, seconds, serving, shutdown, stop, work_for};

#[tokio::test(start_paused = true)]
async fn a_stage_is_unready_from_the_signal_and_serves_until_its_turn() {
    let (shutdown, events) = (serving(Budget::new()), Events::new());
    let (second, third) = (shutdown.stage("second"), shutdown.stage("third"));
    work_for(&shutdown.drain(), 8.0);
    shutdown.task("awaited", Task::new(events.hook("task ended", 10.0)).stage(&second));
    events.watch("second", &second, Phase::LameDuck);
    events.watch("third", &third, Phase::LameDuck);
    shutdown.close("database", events.hook("closed", 0.0)).stop("test");
    assert!(third.readiness().is_err() && third.admit().is_ok() && third.phase() == Phase::Serving);
    assert!(stop(&shutdown).await.is_clean());
    assert_eq!(
        events.all().await,
        ["second at 8", "task ended at 10", "third at 10", "closed at 10"]
    );
}

#[tokio::test(start_paused = true)]
async fn stuck_stages_leave_time_for_the_next_under_the_one_deadline() {
    let (shutdown, events) = (shutdown(), Events::new());
    for (drain, name) in [
        (shutdown.drain(), "first"),
        (shutdown.stage("second"), "second"),
        (shutdown.stage("third"), "third"),
    ] {
        drain.spawn(name, events.until_dropped(name)).unwrap();
    }
    let report = stop(&shutdown).await;
    assert_eq!(events.all().await, ["first at 19", "second at 22", "third at 25"]);
    assert!(report.cut().len() == 3 && report.elapsed() < seconds(25.1));
}

#[tokio::test(start_paused = true)]
async fn work_that_is_slow_to_heed_its_cut_still_has_the_next_stage_for_a_moment() {
    let (shutdown, events) = (shutdown(), Events::new());
    events.watch("second", &shutdown.stage("second"), Phase::LameDuck);
    let guard = shutdown.drain().admit().unwrap();
    tokio::spawn(async move {
        tokio::time::sleep(seconds(22.5)).await;
        drop(guard);
    });
    assert_eq!(stop(&shutdown).await.cut().len(), 1);
    assert_eq!(events.all().await, ["second at 22.5"]);
}
