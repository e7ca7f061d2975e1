//! One start and one stop of the service. It records what happens, and judges none of it.

use std::future::pending;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use tokio::process::Command;
use tokio::time::{Instant, sleep, sleep_until};

use crate::answer::Failure;
use crate::balancer::LAST_CALL;
use crate::client::Client;
use crate::dial::Dialer;
use crate::options::Options;
use crate::orphans::Orphans;
use crate::output::Output;
use crate::process::Process;
use crate::progress::Progress;
use crate::record::{Change, Port, Readiness, Record, Stop};
use crate::traffic::Traffic;
use crate::{probe, start};

/// Bounds the wait for answers after the exit. They end at once, unless something else holds their sockets.
const LAST_ANSWERS: Duration = Duration::from_secs(10);

/// How long a body stays unread once the service has nothing else to do, so that one that would exit does.
const LAST_PAUSE: Duration = Duration::from_secs(1);

/// With no lag, traffic has stopped before the signal. This is the time that the last request has to arrive.
const QUIET: Duration = Duration::from_millis(50);

/// The probe, or why it did not pass before the signal. A worker has none.
type Probe = Option<Result<Client, Failure>>;

pub async fn run(
    options: &Options,
    dialer: &Dialer,
    progress: &Progress,
    orphans: &Orphans,
    output: &Output,
) -> Result<Record> {
    start::ensure_ports_are_free(options).await?;
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]);
    let mut service = Process::spawn(command, output)?;

    let is_worker = options.requests.is_empty();
    let waiting = if is_worker { "letting it work" } else { "waiting for every URL to answer" };
    let started = tokio::select! {
        started = progress.during(waiting, warm_up(options, dialer, progress)) => started,
        status = service.ended() => Err(anyhow!("the service ended before the signal, with {}", status?)),
    };
    let (began, clock) = (Instant::now(), SystemTime::now());
    let started =
        started.and_then(|started| service.signal(options.signal.signal).map(|()| started));
    let (traffic, probe) = match started {
        Ok(started) => started,
        Err(error) => {
            // Its last words are still in the pipe.
            service.kill_all(orphans).await?;
            return Err(error);
        }
    };

    let waiting =
        format!("sent {}; waiting up to {:?} for the exit", options.signal.name, options.grace);
    let stop = watch(service, began, &traffic, probe, options, orphans);
    let (stop, last_send) = progress.during(&waiting, stop).await?;
    let log = traffic.finish(LAST_ANSWERS, LAST_ANSWERS).await;
    let output = output.last_lines();
    Ok(Record { began, clock, last_send, change: Change::Stop(stop), log, output })
}

async fn warm_up(
    options: &Options,
    dialer: &Dialer,
    progress: &Progress,
) -> Result<(Traffic, Probe)> {
    // `watch` ends the pauses.
    let traffic = Traffic::start(options, dialer, progress, Duration::MAX).await?;
    let mut probe = None;
    if let Some(request) = &options.probe {
        let client = Client::new(request, dialer)?;
        probe = Some(start::probe_passes(&client, options).await?.map_or(Ok(client), Err));
    }
    sleep(options.run_for.unwrap_or_default()).await;
    if options.lag.is_zero() && !options.until_unready {
        sleep_until(traffic.send_until(Instant::now() + LAST_CALL) + QUIET).await;
    }
    Ok((traffic, probe))
}

/// Follows the stop to the exit, and also returns when the balancer stops sending.
async fn watch(
    mut service: Process,
    signalled: Instant,
    traffic: &Traffic,
    probe: Probe,
    options: &Options,
    orphans: &Orphans,
) -> Result<(Stop, Instant)> {
    let deadline = signalled + options.grace;
    let (Some(first), Some(probe)) = (options.requests.first(), probe) else {
        let exit = service.wait(deadline, orphans).await?;
        service.kill_all(orphans).await?;
        return Ok((Stop { port: None, exit }, signalled));
    };
    let start_lag = |from: Instant| traffic.send_until(deadline.min(from + options.lag));
    if !options.until_unready {
        start_lag(signalled);
    }

    let mut readiness = Readiness::NeverFailed;
    let watch_probe = async {
        readiness = match &probe {
            Ok(probe) => probe::until_failure(probe).await,
            Err(failure) => Readiness::Absent(failure.clone()),
        };
        start_lag(Instant::now());
    };
    let mut last_open = signalled;
    let watch_port = async {
        probe::until_closed(&first.target, &mut last_open).await;
        traffic.answered().await;
        sleep(LAST_PAUSE).await;
        traffic.read_on();
    };
    // A service may keep its port open until every body has been read.
    let bound_pause = async {
        sleep_until(signalled + options.grace / 2).await;
        traffic.read_on();
    };
    let watch_all = async {
        tokio::join!(watch_probe, watch_port, bound_pause);
        pending().await
    };
    let exit = tokio::select! {
        biased;
        exit = watch_all => exit,
        exit = service.wait(deadline, orphans) => exit?,
    };

    let may_be_open = exit.status.is_none() || exit.left_behind > 0;
    let was_left_open = may_be_open && probe::is_open(&first.target).await == Some(true);
    service.kill_all(orphans).await?;
    let last_send = start_lag(exit.at);
    Ok((Stop { port: Some(Port { readiness, last_open, was_left_open }), exit }, last_send))
}
