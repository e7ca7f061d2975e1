//! Waits until the service is fit to be judged.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use hyper::StatusCode;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::balancer::{Exchange, timed};
use crate::client::{Client, Connection, Failure};
use crate::held::{self, Ending};
use crate::options::Options;
use crate::probe;
use crate::report::Reporter;
use crate::target::Target;

const INTERVAL: Duration = Duration::from_millis(50);

/// How long to go on asking when the answer is unlikely to change, as with a 404.
const PATIENCE: Duration = Duration::from_secs(3);

/// Whatever has the port already would get the requests, and pass any stop.
pub async fn ensure_ports_are_free(options: &Options) -> Result<()> {
    for target in options.urls.iter().chain(&options.open) {
        ensure!(
            !matches!(timeout(PATIENCE, target.connect()).await, Ok(Ok(_))),
            "something listens on {} already. Stop it, or use another port",
            target.authority()
        );
    }
    Ok(())
}

pub async fn first_answer(
    client: &Client,
    deadline: Instant,
    reporter: &Reporter,
) -> Result<(Exchange, Option<Connection>)> {
    let url = &client.target;
    let never = CancellationToken::new();
    let mut last_failure = None;
    let mut since = Instant::now();
    loop {
        let Ok((exchange, kept)) = timeout_at(deadline, timed(client, None, &never)).await else {
            bail!(
                "{url} gave no whole answer within --timeout. If it is endless, give it with --open"
            );
        };
        let Err(failure) = exchange.outcome.clone() else { return Ok((exchange, kept)) };
        if last_failure.as_ref() != Some(&failure) {
            since = Instant::now();
            if !matches!(failure, Failure::NoConnection(_)) {
                reporter.progress(format_args!("{url} gives {failure}"));
            }
        }
        let is_final = is_client_error(&failure) && since.elapsed() >= PATIENCE;
        sleep(INTERVAL).await;
        ensure!(
            !is_final && Instant::now() + INTERVAL < deadline,
            "{url} never worked. The last request got {failure}"
        );
        last_failure = Some(failure);
    }
}

/// Returns why the probe does not pass, which is a fault only if the balancer depends on it.
pub async fn probe_passes(
    probe: &Client,
    options: &Options,
    deadline: Instant,
) -> Result<Option<Failure>> {
    let deadline = if options.until_unready { deadline } else { Instant::now() + PATIENCE };
    loop {
        let Err(failure) = probe::ask(probe).await else { return Ok(None) };
        if is_client_error(&failure) || Instant::now() >= deadline {
            ensure!(
                !options.until_unready,
                "--until-unready needs a probe that passes, but {} gives {failure}. Name it with --ready",
                probe.target
            );
            return Ok(Some(failure));
        }
        sleep(INTERVAL).await;
    }
}

pub async fn open_stream(target: &Target, options: &Options, deadline: Instant) -> Result<Ending> {
    let opened = timeout_at(deadline, held::open(target, options)).await;
    let opened = opened.context("no answer within --timeout").and_then(|opened| opened);
    opened.with_context(|| format!("cannot open {target}"))
}

fn is_client_error(failure: &Failure) -> bool {
    matches!(failure, Failure::Status(status) if StatusCode::is_client_error(status))
}
