use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use tokio::net::TcpListener;
use tower::Layer;
use tower_drain::http::DrainLayer;
use tower_drain::net::Listener;
use tower_drain::server::Bind;
use tower_drain::{Budget, Drain, Report, Server, Shutdown};

use crate::common::examples::routes::routes;
use crate::common::soon;

pub const ANY_PORT: &str = "127.0.0.1:0";

pub fn server(address: impl Bind) -> Server<Router> {
    let drain = Drain::new();
    Server::new(&drain, address, routes(&drain))
}

pub async fn start(server: Server<Router>) -> SocketAddr {
    server.await.unwrap().local_addr().unwrap()
}

pub async fn assert_fails(server: Server<Router>, words: &[&str]) {
    let error = server.await.expect_err(words[0]).to_string();
    assert!(words.iter().all(|word| error.contains(word)), "{words:?} are not in: {error}");
}

pub fn shutdown(grace_seconds: u64) -> Shutdown {
    let budget = Budget::new().grace(Duration::from_secs(grace_seconds)).delay(Duration::ZERO);
    Shutdown::new(budget).unwrap()
}

pub async fn stop(shutdown: &Shutdown) -> Report {
    shutdown.stop("test");
    soon(shutdown.run()).await
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Own,
    Stock,
}

impl Kind {
    pub async fn serve(self, shutdown: &Shutdown, address: &str) -> SocketAddr {
        let drain = shutdown.drain();
        let address = match self {
            Self::Own => start(shutdown.serve("http", address, routes(&drain))).await,
            Self::Stock => {
                let listener = Listener::new(&drain, TcpListener::bind(address).await.unwrap());
                let address = listener.local_addr().unwrap();
                let closed = listener.closed();
                let server = axum::serve(listener, DrainLayer::new(&drain).layer(routes(&drain)));
                shutdown.server("http", server.with_graceful_shutdown(closed));
                address
            }
        };
        tokio::spawn(shutdown.run());
        address
    }
}

/// For a test that changes the whole process.
#[cfg(unix)]
pub mod alone {
    use std::process::Command;

    pub fn is_child() -> bool {
        std::env::var_os("RUNS_ALONE").is_some()
    }

    /// Runs the current test again, from a shell `script` that has its command in `"$@"`.
    pub fn command(script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script, "sh"]).arg(std::env::current_exe().unwrap());
        command.args(["--exact", std::thread::current().name().unwrap()]).env("RUNS_ALONE", "1");
        command
    }

    pub fn assert_passes(command: &mut Command) {
        let output = String::from_utf8(command.output().unwrap().stdout).unwrap();
        assert!(output.contains("ok. 1 passed"), "{output}");
    }
}
