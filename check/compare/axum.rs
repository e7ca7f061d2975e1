//! axum's documented stop, `with_graceful_shutdown`, after DELAY seconds.

mod routes;

use std::env;
use std::error::Error;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let delay = Duration::from_secs(env::var("DELAY")?.parse()?);
    let mut terminate = signal(SignalKind::terminate())?;
    let listener = TcpListener::bind(format!("127.0.0.1:{}", env::var("PORT")?)).await?;
    let stop = async move {
        terminate.recv().await;
        tokio::time::sleep(delay).await;
    };
    Ok(axum::serve(listener, routes::app()).with_graceful_shutdown(stop).await?)
}
