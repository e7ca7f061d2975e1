//! Upgrades that are no WebSockets, and CONNECT over both protocols.

use axum::Router;
use axum::extract::Request;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower_drain::{Budget, Server};

use crate::common::client::{PREFACE, frames, read_head, read_rest};
use crate::common::soon;
use crate::rig::{Io, Rig, Setup, brisk, cut_names, everywhere, hasty};
use crate::streams::websocket_over_http2;

async fn open(rig: &Rig, method: &str, target: &str) -> Io {
    let mut client = rig.connect().await;
    let head = format!("{method} {target} HTTP/1.1\r\nHost: test\r\nUpgrade: echo\r\n\r\n");
    client.write_all(head.as_bytes()).await.unwrap();
    read_head(&mut client).await.unwrap();
    client
}

/// Stops a server that has an upgrade, a CONNECT, and a CONNECT over HTTP/2.
async fn stop_with_tunnels(setup: Setup, budget: Budget, path: &str) -> (Rig, impl Sized + use<>) {
    let rig = Rig::start_with(setup, budget, Server::http2_websockets).await;
    let mut clients = [open(&rig, "GET", path).await, open(&rig, "CONNECT", path).await];
    for client in &mut clients {
        client.write_all(b"x").await.unwrap();
        assert_eq!(soon(client.read_u8()).await.unwrap(), b'x');
    }
    let (mut output, mut input) = websocket_over_http2(&rig, path).await;
    output.send_data("x".into(), false).unwrap();
    assert_eq!(soon(input.data()).await.unwrap().unwrap(), "x");
    rig.shutdown.stop("test");
    (rig, (clients, output, input))
}

#[test]
fn a_marked_tunnel_is_dismissed() {
    everywhere(async |setup| {
        let (rig, _clients) = stop_with_tunnels(setup, brisk(), "/marked/tunnel").await;
        rig.expect_clean().await;
        assert_eq!(rig.report().await.dismissed(), 3);
    });
}

#[test]
fn one_with_no_mark_is_cut() {
    everywhere(async |setup| {
        let (rig, _clients) = stop_with_tunnels(setup, hasty(), "/plain/tunnel").await;
        let report = rig.report().await;
        assert_eq!(report.cut().iter().map(|work| work.count()).sum::<usize>(), 3, "{report}");
    });
}

#[test]
fn maintenance_ends_a_marked_tunnel() {
    everywhere(async |setup| {
        let rig = Rig::start_with(setup, brisk(), Server::http2_websockets).await;
        let mut first = open(&rig, "GET", "/marked/tunnel").await;
        let _second = websocket_over_http2(&rig, "/marked/tunnel").await;
        soon(rig.drain.maintenance("compacting").idle()).await;
        assert_eq!(read_rest(&mut first).await.unwrap_or_default(), b"");
    });
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs the large send buffers of Linux")]
fn what_a_tunnel_wrote_before_it_ended_is_owed() {
    everywhere(async |setup| {
        let app = Router::new().fallback(async |request: Request| {
            tokio::spawn(async move {
                let mut io = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
                // This is more than the client's buffer takes, and less than the server's does.
                io.write_all(&vec![0; 600 << 10]).await.unwrap();
                io.flush().await.unwrap();
            });
        });
        let rig = Rig::new(setup, hasty()).serve(app, |server| server).await;
        let _stalled = open(&rig, "CONNECT", "test:80").await;
        rig.in_flight(0).await;
        assert_eq!(cut_names(&rig.report().await), ["response not delivered"]);
    });
}

/// hyper resets such a stream, and spawns no task for it.
#[test]
fn a_tunnel_over_http2_that_never_opens_holds_nothing_up() {
    everywhere(async |setup| {
        let app = Router::new().fallback(async || [("content-length", "1")]);
        let rig = Rig::new(setup, brisk()).serve(app, |server| server).await;
        let mut client = rig.connect().await;
        let connect = frames::frame(frames::HEADERS, 0b100, 1, b"\x02\x07CONNECT\x01\x04t:80");
        client.write_all(&[PREFACE, &connect].concat()).await.unwrap();
        frames::next(&mut client, frames::RST_STREAM).await.unwrap();
        rig.expect_clean().await;
    });
}
