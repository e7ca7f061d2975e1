use tower_drain::shutdown::Cause;
use tower_drain::{Budget, Phase, Shutdown};

use crate::support::{Events, forever, seconds, serving, shutdown, stop, work_for};

fn child_of(parent: &Shutdown) -> Shutdown {
    Shutdown::child(&parent.drain(), "tenant", Budget::new().grace(seconds(3.0))).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_child_stops_alone_with_its_own_budget_and_report() {
    let parent = shutdown();
    let child = child_of(&parent);
    child.drain().spawn("stuck", forever()).unwrap();
    let report = stop(&child).await;
    assert!(report.cut().len() == 1 && report.elapsed() < seconds(3.0));
    assert!(parent.drain().readiness().is_ok() && parent.drain().in_flight() == 0);
    assert!(stop(&parent).await.is_clean());
}

#[tokio::test(start_paused = true)]
async fn a_child_follows_its_parents_timeline_and_closes_first() {
    let (parent, events) = (serving(Budget::new()), Events::new());
    let child = child_of(&parent);
    work_for(&child.drain(), 10.0);
    events.watch("child refuses", &child.drain(), Phase::Draining);
    parent.close("pool", events.hook("parent closed", 0.0));
    let running = tokio::spawn(child.close("cache", events.hook("child closed", 1.0)).run());
    drop(child);
    assert!(stop(&parent).await.is_clean());
    assert_eq!(running.await.unwrap().cause(), &Cause::Parent);
    assert_eq!(
        events.all().await,
        ["child refuses at 5", "child closed at 11", "parent closed at 11"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_stopping_parent_answers_for_its_child() {
    let parent = shutdown();
    tokio::spawn(child_of(&parent).close("cache", async { Err::<(), _>("full") }).run());
    let report = stop(&parent).await;
    assert!(
        report.failures()[0].name() == "tenant" && report.failures()[0].error().contains("full"),
        "{report}"
    );
}

#[tokio::test(start_paused = true)]
async fn after_the_parents_cut_a_childs_hooks_still_run_first() {
    let (parent, events) = (shutdown(), Events::new());
    let child = child_of(&parent);
    child.drain().spawn("stuck", forever()).unwrap();
    tokio::spawn(child.close("cache", events.hook("child closed", 0.1)).run());
    let report = stop(parent.close("pool", events.hook("parent closed", 0.0))).await;
    assert_eq!(report.cut().iter().map(|work| work.name()).collect::<Vec<_>>(), ["stuck"]);
    assert_eq!(events.all().await, ["child closed at 25.1", "parent closed at 25.1"]);
}

#[tokio::test(start_paused = true)]
async fn a_child_that_nobody_runs_holds_nothing_up() {
    let parent = shutdown();
    let _child = child_of(&parent);
    assert_eq!(stop(&parent).await.elapsed(), seconds(0.0));
}

#[tokio::test]
async fn a_server_that_stops_with_a_child_leaves_the_process_serving() {
    let shutdown = Shutdown::new(Budget::new().delay(seconds(0.0))).unwrap();
    let tenants = [shutdown.drain().child(), shutdown.drain().child()];
    let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (state, mut ended) = tokio::sync::mpsc::channel::<()>(1);
    let app = axum::Router::new().layer(axum::Extension(state));
    shutdown.serve("a", "127.0.0.1:0", app.clone()).stage(&tenants[0]).await.unwrap();
    shutdown.serve("b", socket, app).stage(&tenants[1]).await.unwrap();
    let running = tokio::spawn(shutdown.run());
    tenants.iter().for_each(tower_drain::Drain::start);
    assert_eq!(ended.recv().await, None);
    assert_eq!(shutdown.cause(), None);
    shutdown.stop("test");
    assert!(running.await.unwrap().is_clean());
}

#[tokio::test(start_paused = true)]
async fn a_child_whose_own_drain_was_started_does_not_blame_its_parent() {
    let parent = shutdown();
    let child = child_of(&parent);
    child.drain().start();
    assert!(matches!(crate::support::finish(&child).await.cause(), Cause::Requested(_)));
}
