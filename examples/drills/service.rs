//! An ordinary service, put together from the environment, that hands its work on in every way.
//!
//! `/HOW/ID/MS` is acknowledged at once. `MS` later the work is stored, and `done ID.` is printed.
//!
//! | variable | is |
//! |---|---|
//! | `UPSTREAM` | the URL of the store |
//! | `POOL` | `warm` or `lazy`, for when the store's pool connects, or `none` |
//! | `CLIENT` | `state` or `static`, for where another client that has a connection is kept |
//! | `WRITER` | `plain`, `background` or `actor` |
//! | `LOOP` | `plain`, or `declared` or `undeclared` for one that is given to `background` |
//! | `LOOP_SENDS` | `true` gives the loop one of the writer's senders |
//! | `HOOKS` | the time of each hook, in milliseconds. The first closes the store |

#[path = "../support/mod.rs"]
mod support;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::get;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use support::setting;
use tokio::runtime::Handle;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::time::sleep;
use tower_drain::{BoxError, Report, Shutdown};

type Client = hyper_util::client::legacy::Client<HttpConnector, String>;

const BATCH: usize = 4;

fn text(name: &str) -> String {
    setting(name, String::new())
}

fn client() -> Client {
    hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build_http()
}

async fn call(client: &Client) -> Result<(), BoxError> {
    client.get(text("UPSTREAM").parse()?).await?;
    Ok(())
}

/// It has no pool once it is closed.
#[derive(Clone)]
struct Store(Arc<Mutex<Option<Client>>>);

impl Store {
    async fn write(&self, ids: &[u32]) {
        let pool = self.0.lock().map(|pool| pool.clone()).unwrap_or_default();
        let Some(pool) = pool else { return };
        if text("POOL") == "none" || call(&pool).await.is_ok() {
            ids.iter().for_each(|id| println!("done {id}."));
        }
    }
}

async fn write_batches(mut rows: UnboundedReceiver<(u32, Duration)>, store: Store) {
    let mut batch = Vec::new();
    while let Some((id, time)) = rows.recv().await {
        sleep(time).await;
        batch.push(id);
        if batch.len() == BATCH {
            store.write(&std::mem::take(&mut batch)).await;
        }
    }
    store.write(&batch).await;
}

async fn tick<T>(_held: impl Send) -> T {
    loop {
        sleep(Duration::from_secs(1)).await;
    }
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<Report, BoxError> {
    tracing_subscriber::fmt().init();
    let shutdown = Shutdown::from_env()?;
    let (pool, other) = (client(), client());
    if text("POOL") == "warm" {
        call(&pool).await?;
    }
    if !text("CLIENT").is_empty() {
        call(&other).await?;
    }
    let _static = (text("CLIENT") == "static").then(|| other.clone());
    let store = Store(Arc::new(Mutex::new(Some(pool))));

    let (sender, rows) = unbounded_channel();
    let writer = write_batches(rows, store.clone());
    match text("WRITER").as_str() {
        "plain" => drop(tokio::spawn(writer)),
        "background" => _ = shutdown.background("writer", writer),
        "actor" => _ = shutdown.actor("writer", writer),
        _ => drop(writer),
    }
    let held = setting("LOOP_SENDS", false).then(|| sender.clone());
    match text("LOOP").as_str() {
        "plain" => drop(tokio::spawn(tick::<()>(held))),
        "declared" => _ = shutdown.background("loop", tick::<std::convert::Infallible>(held)),
        "undeclared" => _ = shutdown.background("loop", tick::<()>(held)),
        _ => drop(held),
    }
    for time in text("HOOKS").split_whitespace() {
        let (time, store) = (Duration::from_millis(time.parse()?), store.clone());
        shutdown.close("store", async move {
            drop(store.0.lock().map(|mut pool| pool.take()));
            sleep(time).await;
        });
    }

    let drain = shutdown.drain();
    let hand_on = async move |Path((how, id, ms)): Path<(String, u32, u64)>| {
        let (_state, time, runtime) = (&other, Duration::from_millis(ms), Handle::current());
        let work = async move {
            sleep(time).await;
            store.write(&[id]).await;
        };
        let is_taken = match how.as_str() {
            "row" => sender.send((id, time)).is_ok(),
            "counted" => drain.spawn("work", work).is_ok(),
            "blocking" => {
                tokio::task::spawn_blocking(move || runtime.block_on(work));
                true
            }
            "thread" => std::thread::Builder::new().spawn(move || runtime.block_on(work)).is_ok(),
            _ => {
                tokio::spawn(work);
                true
            }
        };
        if is_taken { StatusCode::ACCEPTED } else { StatusCode::SERVICE_UNAVAILABLE }
    };
    let app = Router::new().route("/{how}/{id}/{ms}", get(hand_on));
    shutdown.serve("http", "127.0.0.1:0", app).await?;
    Ok(shutdown.run().await)
}
