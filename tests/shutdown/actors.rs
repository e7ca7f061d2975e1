use tokio::sync::mpsc;
use tokio::time::sleep;
use tower_drain::{Budget, Phase, Shutdown};

use crate::support::{Events, endless, forever, seconds, shutdown, stop};

/// Adds an actor that takes 0.5 s for each row, and a hook.
fn writer(shutdown: &Shutdown, events: &Events) -> mpsc::UnboundedSender<&'static str> {
    let ((sender, mut rows), own) = (mpsc::unbounded_channel(), events.clone());
    shutdown.close("database", events.hook("closed", 0.0)).actor("writer", async move {
        while let Some(row) = rows.recv().await {
            own.hook(row, 0.5).await;
        }
    });
    sender
}

#[tokio::test(start_paused = true)]
async fn an_actor_outlives_its_senders_and_ends_before_the_hooks() {
    let (shutdown, events) = (Shutdown::new(Budget::new()).unwrap(), Events::new());
    let (sender, drained) = (writer(&shutdown, &events), shutdown.drain().drained());
    let kept = sender.clone();
    shutdown.background(
        "refresh",
        endless(async move {
            kept.send("first").unwrap();
            forever().await;
        }),
    );
    shutdown.server("http", async move {
        drained.await;
        sleep(seconds(2.0)).await;
        sender.send("last")
    });
    assert!(stop(&shutdown).await.is_clean());
    assert_eq!(events.all().await, ["first at 0.5", "last at 7.5", "closed at 7.5"]);
}

#[tokio::test(start_paused = true)]
async fn an_actor_writes_its_backlog_even_after_the_cut() {
    let (shutdown, events) = (shutdown(), Events::new());
    let (sender, notice) =
        (writer(&shutdown, &events), shutdown.drain().reached(Phase::Cancelling));
    shutdown.task("stuck", async move {
        notice.await;
        sleep(seconds(0.9)).await;
        sender.send("row").unwrap();
        forever().await;
    });
    assert_eq!(stop(&shutdown).await.failures(), []);
    assert_eq!(events.all().await, ["row at 25.4", "closed at 25.4"]);
}

#[tokio::test(start_paused = true)]
async fn a_sender_that_main_keeps_makes_the_stop_unclean_and_is_named() {
    let (shutdown, events) = (shutdown(), Events::new());
    let _kept = writer(&shutdown, &events);
    let report = stop(&shutdown).await;
    assert!(report.to_string().contains("writer failed: it did not end; does main"), "{report}");
    assert_eq!((report.exit_code(), events.all().await.len()), (1, 1));
    assert!((seconds(25.0)..seconds(29.0)).contains(&report.elapsed()), "{report}");
}
