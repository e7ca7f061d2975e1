//! `check_fixture FLAW`: a service on PORT that stops correctly, but for one flaw.
//!
//! Its slow work ends on a step of the stop, not on a timer, so it is in flight at the close on any machine.

use std::env;
use std::error::Error;
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::process::exit;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::ws::{CloseFrame, Message, WebSocketUpgrade};
use axum::extract::{ConnectInfo, Request};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, any, get};
use futures_util::stream::{self, StreamExt};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch::Sender;
use tokio::time::sleep;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Step {
    Serving,
    Signalled,
    Closed,
    Finishing,
}

static STEP: LazyLock<Sender<Step>> = LazyLock::new(|| Sender::new(Step::Serving));

/// Far longer than the lag that the tests use.
const DELAY: Duration = Duration::from_secs(3);

fn flaw_is(flaw: &str) -> bool {
    env::args().nth(1).as_deref() == Some(flaw)
}

fn is_stopping() -> bool {
    *STEP.borrow() != Step::Serving
}

async fn reached(step: Step) {
    STEP.subscribe().wait_for(|now| *now >= step).await.unwrap();
}

/// Gives the first request a good answer at once, so that the run can begin.
fn after_the_first<F>(answer: fn() -> F) -> MethodRouter
where
    F: Future<Output: IntoResponse> + Send + 'static,
{
    let asked = Arc::new(AtomicBool::new(false));
    get(async move || {
        if asked.swap(true, Ordering::Relaxed) {
            answer().await.into_response()
        } else {
            "ok".into_response()
        }
    })
}

async fn quick() -> StatusCode {
    let fails = is_stopping() && flaw_is("sheds");
    if fails { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK }
}

async fn ready() -> StatusCode {
    let fails = is_stopping() && !flaw_is("always-ready");
    if fails { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK }
}

async fn slow() -> StatusCode {
    reached(Step::Finishing).await;
    if flaw_is("gives-up") { StatusCode::INTERNAL_SERVER_ERROR } else { StatusCode::OK }
}

async fn download() -> Body {
    let rest = stream::once(reached(Step::Finishing)).map(|()| "the rest");
    Body::from_stream(stream::iter(["the start"]).chain(rest).map(io::Result::Ok))
}

async fn events(headers: HeaderMap) -> Result<Body, StatusCode> {
    match headers.get("accept") {
        Some(accept) if accept.as_bytes().starts_with(b"text/event-stream") => Ok(download().await),
        _ => Err(StatusCode::NOT_ACCEPTABLE),
    }
}

async fn websocket(upgrade: WebSocketUpgrade) -> Response {
    upgrade.on_upgrade(async |mut socket| {
        reached(if flaw_is("impatient") { Step::Finishing } else { Step::Signalled }).await;
        let frame = CloseFrame { code: 1001, reason: "\x1b[2Jbye".into() };
        socket.send(Message::Close(Some(frame))).await.unwrap();
    })
}

/// Writes a line about each request to the file `orders`.
async fn order(request: Request) {
    let (head, body) = request.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
    let ConnectInfo::<SocketAddr>(peer) = head.extensions.get().unwrap();
    let (method, version, key) = (head.method, head.version, head.headers.get("key"));
    let line = format!("{} {method} {version:?} {key:?} {body:?}\n", peer.port());
    if !(is_stopping() && flaw_is("forgets")) {
        let mut orders = OpenOptions::new().create(true).append(true).open("orders").unwrap();
        orders.write_all(line.as_bytes()).unwrap();
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let app = Router::new()
        .route("/", get(quick))
        .route("/readyz", get(ready))
        .route("/slow", after_the_first(slow))
        .route("/download", after_the_first(download))
        .route("/flaky", after_the_first(|| async { StatusCode::TOO_MANY_REQUESTS }))
        .route("/grpc", get([("grpc-status", "14")]))
        .route("/events", get(events))
        .route("/ws", get(websocket))
        .route("/order", any(order))
        .into_make_service_with_connect_info::<SocketAddr>();

    // With the flaw `abrupt`, SIGTERM has no handler.
    let kind =
        if flaw_is("abrupt") { SignalKind::user_defined1() } else { SignalKind::terminate() };
    let mut stop = signal(kind)?;
    tokio::spawn(async move {
        stop.recv().await;
        if flaw_is("deaf") {
            return;
        }
        STEP.send_replace(Step::Signalled);
        sleep(if flaw_is("hasty") { Duration::ZERO } else { DELAY }).await;
        STEP.send_replace(Step::Closed);
        sleep(Duration::from_millis(100)).await;
        if flaw_is("impatient") {
            exit(0);
        }
        STEP.send_replace(Step::Finishing);
    });

    let listener = TcpListener::bind(format!("127.0.0.1:{}", env::var("PORT")?)).await?;
    axum::serve(listener, app).with_graceful_shutdown(reached(Step::Closed)).await?;
    println!("goodbye");
    exit(if flaw_is("sour") { 3 } else { 0 })
}
