//! Event streams that know nothing of the drain.

use std::convert::Infallible;

use axum::body::Body;
use axum::routing::get;
use bytes::Bytes;
use futures_util::stream;
use http::Request;
use tokio::io::AsyncWriteExt;
use tower_drain::Phase;

use crate::common::client::{http2_read, read_head, read_rest};
use crate::common::{Log, soon};
use crate::rig::{Io, Rig, Setup, brief, brisk, cut_names, everywhere, hasty, on_both_runtimes};

const EVENTS: &str = "text/event-stream";

async fn ask(rig: &Rig, method: &str, path: &str, accept: &str) -> Io {
    let mut client = rig.connect().await;
    let head = format!("{method} {path} HTTP/1.1\r\nHost: test\r\nAccept: {accept}\r\n\r\n");
    client.write_all(head.as_bytes()).await.unwrap();
    assert!(read_head(&mut client).await.unwrap().starts_with("http/1.1 200"));
    client
}

async fn subscribe_over_http2(rig: &Rig, path: &str, window: u32) -> h2::RecvStream {
    let mut builder = h2::client::Builder::new();
    let handshake = builder.initial_window_size(window).handshake::<_, Bytes>(rig.connect().await);
    let (mut client, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    let request = Request::get(format!("http://test{path}")).header("accept", EVENTS);
    soon(client.send_request(request.body(()).unwrap(), true).unwrap().0).await.unwrap().into_body()
}

/// `/flood` sends events without end, and `/once` sends a long one and ends.
async fn start_with_bulk(setup: Setup) -> Rig {
    let event = || Ok::<_, Infallible>(Bytes::from(format!("data: {}\n\n", "x".repeat(9000))));
    let events = move |count| {
        let events = move || futures_util::StreamExt::take(stream::repeat(event()), count);
        get(async move || ([("content-type", EVENTS)], Body::from_stream(events())))
    };
    let rig = Rig::new(setup, brief());
    let app = rig.app().route("/flood", events(usize::MAX)).route("/once", events(1));
    rig.serve(app, |server| server).await
}

#[test]
fn a_subscription_gets_all_the_time_there_is_and_ends_between_two_events() {
    everywhere(async |setup| {
        let rig = Rig::start(setup, brief()).await;
        let mut first =
            ask(&rig, "GET", "/plain/events?ms=50", "application/json, Text/Event-Stream").await;
        let second = subscribe_over_http2(&rig, "/plain/events", 65_535).await;
        rig.stop_until(Phase::Cancelling).await;
        assert_eq!(rig.drain.in_flight(), 2, "one was ended before the notice");
        assert!(read_rest(&mut first).await.unwrap().ends_with(b"\n\n\r\n0\r\n\r\n"));
        http2_read(second).await.unwrap();
        let report = rig.report().await;
        assert!(report.is_clean() && (report.dismissed(), report.finished()) == (2, 0), "{report}");
    });
}

#[tokio::test]
async fn the_log_names_a_subscription_that_the_stop_waited_for() {
    let (log, rig) =
        (Log::capture(), Rig::start(Setup { is_threaded: false, is_tls: false }, hasty()).await);
    let _client = ask(&rig, "GET", "/plain/events", EVENTS).await;
    assert!(rig.report().await.is_clean());
    assert!(
        log.lines("Endless").iter().any(|line| line.contains("GET /plain/events")),
        "{:?}",
        log.lines("")
    );
}

#[test]
fn a_stream_that_thinks_in_silence_runs_to_its_end() {
    on_both_runtimes(async |setup| {
        let rig = Rig::start(setup, brisk()).await;
        let mut client = ask(&rig, "GET", "/download?chunks=1&ms=3000", EVENTS).await;
        rig.shutdown.stop("test");
        assert!(
            String::from_utf8(read_rest(&mut client).await.unwrap()).unwrap().contains("data: 0")
        );
        let report = rig.report().await;
        assert!(report.is_clean() && (report.dismissed(), report.finished()) == (0, 1), "{report}");
    });
}

#[test]
fn no_other_stream_is_ended_as_if_it_were_whole() {
    on_both_runtimes(async |setup| {
        let (rig, endless) = (Rig::start(setup, hasty()).await, "/download?chunks=9999&ms=50");
        let clients =
            [ask(&rig, "POST", endless, EVENTS).await, ask(&rig, "GET", endless, "*/*").await];
        assert_eq!(cut_names(&rig.report().await), ["GET /download", "POST /download"]);
        for mut client in clients {
            assert!(!read_rest(&mut client).await.is_ok_and(|rest| rest.ends_with(b"0\r\n\r\n")));
        }
    });
}

#[test]
fn a_subscriber_that_has_stalled_is_owed_nothing() {
    everywhere(async |setup| {
        let rig = start_with_bulk(setup).await;
        let _stalled = (
            ask(&rig, "GET", "/flood", EVENTS).await,
            subscribe_over_http2(&rig, "/flood", 100).await,
        );
        let report = rig.report().await;
        assert!(report.is_clean() && report.dismissed() == 2, "{report}");
    });
}

#[test]
fn one_that_has_ended_by_itself_is_owed_in_full() {
    everywhere(async |setup| {
        let rig = start_with_bulk(setup).await;
        let _stalled = subscribe_over_http2(&rig, "/once", 100).await;
        rig.in_flight(0).await;
        assert_eq!(cut_names(&rig.report().await), ["response not delivered"]);
    });
}
