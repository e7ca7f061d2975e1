use std::time::Duration;

use axum::extract::WebSocketUpgrade;
use axum::response::sse::{Event, Sse};
use axum::routing::get;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower_drain::Phase;
use tower_drain::http::{DrainLayer, Endless};
use tower_drain::shutdown::WorkKind;

use crate::common::client::{self, read_head, read_response, read_rest, send, upgrade};
use crate::common::examples::routes::routes;
use crate::idle::cut;
use crate::pipes::settle;
use crate::rig::{Kind, Rig, bind, on_both};

#[tokio::test(start_paused = true)]
async fn a_finite_event_stream_runs_to_its_end() {
    let server = Rig::in_memory();
    let mut client = server.connect();
    send(&mut client, "/download?chunks=40&ms=1000").await;
    read_head(&mut client).await.unwrap();
    server.shutdown.stop("test");
    assert!(read_rest(&mut client).await.unwrap().ends_with(b"data: 39\n\n\r\n0\r\n\r\n"));
    server.expect_clean().await;
}

#[tokio::test]
async fn endless_events_long_polls_and_websockets_are_sent_away() {
    on_both([Kind::Axum, Kind::Hyper], 60, async |server| {
        let (mut events, mut poll) = (
            client::open(server.address, "/events").await,
            client::open(server.address, "/poll").await,
        );
        let mut socket = server.tcp().await;
        assert!(upgrade(&mut socket, "/ws").await.starts_with("http/1.1 101"));
        server.in_flight(3).await;
        server.expect_clean().await;

        assert!(read_rest(&mut events).await.unwrap().ends_with(b"\n\n\r\n0\r\n\r\n"));
        assert_eq!(read_response(&mut poll).await.unwrap().0, 204);
        let close = read_rest(&mut socket).await.unwrap();
        assert_eq!((close[0], u16::from_be_bytes([close[2], close[3]])), (0x88, 1001));
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_websocket_is_work_after_its_server_has_returned_until_it_is_cut() {
    let deaf = async |upgrade: WebSocketUpgrade| {
        upgrade.on_upgrade(async |socket| {
            let (output, input) = futures_util::StreamExt::split(socket);
            let _ = futures_util::StreamExt::forward(input, output).await;
        })
    };
    let server = Rig::in_memory_with(|drain| {
        axum::Router::new().route("/chat", get(deaf)).layer(DrainLayer::new(drain))
    });
    let mut socket = server.connect();
    assert!(upgrade(&mut socket, "/chat").await.contains("connection: upgrade"));
    settle().await;
    server.stop_until(Phase::Draining).await;
    tokio::time::sleep(Duration::from_secs(40)).await;
    socket.write_all(b"\x81\x81\0\0\0\0x").await.unwrap();
    assert_eq!((socket.read_u16().await.unwrap(), server.drain.in_flight()), (0x8101, 1));
    assert_eq!(cut(&server.report().await), [(WorkKind::Request, "GET /chat")]);
    assert_eq!(server.drain.phase(), Phase::Drained);
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_that_is_the_last_work_keeps_the_drain_open() {
    let slow = async |upgrade: WebSocketUpgrade| {
        tokio::time::sleep(Duration::from_secs(5)).await;
        upgrade.on_upgrade(async |mut socket| drop(socket.recv().await))
    };
    let server = Rig::in_memory_with(|drain| {
        axum::Router::new().route("/", get(slow)).layer(DrainLayer::new(drain))
    });
    let mut socket = server.connect();
    tokio::join!(upgrade(&mut socket, "/"), async {
        settle().await;
        server.shutdown.stop("test");
    });
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert_eq!((server.drain.phase(), server.drain.in_flight()), (Phase::Draining, 1));
    drop(socket);
    server.expect_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_websocket_belongs_to_the_drain_of_its_layer() {
    let mut tenant = None;
    let server = Rig::in_memory_with(|drain| {
        routes(drain).layer(DrainLayer::new(tenant.insert(drain.child())))
    });
    let (tenant, mut socket) = (tenant.unwrap(), server.connect());
    upgrade(&mut socket, "/ws").await;
    settle().await;
    assert_eq!(tenant.in_flight(), 1);
    tenant.cut();
    assert!(read_rest(&mut socket).await.unwrap().is_empty());
    assert_eq!([tenant.phase(), server.drain.phase()], [Phase::Drained, Phase::Serving]);
}

#[tokio::test(start_paused = true)]
async fn a_quiet_stream_is_not_taken_for_stalled_while_a_server_has_yet_to_be_told() {
    let quiet = async || {
        let events = futures_util::stream::pending::<std::io::Result<Event>>();
        (axum::Extension(Endless::new()), Sse::new(events))
    };
    let server = Rig::in_memory_with(|drain| {
        axum::Router::new().route("/", get(quiet)).layer(DrainLayer::new(drain))
    });
    let closed = bind(&server.drain).await.0.closed();
    let mut client = server.connect();
    send(&mut client, "/").await;
    read_head(&mut client).await.unwrap();
    server.stop_until(Phase::Closing).await;
    tokio::time::sleep(Duration::from_secs(5)).await;
    closed.await;
    assert!(read_rest(&mut client).await.unwrap().ends_with(b"0\r\n\r\n"));
    server.expect_clean().await;
}
