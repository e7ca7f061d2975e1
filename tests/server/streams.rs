//! Streams and WebSockets that know of the drain.

use std::convert::Infallible;
use std::io::Read;

use axum::body::Body;
use axum::extract::ws::{Message, WebSocketUpgrade};
use axum::routing::{any, get};
use axum::{Extension, Router};
use bytes::Bytes;
use http::Request;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower_drain::http::Endless;
use tower_drain::{Phase, Server};

use crate::common::client::{
    PREFACE, frames, http2_get, http2_read, read_head, read_rest, upgrade,
};
use crate::common::{soon, until};
use crate::rig::{Rig, brisk, cut_names, everywhere, hasty, ms};

/// A close frame from the server starts with this.
const CLOSE: u8 = 0x88;
/// A masked text frame that says "hi".
pub const HI: &[u8] = b"\x81\x82\0\0\0\0hi";

/// Adds routes that send as fast as they can, until they are dismissed.
pub fn with_floods(rig: &Rig) -> Router {
    let (drain, chunk) = (rig.drain.clone(), || Bytes::from(vec![b'x'; 64 << 10]));
    let stream = move || futures_util::stream::repeat(Ok::<_, Infallible>(chunk()));
    let events = async move || (Extension(Endless::new()), Body::from_stream(stream()));
    let socket = async move |upgrade: WebSocketUpgrade| {
        upgrade.on_upgrade(async move |mut socket| {
            tokio::select! {
                () = async { while socket.send(Message::Binary(chunk())).await.is_ok() {} } => {}
                () = drain.dismissed() => {}
            }
        })
    };
    rig.app().route("/flood", get(events)).route("/ws-flood", any(socket))
}

pub async fn websocket_over_http2(
    rig: &Rig,
    path: &str,
) -> (h2::SendStream<Bytes>, h2::RecvStream) {
    let mut client = rig.http2().await;
    until(async || client.is_extended_connect_protocol_enabled()).await;
    let request = Request::connect(format!("http://test{path}"))
        .extension(h2::ext::Protocol::from_static("websocket"))
        .header("sec-websocket-version", "13");
    let (response, output) = client.send_request(request.body(()).unwrap(), false).unwrap();
    let response = soon(response).await.unwrap();
    assert_eq!(response.status(), 200);
    (output, response.into_body())
}

#[test]
fn endless_streams_end_properly_on_both_protocols() {
    everywhere(async |setup| {
        let rig = Rig::start(setup, brisk().closing(ms(600))).await;
        let (mut first, client) = (rig.open("/events").await, rig.http2().await);
        read_head(&mut first).await.unwrap();
        let second = http2_get(&client, "/events").await.unwrap().into_body();
        // The stop must find the stream under way, so that it has an event to end after.
        soon(first.read_u8()).await.unwrap();
        rig.shutdown.stop("test");
        assert!(read_rest(&mut first).await.unwrap().ends_with(b"\n\n\r\n0\r\n\r\n"));
        http2_read(second).await.unwrap();
        drop((first, client));
        rig.expect_clean().await;
    });
}

#[test]
fn a_stream_that_is_ended_at_its_source_finishes_its_gzip() {
    everywhere(async |setup| {
        let rig = Rig::start(setup, brisk().closing(ms(600))).await;
        let io = TokioIo::new(rig.connect().await);
        let (mut client, connection) = hyper::client::conn::http1::handshake(io).await.unwrap();
        tokio::spawn(connection);
        let request = Request::get("/feed").header("accept-encoding", "gzip").body(String::new());
        let mut body = client.send_request(request.unwrap()).await.unwrap().into_body();
        let first = soon(body.frame()).await.unwrap().unwrap().into_data().unwrap();
        rig.shutdown.stop("test");
        let rest = soon(body.collect()).await.unwrap().to_bytes();
        let (packed, mut text) = ([first, rest].concat(), String::new());
        flate2::read::GzDecoder::new(&packed[..]).read_to_string(&mut text).unwrap();
        assert!(text.ends_with('\n'));
        drop(client);
        rig.expect_clean().await;
    });
}

#[test]
fn subscribers_that_have_vanished_or_stalled_hold_nothing_up() {
    everywhere(async |setup| {
        let rig = Rig::new(setup, brisk());
        let app = with_floods(&rig);
        let rig = rig.serve(app, |server| server).await;
        let mut clients = Vec::new();
        for path in ["/events", "/flood"] {
            let mut http2 = rig.connect().await;
            http2.write_all(&[PREFACE, &frames::get(1, path)].concat()).await.unwrap();
            clients.extend([http2, rig.open(path).await]);
        }
        for path in ["/ws", "/ws-flood"] {
            clients.push(rig.connect().await);
            upgrade(clients.last_mut().unwrap(), path).await;
        }
        rig.in_flight(6).await;
        rig.expect_clean().await;
    });
}

#[test]
fn a_websocket_over_http2_whose_output_waits_on_flow_control_is_reported() {
    everywhere(async |setup| {
        let rig = Rig::new(setup, hasty());
        let app = with_floods(&rig);
        let rig = rig.serve(app, Server::http2_websockets).await;
        let _unread = websocket_over_http2(&rig, "/ws-flood").await;
        // hyper does not show that the handler has ended while its output is still waiting.
        assert_eq!(cut_names(&rig.report().await), ["CONNECT /ws-flood"]);
    });
}

#[test]
fn websockets_on_both_protocols_count_and_get_their_close_frames() {
    everywhere(async |setup| {
        let rig = Rig::start_with(setup, brisk(), Server::http2_websockets).await;
        let mut first = rig.connect().await;
        upgrade(&mut first, "/ws").await;
        let (mut output, mut second) = websocket_over_http2(&rig, "/ws").await;
        output.send_data(HI.into(), false).unwrap();
        assert_eq!(soon(second.data()).await.unwrap().unwrap(), &b"\x81\x02hi"[..]);
        rig.in_flight(2).await;
        rig.shutdown.stop("test");
        assert_eq!(soon(first.read_u8()).await.unwrap(), CLOSE);
        assert_eq!(soon(second.data()).await.unwrap().unwrap()[0], CLOSE);
        drop((first, output, second));
        rig.expect_clean().await;
    });
}

#[test]
fn websockets_that_ignore_the_stop_are_cut_and_named() {
    everywhere(async |setup| {
        let rig = Rig::start_with(setup, hasty(), Server::http2_websockets).await;
        let mut first = rig.connect().await;
        upgrade(&mut first, "/ws-job").await;
        first.write_all(HI).await.unwrap();
        let _second = websocket_over_http2(&rig, "/ws-job").await;
        rig.stop_until(Phase::Draining).await;
        let report = rig.report().await;
        let mut names = cut_names(&report);
        names.sort();
        assert_eq!(names, ["CONNECT /ws-job", "GET /ws-job"]);
    });
}

#[test]
fn an_age_limit_moves_endless_streams_and_marked_websockets() {
    everywhere(async |setup| {
        let rig =
            Rig::start_with(setup, brisk(), |server| server.max_connection_age(ms(2000))).await;
        let second = http2_get(&rig.http2().await, "/events").await.unwrap().into_body();
        let wrapped = http2_get(&rig.http2().await, "/feed").await.unwrap().into_body();
        let wrapped = tokio::spawn(http2_read(wrapped));
        let mut first = rig.open("/events").await;
        let mut socket = rig.connect().await;
        upgrade(&mut socket, "/marked/ws").await;
        let mut stream = Vec::new();
        while !stream.ends_with(b"\r\n0\r\n\r\n") {
            stream.push(soon(first.read_u8()).await.unwrap());
            assert!(stream.len() < 2000, "the stream goes on");
        }
        http2_read(second).await.unwrap();
        soon(wrapped).await.unwrap().unwrap();
        assert_eq!(soon(socket.read_u8()).await.unwrap(), CLOSE);
    });
}
