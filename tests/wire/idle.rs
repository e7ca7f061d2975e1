//! Which connections a stop waits for, and for how long. Time is paused.

use std::time::Duration;

use axum::routing::get;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;
use tower_drain::http::DrainLayer;
use tower_drain::shutdown::WorkKind;
use tower_drain::{Phase, Report};

use crate::common::client::{
    PING, PREFACE, frames, http2, http2_get, http2_read, read_head, read_response, read_rest, send,
};
use crate::common::examples::routes::routes;
use crate::pipes::settle;
use crate::rig::Rig;

const A_WHILE: Duration = Duration::from_secs(40);

pub fn cut(report: &Report) -> Vec<(WorkKind, &str)> {
    report.cut().iter().map(|work| (work.kind(), work.name())).collect()
}

#[tokio::test(start_paused = true)]
async fn no_client_without_work_holds_the_exit_or_makes_it_unclean() {
    let request = b"GET / HTTP/1.1\r\nHost: test\r\n\r\n";
    let second = [request, &b"GET / HTTP/1.1\r\nX: "[..]].concat();
    // What it says first, what it keeps saying, and whether it reads.
    let clients: [(&[u8], &[u8], bool); 9] = [
        (b"", b"", true),
        (b"GET / HTTP/1.1\r\nHo", b"", true),
        (b"GET / HTTP/1.1\r\nX: ", b"x", true),
        (request, b"", false),
        (&second, b"x", true),
        (&PREFACE[..10], b"", true),
        (PREFACE, b"", false),
        (PREFACE, &PING.repeat(100), true),
        (PREFACE, &PING.repeat(100), false),
    ];
    for (index, (opening, chatter, reads)) in clients.into_iter().enumerate() {
        let server = Rig::in_memory();
        let ((mut input, mut output), chatter) =
            (tokio::io::split(server.connect()), chatter.to_vec());
        output.write_all(opening).await.unwrap();
        let client = tokio::spawn(async move {
            let talk = async {
                while output.write_all(&chatter).await.is_ok() {
                    sleep(Duration::from_millis(20)).await;
                }
            };
            tokio::join!(talk, async {
                while reads && matches!(input.read(&mut [0; 4096]).await, Ok(1..)) {}
            })
        });
        settle().await;
        let report = server.report().await;
        assert!(
            report.is_clean() && report.elapsed() < Duration::from_secs(4),
            "client {index}: {report}"
        );
        client.abort();
    }
}

#[tokio::test(start_paused = true)]
async fn a_buffered_response_reaches_a_slow_reader_after_the_work_and_the_hooks_are_over() {
    let server = Rig::in_memory();
    let (closed, is_closed) = tokio::sync::oneshot::channel();
    server.shutdown.close("database", async { closed.send(()).unwrap() });
    let mut client = server.connect();
    send(&mut client, "/big?mb=1").await;
    assert!(read_head(&mut client).await.unwrap().contains("content-length: 1048576"));
    server.stop_until(Phase::Drained).await;
    is_closed.await.unwrap();
    for _ in 0..4 {
        sleep(A_WHILE / 4).await;
        assert!(!server.is_over());
        client.read_exact(&mut vec![0; 1 << 18]).await.unwrap();
    }
    server.expect_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_response_that_is_never_read_is_reported_at_the_deadline() {
    let server = Rig::in_memory();
    let mut client = server.connect();
    send(&mut client, "/big?mb=1").await;
    settle().await;
    assert_eq!(cut(&server.report().await), [(WorkKind::Connection, "response not delivered")]);
}

#[tokio::test(start_paused = true)]
async fn a_response_that_waits_on_flow_control_is_not_taken_for_idle() {
    let server = Rig::in_memory();
    let (client, _connection) = http2(server.connect()).await;
    let response = http2_get(&client, "/big?mb=1").await.unwrap();
    server.stop_until(Phase::Draining).await;
    sleep(A_WHILE).await;
    assert_eq!(http2_read(response.into_body()).await.unwrap(), 1 << 20);
    server.expect_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_stalled_http2_stream_is_cut_through_its_connection_before_the_hooks() {
    let server = Rig::in_memory();
    let drain = server.drain.clone();
    server.shutdown.close("check", async move { assert_eq!(drain.phase(), Phase::Drained) });
    let (client, _connection) = http2(server.connect()).await;
    let (stalled, running) =
        (http2_get(&client, "/big?mb=1").await.unwrap(), http2_get(&client, "/slow?ms=999999"));
    let (running, report) = tokio::join!(running, async {
        settle().await;
        server.report().await
    });
    assert_eq!(cut(&report), [(WorkKind::Request, "GET /big"), (WorkKind::Request, "GET /slow")]);
    assert_eq!(report.hooks()[0].outcome(), &tower_drain::shutdown::HookOutcome::Succeeded);
    assert!(running.is_err() && http2_read(stalled.into_body()).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn the_cut_reaches_a_request_whose_connection_is_only_being_flushed() {
    let server = Rig::in_memory();
    let mut client = server.connect();
    // With a second request in its buffer, hyper does not read while the first one runs.
    client
        .write_all(&b"GET /slow?ms=999999 HTTP/1.1\r\nHost: test\r\n\r\n".repeat(2))
        .await
        .unwrap();
    settle().await;
    assert_eq!(cut(&server.report().await), [(WorkKind::Request, "GET /slow")]);
    assert_eq!(read_response(&mut client).await.unwrap().0, 500);
}

#[tokio::test(start_paused = true)]
async fn a_cut_stream_has_no_last_chunk() {
    let server = Rig::in_memory();
    let mut client = server.connect();
    send(&mut client, "/download?chunks=9999&ms=1000").await;
    read_head(&mut client).await.unwrap();
    let (report, body) = tokio::join!(server.report(), read_rest(&mut client));
    assert_eq!(cut(&report), [(WorkKind::Request, "GET /download")]);
    assert!(body.unwrap().ends_with(b"\n\n\r\n"));
}

#[tokio::test(start_paused = true)]
async fn streams_that_cross_the_goaway_are_served() {
    let server = Rig::in_memory();
    let mut client = server.connect();
    client.write_all(PREFACE).await.unwrap();
    settle().await;
    server.shutdown.stop("test");
    frames::next(&mut client, frames::GOAWAY).await.unwrap();
    sleep(Duration::from_millis(400)).await;
    client.write_all(&frames::get(1, "/")).await.unwrap();
    assert_eq!(frames::next(&mut client, frames::HEADERS).await.unwrap()[0], frames::OK);
    server.expect_clean().await;
}

#[tokio::test(start_paused = true)]
async fn a_client_that_ignores_its_goaway_does_not_hold_the_exit() {
    for path in ["/", "/slow?ms=300"] {
        let server = Rig::in_memory();
        let (mut input, mut output) = tokio::io::split(server.connect());
        output.write_all(PREFACE).await.unwrap();
        tokio::spawn(async move { tokio::io::copy(&mut input, &mut tokio::io::sink()).await });
        tokio::spawn(async move {
            for stream in (1..).step_by(2) {
                if output.write_all(&frames::get(stream, path)).await.is_err() {
                    break;
                }
                sleep(Duration::from_millis(100)).await;
            }
        });
        settle().await;
        server.expect_clean().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_routed_request_keeps_its_connection_after_the_drain() {
    let slow_peer = axum::Router::new().fallback(get(async || sleep(A_WHILE).await));
    let server = Rig::in_memory_with(|drain| {
        routes(drain).layer(DrainLayer::new(drain).fallback(slow_peer))
    });
    let mut client = server.connect();
    client.write_all(b"GET / HTTP/1.1\r\nHost: test\r\n").await.unwrap();
    // It is kept open for the routed request too, and has to hear when that is over.
    let mut idle = server.connect();
    idle.write_all(b"GET / HT").await.unwrap();
    settle().await;
    server.stop_until(Phase::Drained).await;
    client.write_all(b"\r\n").await.unwrap();
    assert_eq!(read_response(&mut client).await.unwrap().0, 200);
    server.expect_clean().await;
}

#[tokio::test(start_paused = true)]
async fn without_the_layer_no_connection_is_taken_for_idle() {
    let server = Rig::in_memory_with(routes);
    let _counts_other_calls = tower_drain::track::TrackLayer::new(&server.drain);
    let (mut finishes, mut overruns) = (server.connect(), server.connect());
    send(&mut finishes, "/slow?ms=40000").await;
    send(&mut overruns, "/slow?ms=999999").await;
    settle().await;
    assert_eq!(server.report().await.cut()[0].count(), 1);
    assert_eq!(read_response(&mut finishes).await.unwrap().0, 200);
}

#[tokio::test(start_paused = true)]
async fn a_small_response_that_waits_on_a_tiny_window_is_delivered_or_reported() {
    for reads in [true, false] {
        let server = Rig::in_memory();
        let handshake =
            h2::client::Builder::new().initial_window_size(2).handshake(server.connect());
        let (client, connection) = handshake.await.unwrap();
        tokio::spawn(connection);
        let response = http2_get(&client, "/").await.unwrap();
        settle().await;
        server.stop_until(Phase::Drained).await;
        sleep(A_WHILE).await;
        if reads {
            assert_eq!(http2_read(response.into_body()).await.unwrap(), "hello\n".len());
            server.expect_clean().await;
        } else {
            assert_eq!(
                cut(&server.report().await),
                [(WorkKind::Connection, "response not delivered")]
            );
        }
    }
}
