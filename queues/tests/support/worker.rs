//! Runs an example as a real process.

use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::watch;

use super::fixture::Fixture;
use super::relay::Relay;
use super::server::PASSWORD;
use super::soon;

pub struct WorkerProcess {
    child: Child,
    output: watch::Receiver<String>,
}

impl WorkerProcess {
    /// Starts `drill_queue`, and waits until it is connected.
    pub async fn start(
        fixture: &Fixture,
        relay: Option<&Relay>,
        settings: &[(&str, &str)],
    ) -> Self {
        let (kind, port) =
            (fixture.server.kind, relay.map_or(fixture.server.port, |relay| relay.port));
        let url = kind.url(port, PASSWORD);
        let own = [("URL", &*url), ("QUEUE", &fixture.queue), ("DEAD", &fixture.dead)];
        let worker = Self::example("drill_queue", kind.name(), &[&own, settings].concat());
        worker.prints("working", 1).await;
        worker
    }

    pub fn example(name: &str, argument: &str, settings: &[(&str, &str)]) -> Self {
        let examples = std::env::current_exe().unwrap().with_file_name("../examples");
        let mut child = Command::new(examples.join(name))
            .arg(argument)
            .env_clear()
            .envs([("NO_COLOR", "1"), ("LEASE_MS", "3000"), ("DRAIN_GRACE", "60s")])
            .envs(settings.iter().copied())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .expect("`cargo test` builds the example, unless it is given --test");
        let (lines, output) = watch::channel(String::new());
        tokio::spawn(read_lines(child.stdout.take().unwrap(), lines.clone()));
        tokio::spawn(read_lines(child.stderr.take().unwrap(), lines));
        Self { child, output }
    }

    pub fn output(&self) -> String {
        self.output.borrow().clone()
    }

    /// The rest of each line that starts with `start`.
    pub fn lines(&self, start: &str) -> Vec<String> {
        let output = self.output.borrow();
        output.lines().filter_map(|line| line.strip_prefix(start)).map(str::to_owned).collect()
    }

    /// Waits until `text` has been printed so many times.
    pub async fn prints(&self, text: &str, times: usize) {
        let mut output = self.output.clone();
        let printed = output.wait_for(|output| output.matches(text).count() >= times);
        let printed = tokio::time::timeout(std::time::Duration::from_secs(60), printed).await;
        let is_printed = matches!(printed, Ok(Ok(_)));
        assert!(is_printed, "{text:?} was not printed {times} times:\n{}", self.output());
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn signal(&self, signal: Signal) {
        let id = self.child.id().and_then(|id| Pid::from_raw(id as i32));
        kill_process(id.unwrap(), signal).unwrap();
    }

    /// The exit code, or `None` if a signal ended it. The output is complete after this.
    pub async fn exit(&mut self) -> Option<i32> {
        let status = soon(self.child.wait()).await.unwrap();
        while soon(self.output.changed()).await.is_ok() {}
        status.code()
    }

    pub async fn stops_with(&mut self, code: i32) {
        self.signal(Signal::TERM);
        assert_eq!(self.exit().await, Some(code), "{}", self.output());
    }
}

async fn read_lines(pipe: impl AsyncRead + Unpin, output: watch::Sender<String>) {
    let mut lines = BufReader::new(pipe).lines();
    while let Ok(Some(line)) = lines.next_line().await {
        output.send_modify(|output| *output += &(line + "\n"));
    }
}
