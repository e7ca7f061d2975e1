//! Runs an example as a real process.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Mutex;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::soon;

/// The path of an example. `cargo test --test NAME` does not build examples, so this does.
pub fn example(name: &str) -> PathBuf {
    static BUILT: Mutex<BTreeMap<String, PathBuf>> = Mutex::new(BTreeMap::new());
    let build = || {
        let output =
            cargo(&["build", "--all-features", "--example", name, "--message-format=json"]);
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let messages =
            serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
        messages
            .filter_map(|message| Some(message.ok()?["executable"].as_str()?.into()))
            .last()
            .unwrap()
    };
    BUILT.lock().unwrap().entry(name.to_owned()).or_insert_with(build).clone()
}

pub fn cargo(arguments: &[&str]) -> std::process::Output {
    let mut cargo = std::process::Command::new(env!("CARGO"));
    // Build scripts watch some of the variables that cargo sets for a test, and would run again.
    for (name, _) in std::env::vars() {
        if name.starts_with("CARGO_PKG") || name.starts_with("CARGO_MANIFEST") {
            cargo.env_remove(name);
        }
    }
    cargo.args(arguments).current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap()
}

/// A command with nothing from the machine's environment, a short delay, and any free ports.
pub fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default());
    command.envs([("NO_COLOR", "1"), ("DRAIN_DELAY", "100ms"), ("DRAIN_GRACE", "60s")]);
    command.envs(["PORT", "PUBLIC_PORT", "INTERNAL_PORT", "ADMIN_PORT"].map(|name| (name, "0")));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command
}

pub struct Process {
    child: Child,
    output: watch::Receiver<String>,
    readers: JoinSet<()>,
}

impl Process {
    pub fn example(name: &str, arguments: &[&str], settings: &[(&str, &str)]) -> Self {
        Self::spawn(command(example(name)).args(arguments).envs(settings.iter().copied()))
    }

    pub fn spawn(command: &mut Command) -> Self {
        let mut child =
            command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        let ((lines, output), mut readers) = (watch::channel(String::new()), JoinSet::new());
        readers.spawn(collect(child.stdout.take(), lines.clone()));
        readers.spawn(collect(child.stderr.take(), lines));
        Self { child, output, readers }
    }

    /// Waits for `text` to be printed, and gives the rest of its line.
    pub async fn printed(&self, text: &str) -> String {
        let mut output = self.output.clone();
        let found = soon(output.wait_for(|output| output.contains(text))).await.is_ok();
        assert!(found, "never printed {text:?}:\n{}", self.output());
        self.output().split_once(text).unwrap().1.lines().next().unwrap().to_owned()
    }

    pub async fn address(&self) -> SocketAddr {
        self.address_of("").await
    }

    pub async fn address_of(&self, variable: &str) -> SocketAddr {
        self.printed(format!("{variable} listening on ").trim_start()).await.parse().unwrap()
    }

    pub fn output(&self) -> String {
        self.output.borrow().clone()
    }

    pub fn id(&self) -> Pid {
        Pid::from_raw(self.child.id().unwrap() as i32).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.id(), signal).unwrap();
    }

    /// The exit code, or `None` if a signal killed it. The output is complete after this.
    pub async fn exit(&mut self) -> Option<i32> {
        let status = soon(self.child.wait()).await.unwrap();
        while soon(self.readers.join_next()).await.is_some() {}
        status.code()
    }

    pub async fn expect_exit(&mut self, code: i32) {
        assert_eq!(self.exit().await, Some(code), "{}", self.output());
    }

    pub async fn stop_cleanly(&mut self) {
        self.signal(Signal::TERM);
        self.expect_exit(0).await;
    }

    /// Checks that the last of each text was printed in this order.
    pub fn assert_order(&self, texts: &[&str]) {
        let output = self.output();
        let places: Vec<Option<usize>> = texts.iter().map(|text| output.rfind(text)).collect();
        assert!(
            places.is_sorted() && !places.contains(&None),
            "{texts:?} are at {places:?} in:\n{output}"
        );
    }
}

async fn collect(pipe: Option<impl AsyncRead + Unpin>, output: watch::Sender<String>) {
    let Some(mut lines) = pipe.map(|pipe| BufReader::new(pipe).lines()) else { return };
    while let Ok(Some(line)) = lines.next_line().await {
        output.send_modify(|output| output.extend([&line, "\n"]));
    }
}
