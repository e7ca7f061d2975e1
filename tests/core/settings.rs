//! The layer's settings for fitting in with a service's own code, and with its proxy.

use axum::Router;
use axum::body::Body;
use http::{Request, Response};
use http_body_util::BodyExt;
use tower::{Layer, ServiceExt};
use tower_drain::http::DrainLayer;
use tower_drain::{Drain, Guard, Phase};

use crate::support::{Task, hello, now, streaming, text};

#[test]
fn envoy_is_told_only_when_the_whole_process_leaves() {
    let tells = |drain: &Drain, header| {
        let request = Request::get("/").header(header, "1").body(()).unwrap();
        let response = now(DrainLayer::new(drain).layer(hello()).oneshot(request)).unwrap();
        response.headers().contains_key("x-envoy-immediate-health-check-fail")
    };
    let (process, envoy) = (Drain::new(), "x-envoy-expected-rq-timeout-ms");
    let child = process.child();
    child.start();
    let maintenance = process.maintenance("compacting");
    assert!(!tells(&process, envoy) && !tells(&child, envoy));
    drop(maintenance);
    for phase in [Phase::LameDuck, Phase::Draining] {
        process.advance(phase);
        assert!(tells(&process, envoy) && tells(&child, envoy) && !tells(&process, "accept"));
    }
}

#[tokio::test]
async fn a_handler_can_take_the_drain_and_a_guard_once_they_are_shared() {
    let (drain, (keep, kept)) = (Drain::new(), std::sync::mpsc::channel());
    let handler = async move |drain: Drain, guard: Guard| {
        keep.send(guard).unwrap();
        drain.in_flight().to_string()
    };
    let (app, layer) = (Router::new().fallback(handler), DrainLayer::new(&drain));
    let call = async |layer: DrainLayer| {
        layer.layer(app.clone()).oneshot(Request::new(Body::empty())).await.unwrap()
    };
    let unshared = call(layer.clone()).await;
    assert!(unshared.status() == 500 && text(unshared).contains("share_drain"));
    assert_eq!(text(call(layer.share_drain()).await), "2");
    drain.start();
    assert_eq!(drain.phase(), Phase::Draining);
    drop(kept);
    assert_eq!(drain.phase(), Phase::Drained);
}

#[test]
fn a_predicate_marks_the_streams_of_other_crates_by_method_path_and_head() {
    for (method, path, status, kind, ends) in [
        ("GET", "/mcp?session=1", 200, "text/event-stream", true),
        ("POST", "/mcp", 200, "text/event-stream", false),
        ("GET", "/answer", 200, "text/event-stream", false),
        ("GET", "/mcp", 200, "text/plain", false),
        ("GET", "/mcp", 500, "text/event-stream", false),
    ] {
        let (_feed, app) =
            streaming(Response::builder().status(status).header("content-type", kind));
        let drain = Drain::new();
        let layer = DrainLayer::new(&drain).endless_if(|method, path, head| {
            method == "GET" && path == "/mcp" && head.headers["content-type"] != "text/plain"
        });
        let request = Request::builder().method(method).uri(path).body(()).unwrap();
        let mut body = now(layer.layer(app).oneshot(request)).unwrap().into_body();
        drain.start();
        let has_ended = Task::default().poll(&mut body.frame()).is_ready();
        assert_eq!(has_ended, ends, "{method} {path} {status} {kind}");
    }
}
