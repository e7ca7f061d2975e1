//! HTTPS, from the PEM files that `CERT` and `KEY` name. It serves them anew when they are renewed.
//! To try it:
//!
//! ```text
//! openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout key.pem -out cert.pem
//! cargo run --all-features --example tls
//! curl --insecure https://localhost:8443
//! ```

mod support;

use axum::Router;
use axum::routing::get;
use support::setting;
use tower_drain::{BoxError, Report, Shutdown};

#[tokio::main]
async fn main() -> Result<Report, BoxError> {
    tracing_subscriber::fmt().init();
    let shutdown = Shutdown::from_env()?;
    let app = Router::new().route("/", get("hello\n"));
    shutdown
        .serve("https", ("127.0.0.1", setting("PORT", 8443)), app)
        .tls(setting("CERT", "cert.pem".to_owned()), setting("KEY", "key.pem".to_owned()))
        .await?;
    Ok(shutdown.run().await)
}
