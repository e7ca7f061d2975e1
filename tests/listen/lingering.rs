//! Output that the kernel still holds. `.ci/network` also runs `on_any_kernel` under gVisor.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade};
use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tower::Layer;
use tower_drain::http::DrainLayer;
use tower_drain::{Drain, Phase, Shutdown};

use crate::common::client::{read_head, read_response, send, upgrade};
use crate::common::soon;
use crate::rig::{Kind, Rig, bind, connect_narrow, cut_names, on_both, usual};
use crate::support::alone;

/// This much fits the server's buffers, and not those of a narrow client.
const KIB: usize = 300;

async fn begin_download(address: SocketAddr) -> TcpStream {
    let mut client = connect_narrow(address, 16).await;
    send(&mut client, &format!("/kb?n={KIB}")).await;
    read_head(&mut client).await.unwrap();
    client
}

async fn assert_loss_is_reported(rig: &Rig) {
    let report = rig.report().await;
    assert_eq!(cut_names(&report), ["response not delivered"], "{report}");
}

mod on_any_kernel {
    use super::*;

    const KINDS: [Kind; 2] = [Kind::Own, Kind::Axum];

    #[tokio::test]
    async fn a_response_that_is_never_read_makes_the_exit_unclean() {
        let test = async |rig: Rig| {
            let _client = begin_download(rig.address).await;
            assert_loss_is_reported(&rig).await;
        };
        on_both(KINDS, 8, test).await;
    }

    #[tokio::test]
    async fn a_late_reader_gets_it_all_and_need_not_close() {
        let test = async |rig: Rig| {
            let mut client = begin_download(rig.address).await;
            rig.stop_until(Phase::Draining).await;
            soon(client.read_exact(&mut vec![0; KIB << 10])).await.unwrap();
            rig.expect_clean().await;
        };
        on_both(KINDS, 60, test).await;
    }

    #[tokio::test]
    async fn a_client_that_resets_is_owed_nothing() {
        let test = async |rig: Rig| {
            drop(begin_download(rig.address).await);
            rig.expect_clean().await;
        };
        on_both(KINDS, 60, test).await;
    }
}

#[tokio::test]
async fn under_a_stock_server_what_a_websocket_wrote_is_owed_unless_it_sent_its_client_away() {
    let stop_after = async |code| {
        let shutdown = Shutdown::new(usual(6)).unwrap();
        let drain = shutdown.drain();
        let export = async move |mut socket: WebSocket| {
            socket.send(vec![0; KIB << 10].into()).await.unwrap();
            let close = CloseFrame { code, reason: "".into() };
            socket.send(Message::Close(Some(close))).await.unwrap();
        };
        let app = Router::new().fallback(async move |it: WebSocketUpgrade| it.on_upgrade(export));
        let (listener, address) = bind(&drain).await;
        let mut stalled = connect_narrow(address, 16).await;
        let closed = listener.closed();
        let server = axum::serve(listener, DrainLayer::new(&drain).layer(app));
        shutdown.server("http", server.with_graceful_shutdown(closed));
        let rig = Rig::running(shutdown, address);
        upgrade(&mut stalled, "/").await;
        rig.report().await.is_clean()
    };
    assert_eq!(tokio::join!(stop_after(1000), stop_after(1001)), (false, true));
}

#[tokio::test]
async fn unsent_output_is_seen_with_no_descriptor_free() {
    if !alone::is_child() {
        return alone::assert_passes(&mut alone::command(r#"ulimit -n 64 && exec "$@""#));
    }
    let rig = Rig::of(Kind::Axum, usual(8)).await;
    let _client = begin_download(rig.address).await;
    tokio::spawn(async {
        let mut files = Vec::new();
        loop {
            files.extend(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    });
    assert_loss_is_reported(&rig).await;
}

#[tokio::test]
async fn a_stalled_reader_is_kept_and_is_seldom_looked_at() {
    let drain = Drain::new();
    let (mut listener, address) = bind(&drain).await;
    let mut client = connect_narrow(address, 16).await;
    let (mut connection, _) = listener.accept().await;
    soon(connection.write_all(&vec![0; KIB << 10])).await.unwrap();
    drop((connection, listener));

    // With the clock paused, the runtime parks a few times for each timer that rings.
    let parks = || tokio::runtime::Handle::current().metrics().worker_park_count(0);
    let before = parks();
    tokio::time::pause();
    tokio::time::sleep(Duration::from_secs(600)).await;
    tokio::time::resume();
    assert!(parks() - before < 6000, "{} wakes in ten minutes", parks() - before);

    drain.start();
    assert!(drain.disconnected().now_or_never().is_none(), "it was given up on");
    client.write_all(b"this would be answered with a reset").await.unwrap();
    soon(client.read_exact(&mut vec![0; KIB << 10])).await.unwrap();
    soon(drain.disconnected()).await;
}

#[tokio::test]
async fn a_stock_server_lets_an_upload_end_after_an_early_answer() {
    let rig = Rig::of(Kind::Axum, usual(60)).await;
    let mut client = rig.tcp().await;
    let head = b"POST /deny HTTP/1.1\r\nHost: test\r\nContent-Length: 16777216\r\n\r\n";
    let request = [head, &vec![0; 16 << 20][..]].concat();
    soon(client.write_all(&request)).await.expect("the upload was reset");
    assert_eq!(read_response(&mut client).await.unwrap().0, 403);
}
