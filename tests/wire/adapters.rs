//! What lets the layer and the listener fit `axum::serve`.

use tokio::net::TcpListener;
use tower::Layer;
use tower_drain::http::DrainLayer;
use tower_drain::net::Listener;
use tower_drain::{Phase, Shutdown};

use crate::common::client::{get, open, read_response};
use crate::common::examples::routes::routes;
use crate::common::until;
use crate::rig::{Rig, bind, usual};

#[tokio::test]
async fn the_layer_around_a_whole_router_can_give_connect_info() {
    let drain = tower_drain::Drain::new();
    let (listener, address) = bind(&drain).await;
    let app = DrainLayer::new(&drain).layer(routes(&drain)).with_connect_info();
    tokio::spawn(axum::serve(listener, app).into_future());
    let mut client = open(address, "/peer").await;
    let own = client.local_addr().unwrap().to_string();
    assert_eq!(read_response(&mut client).await.unwrap(), (200, own));
}

#[tokio::test]
async fn any_listener_for_axum_can_be_wrapped_and_is_closed_by_the_stop() {
    let shutdown = Shutdown::new(usual(60)).unwrap();
    let (drain, socket) = (shutdown.drain(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let listener = Listener::from_axum(&drain, axum::serve::ListenerExt::tap_io(socket, |_| ()));
    let (address, closed) = (listener.local_addr().unwrap(), listener.closed());
    let app = DrainLayer::new(&drain).layer(routes(&drain));
    shutdown.server("axum", axum::serve(listener, app).with_graceful_shutdown(closed));
    let mut queued = open(address, "/slow?ms=10").await;
    shutdown.stop("test");
    drain.advance(Phase::Closing);
    let server = Rig::running(shutdown, address);
    assert_eq!(read_response(&mut queued).await.unwrap().0, 200);
    drop(queued);
    server.expect_clean().await;
    until(async || get(address, "/").await.is_err()).await;
}

#[tokio::test]
async fn the_layer_can_be_served_around_layers_that_change_the_body() {
    let drain = tower_drain::Drain::new();
    let (listener, address) = bind(&drain).await;
    let app = tower::ServiceBuilder::new()
        .layer(DrainLayer::new(&drain))
        .layer(tower_http::compression::CompressionLayer::new())
        .service(routes(&drain));
    tokio::spawn(axum::serve(listener, app).into_future());
    assert_eq!(get(address, "/").await.unwrap(), (200, "hello\n".to_owned()));
}
