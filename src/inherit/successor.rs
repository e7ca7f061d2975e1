//! Starts the next version of the program, waits for it to take over, and ends it if it does not.

use std::io;
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::Passed;
use super::takeover::{Channel, GO, READY, SERVING, STOP};
use crate::budget::platform;
use crate::drain::printable;
use crate::os::environment::{Environment, Process};

/// The first process of a container, which exits when its child does.
const CONTAINER_INITS: [&str; 5] = ["tini", "docker-init", "dumb-init", "catatonit", "podman-init"];

/// How this process was started. It is noted early, because the file and the parent can change.
pub(crate) struct Program {
    path: PathBuf,
    is_systemd_service: bool,
    /// Why no other process could serve on after this one exits.
    pub(crate) obstacle: Option<String>,
}

impl Program {
    pub(crate) fn current() -> io::Result<Self> {
        let is_systemd_service = platform::is_systemd_service(&Process);
        Ok(Self { path: path()?, is_systemd_service, obstacle: obstacle(is_systemd_service) })
    }

    pub(crate) fn start(&self, sockets: Vec<Passed>) -> Result<Successor, String> {
        let start = || {
            let (mut command, (ours, theirs)) =
                (std::process::Command::new(&self.path), UnixStream::pair()?);
            command.args(std::env::args_os().skip(1));
            if self.is_systemd_service {
                // With no process named, systemd's watchdog applies to whichever one reads it.
                command
                    .env("SYSTEMD_EXEC_PID", Process.id().to_string())
                    .env_remove("WATCHDOG_PID");
            }
            super::send(&mut command, sockets, theirs)?;
            let channel = Channel::new(ours)?;
            let child = Command::from(command).kill_on_drop(true).spawn()?;
            Ok(Successor { id: child.id().unwrap_or_default(), child, channel })
        };
        start().map_err(|error: io::Error| format!("cannot start {self}: {error}"))
    }
}

impl std::fmt::Display for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&printable(&self.path.to_string_lossy(), 300))
    }
}

/// The path by which the program was started. `current_exe` resolves symbolic links, so it would
/// miss a deploy that points a link at a new release.
fn path() -> io::Result<PathBuf> {
    let running = std::env::current_exe()?;
    let typed = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let candidates = if typed.components().count() > 1 {
        vec![typed]
    } else {
        let folders = Process.var("PATH").unwrap_or_default();
        std::env::split_paths(&folders).map(|folder| folder.join(&typed)).collect()
    };
    // Whoever starts a program can give it any first argument.
    let file = running.canonicalize().ok();
    let found =
        candidates.into_iter().find(|path| file.is_some() && path.canonicalize().ok() == file);
    found.map_or(Ok(running), std::path::absolute)
}

fn obstacle(is_systemd_service: bool) -> Option<String> {
    let has_init_as_parent = || {
        let name = std::fs::read_to_string("/proc/1/comm").unwrap_or_default();
        Process.parent_id() == Some(1) && CONTAINER_INITS.contains(&name.trim())
    };
    if Process.id() == 1 {
        Some("this is process 1, and its container ends when it exits".to_owned())
    } else if has_init_as_parent() {
        Some("this is a container's main process, and the container ends when it exits".to_owned())
    } else if is_systemd_service && Process.text("NOTIFY_SOCKET").is_empty() {
        Some("systemd cannot be told of a new main process; set Type=notify".to_owned())
    } else {
        let manager = platform::manager(&Process)?;
        Some(format!("{} cannot follow a new process; restart through it", manager.name))
    }
}

/// The new process. It is killed if this is dropped.
pub(crate) struct Successor {
    pub(crate) id: u32,
    child: Child,
    channel: Channel,
}

impl Successor {
    /// Resolves once the successor accepts connections. Until then it has accepted none.
    pub(crate) async fn take_over(&mut self, limit: Duration) -> Result<(), String> {
        timeout(limit, self.expect(READY))
            .await
            .map_err(|_| format!("was not ready in {limit:?}"))??;
        self.channel.say(GO).await;
        self.expect(SERVING).await
    }

    async fn expect(&mut self, expected: &str) -> Result<(), String> {
        // A child of the successor may keep the channel open, so its exit is watched too.
        let line = tokio::select! {
            biased;
            _ = self.child.wait() => None,
            line = self.channel.hear() => line,
        };
        match line {
            Some(line) if line == expected => Ok(()),
            Some(reason) => Err(reason),
            None => Err("stopped before it took over".to_owned()),
        }
    }

    /// Lets the successor run on. The channel stays open, to tell it when this process has exited.
    pub(crate) fn release(self) {
        let _ = self.channel.0.into_std().map(IntoRawFd::into_raw_fd);
        std::mem::forget(self.child);
    }

    /// Stops the successor as a platform would, because its workers may have taken jobs.
    pub(crate) async fn end(mut self, grace: Duration) -> io::Result<ExitStatus> {
        // Otherwise one that has just taken over would wait for this process to exit.
        self.channel.say(STOP).await;
        // There is no id once the process has been reaped, so no other process gets the signal.
        if let Some(id) = self.child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            kill_process(id, Signal::TERM)?;
        }
        if timeout(grace, self.child.wait()).await.is_err() {
            self.child.start_kill()?;
        }
        self.child.wait().await
    }
}
