//! Runs the user's shell commands.

use std::ffi::OsStr;
use std::io::{Seek, SeekFrom};
use std::process::Stdio;
use std::time::Duration;
use std::{error, fmt};

use anyhow::{Context, Result};
use tokio::process::Command;
use tokio::time::Instant;

use crate::orphans::Orphans;
use crate::output::{MOST_BYTES, Output};
use crate::process::Process;
use crate::record::Ran;

/// What a shell exits with when a command is not executable, or is not found.
const NOT_RUN: [i32; 2] = [126, 127];

/// A command whose failure leaves nothing to judge.
#[derive(Debug)]
pub struct Failed {
    option: &'static str,
    pub ran: Ran,
}

impl error::Error for Failed {}

impl fmt::Display for Failed {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the {} command ", self.option)?;
        match self.ran.status {
            Some(status) if was_not_run(&self.ran) => write!(formatter, "cannot be run ({status})"),
            Some(status) => write!(formatter, "ended with {status}"),
            None => write!(formatter, "did not end within --timeout"),
        }
    }
}

pub async fn fill(script: &OsStr, time: Duration, orphans: &Orphans) -> Result<()> {
    succeeded("--fill", contained(shell(script), time, orphans).await?).map(drop)
}

pub async fn then(
    script: &OsStr,
    answered: usize,
    time: Duration,
    orphans: &Orphans,
) -> Result<Ran> {
    let mut command = shell(script);
    command.env("ANSWERED", answered.to_string());
    let ran = contained(command, time, orphans).await?;
    if was_not_run(&ran) { Err(Failed { option: "--then", ran }.into()) } else { Ok(ran) }
}

/// A deploy takes as long as it takes, and what it starts is meant to stay.
pub async fn deploy(script: &OsStr) -> Result<Ran> {
    // A server that it starts would block on a pipe, or die of it, once this program has ended.
    let file = tempfile::Builder::new().append(true).tempfile();
    let mut file = file.context("cannot make a file for the command's output")?.into_file();
    let mut command = shell(script);
    command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file.try_clone()?);
    let status = command.status().await.context("cannot start sh")?;

    let output = Output::default();
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(MOST_BYTES as u64)))?;
    output.read_from(&file)?;
    succeeded("--during", Ran { status: Some(status), output: output.last_lines() })
}

fn shell(script: &OsStr) -> Command {
    let mut command = Command::new("sh");
    command.arg("-c").arg(script);
    command
}

/// Ends the command after this time, and all that it leaves running.
async fn contained(command: Command, time: Duration, orphans: &Orphans) -> Result<Ran> {
    let output = Output::default();
    let mut process = Process::spawn(command, &output)?;
    let exit = process.wait(Instant::now() + time, orphans).await?;
    process.kill_all(orphans).await?;
    Ok(Ran { status: exit.status, output: output.last_lines() })
}

fn succeeded(option: &'static str, ran: Ran) -> Result<Ran> {
    match ran.status {
        Some(status) if status.success() => Ok(ran),
        _ => Err(Failed { option, ran }.into()),
    }
}

fn was_not_run(ran: &Ran) -> bool {
    ran.status.and_then(|status| status.code()).is_some_and(|code| NOT_RUN.contains(&code))
}
