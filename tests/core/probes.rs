use http::{Method, Request, Response};
use http_body::Body;
use tower::{Layer, ServiceExt};
use tower_drain::http::{DrainLayer, Probe};
use tower_drain::{Drain, Phase};

use crate::support::{App, answering, get, hello, now, text};

/// Asks the layer and the stand-alone service, which must agree, and gives the latter's answer.
fn ask(drain: &Drain, path: &str) -> (u16, String) {
    let probe = if path == "/readyz" { Probe::readiness(drain) } else { Probe::liveness() };
    let alone = now(probe.oneshot(get("/anywhere"))).unwrap();
    let layered = now(DrainLayer::new(drain).layer(not_found()).oneshot(get(path))).unwrap();
    assert_eq!(
        [&alone.headers()["cache-control"], &layered.headers()["cache-control"]],
        ["no-store"; 2]
    );
    assert_eq!(drain.in_flight(), 0, "a probe was counted");
    assert_eq!(layered.status(), alone.status());
    (alone.status().as_u16(), text(alone))
}

fn not_found() -> App {
    answering(|| Response::builder().status(404).body("".into()).unwrap())
}

#[test]
fn the_layer_gives_the_kind_of_cause_and_no_reason() {
    let drain = Drain::new();
    let _maintenance = drain.maintenance("secret");
    let response = now(DrainLayer::new(&drain).layer(hello()).oneshot(get("/readyz"))).unwrap();
    assert_eq!(
        (response.status().as_u16(), text(response)),
        (503, "not ready: in maintenance\n".into())
    );
}

#[test]
fn the_usual_health_paths_fail_from_the_signal_on_except_for_browsers_and_customers() {
    let status = |layer: DrainLayer, method: &str, path, header: (&str, &str)| {
        let request = Request::builder().method(method).uri(path).header(header.0, header.1);
        now(layer.layer(hello()).oneshot(request.body(()).unwrap())).unwrap().status().as_u16()
    };
    let (drain, plain) = (Drain::new(), ("accept", "*/*"));
    let layer = || DrainLayer::new(&drain);
    let maintenance = drain.maintenance("compacting");
    assert_eq!(status(layer(), "GET", "/healthz", plain), 200);
    drop(maintenance);
    let child = drain.child();
    child.advance(Phase::LameDuck);
    assert_eq!(status(DrainLayer::new(&child), "GET", "/healthz", plain), 200);

    drain.advance(Phase::LameDuck);
    for path in ["/healthz", "/health", "/healthcheck", "/ready"] {
        for method in ["GET", "HEAD", "OPTIONS"] {
            assert_eq!(status(layer(), method, path, plain), 503, "{method} {path}");
        }
        assert_eq!(status(layer(), "POST", path, plain), 200);
        assert_eq!(status(layer(), "GET", path, ("accept", "text/html,*/*")), 200);
        assert_eq!(status(layer(), "GET", path, ("sec-fetch-site", "same-origin")), 200);
        for credential in ["authorization", "cookie", "x-api-key", "x-amz-security-token"] {
            assert_eq!(status(layer(), "GET", path, (credential, "secret")), 200, "{credential}");
        }
        assert_eq!(status(layer().probe_paths("/r", "/l"), "GET", path, plain), 200);
    }
    assert_eq!(status(layer(), "GET", "/health/records", plain), 200);
    assert_eq!(status(layer(), "GET", "/ready?shop=4", plain), 200);
}

#[test]
fn readiness_is_held_back_while_any_hold_lasts_and_says_why() {
    let drain = Drain::new();
    assert_eq!(ask(&drain, "/readyz"), (200, "ok\n".into()));
    let (warming, offline) =
        (drain.hold_readiness("warming up"), drain.hold_readiness("no database"));
    assert_eq!(ask(&drain, "/readyz"), (503, "not ready: warming up; no database\n".into()));
    assert_eq!(ask(&drain, "/livez").0, 200);
    assert!(drain.admit().is_ok());
    drop(warming);
    assert_eq!(ask(&drain, "/readyz"), (503, "not ready: no database\n".into()));
    drop(offline);
    assert_eq!(ask(&drain, "/readyz").0, 200);
}

#[test]
fn after_the_signal_readiness_never_recovers_and_liveness_stays_good() {
    let drain = Drain::new();
    let hold = drain.hold_readiness("warming up");
    drain.advance(Phase::LameDuck);
    drop(hold);
    for phase in [Phase::LameDuck, Phase::Drained] {
        drain.advance(phase);
        assert_eq!(ask(&drain, "/readyz"), (503, "not ready: shutting down\n".into()));
        assert_eq!(ask(&drain, "/livez").0, 200);
    }
}

#[test]
fn a_reason_is_escaped_and_bounded() {
    let drain = Drain::new();
    let _hold = drain.hold_readiness(format!("\"a\"\r\n\u{1b}\u{202e}é{}", "x".repeat(9999)));
    let reason = drain.readiness().unwrap_err().to_string();
    assert!(
        reason.starts_with(r#""a"\r\n\u{1b}\u{202e}éx"#) && reason.ends_with("x..."),
        "{reason}"
    );
    assert_eq!(reason.len(), 203);
}

#[test]
fn head_gets_the_headers_alone_and_other_methods_are_not_probes() {
    let request = |method| Request::builder().method(method).uri("/livez?full=1").body(()).unwrap();
    let service = DrainLayer::new(&Drain::new()).layer(not_found());
    assert_eq!(now(service.clone().oneshot(request(Method::OPTIONS))).unwrap().status(), 200);
    let head = now(service.clone().oneshot(request(Method::HEAD))).unwrap();
    assert!(head.is_end_stream() && head.headers()["content-length"] == "3");
    assert_eq!(now(service.oneshot(request(Method::POST))).unwrap().status(), 404);
    let refused = now(Probe::liveness().oneshot(request(Method::POST))).unwrap();
    assert!(refused.status() == 405 && refused.headers()["allow"] == "GET, HEAD, OPTIONS");
}

#[test]
fn probes_can_be_moved_or_left_to_the_application() {
    let drain = Drain::new();
    drain.start();
    let layer = DrainLayer::new(&drain).probe_paths("/ready", "/alive");
    let body =
        |layer: &DrainLayer, path| text(now(layer.layer(hello()).oneshot(get(path))).unwrap());
    assert_eq!(body(&layer, "/ready"), "not ready: shutting down\n");
    assert_eq!(body(&layer, "/alive"), "ok\n");
    assert_eq!(body(&layer, "/livez"), "shutting down\n");
    assert_eq!(body(&layer.clone().forward_probes(), "/ready"), "hello");
    assert_eq!(body(&layer.forward_probes().probe_paths("/r", "/l"), "/l"), "hello");
}

#[test]
fn a_grpc_health_check_is_a_probe_and_nothing_else_under_its_path_is() {
    let drain = Drain::new();
    drain.start();
    for (method, name, kind, is_exempt) in [
        ("POST", "Check", "application/grpc", true),
        ("POST", "Other", "application/grpc", false),
        ("POST", "Check", "text/plain", false),
        ("GET", "Check", "application/grpc", false),
    ] {
        let request =
            Request::builder().method(method).uri(format!("/grpc.health.v1.Health/{name}"));
        let request = request.header("content-type", kind).body(()).unwrap();
        let response = now(DrainLayer::new(&drain).layer(hello()).oneshot(request)).unwrap();
        assert_eq!(text(response) == "hello", is_exempt, "{method} {name} {kind}");
    }
}
