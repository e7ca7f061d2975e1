//! Sends the requests that it refuses to another instance. Start two:
//!
//! ```text
//! PORT=8080 PEER=127.0.0.1:8081 cargo run --all-features --example route_to_peer
//! PORT=8081 PEER=127.0.0.1:8080 cargo run --all-features --example route_to_peer
//! ```
//!
//! `curl -X POST localhost:8080/drain` drains the first one's API and leaves its port open, so
//! `curl localhost:8080` is then answered by the second.

mod support;

use axum::Router;
use axum::extract::Request;
use axum::routing::{any, post};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tower::{Layer, service_fn};
use tower_drain::http::DrainLayer;
use tower_drain::{BoxError, Report, Shutdown};

#[tokio::main]
async fn main() -> Result<Report, BoxError> {
    tracing_subscriber::fmt().init();
    let shutdown = Shutdown::from_env()?;
    let api = shutdown.drain().child();

    let client = Client::builder(TokioExecutor::new()).build_http();
    let peer = support::setting("PEER", "127.0.0.1:8081".to_owned());
    let to_peer = service_fn(move |mut request: Request| {
        let (client, peer) = (client.clone(), peer.clone());
        async move {
            // Two instances that drain at once must not pass a request back and forth.
            if request.headers_mut().insert("x-rerouted", 1.into()).is_some() {
                return Err::<_, BoxError>("the peer is draining too".into());
            }
            let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
            *request.uri_mut() = format!("http://{peer}{path}").parse()?;
            *request.version_mut() = http::Version::HTTP_11;
            Ok(client.request(request).await?)
        }
    });

    let socket = support::bind("PORT", 8080).await?;
    let here = socket.local_addr()?;
    let routes =
        Router::new().route("/", any(async move |body: String| format!("{here} got {body:?}\n")));
    let routes = DrainLayer::new(&api).fallback(to_peer).layer(routes);
    let app =
        Router::new().route("/drain", post(async move || api.start())).fallback_service(routes);
    shutdown.serve("http", socket, app).await?;
    Ok(shutdown.run().await)
}
