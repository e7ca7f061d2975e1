//! Settings that make no sense fail the start.

use std::time::Duration;

use axum::Router;
use tower_drain::server::Bind;
use tower_drain::{Drain, Server};

const ANY_PORT: &str = "127.0.0.1:0";

fn server(address: impl Bind) -> Server<Router> {
    Server::new(&Drain::new(), address, Router::new())
}

async fn assert_fails(server: Server<Router>, words: &[&str]) {
    let error = server.await.expect_err(words[0]).to_string();
    assert!(words.iter().all(|word| error.contains(word)), "{words:?} are not in: {error}");
}

#[tokio::test]
async fn a_setting_that_makes_no_sense_is_named() {
    for time in [Duration::ZERO, Duration::MAX] {
        assert_fails(server(ANY_PORT).head_timeout(time), &["head_timeout"]).await;
        assert_fails(server(ANY_PORT).handshake_timeout(time), &["handshake_timeout"]).await;
        assert_fails(server(ANY_PORT).max_connection_age(time), &["max_connection_age"]).await;
    }
    let when_set = server(ANY_PORT).hyper(|hyper| _ = hyper.http1().max_buf_size(1));
    assert_fails(when_set, &["hyper's settings", "max_buf_size"]).await;
    let when_used = server(ANY_PORT).hyper(|hyper| _ = hyper.http2().max_frame_size(1));
    assert_fails(when_used, &["hyper's settings", "FRAME_SIZE"]).await;
}

#[tokio::test]
#[cfg(unix)]
async fn connect_info_needs_clients_with_addresses() {
    let folder = tempfile::tempdir().unwrap();
    assert_fails(server(folder.path().join("socket")).connect_info(), &["ConnectInfo", "Unix"])
        .await;
}
