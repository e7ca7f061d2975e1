//! Under stock axum, work that the layer never saw, or saw only in part, is not lost.

use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep};
use tower_drain::http::DrainLayer;
use tower_drain::{Drain, Phase};

use crate::common::client::{
    PING, PREFACE, frames, http2, http2_get, read_response, send, upgrade,
};
use crate::common::examples::routes::{routes, slow};
use crate::common::{Log, soon};
use crate::pipes::settle;
use crate::rig::Rig;

fn with_a_late_route(drain: &Drain) -> Router {
    routes(drain).layer(DrainLayer::new(drain)).route("/late", slow())
}

#[tokio::test(start_paused = true)]
async fn a_route_after_the_layer_is_waited_for_with_one_warning() {
    for is_http2 in [false, true] {
        let (log, server) = (Log::capture(), Rig::in_memory_with(with_a_late_route));
        let (start, path) = (Instant::now(), "/late?ms=20000");
        let request = async || {
            let mut io = server.connect();
            if is_http2 {
                return http2_get(&http2(io).await.0, path).await.unwrap().status().as_u16();
            }
            send(&mut io, path).await;
            read_response(&mut io).await.unwrap().0
        };
        let stop = async {
            settle().await;
            server.stop_until(Phase::Drained).await;
            start.elapsed().as_secs()
        };
        assert_eq!(tokio::join!(request(), request(), stop), (200, 200, 20));
        server.expect_clean().await;
        assert_eq!(log.lines("put the layer around the whole router").len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_route_after_the_layer_that_overruns_makes_the_exit_unclean() {
    let path = "/late?ms=999999";
    let http1 = format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n").into_bytes();
    for request in [http1, [PREFACE, &frames::get(1, path)].concat()] {
        let server = Rig::in_memory_with(with_a_late_route);
        let mut client = server.connect();
        client.write_all(&request).await.unwrap();
        settle().await;
        let report = server.report().await;
        assert!(!report.is_clean() && report.to_string().contains("not counted"), "{report}");
    }
}

#[tokio::test(start_paused = true)]
async fn http2_streams_are_followed_wherever_the_frames_are_split() {
    const RST_STREAM: u8 = 3;
    // The payload of the unknown frame looks like a request, and the last frame cancels a real one.
    let input = [
        PREFACE,
        &frames::frame(0xff, 0, 0, &frames::get(9, "/late?ms=999999")),
        &frames::frame(frames::SETTINGS, 0, 0, b"\0\x03\0\0\0\x09\0\x04\0\x01\0\0"),
        &frames::get(1, "/late?ms=20000"),
        PING,
        &frames::frame(frames::WINDOW_UPDATE, 0, 0, b"\0\0\0\x07"),
        &frames::get(3, "/late?ms=999999"),
        &frames::frame(RST_STREAM, 0, 3, b"\0\0\0\x08"),
    ]
    .concat();
    for size in 1..=input.len() {
        let (server, start) = (Rig::in_memory_with(with_a_late_route), Instant::now());
        let mut client = server.connect();
        // hyper-util takes a preface that is split for HTTP/1.
        let (magic, frames) = input.split_at(24);
        for part in [magic].into_iter().chain(frames.chunks(size)) {
            client.write_all(part).await.unwrap();
            settle().await;
        }
        server.stop_until(Phase::Drained).await;
        assert_eq!(start.elapsed().as_secs(), 20, "in parts of {size}");
        assert_eq!(frames::next(&mut client, frames::HEADERS).await.unwrap()[0], frames::OK);
        server.expect_clean().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_websocket_counts_behind_middleware_that_awaits_or_spawns() {
    for spawns in [false, true] {
        let middleware = move |request: Request, next: Next| async move {
            let call = next.run(request);
            let response = if spawns { tokio::spawn(call).await.unwrap() } else { call.await };
            sleep(Duration::from_millis(5)).await;
            response
        };
        let server = Rig::in_memory_with(|drain| {
            routes(drain).layer(DrainLayer::new(drain)).layer(from_fn(middleware))
        });
        let mut client = server.connect();
        upgrade(&mut client, "/ws-job").await;
        server.stop_until(Phase::Draining).await;
        sleep(Duration::from_secs(20)).await;
        assert_eq!((server.drain.phase(), server.drain.in_flight()), (Phase::Draining, 1));
        client.write_all(b"\x81\x80\0\0\0\0").await.unwrap();
        assert_eq!(soon(client.read_u16()).await.unwrap(), 0x8100);
        server.expect_clean().await;
    }
}
