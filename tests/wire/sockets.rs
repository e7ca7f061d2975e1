//! What depends on the kernel: resets, buffers and the order of closing. These use real TCP.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower::Layer;
use tower_drain::http::DrainLayer;
use tower_drain::{Drain, Phase};

use crate::common::client::{
    PING, PREFACE, frames, http2, http2_get, read_head, read_response, read_rest, send,
};
use crate::common::examples::accept_loop;
use crate::common::examples::routes::routes;
use crate::common::{soon, until};
use crate::rig::{Kind, Rig, bind, connect_narrow, on_both, usual};

#[tokio::test]
async fn requests_on_their_way_at_the_close_are_served() {
    let budget = usual(60).closing(Duration::from_secs(20));
    for kind in [Kind::Axum, Kind::Hyper] {
        let server = Rig::of(kind, budget.clone()).await;
        let (mut fresh, mut kept_alive) = (server.tcp().await, server.tcp().await);
        send(&mut kept_alive, "/").await;
        read_response(&mut kept_alive).await.unwrap();
        server.stop_until(Phase::Closing).await;
        until(async || tokio::net::TcpStream::connect(server.address).await.is_err()).await;
        for client in [&mut fresh, &mut kept_alive] {
            send(client, "/").await;
            let head = read_head(client).await.unwrap();
            assert!(
                head.starts_with("http/1.1 200") && head.contains("connection: close"),
                "{head}"
            );
        }
        drop((fresh, kept_alive));
        assert!(
            server.report().await.time_in(Phase::Closing) < Duration::from_secs(10),
            "waited for nothing"
        );
    }
}

#[tokio::test]
async fn a_client_that_is_refused_in_the_middle_of_an_upload_can_read_why() {
    // A child's refusal comes while the connection's own drain is serving.
    for refuses in [Drain::clone, Drain::child] {
        let drain = Drain::new();
        let ((listener, address), refusing) = (bind(&drain).await, refuses(&drain));
        tokio::spawn(accept_loop::serve(
            listener,
            DrainLayer::new(&refusing).layer(routes(&drain)),
        ));
        let mut client = tokio::net::TcpStream::connect(address).await.unwrap();
        client
            .write_all(b"POST /echo HTTP/1.1\r\nHost: test\r\nContent-Length: 33554432\r\n")
            .await
            .unwrap();
        refusing.start();
        client.write_all(b"\r\n").await.unwrap();
        soon(client.write_all(&vec![0; 32 << 20])).await.expect("the upload was reset");
        assert_eq!(read_response(&mut client).await.unwrap().0, 503);
    }
}

/// The response fits the kernel's buffers, so the server is done with it long before the client is.
#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_reader_that_pauses_and_keeps_sending_gets_everything() {
    for kind in [Kind::Axum, Kind::Hyper] {
        let server = Rig::of(kind, usual(60)).await;
        let mut client = connect_narrow(server.address, 32).await;
        let window =
            |stream| frames::frame(frames::WINDOW_UPDATE, 0, stream, &(4_u32 << 20).to_be_bytes());
        client
            .write_all(&[PREFACE, &frames::get(1, "/big?mb=1"), &window(0), &window(1)].concat())
            .await
            .unwrap();
        frames::next(&mut client, frames::HEADERS).await.unwrap();
        server.stop_until(Phase::Closing).await;
        // The pause takes most of the grace. The clock moves in steps, so each timer can set the next.
        while server.drain.time_left() > Some(Duration::from_secs(20)) {
            tokio::time::pause();
            tokio::time::advance(Duration::from_millis(250)).await;
            tokio::time::resume();
            tokio::task::yield_now().await;
        }
        assert!(!server.is_over(), "the process would have exited");
        let mut received = 0;
        while received < 1 << 20 {
            client.write_all(PING).await.unwrap();
            received += frames::next(&mut client, frames::DATA).await.unwrap().len();
        }
        drop(client);
        server.expect_clean().await;
    }
}

#[tokio::test]
async fn a_large_response_with_unread_input_behind_it_arrives_whole() {
    on_both([Kind::Axum, Kind::Hyper], 60, async |server| {
        let mut client = connect_narrow(server.address, 32).await;
        send(&mut client, "/big?mb=16").await;
        read_head(&mut client).await.unwrap();
        server.stop_until(Phase::Drained).await;
        // hyper stops reading with one request in hand, so the second stays in the kernel.
        for _ in 0..2 {
            client.write_all(b"junk").await.unwrap();
            client.read_exact(&mut vec![0; 1 << 20]).await.unwrap();
        }
        assert_eq!(read_rest(&mut client).await.unwrap().len(), 14 << 20);
        drop(client);
        server.expect_clean().await;
    })
    .await;
}

#[tokio::test]
async fn a_cut_body_that_only_the_close_would_end_is_reset() {
    for cuts in [Drain::clone, Drain::child] {
        let drain = Drain::new();
        let ((listener, address), cutting) = (bind(&drain).await, cuts(&drain));
        tokio::spawn(accept_loop::serve(listener, DrainLayer::new(&cutting).layer(routes(&drain))));
        let mut client = tokio::net::TcpStream::connect(address).await.unwrap();
        client.write_all(b"GET /download?chunks=2&ms=99999 HTTP/1.0\r\n\r\n").await.unwrap();
        read_head(&mut client).await.unwrap();
        cutting.cut();
        assert_eq!(
            read_rest(&mut client).await.unwrap_err().kind(),
            std::io::ErrorKind::ConnectionReset
        );
    }
}

#[tokio::test]
async fn no_header_causes_a_goaway() {
    let server = Rig::of(Kind::Axum, usual(60).delay(Duration::from_secs(30))).await;
    let (client, _connection) = http2(server.tcp().await).await;
    server.stop_until(Phase::LameDuck).await;
    for _ in 0..3 {
        let response = http2_get(&client, "/").await.unwrap();
        assert!(response.status() == 200 && !response.headers().contains_key("connection"));
    }
}
