//! `drain-check` stops a service under traffic as a deploy would, or watches a real deploy, and says what was lost.

#[cfg(not(unix))]
compile_error!("drain-check stops a service with signals, so it needs Unix");

// The modules are in layers. Each imports only from the layers above its own.

mod orphans;
mod progress;
mod text;
mod tls;

mod output;
mod target;

mod parse;
mod request;

mod answer;
mod options;

mod dial;

mod client;
mod record;

mod balancer;
mod findings;
mod held;
mod probe;
mod process;
mod timeline;

mod notes;
mod shell;
mod start;

mod traffic;
mod verdict;

mod deploy;
mod report;
mod stop;

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use futures_util::future::select_all;
use tokio::signal::unix::{SignalKind, signal};

use crate::dial::Dialer;
use crate::options::Options;
use crate::orphans::Orphans;
use crate::output::Output;
use crate::progress::Progress;
use crate::report::Reporter;
use crate::verdict::Verdict;

const FINDINGS: u8 = 1;
const NO_VERDICT: u8 = 2;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let (options, checked) = Options::read(std::env::args_os());
    let reporter = Reporter::new(&options);
    let orphans = if options.during.is_some() { Orphans::default() } else { Orphans::adopt() };
    let output = Output::default();

    let result = tokio::select! {
        // The handlers must be in place before the service starts.
        biased;
        error = interrupted() => error,
        result = async { checked?; check(&options, &reporter, &orphans, &output).await } => result,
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
    let dialer = Dialer::new(options)?;
    let progress = Progress { is_shown: !options.json };
    let mut verdicts = Vec::new();
    for number in 1..=options.runs {
        if let Some(script) = &options.fill {
            progress
                .during("running --fill", shell::fill(script, options.timeout, orphans))
                .await?;
        }
        let record = match &options.during {
            Some(script) => deploy::run(script, options, &dialer, &progress).await?,
            None => stop::run(options, &dialer, &progress, orphans, output).await?,
        };
        let mut then = None;
        if let Some(script) = &options.then {
            let ran = shell::then(script, record.log.answered(), options.timeout, orphans);
            then = Some(progress.during("running --then", ran).await?);
        }
        let verdict = Verdict::new(number, &record, then.as_ref(), options)?;
        reporter.run(&verdict)?;
        verdicts.push(verdict);
    }
    reporter.all_runs(&verdicts)?;
    Ok(if verdicts.iter().all(|verdict| verdict.passed) {
        ExitCode::SUCCESS
    } else {
        FINDINGS.into()
    })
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
