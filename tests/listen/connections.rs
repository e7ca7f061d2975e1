//! The limit on connections, and their TCP options.

use std::time::Duration;

use socket2::SockRef;
use tokio::net::{TcpListener, TcpStream};
use tower_drain::Drain;
use tower_drain::net::Listener;

use crate::common::Log;
use crate::common::client::{open, read_response, send};
use crate::rig::{ANY_PORT, PLAIN, Rig, usual};
use crate::support::{assert_fails, server, start};

/// The server does several rounds of work for `served`, so it would have answered `waiting` by then.
async fn assert_waits(waiting: &TcpStream, served: &mut TcpStream) {
    for _ in 0..10 {
        send(served, "/").await;
        assert_eq!(read_response(served).await.unwrap().0, 200);
    }
    assert!(waiting.try_read(&mut [0]).is_err(), "it was served");
}

#[tokio::test]
async fn at_the_limit_a_client_waits_until_another_leaves() {
    let log = Log::capture();
    let address = start(server(ANY_PORT).max_connections(2)).await;
    let mut first = TcpStream::connect(address).await.unwrap();
    let mut second = TcpStream::connect(address).await.unwrap();
    for _ in 0..3 {
        let mut next = open(address, "/").await;
        assert_waits(&next, &mut first).await;
        drop(second);
        assert_eq!(read_response(&mut next).await.unwrap().0, 200);
        // An idle one would be closed to make room.
        send(&mut next, "/slow?ms=999999").await;
        second = next;
    }
    assert_eq!(log.lines("2 connections are open").len(), 1);
}

#[tokio::test]
async fn a_stop_serves_the_clients_that_wait_behind_the_limit() {
    let rig = Rig::start_with(PLAIN, usual(60), |server| server.max_connections(1)).await;
    let (address, busy) = (rig.address, rig.open("/slow?ms=999999").await);
    rig.in_flight(1).await;
    let waiting = [open(address, "/").await, open(address, "/").await];
    rig.shutdown.stop("test");
    for mut client in waiting {
        assert_eq!(read_response(&mut client).await.unwrap().0, 200);
    }
    drop(busy);
    rig.expect_clean().await;
}

#[tokio::test]
#[cfg(unix)]
async fn by_default_the_limit_is_a_little_under_that_on_descriptors() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    use crate::support::alone;

    if !alone::is_child() {
        return alone::assert_passes(&mut alone::command(r#"exec "$@""#));
    }
    let usual = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(100), ..usual }).unwrap();
    let address = start(server(ANY_PORT)).await;
    // The clients are in this process too.
    setrlimit(Resource::Nofile, usual).unwrap();
    let mut clients = Vec::new();
    for _ in 0..90 {
        clients.push(open(address, "/").await);
    }
    // The last is served only once the server has closed others to make room.
    assert_eq!(read_response(&mut clients[89]).await.unwrap().0, 200);
    let mut closed = 0;
    for client in &mut clients[..89] {
        assert_eq!(read_response(client).await.unwrap().0, 200);
        closed += usize::from(matches!(client.try_read(&mut [0]), Ok(0)));
    }
    assert!((1..45).contains(&closed), "{closed} were closed");
}

/// The app's own files and pools can take more than the limit leaves them.
#[tokio::test]
#[cfg(unix)]
async fn with_no_descriptor_free_an_idle_connection_is_closed_too() {
    use crate::support::alone;

    if !alone::is_child() {
        return alone::assert_passes(&mut alone::command(r#"ulimit -n 64 && exec "$@""#));
    }
    let address = start(server(ANY_PORT)).await;
    let mut idle = open(address, "/").await;
    assert_eq!(read_response(&mut idle).await.unwrap().0, 200);
    let mut files: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
    files.pop();
    let mut waiting = open(address, "/livez").await;
    assert_eq!(read_response(&mut waiting).await.unwrap().0, 200);
}

/// A client can hold back the last packet of its handshake, as HAProxy's `tcp-smart-connect` does.
#[tokio::test]
#[cfg(target_os = "linux")]
async fn a_handshake_on_loopback_that_ends_after_the_close_is_served() {
    use crate::rig::Kind;

    for kind in [Kind::Own, Kind::Axum] {
        let rig = Rig::of(kind, usual(60)).await;
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        SockRef::from(&socket).set_tcp_quickack(false).unwrap();
        let mut client = socket.connect(rig.address).await.unwrap();
        rig.shutdown.stop("test");
        tokio::time::sleep(Duration::from_millis(30)).await;
        send(&mut client, "/").await;
        let answer = read_response(&mut client).await.map(|(status, _)| status);
        assert_eq!(answer.map_err(|error| error.kind()), Ok(200), "{kind:?}");
        drop(client);
        rig.expect_clean().await;
    }
}

#[tokio::test]
async fn connections_get_keepalive_and_nodelay_even_if_they_were_queued_first() {
    let socket = TcpListener::bind(ANY_PORT).await.unwrap();
    let address = socket.local_addr().unwrap();
    let connect = async || TcpStream::connect(address).await.unwrap();
    let _early = [connect().await, connect().await];
    let mut listener = Listener::new(&Drain::new(), socket);
    let _late = [connect().await, connect().await];
    for _ in 0..4 {
        let (connection, _) = listener.accept().await;
        let socket = SockRef::from(connection.get_ref());
        assert!(socket.keepalive().unwrap() && socket.tcp_nodelay().unwrap());
        #[cfg(unix)]
        assert!(socket.tcp_keepalive_time().unwrap() <= Duration::from_secs(120));
    }
}

#[tokio::test]
#[cfg(unix)]
async fn keepalive_can_be_set_or_turned_off_and_a_socket_keeps_its_own() {
    let (own, chosen) = (Duration::from_secs(500), Duration::from_secs(7));
    for (setting, expected) in
        [(None, Some(own)), (Some(Some(chosen)), Some(chosen)), (Some(None), None)]
    {
        let listener = std::net::TcpListener::bind(ANY_PORT).unwrap();
        let socket = SockRef::from(&listener);
        socket.set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(own)).unwrap();
        let mut server = server(listener.try_clone().unwrap());
        if let Some(idle) = setting {
            server = server.tcp_keepalive(idle);
        }
        start(server).await;
        let idle = socket.keepalive().unwrap().then(|| socket.tcp_keepalive_time().unwrap());
        assert_eq!(idle, expected);
    }
}

#[tokio::test]
async fn a_setting_that_makes_no_sense_is_named() {
    assert_fails(server(ANY_PORT).max_connections(0), &["max_connections"]).await;
    for idle in [Duration::from_millis(500), Duration::MAX] {
        assert_fails(server(ANY_PORT).tcp_keepalive(Some(idle)), &["tcp_keepalive"]).await;
    }
}

#[tokio::test]
async fn a_socket_that_turns_out_to_be_shared_still_works_after_the_stop() {
    let other = std::net::TcpListener::bind(ANY_PORT).unwrap();
    let shutdown = tower_drain::Shutdown::new(usual(60)).unwrap();
    let address =
        start(shutdown.serve("http", other.try_clone().unwrap(), axum::Router::new())).await;
    Rig::running(shutdown, address).expect_clean().await;
    std::net::TcpStream::connect_timeout(&address, Duration::from_secs(20)).unwrap();
}
