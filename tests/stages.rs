//! Signals whole services, and checks the order in which their parts stop.
#![cfg(unix)]

mod common;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use common::client::{get, request};
use common::process::Process;
use common::until;
use rustix::process::Signal;

#[tokio::test]
async fn a_whole_service_stops_in_order_and_loses_nothing() {
    let mut service = Process::example("whole_service", &[], &[("DRAIN_DELAY", "3s")]);
    let (public, admin) =
        (service.address_of("PUBLIC_PORT").await, service.address_of("ADMIN_PORT").await);
    let is_ready = async || get(admin, "/readyz").await.unwrap().0 == 200;
    until(is_ready).await;

    let (maintenance, ()) = tokio::join!(
        request(admin, "POST", "/maintenance/1", ""),
        until(async || !is_ready().await)
    );
    assert!(maintenance.unwrap().0 == 200 && is_ready().await);

    let (routed, next, accepted) = (Cell::new(true), Cell::new(0), RefCell::new(BTreeSet::new()));
    let customer = async || {
        while routed.get() {
            let order = next.replace(next.get() + 1);
            assert_eq!(
                request(public, "POST", &format!("/orders/{order}"), "").await.unwrap().0,
                202
            );
            accepted.borrow_mut().insert(order);
        }
    };
    // As a load balancer does, it sends traffic for a while after readiness has failed.
    let deploy = async {
        until(async || accepted.borrow().len() >= 1000).await;
        service.signal(Signal::TERM);
        until(async || !is_ready().await).await;
        service.printed("deregistered").await;
        routed.set(false);
        service.printed("database closed").await;
        get(admin, "/status").await.unwrap().1
    };
    let (_, status) =
        tokio::join!(futures_util::future::join_all((0..64).map(|_| customer())), deploy);
    service.expect_exit(0).await;

    assert!(status.contains(r#""phase":"drained""#), "{status}");
    let output = service.output();
    let mut shipped: Vec<u64> = output
        .lines()
        .filter_map(|line| line.strip_prefix("shipped order ")?.parse().ok())
        .collect();
    shipped.sort_unstable();
    assert_eq!(shipped, Vec::from_iter(accepted.take()));
    let closing = |stage| format!("already sent are let in stage=\"{stage}\"");
    let (public, workers, internal) = (closing("main"), closing("workers"), closing("internal"));
    service.assert_order(&[
        "deregistered",
        &public,
        &workers,
        &internal,
        "database closed",
        "telemetry flushed",
    ]);
    service.assert_order(&[&workers, "shipped order", "database closed"]);
    service.assert_order(&["receipt sent", "database closed"]);
    assert_eq!(output.matches("receipt sent").count(), shipped.len());
}

#[tokio::test]
async fn with_default_settings_a_plain_spawn_ends_before_the_hooks() {
    let defaults = [("DRAIN_GRACE", ""), ("DRAIN_DELAY", ""), ("K_SERVICE", "web")];
    for kind in ["serve", "axum"] {
        let mut server = Process::example("drill_server", &[kind], &defaults);
        assert_eq!(get(server.address().await, "/plain/spawn?ms=2500").await.unwrap().0, 202);
        server.stop_cleanly().await;
        server.assert_order(&["background done", "database closed"]);
        assert!(server.printed("stopped cleanly").await.ends_with("refused"));
    }
}
