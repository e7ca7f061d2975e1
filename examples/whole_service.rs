//! A service in stages: a public axum API, then a worker, then the internal tonic API that both call.
//!
//! Try `curl -X POST localhost:8080/orders/1`, and `curl -X POST localhost:9090/maintenance/10`.

mod support;

use std::time::Duration;

use axum::routing::post;
use axum::{Router, extract::Path, http::StatusCode};
use support::pacer::{Pacer, call_slow};
use tokio::{sync::mpsc, time::sleep};
use tokio_util::task::TaskTracker;
use tonic::{service::Routes, transport::Channel};
use tower_drain::http::{DrainLayer, Probe};
use tower_drain::worker::{Job, Worker};
use tower_drain::{BoxError, Drain, Shutdown};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().init();
    let shutdown = Shutdown::from_env()?;
    Ok(shutdown.run_with(start(&shutdown)).await.into_result()?)
}

async fn start(shutdown: &Shutdown) -> Result<(), BoxError> {
    // They stop in this order, and start in the opposite one.
    let (public, workers, internal) =
        (shutdown.drain(), shutdown.stage("workers"), shutdown.stage("internal"));
    let admin = Router::new()
        .route_service("/readyz", Probe::readiness(&public))
        .route_service("/status", shutdown.status_service())
        .route("/maintenance/{seconds}", post(async move |Path(time)| pause(public, time).await));
    shutdown.admin("admin", axum::serve(support::bind("ADMIN_PORT", 9090).await?, admin));

    shutdown.close_first("telemetry", slowly("telemetry flushed"));
    shutdown.close_first("database", slowly("database closed"));
    let (shipped, mut ledger) = mpsc::channel(64);
    shutdown.actor("ledger", async move {
        while let Some(order) = ledger.recv().await {
            println!("shipped order {order}");
        }
    });

    let socket = support::bind("INTERNAL_PORT", 50051).await?;
    let pricing = Channel::from_shared(format!("http://{}", socket.local_addr()?))?.connect_lazy();
    shutdown.serve("internal", socket, Routes::new(Pacer)).stage(&internal).await?;
    let client = pricing.clone();
    shutdown.check("pricing", move || call_slow(client.clone(), 0));

    let ((orders, queue), client) = (mpsc::channel(1000), pricing.clone());
    let ship = tower::service_fn(move |order| ship(order, client.clone(), shipped.clone()));
    shutdown.worker("shipping", Worker::from_channel(&workers, queue, ship).concurrency(8));

    let receipts = TaskTracker::new();
    shutdown.tracker("receipts", &receipts);
    let order = async move |drain: Drain, Path(order): Path<u64>| {
        let taken = call_slow(pricing, 20).await.is_ok() && orders.send(order).await.is_ok();
        let hurry = drain.cancellation_token(tower_drain::Phase::Cancelling);
        receipts.spawn(async move { hurry.run_until_cancelled(slowly("receipt sent")).await });
        if taken { StatusCode::ACCEPTED } else { StatusCode::BAD_GATEWAY }
    };
    let app = Router::new().route("/orders/{id}", post(order));
    let socket = support::bind("PUBLIC_PORT", 8080).await?;
    shutdown.serve("public", socket, app).layer(DrainLayer::share_drain).await?;
    shutdown.before_close("discovery", slowly("deregistered"));
    Ok(())
}

/// Leaves the load balancer, waits for the requests in flight, and comes back after `seconds`.
async fn pause(drain: Drain, seconds: u64) {
    let maintenance = drain.maintenance("maintenance");
    maintenance.idle().await;
    sleep(Duration::from_secs(seconds)).await;
}

async fn ship(order: Job<u64>, pricing: Channel, done: mpsc::Sender<u64>) -> Result<(), BoxError> {
    call_slow(pricing, 40).await?;
    Ok(done.send(*order).await?)
}

async fn slowly(done: &str) {
    sleep(Duration::from_millis(300)).await;
    println!("{done}");
}
