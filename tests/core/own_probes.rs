//! A prober hears every failure of the app's own, and nothing else in the app fails a probe.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::response::{Html, IntoResponse};
use axum::routing::get;
use http::StatusCode;
use hyper_util::rt::TokioIo;
use tokio::time::{sleep, timeout};
use tower::{Layer, ServiceExt, service_fn};
use tower_drain::http::DrainLayer;
use tower_drain::server::App;
use tower_drain::{Drain, Phase, Server};

const BOTH: [&str; 2] = ["/readyz", "/livez"];
/// In place of a status: no answer came within Kubernetes' one second.
const HANGS: u16 = 0;
/// In place of a status: a middleware lets the request through.
const WORKS: u16 = 1;

/// Probes an app under the crate's server. The requests pass through memory, so time can be paused.
struct Prober {
    drain: Drain,
    client: hyper::client::conn::http2::SendRequest<Body>,
    _socket: tokio::net::TcpStream,
}

impl Prober {
    async fn of(app: impl App) -> Self {
        let (drain, (near, far)) = (Drain::new(), tokio::io::duplex(1 << 16));
        let (offer, taken) = tokio::sync::oneshot::channel();
        let far = std::sync::Mutex::new(Some((far, offer)));
        let server = Server::new(&drain, "127.0.0.1:0", app).on_accept(move |_| {
            let (far, offer) = far.lock().unwrap().take().unwrap();
            std::future::ready(offer.send(()).map(|()| far).map_err(|()| "the test is over"))
        });
        let address = server.await.unwrap().local_addr().unwrap();
        let _socket = tokio::net::TcpStream::connect(address).await.unwrap();
        taken.await.unwrap();
        let executor = hyper_util::rt::TokioExecutor::new();
        let (client, connection) =
            hyper::client::conn::http2::handshake(executor, TokioIo::new(near)).await.unwrap();
        tokio::spawn(connection);
        Self { drain, client, _socket }
    }

    async fn send(&self, method: &str, host: &str, path: &str) -> u16 {
        let request = Request::builder().method(method).uri(format!("http://{host}{path}"));
        let response = self.client.clone().send_request(request.body(Body::empty()).unwrap());
        let response = timeout(Duration::from_secs(1), response).await;
        response.map_or(HANGS, |response| response.unwrap().status().as_u16())
    }

    async fn both(&self) -> [u16; 2] {
        [self.send("GET", "pod", BOTH[0]).await, self.send("GET", "pod", BOTH[1]).await]
    }
}

/// A status that the test changes while the app runs.
#[derive(Clone)]
struct Dial(Arc<AtomicU16>);

impl Dial {
    fn at(status: u16) -> Self {
        Self(Arc::new(status.into()))
    }

    fn turn(&self, status: u16) {
        self.0.store(status, SeqCst);
    }

    async fn answer(self) -> StatusCode {
        match self.0.load(SeqCst) {
            HANGS => std::future::pending().await,
            status => StatusCode::from_u16(status).unwrap(),
        }
    }

    fn at_path(&self, path: &str) -> Router {
        let dial = self.clone();
        Router::new().route(path, get(|| dial.answer()))
    }

    fn as_probes(&self) -> Router {
        self.at_path(BOTH[0]).merge(self.at_path(BOTH[1]))
    }

    fn before(&self, app: Router) -> Router {
        let dial = self.clone();
        app.layer(from_fn(move |request: Request, next: Next| {
            let dial = dial.clone();
            async move {
                match dial.0.load(SeqCst) {
                    WORKS => next.run(request).await,
                    _ => dial.answer().await.into_response(),
                }
            }
        }))
    }
}

/// Turns away every host but the prober's with `status`.
fn picky(app: Router, status: u16) -> Router {
    app.layer(from_fn(move |request: Request, next: Next| async move {
        match request.uri().host() {
            Some("pod") => next.run(request).await,
            _ => StatusCode::from_u16(status).unwrap().into_response(),
        }
    }))
}

#[tokio::test(start_paused = true)]
async fn the_apps_own_failure_reaches_the_prober_whatever_the_method_and_the_fallback() {
    let dial = Dial::at(200);
    let own = || dial.as_probes();
    let guarded = own().fallback(StatusCode::UNAUTHORIZED);
    for app in [own(), guarded, own().fallback(Html("app")), own().fallback("ok")] {
        let prober = Prober::of(app).await;
        for (own, method) in
            [(503, "OPTIONS"), (HANGS, "GET"), (200, "GET"), (500, "HEAD"), (429, "GET")]
        {
            dial.turn(own);
            for path in BOTH {
                assert_eq!(prober.send(method, "pod", path).await, own, "{method} {path}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_readiness_route_can_fail_with_any_status_but_404() {
    for (own, told) in [(403, 403), (424, 424), (429, 429), (404, 200)] {
        let prober = Prober::of(Dial::at(own).at_path("/readyz")).await;
        assert_eq!(prober.both().await, [told, 200]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_version_that_fails_from_the_start_is_not_ready_and_not_dead() {
    for fault in [500, 503, 429, HANGS] {
        for app in [Dial::at(200).at_path("/readyz"), Router::new()] {
            let middleware = Dial::at(fault);
            let prober = Prober::of(middleware.before(app)).await;
            assert_eq!([prober.both().await, prober.both().await], [[fault, 200]; 2]);
            middleware.turn(WORKS);
            assert_eq!(prober.both().await, [200; 2]);
        }
    }
    let down = service_fn(async |_| Err::<http::Response<Body>, _>("the upstream is down"));
    assert_eq!(Prober::of(down).await.both().await, [503, 200]);
}

#[tokio::test(start_paused = true)]
async fn a_later_failure_of_every_path_is_told_only_of_routes_that_the_app_has() {
    for fault in [500, 429, 401, HANGS] {
        let guarded = Router::new().fallback(StatusCode::UNAUTHORIZED);
        for (app, told) in
            [(Dial::at(200).as_probes(), fault), (Router::new(), 200), (guarded, 200)]
        {
            let middleware = Dial::at(WORKS);
            let prober = Prober::of(middleware.before(app)).await;
            assert_eq!(prober.both().await, [200; 2]);
            middleware.turn(fault);
            assert_eq!(prober.both().await, [told; 2], "{fault}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_that_a_stranger_sends_changes_what_the_prober_hears() {
    for status in [200, 302, 404, 421] {
        let failing = Dial::at(503).as_probes();
        let broken = Dial::at(500).before(Router::new());
        for (app, told) in [(failing, [503; 2]), (broken, [500, 200]), (Router::new(), [200; 2])] {
            let prober = Prober::of(picky(app, status)).await;
            for path in BOTH.repeat(2) {
                prober.send("GET", "stranger", path).await;
                assert_eq!(prober.both().await, told, "{status}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_crowd_of_strangers_does_not_make_the_layer_forget_the_prober() {
    let middleware = Dial::at(WORKS);
    let prober = Prober::of(middleware.before(Router::new())).await;
    prober.both().await;
    for stranger in 0..300 {
        prober.send("GET", &format!("stranger{stranger}"), "/readyz").await;
    }
    middleware.turn(503);
    assert_eq!(prober.both().await, [200; 2]);
    assert_eq!(prober.send("GET", "stranger299", "/readyz").await, 503, "memory has no bound");
}

#[tokio::test(start_paused = true)]
async fn a_route_that_comes_later_is_heard() {
    let dial = Dial::at(404);
    let prober = Prober::of(dial.at_path("/readyz")).await;
    for (own, told) in [(404, 200), (503, 503), (200, 200), (404, 404), (500, 500)] {
        dial.turn(own);
        assert_eq!(prober.both().await, [told, 200]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_route_with_a_parameter_is_not_the_liveness_probe() {
    for statuses in [[500, HANGS, 200], [200, 500, HANGS], [404, 500, 400]] {
        let dial = Dial::at(200);
        let prober = Prober::of(dial.at_path("/{name}")).await;
        let beneath = dial.at_path("/{name}").layer(DrainLayer::new(&Drain::new()));
        for status in statuses {
            dial.turn(status);
            assert_eq!(prober.send("GET", "pod", "/livez").await, 200, "{status}");
            assert_eq!(ask(&beneath, "/livez").await, 200, "{status}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_app_with_no_liveness_route_outlives_a_shedder_that_drops_every_other_request() {
    for app in [Router::new(), Router::new().fallback(Html("app"))] {
        let (dial, count) = (Dial::at(WORKS), Arc::new(AtomicUsize::new(0)));
        let app = dial.before(app).layer(from_fn(move |request: Request, next: Next| {
            let count = count.fetch_add(1, SeqCst);
            dial.turn(if count > 1 && count % 2 == 0 { 503 } else { WORKS });
            next.run(request)
        }));
        let prober = Prober::of(app).await;
        for _ in 0..4 {
            assert_eq!(prober.send("GET", "pod", "/livez").await, 200);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_app_with_no_routes_becomes_ready() {
    let slow = async || (StatusCode::NOT_FOUND, sleep(Duration::from_millis(700)).await);
    assert_eq!(Prober::of(Router::new().fallback(slow)).await.both().await, [200; 2]);
}

#[tokio::test(start_paused = true)]
async fn in_a_stop_the_app_can_neither_pass_readiness_nor_fail_liveness() {
    let dial = Dial::at(200);
    let prober = Prober::of(dial.as_probes()).await;
    prober.drain.advance(Phase::LameDuck);
    assert_eq!(prober.send("GET", "pod", "/readyz").await, 503);
    dial.turn(500);
    assert_eq!(prober.send("GET", "pod", "/livez").await, 200);
}

async fn ask(app: &Router, path: &str) -> u16 {
    let response = app.clone().oneshot(Request::get(path).body(Body::empty()).unwrap());
    crate::support::soon(response).await.unwrap().status().as_u16()
}

#[tokio::test(start_paused = true)]
async fn beneath_router_layer_the_router_says_which_routes_the_app_has() {
    let app = Dial::at(500).as_probes().layer(DrainLayer::new(&Drain::new()));
    assert_eq!([ask(&app, "/readyz").await, ask(&app, "/livez").await], [500; 2]);
}

/// A second request needs a type of body that the layer knows only with a feature.
#[tokio::test(start_paused = true)]
async fn a_bare_layer_asks_once_whatever_the_features_and_takes_no_fallback_for_liveness() {
    let (dial, asked) = (Dial::at(500), Arc::new(AtomicUsize::new(0)));
    let (status, count) = (dial.clone(), asked.clone());
    let app = Router::new().fallback(async move || {
        count.fetch_add(1, SeqCst);
        status.answer().await
    });
    let app = Router::new().fallback_service(DrainLayer::new(&Drain::new()).layer(app));
    for own in [500, 200, 500] {
        dial.turn(own);
        assert_eq!([ask(&app, "/readyz").await, ask(&app, "/livez").await], [own, 200]);
    }
    assert_eq!(asked.load(SeqCst), 6);
}

#[tokio::test(start_paused = true)]
async fn a_readiness_route_that_refuses_is_heard_while_the_fallback_fails() {
    for (fault, told) in [(502, 424), (HANGS, HANGS)] {
        let fallback = Dial::at(fault);
        let app = Dial::at(424).at_path("/readyz").fallback(|| fallback.answer());
        assert_eq!(Prober::of(app).await.send("GET", "pod", "/readyz").await, told);
    }
}

#[tokio::test(start_paused = true)]
async fn a_prober_is_known_again_though_each_of_its_requests_has_an_id() {
    let dial = Dial::at(200);
    let prober = Prober::of(dial.at_path("/readyz")).await;
    for status in [200, 404] {
        dial.turn(status);
        let request = Request::get("http://pod/readyz").header("x-request-id", status);
        let response = prober.client.clone().send_request(request.body(Body::empty()).unwrap());
        assert_eq!(response.await.unwrap().status(), status);
    }
}
