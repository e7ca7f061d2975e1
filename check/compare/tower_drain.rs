//! tower-drain's stop, with its default settings.

mod routes;

use tower_drain::{BoxError, Report, Shutdown};

#[tokio::main]
async fn main() -> Result<Report, BoxError> {
    let shutdown = Shutdown::from_env()?;
    let address = format!("127.0.0.1:{}", std::env::var("PORT")?);
    shutdown.serve("http", address, routes::app()).await?;
    Ok(shutdown.run().await)
}
