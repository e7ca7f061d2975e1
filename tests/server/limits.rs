//! The age of a connection, and what a client that misbehaves can cost.

use std::collections::BTreeSet;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;
use tower_drain::Server;

use crate::common::client::{
    PING, PREFACE, frames, http2, http2_get, read_head, read_response, read_rest, send,
};
use crate::common::{soon, until};
use crate::rig::{Rig, Setup, brisk, everywhere, ms, on_both_runtimes};

#[test]
fn an_old_connection_is_retired_and_loses_no_request() {
    everywhere(async |setup| {
        let aged = |server: Server<_>| server.max_connection_age(ms(200));
        let rig = Rig::start_with(setup, brisk(), aged).await;
        let mut first = rig.connect().await;
        until(async || {
            send(&mut first, "/slow").await;
            let head = read_head(&mut first).await.unwrap();
            assert!(head.starts_with("http/1.1 200"), "{head}");
            head.contains("connection: close")
        })
        .await;

        let mut second = rig.connect().await;
        second.write_all(&[PREFACE, &frames::get(1, "/held")].concat()).await.unwrap();
        frames::next(&mut second, frames::GOAWAY).await.unwrap();
        second.write_all(&frames::get(3, "/held")).await.unwrap();
        rig.release();
        for _ in 0..2 {
            assert_eq!(frames::next(&mut second, frames::HEADERS).await.unwrap()[0], frames::OK);
        }
    });
}

#[tokio::test]
async fn connections_that_were_made_together_retire_apart() {
    let setup = Setup { is_threaded: false, is_tls: false };
    let aged = |server: Server<_>| server.max_connection_age(ms(1_000_000));
    let (rig, mut connections) = (Rig::start_with(setup, brisk(), aged).await, Vec::new());
    for _ in 0..12 {
        let (client, connection) = http2(rig.connect().await).await;
        http2_get(&client, "/slow").await.unwrap();
        connections.push((client, connection));
    }
    let mut retired_at = BTreeSet::new();
    for percent in 1..=112 {
        tokio::time::pause();
        tokio::time::advance(ms(10_000)).await;
        tokio::time::resume();
        // A round trip gives the connections their turn.
        rig.get("/").await;
        let mut context = std::task::Context::from_waker(std::task::Waker::noop());
        connections.retain_mut(|(client, _)| {
            let is_open = matches!(client.poll_ready(&mut context), std::task::Poll::Ready(Ok(())));
            retired_at.extend((!is_open).then_some(percent));
            is_open
        });
    }
    assert!(connections.is_empty() && retired_at.len() >= 6, "{retired_at:?}");
    assert!(retired_at.first() >= Some(&85), "{retired_at:?}");
}

#[test]
fn a_head_that_drips_or_never_comes_is_timed_out_but_an_idle_client_is_not() {
    everywhere(async |setup| {
        let strict = |server: Server<_>| server.head_timeout(ms(1000));
        let rig = Rig::start_with(setup, brisk(), strict).await;
        let (mut idle, mut slow) = (rig.kept_alive().await, rig.open("/held").await);
        let mut silent = rig.connect().await;
        let drip = async |client| {
            let (mut input, mut output) = tokio::io::split(client);
            let dripping = async {
                let _ = output.write_all(b"GET / HTTP/1.1\r\nName: ").await;
                while output.write_all(b"x").await.is_ok() {
                    sleep(ms(20)).await;
                }
            };
            soon(async { tokio::join!(dripping, read_rest(&mut input)).1.unwrap_or_default() })
                .await
        };
        let (fresh, used) = (rig.connect().await, rig.kept_alive().await);
        assert_eq!(tokio::join!(drip(fresh), drip(used)), (vec![], vec![]));
        assert_eq!(read_rest(&mut silent).await.unwrap(), b"");
        rig.release();
        send(&mut idle, "/").await;
        for client in [&mut idle, &mut slow] {
            assert_eq!(read_response(client).await.unwrap().0, 200);
        }
    });
}

#[test]
fn a_handshake_that_stalls_is_timed_out() {
    on_both_runtimes(async |setup| {
        let strict =
            |server: Server<_>| server.handshake_timeout(ms(100)).head_timeout(ms(999_000));
        let rig = Rig::start_with(Setup { is_tls: true, ..setup }, brisk(), strict).await;
        for hello in [&b""[..], b"\x16\x03\x01\x02\x00\x01"] {
            let mut client = rig.tcp().await;
            client.write_all(hello).await.unwrap();
            assert_eq!(read_rest(&mut client).await.unwrap_or_default(), b"");
        }
    });
}

#[test]
fn clients_that_never_finish_a_handshake_or_a_head_do_not_hold_the_stop() {
    everywhere(async |setup| {
        let rig = Rig::start(setup, brisk()).await;
        let mut clients = vec![Box::new(rig.tcp().await) as _];
        for start in [&b""[..], b"GET / HT", &PREFACE[..9], PREFACE] {
            clients.push(rig.connect().await);
            clients.last_mut().unwrap().write_all(start).await.unwrap();
        }
        rig.expect_clean().await;
    });
}

#[test]
fn a_flood_of_pings_does_not_hold_the_stop_whether_or_not_the_answers_are_read() {
    let flood = async |setup, reads| {
        let rig = Rig::start(setup, brisk()).await;
        let mut client = rig.connect().await;
        client.write_all(&[PREFACE, &frames::get(1, "/")].concat()).await.unwrap();
        frames::next(&mut client, frames::DATA).await.unwrap();
        let ((mut input, mut output), pings) = (tokio::io::split(client), PING.repeat(200));
        tokio::spawn(async move {
            while output.write_all(&pings).await.is_ok() {
                sleep(ms(5)).await;
            }
        });
        tokio::spawn(async move {
            while reads && input.read(&mut [0; 8192]).await.is_ok_and(|count| count > 0) {}
        });
        rig.expect_clean().await;
    };
    everywhere(async |setup| _ = tokio::join!(flood(setup, true), flood(setup, false)));
}

#[test]
fn a_client_that_ignores_its_goaway_and_opens_more_streams_does_not_hold_the_stop() {
    everywhere(async |setup| {
        let rig = Rig::start(setup, brisk()).await;
        let mut client = rig.connect().await;
        client.write_all(&[PREFACE, &frames::get(1, "/")].concat()).await.unwrap();
        frames::next(&mut client, frames::DATA).await.unwrap();
        let (mut input, mut output) = tokio::io::split(client);
        tokio::spawn(async move { tokio::io::copy(&mut input, &mut tokio::io::sink()).await });
        tokio::spawn(async move {
            for (stream, path) in (3..).step_by(2).zip(["/", "/livez"].into_iter().cycle()) {
                output.write_all(&frames::get(stream, path)).await?;
                sleep(ms(30)).await;
            }
            std::io::Result::Ok(())
        });
        rig.expect_clean().await;
    });
}

#[tokio::test]
async fn a_handshake_is_not_timed_out_while_the_server_does_not_run() {
    let strict = |server: Server<_>| server.handshake_timeout(ms(1000));
    let rig = Rig::start_with(Setup { is_threaded: false, is_tls: true }, brisk(), strict).await;
    let stream = rig.tcp().await;
    rig.get("/").await;
    let mut handshake = std::pin::pin!(rig.secure(stream));
    assert!(futures_util::poll!(&mut handshake).is_pending());
    // The hello is in the socket, and this is the server's only thread.
    std::thread::sleep(ms(1500));
    let mut client = handshake.await;
    send(&mut client, "/").await;
    assert_eq!(read_response(&mut client).await.unwrap().0, 200);
}

#[tokio::test]
async fn a_retired_connection_waits_for_a_reader_however_long_it_pauses() {
    let aged = |server: Server<_>| server.max_connection_age(ms(200));
    let rig = Rig::start_with(Setup { is_threaded: false, is_tls: false }, brisk(), aged).await;
    let mut client = rig.connect().await;
    let window =
        |stream| frames::frame(frames::WINDOW_UPDATE, 0, stream, &1_000_000_u32.to_be_bytes());
    client
        .write_all(&[PREFACE, &frames::get(1, "/kb?n=100"), &window(0), &window(1)].concat())
        .await
        .unwrap();
    for _ in 0..30 {
        // A round trip gives the connection its turn.
        rig.get("/").await;
        tokio::time::pause();
        tokio::time::advance(ms(10_000)).await;
        tokio::time::resume();
    }
    let mut length = 0;
    while length < 100 << 10 {
        length += frames::next(&mut client, frames::DATA).await.unwrap().len();
        client.write_all(&window(0)).await.unwrap();
        rig.get("/").await;
    }
}
