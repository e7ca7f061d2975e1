//! The routes of both Rust services. They know nothing of the stop.

use std::convert::Infallible;
use std::time::Duration;

use axum::Router;
use axum::response::sse::{Event, Sse};
use axum::routing::get;
use futures_util::stream::{self, Stream};
use tokio::time::sleep;

pub fn app() -> Router {
    Router::new().route("/", get("ok")).route("/slow", get(slow)).route("/events", get(events))
}

async fn slow() -> &'static str {
    sleep(Duration::from_secs(6)).await;
    "ok"
}

async fn events() -> Sse<impl Stream<Item = Result<Event, Infallible>>> {
    Sse::new(stream::unfold((), async |()| {
        sleep(Duration::from_millis(500)).await;
        Some((Ok(Event::default().data("tick")), ()))
    }))
}
