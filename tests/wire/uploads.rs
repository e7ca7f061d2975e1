//! Uploads that go on after their response.

use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::routing::post;
use http::{Request, StatusCode};
use http_body_util::BodyExt;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, DuplexStream};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::sleep;
use tower_drain::http::DrainLayer;
use tower_drain::shutdown::WorkKind;
use tower_drain::{Drain, Phase};

use crate::common::client::{http2, read_response};
use crate::common::soon;
use crate::idle::cut;
use crate::pipes::settle;
use crate::rig::{Rig, bind, usual};

const STEPS: usize = 100;
const STEP: Duration = Duration::from_millis(200);

/// Its one route answers at once, reads on in a plain task, and tells how much it got.
fn app() -> (Router, UnboundedReceiver<Option<usize>>) {
    let (tell, lengths) = unbounded_channel();
    let ingest = async move |body: Body| {
        tokio::spawn(async move {
            tell.send(body.collect().await.ok().map(|all| all.to_bytes().len()))
        });
        StatusCode::ACCEPTED
    };
    let app = Router::new().route("/", post(ingest)).route("/deny", post(StatusCode::FORBIDDEN));
    (app, lengths)
}

fn start() -> (Rig<UnboundedSender<DuplexStream>>, UnboundedReceiver<Option<usize>>) {
    let (app, lengths) = app();
    (
        Rig::in_memory_within(usual(60).delay(STEP * 11 / 2), |drain| {
            app.layer(DrainLayer::new(drain))
        }),
        lengths,
    )
}

async fn ask(client: &mut (impl AsyncRead + AsyncWrite + Unpin), path: &str) -> u16 {
    let head = format!("POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {STEPS}\r\n\r\n");
    client.write_all(head.as_bytes()).await.unwrap();
    read_response(client).await.unwrap().0
}

async fn trickle(mut client: DuplexStream) {
    for _ in 0..STEPS {
        sleep(STEP).await;
        if client.write_all(b"x").await.is_err() {
            return;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn over_http1_it_is_read_to_its_end() {
    let (server, mut lengths) = start();
    let mut client = server.connect();
    assert_eq!(ask(&mut client, "/").await, 202);
    server.shutdown.stop("test");
    trickle(client).await;
    assert_eq!(soon(lengths.recv()).await, Some(Some(STEPS)));
    server.expect_clean().await;
}

#[tokio::test]
async fn one_that_was_answered_in_the_delay_keeps_the_server_from_being_told() {
    let drain = Drain::new();
    let (listener, address) = bind(&drain).await;
    let (app, mut lengths) = app();
    let closed = listener.closed();
    let server = axum::serve(listener, app.layer(DrainLayer::new(&drain)));
    let server = tokio::spawn(server.with_graceful_shutdown(closed).into_future());
    drain.advance(Phase::LameDuck);
    let mut client = tokio::net::TcpStream::connect(address).await.unwrap();
    client.set_nodelay(true).unwrap();
    assert_eq!(ask(&mut client, "/").await, 202);
    for step in 0..STEPS {
        if step == 10 {
            drain.advance(Phase::Closing);
        }
        sleep(STEP / 10).await;
        client.write_all(b"x").await.unwrap();
    }
    assert_eq!(soon(lengths.recv()).await, Some(Some(STEPS)));
    soon(server).await.unwrap().unwrap();
}

/// hyper gives up such an upload when it is told to shut down, which this server is at `Closing`.
#[tokio::test(start_paused = true)]
async fn one_that_was_answered_in_the_delay_is_reported_if_it_is_cut() {
    for (path, is_lost) in [("/", true), ("/deny", false)] {
        let (server, mut lengths) = start();
        let mut client = server.connect();
        server.stop_until(Phase::LameDuck).await;
        ask(&mut client, path).await;
        tokio::spawn(trickle(client));
        let lost = is_lost.then_some((WorkKind::Connection, "upload not read"));
        let report = server.report().await;
        assert_eq!(lengths.try_recv().ok(), is_lost.then_some(None));
        assert_eq!(cut(&report), lost.as_slice(), "{report}");
    }
}

#[tokio::test(start_paused = true)]
async fn over_http2_it_holds_the_hooks_only_while_it_is_read() {
    let (server, mut lengths) = start();
    let (client, _connection) = http2(server.connect()).await;
    let ask = async |path| {
        let request = Request::post(format!("http://test{path}")).body(()).unwrap();
        let ready = client.clone().ready().await;
        let (response, upload) = ready.unwrap().send_request(request, false).unwrap();
        soon(response).await.unwrap();
        upload
    };
    let (mut upload, _ignored) = (ask("/").await, ask("/deny").await);
    settle().await;
    server.shutdown.stop("test");
    for step in 1..=STEPS {
        sleep(STEP).await;
        assert!(server.drain.phase() < Phase::Drained);
        upload.send_data(Bytes::from("x"), step == STEPS).unwrap();
    }
    assert_eq!(soon(lengths.recv()).await, Some(Some(STEPS)));
    server.expect_clean().await;
}
