//! The app that both servers serve. It knows nothing of the crate, and does what its script says.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{Path, State, WebSocketUpgrade};
use axum::response::Response;
use axum::routing::{any, get};
use futures_util::{StreamExt, stream};
use http::HeaderMap;
use http_body_util::BodyExt;
use tokio::sync::{Barrier, Mutex};
use tokio::task::JoinSet;

use crate::script::{Reading, Reply, Script, Wait, filler, rest};

pub struct App {
    script: Arc<Script>,
    everyone: Barrier,
    /// Each gives the number of its request, and how much of the upload it got.
    readers: Mutex<JoinSet<(usize, usize)>>,
}

impl App {
    pub fn new(script: &Arc<Script>) -> Arc<Self> {
        let everyone = Barrier::new(script.asks.len());
        Arc::new(Self { script: script.clone(), everyone, readers: Mutex::default() })
    }

    pub fn router(self: &Arc<Self>) -> Router {
        Router::new().route("/ws", get(echo)).route("/{nth}", any(answer)).with_state(self.clone())
    }

    /// Waits for the next of the uploads that are read after their responses.
    pub async fn next_upload(&self) -> Option<(usize, usize)> {
        self.readers.lock().await.join_next().await.map(Result::unwrap)
    }
}

async fn answer(State(app): State<Arc<App>>, Path(nth): Path<usize>, mut body: Body) -> Response {
    let ask = &app.script.asks[nth];
    let (mut read, mut kept) = (0, None);
    match ask.reading {
        Reading::First => read = read_all(body).await,
        Reading::Late(ms) => {
            rest(ms).await;
            read = read_all(body).await;
        }
        Reading::Echo => return Response::new(body),
        Reading::Afterwards(ms) => {
            let length = ask.upload.length;
            app.readers.lock().await.spawn(async move {
                rest(ms).await;
                (nth, read_up_to(length, body).await)
            });
        }
        Reading::OneFrame => {
            body.frame().await;
            drop(body);
        }
        Reading::Dropped => drop(body),
        Reading::Kept => kept = Some(body),
    }
    match ask.wait {
        Wait::Nothing => {}
        Wait::Time(ms) => rest(ms).await,
        Wait::Everyone => _ = app.everyone.wait().await,
        Wait::Deadline => std::future::pending().await,
    }
    drop(kept);
    let (kind, body) = match reply(ask.reply) {
        body if app.script.is_grpc() => ("application/grpc", with_status(body)),
        body if ask.reply.is_events => ("text/event-stream", body),
        body => ("text/plain", body),
    };
    Response::builder().header("content-type", kind).header("x-read", read).body(body).unwrap()
}

async fn read_all(body: Body) -> usize {
    axum::body::to_bytes(body, usize::MAX).await.map_or(0, |bytes| bytes.len())
}

/// Once it has sent the response, hyper may signal no end of the upload until the next request.
async fn read_up_to(length: usize, body: Body) -> usize {
    let (mut read, is_chunked) = (0, http_body::Body::size_hint(&body).exact().is_none());
    let mut chunks = body.into_data_stream();
    while (is_chunked || read < length)
        && let Some(Ok(chunk)) = chunks.next().await
    {
        read += chunk.len();
    }
    read
}

fn reply(reply: Reply) -> Body {
    let mut first = Bytes::from(filler(reply.length));
    let Some(pause) = reply.pause else { return first.into() };
    let second = first.split_off(reply.length / 2);
    Body::from_stream(stream::iter([(0, first), (pause, second)]).then(async |(ms, half)| {
        rest(ms).await;
        Ok::<_, Infallible>(half)
    }))
}

fn with_status(body: Body) -> Body {
    let status = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
    Body::new(body.with_trailers(async { Some(Ok(status)) }))
}

async fn echo(upgrade: WebSocketUpgrade) -> Response {
    upgrade.on_upgrade(async |mut socket| {
        while let Some(Ok(message)) = socket.recv().await {
            let _ = socket.send(message).await;
        }
    })
}
