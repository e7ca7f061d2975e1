//! What a real browser makes of the server.
#![cfg(unix)]

use std::process::Stdio;

use axum::Router;
use axum::extract::{Request, WebSocketUpgrade};
use axum::response::Html;
use axum::routing::get;
use tokio::sync::mpsc;
use tower::{Layer, ServiceExt};
use tower_drain::http::DrainLayer;
use tower_drain::{Drain, Server};

use crate::common::soon;
use crate::rig::{ANY_PORT, tls_config};

const PAGE: &str = "<script>
const source = new EventSource('/events');
source.onmessage = event => fetch('/say?' + event.data);
source.onerror = () => source.readyState == EventSource.CLOSED && fetch('/say?gave-up');
</script>";

#[tokio::test]
#[ignore = "needs chromium on PATH"]
async fn an_event_source_reconnects_after_a_refusal() {
    let (leaving, (say, mut said)) = (Drain::new(), mpsc::unbounded_channel());
    leaving.start();
    let events =
        Router::new().fallback(([("content-type", "text/event-stream")], "data: back\n\n"));
    // The first request meets an instance that is draining, and the next meets its successor.
    let drains = std::sync::Arc::new(std::sync::Mutex::new(vec![leaving]));
    let balance = async move |request: Request| {
        let drain = drains.lock().unwrap().pop().unwrap_or_default();
        DrainLayer::new(&drain).layer(events).oneshot(request).await.unwrap()
    };
    let app = Router::<()>::new()
        .route("/", get(Html(PAGE)))
        .route("/events", get(balance))
        .route("/say", get(async move |uri: http::Uri| say.send(uri.to_string()).unwrap()));
    let address = Server::new(&Drain::new(), ANY_PORT, app).await.unwrap().local_addr().unwrap();

    let heard = visit(format!("http://{address}/"), &mut said).await;
    assert_eq!(heard, "/say?back");
}

const SOCKET_PAGE: &str = "<script>
const socket = new WebSocket('wss://' + location.host + '/socket');
socket.onmessage = event => fetch('/say?' + event.data);
socket.onerror = () => fetch('/say?failed');
</script>";

#[tokio::test]
#[ignore = "needs chromium on PATH"]
async fn a_websocket_on_a_route_made_with_get_opens_under_tls() {
    let (say, mut said) = mpsc::unbounded_channel();
    let greet = async |upgrade: WebSocketUpgrade| {
        upgrade.on_upgrade(async |mut socket| {
            socket.send("open".into()).await.unwrap();
            socket.recv().await;
        })
    };
    let tell = async move |request: Request| {
        say.send(format!("{:?} {}", request.version(), request.uri())).unwrap()
    };
    let app = Router::new()
        .route("/", get(Html(SOCKET_PAGE)))
        .route("/socket", get(greet))
        .route("/say", get(tell));
    let server = Server::new(&Drain::new(), ANY_PORT, app).tls_config(tls_config(false));
    let heard =
        visit(format!("https://{}/", server.await.unwrap().local_addr().unwrap()), &mut said).await;
    assert!(heard.starts_with("HTTP/2") && heard.ends_with("/say?open"), "{heard}");
}

/// Opens the page, and gives the first thing that it says.
async fn visit(url: String, said: &mut mpsc::UnboundedReceiver<String>) -> String {
    let profile = tempfile::tempdir().unwrap();
    let mut browser = tokio::process::Command::new("chromium")
        .args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"])
        .args(["--disable-background-networking", "--disable-component-update"])
        .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"))
        .arg(format!("--user-data-dir={}", profile.path().display()))
        .args(["--ignore-certificate-errors", &url])
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()
        .expect("cannot run chromium");
    let heard = soon(said.recv()).await;
    // On SIGTERM it ends its own child processes.
    let id = rustix::process::Pid::from_raw(browser.id().unwrap() as i32).unwrap();
    rustix::process::kill_process(id, rustix::process::Signal::TERM).unwrap();
    soon(browser.wait()).await.unwrap();
    heard.unwrap()
}
