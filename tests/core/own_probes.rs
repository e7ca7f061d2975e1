//! An app's own `/readyz` and `/livez` can fail the probes, and nothing else in the app can.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::response::Html;
use axum::routing::get;
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use tokio::time::{Instant, sleep};
use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_drain::http::DrainLayer;
use tower_drain::{Budget, Drain, Phase, Shutdown};

use crate::support::{answering, now, soon, text};

const BOTH: [&str; 2] = ["/readyz", "/livez"];

fn layer() -> DrainLayer {
    DrainLayer::new(&Shutdown::new(Budget::new()).unwrap().drain())
}

async fn ask<S, B>(service: &S, method: &str, path: &str) -> u16
where
    S: Service<Request<Body>, Response = Response<B>, Error: std::fmt::Debug> + Clone,
{
    let request = Request::builder().method(method).uri(path).body(Body::empty()).unwrap();
    soon(service.clone().oneshot(request)).await.unwrap().status().as_u16()
}

async fn expect_good<S, B>(app: S, name: &str)
where
    S: Service<Request<Body>, Response = Response<B>, Error: std::fmt::Debug> + Clone,
    B: http_body::Body<Data = Bytes>,
{
    let service = layer().layer(app);
    for path in BOTH.repeat(3) {
        let start = Instant::now();
        assert_eq!(ask(&service, "GET", path).await, 200, "{name} failed {path}");
        assert!(start.elapsed() < Duration::from_secs(1), "{name} would time the prober out");
    }
}

fn with_probes(status: &Arc<AtomicU16>) -> Router {
    let status = status.clone();
    let answer = get(async move || (StatusCode::from_u16(status.load(SeqCst)).unwrap(), "details"));
    Router::new().route("/readyz", answer.clone()).route("/livez", answer)
}

#[tokio::test(start_paused = true)]
async fn the_apps_own_failure_reaches_the_prober_whatever_the_method_and_the_fallback() {
    let status = Arc::new(AtomicU16::default());
    let own = || with_probes(&status);
    for app in [
        own(),
        own().fallback(StatusCode::UNAUTHORIZED),
        own().fallback(Html("app")),
        own().fallback("ok"),
    ] {
        let service = layer().layer(app);
        for (own, method) in
            [(503, "OPTIONS"), (200, "GET"), (500, "HEAD"), (200, "OPTIONS"), (503, "GET")]
        {
            status.store(own, SeqCst);
            for path in BOTH {
                assert_eq!(ask(&service, method, path).await, own, "{method} {path}");
            }
        }
        let response = service.oneshot(Request::get("/readyz").body(Body::empty()).unwrap()).await;
        assert_eq!(text(response.unwrap()), "details");
    }
}

#[tokio::test(start_paused = true)]
async fn it_does_so_from_beneath_router_layer_too() {
    let app = with_probes(&Arc::new(AtomicU16::new(500))).layer(layer());
    assert_eq!(ask(&app, "GET", "/livez").await, 500);
}

#[tokio::test(start_paused = true)]
async fn a_slow_failure_of_the_apps_own_is_waited_for() {
    let slow = async || sleep(Duration::from_secs(5)).await;
    let failing = get(async move || (StatusCode::SERVICE_UNAVAILABLE, slow().await));
    assert_eq!(
        ask(&layer().layer(Router::new().route("/readyz", failing)), "GET", "/readyz").await,
        503
    );
}

#[tokio::test(start_paused = true)]
async fn an_app_with_no_such_routes_stays_ready_and_alive() {
    for code in [200, 302, 401, 404, 408, 429, 500, 502, 503] {
        let app = Router::new().fallback(StatusCode::from_u16(code).unwrap());
        expect_good(app, &code.to_string()).await;
    }
    expect_good(Router::new().fallback(std::future::pending::<()>), "a fallback that hangs").await;
    let down = service_fn(async |_| Err::<Response<Body>, _>("the upstream is down"));
    expect_good(down, "a proxy").await;
}

#[tokio::test(start_paused = true)]
async fn so_does_one_that_is_overloaded() {
    let app = || service_fn(|_| std::future::pending::<Result<Response<Body>, Infallible>>());
    let mut limited = ServiceBuilder::new().concurrency_limit(1).service(app());
    let _running = limited.ready().await.unwrap().call(Request::new(Body::empty()));
    expect_good(ServiceBuilder::new().load_shed().service(limited), "a load shedder").await;
}

#[tokio::test(start_paused = true)]
async fn an_app_that_has_shown_that_it_has_no_route_is_not_asked_again() {
    for (code, kind, requests) in
        [(404, "text/plain", 1), (302, "text/plain", 1), (200, "text/html", 2)]
    {
        let asked = Arc::new(AtomicUsize::new(0));
        let count = asked.clone();
        let service = layer().layer(Router::new().fallback(async move || {
            let is_early = count.fetch_add(1, SeqCst) < requests;
            (
                StatusCode::from_u16(if is_early { code } else { 500 }).unwrap(),
                [("content-type", kind)],
            )
        }));
        for _ in 0..3 {
            assert_eq!(ask(&service, "GET", "/livez").await, 200);
        }
        assert_eq!(asked.load(SeqCst), requests, "{code} {kind}");
    }
}

#[tokio::test(start_paused = true)]
async fn in_a_stop_the_app_can_neither_pass_readiness_nor_fail_liveness() {
    let (drain, status) = (Drain::new(), Arc::new(AtomicU16::new(200)));
    let service = DrainLayer::new(&drain).layer(with_probes(&status));
    drain.advance(Phase::LameDuck);
    assert_eq!(ask(&service, "GET", "/readyz").await, 503);
    status.store(500, SeqCst);
    assert_eq!(ask(&service, "GET", "/livez").await, 200);
}

#[test]
fn with_a_body_that_cannot_be_made_only_readiness_believes_an_unproven_failure() {
    let app = answering(|| Response::builder().status(500).body(Body::empty()).unwrap());
    let service = DrainLayer::new(&Drain::new()).layer(app);
    let status = |path| now(service.clone().oneshot(crate::support::get(path))).unwrap().status();
    assert_eq!(BOTH.map(status), [500, 200]);
}

#[tokio::test(start_paused = true)]
async fn one_request_that_the_app_turns_away_does_not_hide_a_route_that_it_has() {
    let status = Arc::new(AtomicU16::default());
    let service = layer().layer(with_probes(&status));
    for (own, told) in [(200, 200), (403, 200), (503, 503)] {
        status.store(own, SeqCst);
        assert_eq!(ask(&service, "GET", "/readyz").await, told);
    }
}
