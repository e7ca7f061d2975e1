//! The layer speaks in each protocol's own terms.

use axum::body::Body;
use axum::routing::post;
use axum::{Extension, Router};
use http::Request;
use http_body_util::BodyExt;
use tokio::net::TcpStream;
use tower::Layer;
use tower_drain::Drain;
use tower_drain::http::{DrainLayer, Endless};

use crate::common::client::{http2, http2_read};
use crate::common::examples::routes::routes;
use crate::common::soon;
use crate::rig::{Rig, bind};

#[tokio::test]
async fn the_layers_own_answers_to_head_have_no_body_over_http2() {
    let drain = Drain::new();
    let (listener, address) = bind(&drain).await;
    let child = drain.child();
    child.start();
    let app = DrainLayer::new(&child).layer(routes(&drain));
    tokio::spawn(axum::serve(listener, app).into_future());
    let (mut client, _connection) = http2(TcpStream::connect(address).await.unwrap()).await;
    for path in ["/", "/readyz"] {
        let request = Request::head(format!("http://test{path}")).body(()).unwrap();
        let response = soon(client.send_request(request, true).unwrap().0).await.unwrap();
        assert_eq!(response.status(), 503);
        assert_eq!(http2_read(response.into_body()).await.unwrap(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn an_endless_stream_ends_though_a_task_still_reads_its_request() {
    let chat = async |request: Body| {
        tokio::spawn(request.collect());
        let replies = futures_util::stream::pending::<std::io::Result<String>>();
        let kind = [("content-type", "application/grpc")];
        (kind, Extension(Endless::new()), Body::from_stream(replies))
    };
    let server = Rig::in_memory_with(|drain| {
        Router::new().route("/", post(chat)).layer(DrainLayer::new(drain))
    });
    let (mut client, _connection) = http2(server.connect()).await;
    let request = Request::post("http://test/").header("content-type", "application/grpc");
    let (response, _still_open) = client.send_request(request.body(()).unwrap(), false).unwrap();
    let mut replies = soon(response).await.unwrap().into_body();
    server.expect_clean().await;
    assert_eq!(soon(replies.trailers()).await.unwrap().unwrap()["grpc-status"], "14");
}
