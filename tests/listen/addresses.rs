//! Addresses as people type them.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use tower_drain::Drain;
use tower_drain::net::Listener;

use crate::common::client::{get, open, read_response};
use crate::rig::ANY_PORT;
use crate::support::{assert_fails, server, start};

fn has_ipv6() -> bool {
    TcpListener::bind("[::1]:0").is_ok()
}

#[tokio::test]
async fn an_address_can_be_typed_or_given_in_many_ways() {
    let typed = ["127.0.0.1:0", " 127.0.0.1:0\r\n", "\"127.0.0.1:0\"", "'LocalHost:0'"];
    let bind = async || tokio::net::TcpListener::bind(ANY_PORT).await.unwrap();
    let given = [
        server(("127.0.0.1\r", 0)),
        server(("localhost".to_owned(), 0)),
        server((Ipv4Addr::LOCALHOST, 0)),
        server(TcpListener::bind(ANY_PORT).unwrap()),
        server(bind().await),
        server(Listener::new(&Drain::new(), bind().await)),
    ];
    let ipv6 = has_ipv6().then(|| server("[::1]:0"));
    for server in typed.map(server).into_iter().chain(given).chain(ipv6) {
        let address = start(server).await;
        assert!(address.ip().is_loopback());
        assert_eq!(get(address, "/").await.unwrap().0, 200);
    }
}

#[tokio::test]
async fn an_address_that_makes_no_sense_is_quoted_with_the_right_form() {
    for typed in ["", "8080", "localhost", "127.0.0.1:", "127.0.0.1:65536", ":http", "/run/web"] {
        assert_fails(server(typed), &[&format!("\"{typed}\""), "0.0.0.0:8080", "unix:/"]).await;
    }
}

#[tokio::test]
async fn a_port_alone_serves_both_families_and_shows_each_client_as_it_is() {
    let port = start(server(":0").connect_info()).await.port();
    let ipv6 = has_ipv6().then_some(Ipv6Addr::LOCALHOST.into());
    for host in ipv6.into_iter().chain([Ipv4Addr::LOCALHOST.into()]) {
        let mut client = open(SocketAddr::new(host, port), "/peer").await;
        let own = client.local_addr().unwrap().to_string();
        assert_eq!(read_response(&mut client).await.unwrap(), (200, own));
    }
}

#[tokio::test]
async fn a_port_that_is_taken_is_named_even_if_the_other_family_is_free() {
    let taken = TcpListener::bind(if has_ipv6() { "[::1]:0" } else { ANY_PORT }).unwrap();
    let taken = (taken.local_addr().unwrap(), taken);
    assert_fails(server(taken.0), &[&taken.0.to_string(), "in use"]).await;
    if cfg!(target_os = "linux") {
        let port = format!(":{}", taken.0.port());
        assert_fails(server(&port), &[&port, "in use"]).await;
    }
}

#[cfg(unix)]
mod unix {
    use std::fs;
    use std::os::fd::OwnedFd;
    use std::os::unix::fs::PermissionsExt;
    use std::os::unix::net::UnixListener;
    use std::path::{Path, PathBuf};

    use tokio::net::UnixStream;

    use super::*;
    use crate::common::client::send;
    use crate::rig::Rig;
    use crate::support::alone;

    async fn status_at(path: impl AsRef<Path>) -> u16 {
        let mut client = UnixStream::connect(path).await.unwrap();
        send(&mut client, "/livez").await;
        read_response(&mut client).await.unwrap().0
    }

    #[tokio::test]
    async fn a_path_is_used_only_if_nothing_else_has_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        drop(UnixListener::bind(path("dead")).unwrap());
        for (prefix, name) in [("unix:", "a"), ("unix://", "b"), ("UNIX: ", "c"), ("unix:", "dead")]
        {
            server(format!("{prefix}{}", path(name).display())).await.unwrap();
            assert_fails(server(path(name)), &[name, "in use"]).await;
            assert_eq!(status_at(path(name)).await, 200);
        }
        fs::write(path("file"), "kept").unwrap();
        assert_fails(server(path("file")), &["file"]).await;
        assert_eq!(fs::read(path("file")).unwrap(), b"kept");
        assert_fails(server(path("missing/e")), &["missing/e", "No such file"]).await;
        assert_fails(server(path(&"f".repeat(120))), &["shorter"]).await;
    }

    /// It refuses connections, as on Darwin one with a full queue does too.
    #[tokio::test]
    async fn a_live_socket_that_is_not_accepting_is_not_taken_for_dead() {
        use socket2::{Domain, SockAddr, Socket, Type};

        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let live = Socket::new(Domain::UNIX, Type::STREAM, None).unwrap();
        live.bind(&SockAddr::unix(&path).unwrap()).unwrap();
        assert_fails(server(&path), &["in use"]).await;
    }

    /// An unset variable leaves this, and Linux would make up a name that no client knows.
    #[tokio::test]
    async fn an_empty_path_is_an_error() {
        assert_fails(server("unix:"), &["unix:", "empty"]).await;
        assert_fails(server(PathBuf::new()), &["empty"]).await;
    }

    #[tokio::test]
    async fn the_mode_of_the_socket_can_be_set() {
        let folder = tempfile::tempdir().unwrap();
        for mode in [0o600, 0o666] {
            let path = folder.path().join(mode.to_string());
            server(&path).unix_mode(mode).await.unwrap();
            assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, mode);
        }
        assert_fails(server(folder.path().join("x")).unix_mode(660), &["660", "octal"]).await;
    }

    #[tokio::test]
    async fn all_the_passed_sockets_of_one_name_are_served() {
        if !alone::is_child() {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("socket");
            let script = r#"LISTEN_PID=$$ exec "$@" 3<&0 4<&2 2>&1 </dev/null"#;
            return alone::assert_passes(
                alone::command(script)
                    .stdin(OwnedFd::from(UnixListener::bind(&path).unwrap()))
                    .stderr(OwnedFd::from(TcpListener::bind(ANY_PORT).unwrap()))
                    .envs([("LISTEN_FDS", "2"), ("LISTEN_FDNAMES", "http:http")])
                    .env("SOCKET", path),
            );
        }
        let shutdown = tower_drain::Shutdown::from_env().unwrap();
        let address = start(shutdown.serve("http", "127.0.0.1:1", axum::Router::new())).await;
        let rig = Rig::running(shutdown, address);
        assert_ne!(address.port(), 1);
        assert_eq!(get(address, "/livez").await.unwrap().0, 200);
        assert_eq!(status_at(std::env::var("SOCKET").unwrap()).await, 200);
        rig.expect_clean().await;
    }
}
