//! A route for each kind of request that a stop can meet.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::extract::{ConnectInfo, DefaultBodyLimit, Query, Request, State};
use axum::http::{HeaderMap, Method, Response, StatusCode};
use axum::response::sse::{Event, KeepAlive};
use axum::response::{IntoResponse, Sse};
use axum::routing::{MethodRouter, any, get, post};
use axum::{Extension, Router};
use futures_util::{Stream, StreamExt, stream};
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use tokio::time::sleep;
use tower_drain::Drain;
use tower_drain::http::Endless;
use tower_http::compression::CompressionLayer;

pub type Parameters = Query<HashMap<String, String>>;

pub fn number(Query(parameters): &Parameters, name: &str) -> usize {
    parameters.get(name).and_then(|value| value.parse().ok()).unwrap_or_default()
}

pub fn pause(parameters: &Parameters) -> Duration {
    Duration::from_millis(number(parameters, "ms") as u64)
}

pub fn routes(drain: &Drain) -> Router {
    Router::new()
        .route("/", get("hello\n"))
        .route("/slow", slow())
        .route("/echo", post(async |body: Bytes| body))
        .route(
            "/big",
            get(async |parameters: Parameters| {
                vec![b'x'; number(&parameters, "mb").min(1024) << 20]
            }),
        )
        .route(
            "/kb",
            get(async |parameters: Parameters| {
                vec![b'x'; number(&parameters, "n").min(1 << 20) << 10]
            }),
        )
        .route("/download", get(download).post(download))
        .route("/exempt/download", get(download))
        .route("/healthz", get("healthy\n"))
        .route("/ready", get("the order is ready\n"))
        .route("/plain/events", get(plain_events))
        .route("/plain/ws", get(plain_websocket))
        .route(
            "/marked/ws",
            get(async |upgrade| (Extension(Endless::new()), plain_websocket(upgrade).await)),
        )
        .route("/plain/export", get(async |upgrade: WebSocketUpgrade| upgrade.on_upgrade(export)))
        .route("/plain/push", get(async |upgrade: WebSocketUpgrade| upgrade.on_upgrade(push)))
        .route("/plain/tunnel", any(tunnel))
        .route("/marked/tunnel", any(async |it| (Extension(Endless::new()), tunnel(it).await)))
        .route("/plain/spawn", any(plain_spawn))
        .route("/plain/ingest", post(plain_ingest))
        .route("/ingest", post(ingest))
        .route("/deny", post(StatusCode::FORBIDDEN))
        .route(
            "/events",
            get(async || (Extension(Endless::new()), Sse::new(ticks(Duration::from_millis(100))))),
        )
        .route("/feed", get(feed).layer(CompressionLayer::new()))
        .route("/comments", get(comments))
        .route("/poll", get(long_poll))
        .route(
            "/ws",
            any(async |State(drain), upgrade: WebSocketUpgrade| {
                upgrade.on_upgrade(|socket| echo(socket, drain))
            }),
        )
        .route("/ws-job", any(async |upgrade: WebSocketUpgrade| upgrade.on_upgrade(slow_echo)))
        .route(
            "/peer",
            get(async |ConnectInfo(peer): ConnectInfo<std::net::SocketAddr>| peer.to_string()),
        )
        .route("/pid", get(std::process::id().to_string()))
        .route("/spawn", any(spawn))
        .route("/panic", get(async || -> () { panic!("the handler panicked on request") }))
        .route("/block", get(block))
        .layer(DefaultBodyLimit::disable())
        .with_state(drain.clone())
}

pub fn slow<S: Clone + Send + Sync + 'static>() -> MethodRouter<S> {
    any(async |parameters: Parameters, _: Bytes| sleep(pause(&parameters)).await)
}

fn ticks(every: Duration) -> impl Stream<Item = Result<Event, Infallible>> {
    stream::iter(0_u64..).then(move |tick| async move {
        sleep(every).await;
        Ok(Event::default().data(tick.to_string()))
    })
}

async fn feed(State(drain): State<Drain>) -> impl IntoResponse {
    let line = |_| {
        Ok::<_, Infallible>(
            std::iter::repeat_with(fastrand::lowercase)
                .take(16_000)
                .chain(['\n'])
                .collect::<String>(),
        )
    };
    let lines = Body::from_stream(ticks(Duration::from_millis(10)).map(line));
    let response: Response<_> = ([("content-type", "application/x-ndjson")], lines).into_response();
    Endless::wrap(&drain, response)
}

async fn comments() -> impl IntoResponse {
    let lines = ticks(Duration::from_millis(100)).map(|tick| tick.map(|_| ": ping\n"));
    (Extension(Endless::new()), [("content-type", "text/event-stream")], Body::from_stream(lines))
}

async fn long_poll(State(drain): State<Drain>) -> StatusCode {
    let dismissed = tokio::time::timeout(Duration::from_secs(60), drain.dismissed()).await;
    if dismissed.is_ok() { StatusCode::NO_CONTENT } else { StatusCode::OK }
}

async fn plain_events(parameters: Parameters) -> impl IntoResponse {
    let events = match pause(&parameters) {
        Duration::ZERO => stream::pending().boxed(),
        every => ticks(every).boxed(),
    };
    Sse::new(events).keep_alive(KeepAlive::new().interval(Duration::from_millis(500)))
}

async fn plain_websocket(upgrade: WebSocketUpgrade) -> Response<Body> {
    upgrade.on_upgrade(async |mut socket| echo_all(&mut socket).await)
}

async fn echo_all(socket: &mut WebSocket) {
    while let Some(Ok(message)) = socket.recv().await {
        let _ = socket.send(message).await;
    }
}

async fn export(mut socket: WebSocket) {
    for _ in 0..100 {
        let _ = socket.send(vec![b'x'; 10_000].into()).await;
    }
    let _ = socket.send(Message::Close(None)).await;
}

async fn push(mut socket: WebSocket) {
    while socket.send(vec![b'x'; 60_000].into()).await.is_ok() {
        sleep(Duration::from_millis(1)).await;
    }
}

/// An upgrade that is no WebSocket. It echoes its input.
async fn tunnel(request: Request) -> impl IntoResponse {
    let is_connect = request.method() == Method::CONNECT;
    tokio::spawn(async move {
        let upgraded = hyper::upgrade::on(request).await.ok()?;
        let (mut input, mut output) = tokio::io::split(TokioIo::new(upgraded));
        tokio::io::copy(&mut input, &mut output).await.ok()
    });
    let status = if is_connect { StatusCode::OK } else { StatusCode::SWITCHING_PROTOCOLS };
    (status, [("upgrade", "echo")])
}

async fn echo(mut socket: WebSocket, drain: Drain) {
    tokio::select! {
        () = echo_all(&mut socket) => return,
        () = drain.dismissed() => {}
    }
    let _ = socket
        .send(Message::Close(Some(CloseFrame {
            code: close_code::AWAY,
            reason: "restarting".into(),
        })))
        .await;
}

async fn slow_echo(mut socket: WebSocket) {
    if let Some(Ok(message)) = socket.recv().await {
        sleep(Duration::from_secs(4)).await;
        let _ = socket.send(message).await;
    }
}

async fn download(parameters: Parameters) -> impl IntoResponse {
    Sse::new(ticks(pause(&parameters)).take(number(&parameters, "chunks")))
}

async fn spawn(State(drain): State<Drain>, parameters: Parameters) -> StatusCode {
    let task = drain.spawn("background", background(pause(&parameters)));
    task.map_or(StatusCode::SERVICE_UNAVAILABLE, |_| StatusCode::ACCEPTED)
}

async fn plain_spawn(parameters: Parameters, headers: HeaderMap) -> StatusCode {
    tokio::spawn(async move {
        background(pause(&parameters)).await;
        trace("followed up", &headers);
    });
    StatusCode::ACCEPTED
}

async fn plain_ingest(parameters: Parameters, headers: HeaderMap, body: Body) -> StatusCode {
    tokio::spawn(async move {
        if read_to_end(body).await.is_ok() {
            trace("uploaded", &headers);
            sleep(pause(&parameters)).await;
            trace("followed up", &headers);
        }
    });
    StatusCode::ACCEPTED
}

/// Under a stock server, hyper signals no end of an upload that follows its response.
async fn read_to_end(mut body: Body) -> Result<(), axum::Error> {
    while !body.is_end_stream() && body.frame().await.transpose()?.is_some() {}
    Ok(())
}

/// Prints what has happened after the response to a request, if the request has an `x-id`.
fn trace(event: &str, headers: &HeaderMap) {
    if let Some(id) = headers.get("x-id").and_then(|id| id.to_str().ok()) {
        println!("{event} {id}.");
    }
}

async fn background(time: Duration) {
    sleep(time).await;
    println!("background done");
}

async fn ingest(State(drain): State<Drain>, body: Body) -> StatusCode {
    let task = drain.spawn("ingest", async {
        match axum::body::to_bytes(body, usize::MAX).await {
            Ok(upload) => println!("ingested {}", upload.len()),
            Err(error) => println!("the upload failed: {error}"),
        }
    });
    task.map_or(StatusCode::SERVICE_UNAVAILABLE, |_| StatusCode::ACCEPTED)
}

/// Blocks a runtime thread, as no handler should. With `apart=1` it uses the blocking pool.
async fn block(State(drain): State<Drain>, parameters: Parameters) {
    let time = pause(&parameters);
    let work = move || {
        println!("blocking");
        std::thread::sleep(time);
    };
    if number(&parameters, "apart") == 0 {
        work()
    } else {
        drop(drain.spawn_blocking("blocking", work))
    }
}
