//! A command that runs in a process group of its own, which ends with it.

use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::net::unix::pipe::Receiver;
use tokio::process::{Child, Command};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout, timeout_at};

use crate::orphans::Orphans;
use crate::output::Output;
use crate::record::Exit;
use crate::text::{ASSIGNMENT, is_assignment};

/// Bounds the wait for the end of the output, since a process that we cannot kill may hold the pipe.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Process {
    child: Child,
    /// This is `None` once the group has been killed, because its number may then be used again.
    group: Option<Pid>,
    reader: JoinHandle<()>,
}

impl Process {
    pub fn spawn(mut command: Command, output: &Output) -> Result<Self> {
        // One pipe keeps the two streams in their order.
        let (reader, writer) = io::pipe()?;
        let reader = Receiver::from_owned_fd(reader.into())?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).process_group(0);
        let program = command.as_std().get_program().to_owned();
        let child = command.spawn().map_err(|error| {
            let hint = hint(&program.to_string_lossy()).map(|hint| format!("; {hint}"));
            anyhow!("cannot start {program:?}: {error}{}", hint.unwrap_or_default())
        })?;
        let group = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        Ok(Self { child, group, reader: tokio::spawn(output.clone().fill_from(reader)) })
    }

    /// Signals the first process alone, as a container runtime does.
    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        let running = self.child.try_wait()?.is_none();
        let pid = self.group.filter(|_| running).context("the service ended before the signal")?;
        kill_process(pid, signal).context("cannot signal the service")
    }

    pub async fn ended(&mut self) -> io::Result<ExitStatus> {
        self.child.wait().await
    }

    /// Waits for the first process to end, or for the deadline.
    pub async fn wait(&mut self, deadline: Instant, orphans: &Orphans) -> Result<Exit> {
        let _ = timeout_at(deadline, self.child.wait()).await;
        // The process is asked directly, since it may have ended while this one did not run.
        let status = self.child.try_wait()?;
        let at = Instant::now();
        // One that still runs has left nothing behind.
        Ok(Exit { at, status, left_behind: status.map_or(0, |_| orphans.count()) })
    }

    /// Kills all that is left, as the end of a container does.
    pub async fn kill_all(mut self, orphans: &Orphans) -> Result<()> {
        self.kill_group();
        if self.child.try_wait()?.is_none() {
            self.child.kill().await.context("cannot kill the process")?;
        }
        orphans.kill();
        let _ = timeout(OUTPUT_TIMEOUT, &mut self.reader).await;
        Ok(())
    }

    fn kill_group(&mut self) {
        if let Some(group) = self.group.take() {
            // This fails when the group is empty already.
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill_group();
        self.reader.abort();
    }
}

/// No shell reads the command, but people write it as if one did.
fn hint(program: &str) -> Option<&'static str> {
    if is_assignment(program) {
        return Some(ASSIGNMENT);
    }
    program.contains(' ').then_some("give the program and its arguments with no quotes around them")
}
