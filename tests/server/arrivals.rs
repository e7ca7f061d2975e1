//! A request that has reached the server is answered, or the report says that it was not.

use std::io::Write;
use std::sync::{Arc, Barrier};

use futures_util::FutureExt;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::sleep;
use tower_drain::{BoxError, Phase, Server};

use crate::common::client::{PREFACE, frames, read_head, read_response, read_rest, send};
use crate::common::crowd;
use crate::common::until;
use crate::rig::{Rig, Setup, WORKERS, brisk, everywhere, ms, on_both_runtimes, patient};

/// Runs `meanwhile` while no task of the runtime can run.
fn with_runtime_blocked<T>(setup: Setup, meanwhile: impl FnOnce() -> T) -> T {
    let workers = if setup.is_threaded { WORKERS } else { 0 };
    let barrier = Arc::new(Barrier::new(workers + 1));
    for barrier in vec![barrier.clone(); workers] {
        tokio::spawn(async move { (barrier.wait(), barrier.wait()) });
    }
    barrier.wait();
    let result = meanwhile();
    barrier.wait();
    result
}

#[test]
fn a_blocked_runtime_answers_what_is_in_its_accept_queue() {
    on_both_runtimes(async |setup| {
        let rig = Rig::start(setup, brisk()).await;
        rig.get("/").await;
        let queued = with_runtime_blocked(setup, || {
            let connect = |_| {
                let mut stream = std::net::TcpStream::connect(rig.address).unwrap();
                stream.write_all(b"GET / HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
                stream.set_nonblocking(true).unwrap();
                TcpStream::from_std(stream).unwrap()
            };
            let queued: Vec<_> = crowd(100).map(connect).collect();
            rig.shutdown.stop("test");
            rig.drain.advance(Phase::Closing);
            std::thread::sleep(ms(400));
            queued
        });
        for mut client in queued {
            assert_eq!(read_response(&mut client).await.unwrap().0, 200);
        }
        rig.expect_clean().await;
    });
}

#[test]
fn a_runtime_that_is_blocked_past_its_deadlines_answers_what_is_in_its_sockets() {
    everywhere(async |setup| {
        let rig = Rig::start(setup, brisk().closing(ms(2000))).await;
        let mut clients = futures_util::future::join_all(crowd(20).map(|_| rig.kept_alive())).await;
        rig.stop_until(Phase::Closing).await;
        // The connections get to start their timers.
        sleep(ms(20)).await;
        with_runtime_blocked(setup, || {
            for client in &mut clients {
                tokio::task::unconstrained(send(client, "/")).now_or_never().unwrap();
            }
            std::thread::sleep(ms(2100));
        });
        for mut client in clients {
            assert_eq!(read_response(&mut client).await.unwrap().0, 200);
        }
        rig.expect_clean().await;
        assert_eq!(rig.report().await.too_late(), 0);
    });
}

#[test]
fn a_request_in_the_delay_is_served_and_told_to_reconnect() {
    everywhere(async |setup| {
        let rig = Rig::start(setup, brisk().delay(ms(20_000))).await;
        let mut client = rig.kept_alive().await;
        rig.stop_until(Phase::LameDuck).await;
        send(&mut client, "/").await;
        let head = read_head(&mut client).await.unwrap();
        assert!(head.starts_with("http/1.1 200") && head.contains("connection: close"), "{head}");
        assert_eq!((rig.get("/").await.0, rig.get("/readyz").await.0), (200, 503));
    });
}

#[test]
fn a_handshake_a_head_and_a_body_can_each_span_the_close() {
    everywhere(async |setup| {
        let rig = Rig::start(setup, patient()).await;
        let (silent, mut head, mut body) =
            (rig.tcp().await, rig.connect().await, rig.connect().await);
        let request = b"POST /echo HTTP/1.1\r\nHost: test\r\nContent-Length: 5\r\n\r\nwhole";
        let splits = [0, 9, request.len() - 2];
        head.write_all(&request[..splits[1]]).await.unwrap();
        body.write_all(&request[..splits[2]]).await.unwrap();
        rig.stop_until(Phase::Closing).await;
        until(async || TcpStream::connect(rig.address).await.is_err()).await;
        for (mut client, split) in [rig.secure(silent).await, head, body].into_iter().zip(splits) {
            client.write_all(&request[split..]).await.unwrap();
            assert_eq!(read_response(&mut client).await.unwrap(), (200, "whole".to_owned()));
        }
        rig.expect_clean().await;
    });
}

#[test]
fn a_request_that_crosses_a_goaway_from_far_away_is_served() {
    everywhere(async |setup| {
        let rig = Rig::start(setup, brisk().closing(ms(1000))).await;
        let mut client = rig.connect().await;
        client.write_all(PREFACE).await.unwrap();
        frames::next(&mut client, frames::SETTINGS).await.unwrap();
        rig.shutdown.stop("test");
        frames::next(&mut client, frames::GOAWAY).await.unwrap();
        sleep(ms(800)).await;
        client.write_all(&frames::get(1, "/")).await.unwrap();
        assert_eq!(frames::next(&mut client, frames::HEADERS).await.unwrap()[0], frames::OK);
        drop(client);
        rig.expect_clean().await;
    });
}

#[test]
fn a_request_that_crosses_the_fin_is_counted_as_too_late() {
    everywhere(async |setup| {
        let rig = Rig::start(setup, brisk()).await;
        let (mut late, mut leaving) = (rig.kept_alive().await, rig.kept_alive().await);
        rig.shutdown.stop("test");
        assert_eq!(read_rest(&mut late).await.unwrap(), b"");
        send(&mut late, "/").await;
        // Under TLS this sends a close_notify, which is no request.
        assert_eq!(read_rest(&mut leaving).await.unwrap(), b"");
        leaving.shutdown().await.unwrap();
        rig.expect_clean().await;
        let report = rig.report().await;
        assert!(report.too_late() == 1 && report.to_string().contains("1 too late"), "{report}");
    });
}

/// The step waits for something of its own, such as a lookup, so the client is not the slow one.
#[test]
fn a_request_that_waits_behind_a_slow_first_step_is_answered() {
    on_both_runtimes(async |setup| {
        let step = |accepted| sleep(ms(1000)).map(|()| Ok::<_, BoxError>(accepted));
        let rig = Rig::start_with(setup, brisk(), |server: Server<_>| server.on_accept(step)).await;
        let mut client = rig.open("/").await;
        let (report, response) =
            tokio::join!(rig.report(), async move { read_response(&mut client).await });
        assert!(matches!(response, Ok((200, _))), "{response:?}, and yet: {report}");
    });
}
