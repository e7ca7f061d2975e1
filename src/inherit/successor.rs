//! Starts the next version of the program, waits for it to take over, and ends it if it must.

use std::io;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

use command_fds::{CommandFdExt, FdMapping};
use rustix::process::{Pid, Signal, kill_process};
use socket2::SockRef;
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::takeover::{CLEAN, Channel, GO, READY, SERVING, STOP};
use super::{FIRST, HELD_VARIABLE, Passed};
use crate::budget::platform;
use crate::drain::printable;
use crate::os::environment::{Environment, PREDECESSOR_VARIABLE, Process};

/// The first process of a container, which exits when its child does.
const CONTAINER_INITS: [&str; 5] = ["tini", "docker-init", "dumb-init", "catatonit", "podman-init"];

/// A successor cannot work its path out, because another deploy may have changed the file already.
const PATH_VARIABLE: &str = "DRAIN_PROGRAM";

/// systemd sees a process crash, waits for it in a stop and reads its exit code only if it is
/// systemd's own child. So a shell is the successor's parent until the takeover. The shell is then
/// killed, and the kernel gives the orphan to systemd.
///
/// The successor's id comes back through the shell's standard input, which a service has no use for.
const FOSTER_PARENT: &str = r#"
export DRAIN_PREDECESSOR=$$ LISTEN_PID=$$ SYSTEMD_EXEC_PID=$$
trap : TERM
/bin/sh -c 'echo $$ >&0; exec "$0" "$@" </dev/null' "$0" "$@"
exit
"#;

/// How this process was started. It is noted early, because the file and the parent can change.
pub(crate) struct Program {
    path: PathBuf,
    pub(crate) is_systemd_service: bool,
    /// Why no other process could serve on after this one exits.
    pub(crate) obstacle: Option<String>,
}

impl Program {
    pub(crate) fn current() -> io::Result<Self> {
        let is_systemd_service = platform::is_systemd_service(&Process);
        Ok(Self { path: path()?, is_systemd_service, obstacle: obstacle(is_systemd_service) })
    }

    pub(crate) async fn start(&self, sockets: Vec<Passed>) -> io::Result<Successor> {
        let (ours, theirs) = UnixStream::pair()?;
        let channel = Channel::new(ours)?;
        let (child, id) = if self.is_systemd_service {
            let (reader, writer) = UnixStream::pair()?;
            let mut reader = Channel::new(reader)?;
            let mut shell = Command::new("/bin/sh");
            shell.args(["-c", FOSTER_PARENT]).arg(&self.path).stdin(OwnedFd::from(writer));
            // With no process named, systemd's watchdog applies to whichever one reads it.
            shell.env_remove("WATCHDOG_PID");
            let child = self.spawn(shell, sockets, theirs).map_err(|error| {
                io::Error::other(format!("under systemd that takes /bin/sh: {error}"))
            })?;
            (child, reader.hear().await.and_then(|line| line.parse().ok()))
        } else {
            let child = self.spawn(Command::new(&self.path), sockets, theirs)?;
            let id = child.id();
            (child, id)
        };
        let id = id.and_then(|id| Pid::from_raw(id.try_into().ok()?));
        let id = id.ok_or_else(|| io::Error::other("no process was made"))?;
        Ok(Successor { id, child, is_fostered: self.is_systemd_service, channel })
    }

    /// Passes `sockets` and `channel` to the process that `command` starts, and to no other.
    fn spawn(
        &self,
        mut command: Command,
        sockets: Vec<Passed>,
        channel: UnixStream,
    ) -> io::Result<Child> {
        let names: Vec<&str> = sockets.iter().map(|passed| passed.name.as_str()).collect();
        let held = sockets.iter().map(|passed| if passed.is_held { '1' } else { '0' });
        command.args(std::env::args_os().skip(1)).env(PATH_VARIABLE, &self.path).envs([
            (PREDECESSOR_VARIABLE, Process.id().to_string()),
            ("LISTEN_PID", Process.id().to_string()),
            ("LISTEN_FDS", sockets.len().to_string()),
            ("LISTEN_FDNAMES", names.join(":")),
            (HELD_VARIABLE, held.collect()),
        ]);
        let descriptors =
            sockets.into_iter().map(|passed| passed.socket.into()).chain([channel.into()]);
        let mappings =
            descriptors.zip(FIRST..).map(|(parent_fd, child_fd)| FdMapping { parent_fd, child_fd });
        command.as_std_mut().fd_mappings(mappings.collect()).map_err(io::Error::other)?;
        command.kill_on_drop(true).spawn()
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
    if let Some(path) = Process.var(PATH_VARIABLE).filter(|_| Process.is_successor()) {
        return Ok(path.into());
    }
    let running = std::env::current_exe()?;
    let typed = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let candidates = if typed.components().count() > 1 {
        vec![typed]
    } else {
        let folders = Process.var("PATH").unwrap_or_default();
        std::env::split_paths(&folders).map(|folder| folder.join(&typed)).collect()
    };
    // Whoever starts a program can give it any first argument, so that is checked against the
    // running file, unless a deploy has replaced the file.
    let file = running.canonicalize().ok();
    let leads_to_program = |path: &PathBuf| {
        path.canonicalize().is_ok_and(|found| file.as_ref().is_none_or(|file| *file == found))
    };
    candidates.into_iter().find(leads_to_program).map_or(Ok(running), std::path::absolute)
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

/// The new process, while this one can still give it up. Its `child` is killed if this is dropped.
pub(crate) struct Successor {
    pub(crate) id: Pid,
    /// The new process, or the shell that fosters it and exits as it does.
    child: Child,
    is_fostered: bool,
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

    /// Lets the successor run on.
    pub(crate) async fn release(mut self) -> Heir {
        if self.is_fostered {
            let _ = self.child.kill().await;
        } else {
            std::mem::forget(self.child);
        }
        Heir { id: self.id, channel: ManuallyDrop::new(self.channel) }
    }

    /// Stops the successor as a platform would, because its workers may have taken jobs.
    pub(crate) async fn end(mut self, grace: Duration) -> io::Result<ExitStatus> {
        // Otherwise one that has just taken over would wait for this process to exit.
        self.channel.say(STOP).await;
        for signal in [Signal::TERM, Signal::KILL] {
            // Once the process has been reaped, its id may be another's.
            if self.child.try_wait()?.is_none() {
                let _ = kill_process(self.id, signal);
            }
            if let Ok(status) = timeout(grace, self.child.wait()).await {
                return status;
            }
        }
        Err(io::Error::other("it outlived SIGKILL"))
    }
}

/// A process that SIGTERM killed had not yet made its `Shutdown`, so it had no work.
pub(crate) fn lost_nothing(status: ExitStatus) -> bool {
    let term = Signal::TERM.as_raw();
    // A shell reports a signal as 128 and its number.
    status.success() || status.signal() == Some(term) || status.code() == Some(128 + term)
}

/// A successor that has taken over.
pub(crate) struct Heir {
    pub(crate) id: Pid,
    /// This stays open, to tell the heir when this process has exited.
    channel: ManuallyDrop<Channel>,
}

impl Heir {
    pub(crate) fn signal(&self, signal: Signal) {
        // Once the heir has exited, its id may be another's.
        let next = SockRef::from(&self.channel.0).peek(&mut [MaybeUninit::uninit()]);
        if next.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            let _ = kill_process(self.id, signal);
        }
    }

    /// Lets an heir that is stopping exit before this process. Returns whether it lost nothing.
    pub(crate) async fn outlast(mut self) -> bool {
        self.channel.say(STOP).await;
        self.channel.hear().await.is_some_and(|line| line == CLEAN)
    }
}
