//! Work behind a response, written with no thought of the stop.

use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::any;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tower_drain::Shutdown;
use tower_drain::shutdown::Outcome;

use crate::routes::{Parameters, number, pause};
use crate::support::setting;

/// Starts the writer and the loop that the environment asks for, and returns their routes.
pub fn start(shutdown: &Shutdown) -> Router {
    let (sender, mut rows) = mpsc::unbounded_channel();
    run_as(shutdown, "DRILL_WRITER", async move {
        let mut written = 0;
        while let Some(()) = rows.recv().await {
            sleep(Duration::from_millis(50)).await;
            written += 1;
        }
        println!("wrote {written}");
    });
    run_as(shutdown, "DRILL_LOOP", async {
        loop {
            sleep(Duration::from_secs(1)).await;
        }
    });
    let audit = async move |parameters: Parameters| match (0..number(&parameters, "rows"))
        .try_for_each(|_| sender.send(()))
    {
        Ok(()) => StatusCode::ACCEPTED,
        Err(_) => StatusCode::SERVICE_UNAVAILABLE,
    };
    let blocking = async |parameters: Parameters| {
        tokio::task::spawn_blocking(move || {
            std::thread::sleep(pause(&parameters));
            println!("background done");
        });
        StatusCode::ACCEPTED
    };
    Router::new()
        .route("/audit", any(audit))
        .route("/plain/blocking", any(blocking))
        .route("/metrics", any(()))
}

fn run_as(
    shutdown: &Shutdown,
    variable: &str,
    task: impl Future<Output: Outcome + Send> + Send + 'static,
) {
    match setting(variable, String::new()).as_str() {
        "plain" => drop(tokio::spawn(task)),
        "background" => _ = shutdown.background(variable, task),
        _ => {}
    }
}
