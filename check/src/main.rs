//! `drain-check` starts a service, stops it under traffic as a deploy would, and says what was lost.

#[cfg(not(unix))]
compile_error!("drain-check stops a service with signals, so it needs Unix");

mod balancer;
mod client;
mod held;
mod options;
mod orphans;
mod output;
mod parse;
mod probe;
mod process;
mod report;
mod run;
mod start;
mod target;
mod verdict;

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::Parser;
use futures_util::future::select_all;
use tokio::signal::unix::{SignalKind, signal};

use crate::options::Options;
use crate::orphans::Orphans;
use crate::output::Output;
use crate::report::Reporter;
use crate::verdict::Verdict;

const FINDINGS: u8 = 1;
const NO_VERDICT: u8 = 2;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let options = Options::parse();
    let reporter = Reporter::new(&options);
    let orphans = Orphans::adopt();
    let output = Output::default();

    let result = tokio::select! {
        // The handlers must be in place before the service starts.
        biased;
        error = interrupted() => error,
        result = check(&options, &reporter, &orphans, &output) => result,
    };
    orphans.kill();
    result.unwrap_or_else(|error| {
        reporter.no_verdict(&error, &output.last_lines());
        ExitCode::from(NO_VERDICT)
    })
}

async fn check(
    options: &Options,
    reporter: &Reporter,
    orphans: &Orphans,
    output: &Output,
) -> Result<ExitCode> {
    options.validate()?;
    let mut verdicts = Vec::new();
    for number in 1..=options.runs {
        let record = run::run(options, reporter, orphans, output).await?;
        let verdict = Verdict::new(number, &record, options);
        reporter.run(&verdict)?;
        verdicts.push(verdict);
    }
    reporter.all_runs(&verdicts)?;
    Ok(if verdicts.iter().all(Verdict::passed) { ExitCode::SUCCESS } else { FINDINGS.into() })
}

/// Fails when this program is told to end. The service has its own process group, so it would not hear of that.
async fn interrupted() -> Result<ExitCode> {
    let kinds = [
        SignalKind::interrupt(),
        SignalKind::terminate(),
        SignalKind::hangup(),
        SignalKind::quit(),
    ];
    let signals: Result<Vec<_>, _> = kinds.into_iter().map(signal).collect();
    let mut signals = signals.context("cannot catch signals")?;
    select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    bail!("interrupted")
}
