use std::net::SocketAddr;

use axum::Router;
use tower_drain::server::Bind;
use tower_drain::{Drain, Server};

use crate::common::examples::routes::routes;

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
