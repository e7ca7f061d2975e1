//! Replaces a real process: in place, under a stand-in for systemd, and on a socket that is held
//! for it.
#![cfg(target_os = "linux")]

#[path = "../common/mod.rs"]
mod common;
mod in_place;
mod sockets;
mod systemd;

use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsFd;
use std::path::PathBuf;

use command_fds::{CommandFdExt, FdMapping};
use common::process::{Process, command, example};
use common::{client, until};
use rustix::fs::OFlags;
use rustix::process::{Pid, Signal, getpid, kill_process, kill_process_group};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::process::Command;

/// Sets the variables in which systemd names the process that it starts.
const AS_SYSTEMD: &str = r#"export LISTEN_PID=$$ SYSTEMD_EXEC_PID=$$; exec "$@""#;

/// A service that was started through a symbolic link, with all of its successors.
struct Service {
    /// This has the output of them all, and its exit is seen only when they have all exited.
    first: Process,
    group: Pid,
    folder: TempDir,
}

impl Service {
    fn start(settings: &[(&str, &str)]) -> Self {
        Self::start_with(&["env"], "serve", |command| _ = command.envs(settings.iter().copied()))
    }

    /// Starts it as systemd would, with `sockets`.
    fn activate(sockets: &[&dyn AsFd], settings: &[(&str, &str)]) -> Self {
        Self::start_with(&["sh", "-c", AS_SYSTEMD, "-"], "serve", |command| {
            let mappings = sockets.iter().zip(3..).map(|(socket, child_fd)| FdMapping {
                parent_fd: socket.as_fd().try_clone_to_owned().unwrap(),
                child_fd,
            });
            command.as_std_mut().fd_mappings(mappings.collect()).unwrap();
            command.env("LISTEN_FDS", sockets.len().to_string()).envs(settings.iter().copied());
        })
    }

    fn start_with(wrapper: &[&str], kind: &str, configure: impl FnOnce(&mut Command)) -> Self {
        let folder = TempDir::new().unwrap();
        let (link, mut command) = (folder.path().join("web"), command(wrapper[0]));
        std::os::unix::fs::symlink(example("drill_server"), &link).unwrap();
        configure(command.args(&wrapper[1..]).arg(link).arg(kind).process_group(0));
        let first = Process::spawn(&mut command);
        Self { group: first.id(), first, folder }
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Puts a version at the program's path that runs `script`, and then the server.
    async fn deploy(&self, script: &str) {
        let text = format!("#!/bin/sh\n{script}\nexec {:?} \"$@\"\n", example("drill_server"));
        // A file that this process had open for writing could be busy in another test's fork.
        let write = r#"rm -f "$1"; printf %s "$0" >"$1"; chmod +x "$1""#;
        let status = command("sh").args(["-c", write, &text]).arg(self.file("web")).status().await;
        assert!(status.unwrap().success());
    }

    /// Starts a restart that waits for the file `ready`, and returns the new process.
    async fn start_slow_restart(&self, script: &str) -> Pid {
        self.deploy(&format!("export DRILL_READY_FILE={:?}; {script}", self.file("ready"))).await;
        self.first.signal(Signal::USR2);
        self.first.printed("check \"file\" failed").await;
        pid(&self.first.printed(" as process ").await)
    }

    fn finish_slow_restart(&self) {
        std::fs::write(self.file("ready"), "").unwrap();
    }

    /// Replaces `old`, and returns the new process.
    async fn restart(&self, old: Pid, address: SocketAddr) -> Pid {
        let seen = self.first.output().len();
        kill_process(old, Signal::USR2).unwrap();
        until(async || self.first.output()[seen..].contains(" as process ")).await;
        let output = self.first.output();
        let new = pid(output.rsplit(" as process ").next().unwrap().lines().next().unwrap());
        self.first.printed(&format!("process {new} has taken over")).await;
        // Both processes accept until the old one has closed its listener.
        until(async || self.first.output()[seen..].contains("shutdown: draining")).await;
        until(async || serving(address).await == new).await;
        new
    }

    async fn stop(&mut self, last: Pid) {
        kill_process(last, Signal::TERM).unwrap();
        self.first.expect_exit(0).await;
        assert!(!self.first.output().contains("uncleanly"), "{}", self.first.output());
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = kill_process_group(self.group, Signal::KILL);
    }
}

fn pid(text: &str) -> Pid {
    Pid::from_raw(text.parse().unwrap()).unwrap()
}

async fn serving(address: SocketAddr) -> Pid {
    pid(&client::get(address, "/pid").await.unwrap().1)
}

fn bind() -> (TcpListener, SocketAddr) {
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = socket.local_addr().unwrap();
    (socket, address)
}

/// A request whose handler is running, and waits for [`finish`].
async fn unfinished_request(address: SocketAddr) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    let head =
        "POST /echo HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n";
    stream.write_all(head.as_bytes()).await.unwrap();
    assert_eq!(client::read_response(&mut stream).await.unwrap().0, 100);
    stream
}

async fn finish(mut request: TcpStream) {
    request.write_all(b"hi").await.unwrap();
    assert_eq!(client::read_response(&mut request).await.unwrap(), (200, "hi".to_owned()));
}

/// The descriptors of `process`, and whether each is closed by an exec. Those that the test itself
/// was given are left out.
fn descriptors(process: Pid) -> Vec<(PathBuf, bool)> {
    let list = |process: Pid| {
        let entries = std::fs::read_dir(format!("/proc/{process}/fd")).unwrap().flatten();
        entries.filter_map(move |entry| {
            let number: u32 = entry.file_name().to_str()?.parse().ok().filter(|&n| n > 2)?;
            let text = std::fs::read_to_string(format!("/proc/{process}/fdinfo/{number}")).ok()?;
            let flags = text.split_once("flags:")?.1.split_whitespace().next()?;
            let closes = u32::from_str_radix(flags, 8).ok()? & OFlags::CLOEXEC.bits() != 0;
            Some((std::fs::read_link(entry.path()).ok()?, closes))
        })
    };
    let given: Vec<_> = list(getpid()).filter(|(_, closes)| !closes).collect();
    list(process).filter(|descriptor| !given.contains(descriptor)).collect()
}

fn assert_none_would_leak(process: Pid) {
    let open = descriptors(process);
    assert!(!open.is_empty() && open.iter().all(|(_, closes)| *closes), "{open:?}");
}
