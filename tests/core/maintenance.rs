use std::time::Duration;

use tokio::time::{Instant, timeout};
use tower::{Layer, ServiceExt};
use tower_drain::http::DrainLayer;
use tower_drain::{Drain, Phase};

use crate::support::{get, hello, now, soon};

const HOUR: Duration = Duration::from_secs(3600);

/// Whether the drain is ready, and whether it keeps its clients. It must serve them either way.
fn state_of(drain: &Drain) -> (bool, bool) {
    let response = now(DrainLayer::new(drain).layer(hello()).oneshot(get("/"))).unwrap();
    assert_eq!((response.status().as_u16(), drain.phase()), (200, Phase::Serving));
    (drain.readiness().is_ok(), !response.headers().contains_key("connection"))
}

#[test]
fn maintenance_reaches_down_but_not_up_and_ends_with_its_last_holder() {
    let process = Drain::new();
    let part = process.child();
    let (early, first, second) = (part.child(), part.maintenance("a"), part.maintenance("b"));
    let family = [part.child(), early, part];
    drop(first);
    assert_eq!(family.each_ref().map(state_of), [(false, false); 3]);
    assert_eq!(state_of(&process), (true, true));
    drop(second);
    assert_eq!(family.each_ref().map(state_of), [(true, true); 3]);
}

#[test]
fn the_end_of_maintenance_does_not_undo_a_stop() {
    let drain = Drain::new();
    let maintenance = drain.maintenance("compacting");
    drain.advance(Phase::LameDuck);
    drop(maintenance);
    assert!(drain.readiness().is_err() && drain.phase() == Phase::LameDuck);
}

#[tokio::test(start_paused = true)]
async fn idle_waits_for_the_work_of_children_and_for_what_it_starts() {
    let drain = Drain::new();
    let child = drain.child();
    let (request, maintenance) = (child.admit().unwrap(), drain.maintenance("compacting"));
    assert!(timeout(Duration::from_secs(1), maintenance.idle()).await.is_err());
    let task = drain.guard().unwrap();
    drop(request);
    assert!(timeout(Duration::from_secs(1), maintenance.idle()).await.is_err());
    drop(task);
    soon(maintenance.idle()).await;
}

#[tokio::test(start_paused = true)]
async fn each_maintenance_dismisses_streams_and_none_is_dismissed_in_between() {
    let drain = Drain::new();
    for _ in 0..2 {
        let mut stream = tokio::spawn(drain.child().dismissed());
        assert!(timeout(HOUR, &mut stream).await.is_err());
        let _maintenance = drain.maintenance("compacting");
        soon(stream).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_loop_that_keeps_asking_anew_is_dismissed_and_a_client_that_comes_back_has_to_wait() {
    let drain = Drain::new();
    let stay = async || {
        let start = Instant::now();
        while timeout(Duration::from_millis(7), drain.dismissed()).await.is_err() {
            assert!(start.elapsed() < Duration::from_secs(2), "it is never dismissed");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        assert!(start.elapsed() > Duration::from_millis(500), "its client would spin");
    };
    for _ in 0..2 {
        let maintenance = drain.maintenance("compacting");
        futures_util::future::join_all((0..50).map(|_| stay())).await;
        stay().await;
        // This one gives up its turn, which must not hurry anyone in the next maintenance.
        assert!(timeout(Duration::from_millis(1), drain.dismissed()).await.is_err());
        drop(maintenance);
        tokio::time::sleep(HOUR).await;
    }
}
