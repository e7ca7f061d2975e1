//! Runs the checker in a folder and on a port of its own.

use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;
use tempfile::TempDir;

/// Finds a program that `cargo test` has built. The tests themselves lie one folder further down.
fn built(program: &str) -> PathBuf {
    let path = std::env::current_exe().unwrap().parent().unwrap().with_file_name(program);
    assert!(path.exists(), "{program} is not built: run `cargo test` with no target filter");
    path
}

pub struct Rig {
    pub port: u16,
    pub folder: TempDir,
}

pub struct Report(pub Value);

pub struct Running(pub Child);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

impl Rig {
    pub fn new() -> Self {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        Self { port, folder: TempDir::new().unwrap() }
    }

    /// In `arguments`, `@` stands for the service's address. A script finds the fixture in `$FIXTURE`.
    pub fn checker(&self, arguments: &[&str]) -> Command {
        let address = format!("127.0.0.1:{}", self.port);
        let mut command = self.program("drain-check");
        command.args(arguments.iter().map(|argument| argument.replace('@', &address)));
        command.env("FIXTURE", built("examples/check_fixture")).env_remove("CLICOLOR_FORCE");
        command
    }

    pub fn command(&self, arguments: &[&str], script: &str) -> Command {
        let mut command = self.checker(arguments);
        command.args(["--", "sh", "-c", script]);
        command
    }

    /// Starts the fixture as a service that the checker does not own.
    pub fn running(&self, flaw: &str) -> Running {
        let mut command = self.program("examples/check_fixture");
        let mut service = Running(command.arg(flaw).stdout(Stdio::null()).spawn().unwrap());
        while TcpStream::connect(("127.0.0.1", self.port)).is_err() {
            assert_eq!(service.0.try_wait().unwrap(), None);
            sleep(Duration::from_millis(10));
        }
        service
    }

    fn program(&self, name: &str) -> Command {
        let mut command = Command::new(built(name));
        command.current_dir(&self.folder).stdin(Stdio::null()).env("PORT", self.port.to_string());
        command
    }

    pub fn run(&self, arguments: &[&str], flaw: &str) -> Output {
        self.command(arguments, &format!("exec \"$FIXTURE\" {flaw}")).output().unwrap()
    }

    pub fn judge(&self, arguments: &[&str], flaw: &str) -> Report {
        Report::from(self.run(&[&["--json"], arguments].concat(), flaw))
    }

    pub fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.folder.path().join(file)).unwrap_or_default()
    }
}

impl From<Output> for Report {
    /// Also checks that the exit code agrees with the findings.
    fn from(output: Output) -> Self {
        let report = Self(serde_json::from_slice(&output.stdout).unwrap());
        assert!(report.0["findings"].is_array(), "{}", report.0);
        assert_eq!(output.status.code(), Some(i32::from(!report.kinds().is_empty())));
        assert_eq!(report.0["passed"], report.kinds().is_empty());
        report
    }
}

impl Report {
    pub fn kinds(&self) -> Vec<&str> {
        let findings = self.0["findings"].as_array().unwrap();
        findings.iter().map(|finding| finding["kind"].as_str().unwrap()).collect()
    }

    #[track_caller]
    pub fn finds(&self, kinds: &[&str]) -> &Self {
        assert_eq!(self.kinds(), kinds, "{:#}", self.0);
        let loses = kinds.contains(&"dropped") || kinds.contains(&"refused");
        assert_eq!(self.0["lost"] != 0, loses, "{:#}", self.0);
        self
    }

    #[track_caller]
    pub fn says(&self, words: &str) -> &Self {
        assert!(self.0.to_string().contains(words), "{:#}", self.0);
        self
    }
}

#[track_caller]
pub fn assert_no_verdict(output: &Output, words: &str) {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(2) && message.contains(words), "{output:?}");
}
