//! The layer with a hand-written shutdown path. It needs none of the crate's features.

use std::process::ExitCode;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use tokio::time::{sleep, timeout};
use tower::Layer;
use tower_drain::http::DrainLayer;
use tower_drain::{BoxError, Drain, Phase};

#[tokio::main]
async fn main() -> Result<ExitCode, BoxError> {
    // Registered first: a signal that comes before its handler kills the process.
    #[cfg(unix)]
    let mut signal = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut signal = tokio::signal::windows::ctrl_c()?;

    let drain = Drain::new();
    let app = Router::new().route("/slow", get(|| sleep(Duration::from_secs(2))));
    let port = std::env::var("PORT").map_or(Ok(8080), |port| port.parse())?;
    let socket = tokio::net::TcpListener::bind(("127.0.0.1", port)).await?;
    println!("listening on {}", socket.local_addr()?);
    let app = Router::new().fallback_service(DrainLayer::new(&drain).layer(app));
    let server = axum::serve(socket, app);
    let server =
        tokio::spawn(server.with_graceful_shutdown(drain.reached(Phase::Closing)).into_future());

    signal.recv().await;
    drain.advance(Phase::LameDuck);
    sleep(Duration::from_secs(1)).await; // for the load balancer to see readiness fail
    drain.start();
    let drained = timeout(Duration::from_secs(20), drain.drained()).await.is_ok();
    println!("database closed");

    // The work is over, but the last responses may not have reached their sockets.
    let flushed = matches!(timeout(Duration::from_secs(5), server).await, Ok(Ok(Ok(()))));
    Ok(if drained && flushed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
