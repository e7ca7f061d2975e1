//! Server-sent events, a long poll and a WebSocket, and how each is told to stop.
//!
//! Try `curl localhost:8080/events`, and press Ctrl-C in the server's terminal.

mod support;

use std::convert::Infallible;
use std::time::Duration;

use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::http::StatusCode;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response, Sse};
use axum::routing::get;
use axum::{Extension, Router};
use futures_util::{StreamExt, stream};
use tokio::time::{sleep, timeout};
use tower_drain::http::{DrainLayer, Endless};
use tower_drain::{BoxError, Drain, Guard, Report, Shutdown};

#[tokio::main]
async fn main() -> Result<Report, BoxError> {
    tracing_subscriber::fmt().init();
    let shutdown = Shutdown::from_env()?;
    let app = Router::new()
        .route("/events", get(events))
        .route("/poll", get(long_poll))
        .route("/ws", get(websocket));
    let socket = support::bind("PORT", 8080).await?;
    shutdown.serve("http", socket, app).layer(DrainLayer::share_drain).await?;
    Ok(shutdown.run().await)
}

/// The mark is all it takes: the layer ends the stream between two events.
async fn events() -> impl IntoResponse {
    let ticks = stream::iter(0_u64..).then(async |tick| {
        sleep(Duration::from_millis(100)).await;
        Ok::<_, Infallible>(Event::default().data(tick.to_string()))
    });
    (Extension(Endless::new()), Sse::new(ticks))
}

async fn long_poll(drain: Drain) -> Response {
    tokio::select! {
        () = sleep(Duration::from_secs(60)) => "news\n".into_response(),
        () = drain.dismissed() => StatusCode::NO_CONTENT.into_response(),
    }
}

/// The mark alone would close this too. A handler closes its own socket if it has more to do, and
/// the guard covers what it does after that.
async fn websocket(drain: Drain, guard: Guard, upgrade: WebSocketUpgrade) -> Response {
    upgrade.on_upgrade(async move |mut socket| {
        tokio::select! {
            _ = echo(&mut socket) => {}
            () = drain.dismissed() => {
                let going_away = CloseFrame { code: close_code::AWAY, reason: "restarting".into() };
                // A client that has stopped reading would never take it.
                let close = socket.send(Message::Close(Some(going_away)));
                _ = timeout(Duration::from_secs(1), close).await;
            }
        }
        drop(socket);
        println!("session saved");
        // A closure takes the guard only if it names it.
        drop(guard);
    })
}

async fn echo(socket: &mut WebSocket) -> Result<(), axum::Error> {
    while let Some(message) = socket.recv().await {
        socket.send(message?).await?;
    }
    Ok(())
}
