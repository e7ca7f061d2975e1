//! Output that the kernel still holds. `.ci/network` also runs `on_any_kernel` under gVisor.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade};
use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tower::Layer;
use tower_drain::http::DrainLayer;
use tower_drain::net::Listener;
use tower_drain::{Drain, Phase};

use crate::common::client::{read_head, read_response, send, upgrade};
use crate::common::soon;
use crate::support::{ANY_PORT, Kind, alone, shutdown, stop};

/// This much fits the server's buffers, and not those of a narrow client.
const KIB: usize = 300;

async fn connect_narrow(address: SocketAddr) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(16 * 1024).unwrap();
    socket.connect(address).await.unwrap()
}

async fn begin_download(address: SocketAddr) -> TcpStream {
    let mut client = connect_narrow(address).await;
    send(&mut client, &format!("/kb?n={KIB}")).await;
    read_head(&mut client).await.unwrap();
    client
}

async fn assert_loss_is_reported(shutdown: &tower_drain::Shutdown) {
    let report = stop(shutdown).await;
    let cut: Vec<_> = report.cut().iter().map(|work| work.name()).collect();
    assert_eq!(cut, ["response not delivered"], "{report}");
}

mod on_any_kernel {
    use super::*;

    async fn on_both(test: impl AsyncFn(Kind)) {
        tokio::join!(test(Kind::Own), test(Kind::Stock));
    }

    #[tokio::test]
    async fn a_response_that_is_never_read_makes_the_exit_unclean() {
        on_both(async |kind| {
            let shutdown = shutdown(8);
            let _client = begin_download(kind.serve(&shutdown, ANY_PORT).await).await;
            assert_loss_is_reported(&shutdown).await;
        })
        .await;
    }

    #[tokio::test]
    async fn a_late_reader_gets_it_all_and_need_not_close() {
        on_both(async |kind| {
            let shutdown = shutdown(60);
            let mut client = begin_download(kind.serve(&shutdown, ANY_PORT).await).await;
            shutdown.stop("test");
            soon(shutdown.drain().reached(Phase::Draining)).await;
            soon(client.read_exact(&mut vec![0; KIB << 10])).await.unwrap();
            assert!(stop(&shutdown).await.is_clean());
        })
        .await;
    }

    #[tokio::test]
    async fn a_client_that_resets_is_owed_nothing() {
        on_both(async |kind| {
            let shutdown = shutdown(60);
            drop(begin_download(kind.serve(&shutdown, ANY_PORT).await).await);
            assert!(stop(&shutdown).await.is_clean());
        })
        .await;
    }
}

#[tokio::test]
async fn under_a_stock_server_what_a_websocket_wrote_is_owed_unless_it_sent_its_client_away() {
    let stop_after = async |code| {
        let shutdown = shutdown(6);
        let drain = shutdown.drain();
        let export = async move |mut socket: WebSocket| {
            socket.send(vec![0; KIB << 10].into()).await.unwrap();
            let close = CloseFrame { code, reason: "".into() };
            socket.send(Message::Close(Some(close))).await.unwrap();
        };
        let app = Router::new().fallback(async move |it: WebSocketUpgrade| it.on_upgrade(export));
        let listener = Listener::new(&drain, TcpListener::bind(ANY_PORT).await.unwrap());
        let mut stalled = connect_narrow(listener.local_addr().unwrap()).await;
        let closed = listener.closed();
        let server = axum::serve(listener, DrainLayer::new(&drain).layer(app));
        shutdown.server("http", server.with_graceful_shutdown(closed));
        tokio::spawn(shutdown.run());
        upgrade(&mut stalled, "/").await;
        stop(&shutdown).await.is_clean()
    };
    assert_eq!(tokio::join!(stop_after(1000), stop_after(1001)), (false, true));
}

#[tokio::test]
async fn unsent_output_is_seen_with_no_descriptor_free() {
    if !alone::is_child() {
        return alone::assert_passes(&mut alone::command(r#"ulimit -n 64 && exec "$@""#));
    }
    let shutdown = shutdown(8);
    let _client = begin_download(Kind::Stock.serve(&shutdown, ANY_PORT).await).await;
    tokio::spawn(async {
        let mut files = Vec::new();
        loop {
            files.extend(std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()));
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    });
    assert_loss_is_reported(&shutdown).await;
}

#[tokio::test]
async fn a_stalled_reader_is_kept_and_is_seldom_looked_at() {
    let drain = Drain::new();
    let mut listener = Listener::new(&drain, TcpListener::bind(ANY_PORT).await.unwrap());
    let mut client = connect_narrow(listener.local_addr().unwrap()).await;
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
    let address = Kind::Stock.serve(&shutdown(60), ANY_PORT).await;
    let mut client = TcpStream::connect(address).await.unwrap();
    let head = b"POST /deny HTTP/1.1\r\nHost: test\r\nContent-Length: 16777216\r\n\r\n";
    let request = [head, &vec![0; 16 << 20][..]].concat();
    soon(client.write_all(&request)).await.expect("the upload was reset");
    assert_eq!(read_response(&mut client).await.unwrap().0, 403);
}
