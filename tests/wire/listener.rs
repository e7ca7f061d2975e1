use std::io::Write;
use std::net::SocketAddr;

use axum::Router;
use axum::extract::ConnectInfo;
use axum::routing::get;
use axum::serve::ListenerExt;
use futures_util::FutureExt;
use tokio::io::AsyncWrite;
use tokio::net::{TcpListener, TcpStream};
use tower::Layer;
use tower_drain::http::DrainLayer;
use tower_drain::net::Listener;
use tower_drain::{Drain, Phase, Shutdown};

use crate::common::client::{self, read_response, send};
use crate::common::examples::accept_loop;
use crate::common::examples::routes::routes;
use crate::common::{Log, soon};
use crate::rig::{Rig, bind, usual};

/// Connects without letting the runtime run, so that tokio hears of none of them.
fn queue_up(address: SocketAddr, count: usize) -> Vec<TcpStream> {
    let connect = |_| {
        let mut stream = std::net::TcpStream::connect(address).unwrap();
        stream.write_all(b"GET / HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();
        stream.set_nonblocking(true).unwrap();
        TcpStream::from_std(stream).unwrap()
    };
    (0..count).map(connect).collect()
}

fn serve(
    drain: &Drain,
    listener: Listener<TcpListener>,
    answer: &'static str,
) -> tokio::task::JoinHandle<()> {
    tokio::spawn(accept_loop::serve(
        listener,
        DrainLayer::new(drain).layer(Router::new().route("/", get(answer))),
    ))
}

async fn answers(clients: Vec<TcpStream>) -> Vec<String> {
    let answer = async |mut client| read_response(&mut client).await.unwrap().1;
    futures_util::future::join_all(clients.into_iter().map(answer)).await
}

#[tokio::test]
async fn the_accept_queue_is_swept_whatever_tokio_believes_and_then_the_port_closes() {
    let drain = Drain::new();
    let (mut listener, address) = bind(&drain).await;
    assert!(listener.accept().now_or_never().is_none());
    let _clients = queue_up(address, 40);
    drain.advance(Phase::Closing);
    // A thread looks for handshakes first. The runtime still must not run.
    let mut swept = Vec::new();
    while listener.local_addr().is_ok() {
        swept.extend(listener.accept().now_or_never());
        std::thread::yield_now();
    }
    assert_eq!(swept.len(), 40);
    assert!(swept.iter().all(|(connection, _)| connection.get_ref().nodelay().unwrap()));
    assert!(listener.local_addr().is_err() && TcpStream::connect(address).await.is_err());
    assert!(drain.disconnected().now_or_never().is_none());
    drop(swept);
    soon(drain.disconnected()).await;
}

#[tokio::test]
async fn a_connection_keeps_nodelay_and_vectored_writes() {
    let (mut listener, address) = bind(&Drain::new()).await;
    let client = TcpStream::connect(address).await.unwrap();
    let (connection, peer) = listener.accept().await;
    assert!(connection.get_ref().nodelay().unwrap() && connection.is_write_vectored());
    assert_eq!(peer, client.local_addr().unwrap());
}

#[tokio::test]
async fn axum_keeps_connect_info() {
    let drain = Drain::new();
    let (listener, address) = bind(&drain).await;
    let app = Router::new()
        .route("/", get(async |ConnectInfo(peer): ConnectInfo<SocketAddr>| peer.to_string()));
    let app =
        app.layer(DrainLayer::new(&drain)).into_make_service_with_connect_info::<SocketAddr>();
    let closed = listener.closed();
    tokio::spawn(
        axum::serve(listener.tap_io(|_| ()), app).with_graceful_shutdown(closed).into_future(),
    );
    let mut stream = client::open(address, "/").await;
    assert_eq!(
        read_response(&mut stream).await.unwrap().1,
        stream.local_addr().unwrap().to_string()
    );
}

#[tokio::test]
#[cfg(unix)]
async fn a_unix_socket_and_a_tcp_port_share_one_drain() {
    let (shutdown, folder) = (Shutdown::new(usual(60)).unwrap(), tempfile::tempdir().unwrap());
    let (drain, path) = (shutdown.drain(), folder.path().join("socket"));
    let app = routes(&drain).layer(DrainLayer::new(&drain));
    let (unix, (tcp, address)) =
        (Listener::new(&drain, tokio::net::UnixListener::bind(&path).unwrap()), bind(&drain).await);
    let closed = unix.closed();
    shutdown.server("unix", axum::serve(unix, app.clone()).with_graceful_shutdown(closed));
    shutdown.server("tcp", accept_loop::serve(tcp, app));

    // Both are still in the accept queue when the stop begins.
    let mut local = tokio::net::UnixStream::connect(&path).await.unwrap();
    send(&mut local, "/slow?ms=50").await;
    let mut remote = client::open(address, "/slow?ms=50").await;
    drain.advance(Phase::Closing);
    Rig::running(shutdown, ()).expect_clean().await;
    assert_eq!(
        [read_response(&mut local).await.unwrap().0, read_response(&mut remote).await.unwrap().0],
        [200; 2]
    );
}

#[tokio::test]
async fn a_handover_leaves_the_queue_for_the_successor_and_the_last_listener_sweeps() {
    let (old, new) = (Drain::new(), Drain::new());
    let (mut listener, address) = bind(&old).await;
    let handover = listener.handover().unwrap();
    let early = queue_up(address, 5);
    old.advance(Phase::Closing);
    soon(serve(&old, listener, "old")).await.unwrap();

    let successor = handover.listen(&new).unwrap();
    drop(handover);
    let in_the_gap = queue_up(address, 5);
    new.advance(Phase::Closing);
    let server = serve(&new, successor, "new");
    assert_eq!(answers(early.into_iter().chain(in_the_gap).collect()).await, ["new"; 10]);
    soon(server).await.unwrap();
    assert!(TcpStream::connect(address).await.is_err());
}

#[tokio::test]
async fn an_inherited_socket_keeps_its_queue_for_the_next_process() {
    let supervisor = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    supervisor.set_nonblocking(true).unwrap();
    let inherit = |drain| {
        Listener::inherited(drain, TcpListener::from_std(supervisor.try_clone().unwrap()).unwrap())
    };
    let (old, next) = (Drain::new(), Drain::new());
    let mut listener = inherit(&old);
    let reloaded = listener.handover().unwrap().listen(&old).unwrap();
    let waiting = queue_up(supervisor.local_addr().unwrap(), 5);
    old.advance(Phase::Closing);
    soon(futures_util::future::try_join(
        serve(&old, listener, "old"),
        serve(&old, reloaded, "old"),
    ))
    .await
    .unwrap();
    serve(&next, inherit(&next), "next");
    assert_eq!(answers(waiting).await, ["next"; 5]);
}

#[tokio::test]
async fn a_listener_warns_of_a_missing_layer_or_shutdown_signal() {
    for (layered, signalled) in [(false, true), (true, false), (true, true)] {
        let (log, drain) = (Log::capture(), Drain::new());
        let (mut listener, address) = bind(&drain).await;
        let _parts = (
            layered.then(|| DrainLayer::new(&drain.child())),
            signalled.then(|| listener.closed()),
        );
        let _clients = queue_up(address, 2);
        drop((listener.accept().await, listener.accept().await));
        let warnings = [log.lines("no DrainLayer").len(), log.lines("closed() future").len()];
        assert_eq!(warnings, [usize::from(!layered), usize::from(!signalled)]);
    }
}
