//! Waits until the service is fit to be judged.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use crate::answer::Failure;
use crate::balancer::timed;
use crate::client::Client;
use crate::dial::{Connection, Dialer};
use crate::held::{self, Ending};
use crate::options::Options;
use crate::probe;
use crate::progress::Progress;
use crate::record::Exchange;
use crate::request::Request;

const INTERVAL: Duration = Duration::from_millis(50);

/// How long to go on asking when the answer is unlikely to change, as with a 404.
const PATIENCE: Duration = Duration::from_secs(3);

/// Whatever has the port already would get the requests, and pass any stop.
pub async fn ensure_ports_are_free(options: &Options) -> Result<()> {
    for target in options.targets() {
        ensure!(
            !matches!(timeout(PATIENCE, target.connect()).await, Ok(Ok(_))),
            "something listens on {} already. Stop it, use another port, or judge it with --during",
            target.authority()
        );
    }
    Ok(())
}

pub async fn first_answer(
    client: &Client,
    options: &Options,
    deadline: Instant,
    progress: &Progress,
) -> Result<(Exchange, Option<Connection>)> {
    let url = &client.request.target;
    let never = CancellationToken::new();
    let mut last_failure = None;
    let mut since = Instant::now();
    loop {
        let Ok((exchange, kept)) = timeout_at(deadline, timed(client, None, None, &never)).await
        else {
            bail!(
                "{url} gave no whole answer within --timeout. If it is endless, give it with --open"
            );
        };
        let Err(failure) = exchange.outcome.clone() else { return Ok((exchange, kept)) };
        if last_failure.as_ref() != Some(&failure) {
            since = Instant::now();
            if !matches!(failure, Failure::NoConnection(_)) || options.during.is_some() {
                progress.say(format_args!("{url} gives {failure}"));
            }
        }
        let is_final = match failure {
            Failure::Redirect(..) | Failure::BadCertificate(_) => true,
            _ => is_lasting(&failure) && since.elapsed() >= PATIENCE,
        };
        sleep(INTERVAL).await;
        ensure!(
            !is_final && Instant::now() + INTERVAL < deadline,
            "{url} never worked. The last request got {failure}{}",
            remedy(&failure)
        );
        last_failure = Some(failure);
    }
}

/// If requests fail anyway, those that fail later say nothing about the stop.
pub fn failed_before(options: &Options, path: &str, failure: &Failure) -> String {
    let (event, change) =
        if options.during.is_some() { ("command", "deploy") } else { ("signal", "stop") };
    let remedy = remedy(failure);
    format!("{path} got {failure} before the {event}, so the {change} is not to blame{remedy}")
}

fn remedy(failure: &Failure) -> String {
    match failure {
        Failure::Redirect(status, _) => format!(
            ". Give the URL that does the work, or a --header that logs in. \
             If the redirect is the work's answer, pass --status {}",
            status.as_u16()
        ),
        Failure::BadCertificate(_) => {
            ". Name its root in SSL_CERT_FILE, or pass --insecure".to_owned()
        }
        _ => String::new(),
    }
}

/// Returns why the probe does not pass, which is a fault only if the balancer depends on it.
pub async fn probe_passes(probe: &Client, options: &Options) -> Result<Option<Failure>> {
    let deadline = Instant::now() + if options.until_unready { options.timeout } else { PATIENCE };
    loop {
        let Err(failure) = probe::ask(probe).await else { return Ok(None) };
        if is_lasting(&failure) || Instant::now() >= deadline {
            ensure!(
                !options.until_unready,
                "--until-unready needs a probe that passes, but {} gives {failure}. Name it with --ready",
                probe.request.target
            );
            return Ok(Some(failure));
        }
        sleep(INTERVAL).await;
    }
}

pub async fn open_stream(
    request: &Arc<Request>,
    dialer: &Dialer,
    deadline: Instant,
) -> Result<Ending> {
    let opened = timeout_at(deadline, held::open(request, dialer)).await;
    let opened = opened.context("no answer within --timeout").and_then(|opened| opened);
    opened.with_context(|| format!("cannot open {}", request.target))
}

/// Whether the request is likely at fault, and not a service that is still starting.
fn is_lasting(failure: &Failure) -> bool {
    match failure {
        Failure::Status(status) => !status.is_server_error(),
        Failure::Unexpected(_) | Failure::NoGrpcStatus => true,
        _ => false,
    }
}
