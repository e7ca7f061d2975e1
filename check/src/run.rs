//! One start and one stop of the service. It records what happens, and judges none of it.

use std::ffi::OsStr;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use futures_util::future::try_join_all;
use tokio::process::Command;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use crate::balancer::{Exchange, Lane, Orders, answered};
use crate::client::{Client, Connection, Failure};
use crate::options::Options;
use crate::orphans::Orphans;
use crate::output::Output;
use crate::probe::{self, Readiness};
use crate::process::{Exit, Process};
use crate::report::Reporter;
use crate::start;

/// How long traffic flows before the signal.
const WARM_UP: Duration = Duration::from_millis(500);

/// Bounds the wait for answers after the exit. They end at once, unless something else holds their sockets.
const LAST_ANSWERS: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Record {
    pub stop: Stop,
    pub exchanges: Vec<Exchange>,
    /// When each stream of `--open` ended, and how.
    pub streams: Vec<(Instant, String)>,
    pub output: Vec<String>,
    /// How `--then` ended, and what it printed.
    pub then: Option<(Exit, Vec<String>)>,
}

#[derive(Debug)]
pub struct Stop {
    pub signalled: Instant,
    pub readiness: Readiness,
    pub last_send: Instant,
    /// The last moment at which the first URL's port was seen to be open.
    pub last_open: Instant,
    pub exit: Exit,
}

/// All that is under way when the signal is sent.
struct Traffic {
    orders: Orders,
    lanes: JoinSet<(Vec<Exchange>, Vec<Connection>)>,
    streams: JoinSet<(Instant, String)>,
    probe: Result<Client, Failure>,
}

pub async fn run(
    options: &Options,
    reporter: &Reporter,
    orphans: &Orphans,
    output: &Output,
) -> Result<Record> {
    start::ensure_ports_are_free(options).await?;
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]);
    let mut service = Process::spawn(command, output)?;

    let started = tokio::select! {
        traffic = reporter.during("waiting for every URL to answer", warm_up(options, reporter)) => traffic,
        status = service.ended() => Err(anyhow!("the service ended before the signal, with {}", status?)),
    };
    let signalled = Instant::now();
    let traffic =
        started.and_then(|traffic| service.signal(options.signal.signal).map(|()| traffic));
    let traffic = match traffic {
        Ok(traffic) => traffic,
        Err(error) => {
            // Its last words are still in the pipe.
            service.finish(Instant::now(), orphans).await?;
            return Err(error);
        }
    };

    let waiting =
        format!("sent {}; waiting up to {:?} for the exit", options.signal.name, options.grace);
    let stop = watch_stop(service, signalled, &traffic, options, orphans);
    let stop = reporter.during(&waiting, stop).await?;
    let (exchanges, streams) = traffic.finish().await;
    ensure_healthy_before(signalled, &exchanges)?;

    let mut then = None;
    if let Some(script) = &options.then {
        let ran = run_then(script, answered(&exchanges), options, orphans);
        then = Some(reporter.during("running --then", ran).await?);
    }
    Ok(Record { stop, exchanges, streams, output: output.last_lines(), then })
}

async fn warm_up(options: &Options, reporter: &Reporter) -> Result<Traffic> {
    let deadline = Instant::now() + options.timeout;
    let lanes = try_join_all(options.urls.iter().map(async |url| {
        let client = Client::new(url, options)?;
        let first = start::first_answer(&client, deadline, reporter).await?;
        anyhow::Ok(Lane::new(client, options.concurrency, WARM_UP + options.lag, first))
    }))
    .await?;
    let probe = Client::get(&options.probe()?, options)?;
    let probe = start::probe_passes(&probe, options, deadline).await?.map_or(Ok(probe), Err);

    let orders = Orders::default();
    let mut streams = JoinSet::new();
    for target in &options.open {
        let ending = start::open_stream(target, options, deadline).await?;
        let (path, give_up) = (target.path(), orders.give_up.clone());
        streams.spawn(async move {
            let how = give_up.run_until_cancelled(ending).await;
            (Instant::now(), format!("{path} {}", how.as_deref().unwrap_or("is still open")))
        });
    }
    let lanes = lanes.into_iter().map(|lane| lane.run(orders.clone())).collect();
    sleep(WARM_UP).await;
    Ok(Traffic { orders, lanes, streams, probe })
}

async fn watch_stop(
    service: Process,
    signalled: Instant,
    traffic: &Traffic,
    options: &Options,
    orphans: &Orphans,
) -> Result<Stop> {
    let deadline = signalled + options.grace;
    // The first call decides, and later ones only read.
    let start_lag =
        |from: Instant| *traffic.orders.last_send.get_or_init(|| deadline.min(from + options.lag));
    if !options.until_unready {
        start_lag(signalled);
    }

    let mut readiness = Readiness::NeverFailed;
    let mut last_open = signalled;
    let watch_probe = async {
        readiness = match &traffic.probe {
            Ok(probe) => probe::until_failure(probe).await,
            Err(failure) => Readiness::Absent(failure.clone()),
        };
        start_lag(Instant::now());
    };
    let watch = async {
        tokio::join!(watch_probe, probe::until_closed(&options.urls[0], &mut last_open));
        std::future::pending().await
    };
    let exit = tokio::select! {
        biased;
        exit = watch => exit,
        exit = service.finish(deadline, orphans) => exit?,
    };

    let last_send = start_lag(exit.at);
    sleep_until(last_send).await;
    Ok(Stop { signalled, readiness, last_send, last_open, exit })
}

impl Traffic {
    async fn finish(self) -> (Vec<Exchange>, Vec<(Instant, String)>) {
        let mut ended =
            Box::pin(async { tokio::join!(self.lanes.join_all(), self.streams.join_all()) });
        let (lanes, streams) = match timeout_at(Instant::now() + LAST_ANSWERS, &mut ended).await {
            Ok(ended) => ended,
            Err(_) => {
                self.orders.give_up.cancel();
                ended.await
            }
        };
        (lanes.into_iter().flat_map(|(log, _)| log).collect(), streams)
    }
}

/// If requests fail with no stop, those that fail in the stop say nothing about it.
fn ensure_healthy_before(signalled: Instant, exchanges: &[Exchange]) -> Result<()> {
    for exchange in exchanges.iter().filter(|exchange| exchange.ended < signalled) {
        if let Err(failure) = &exchange.outcome {
            bail!("{} got {failure} before the signal, so the stop is not to blame", exchange.path);
        }
    }
    Ok(())
}

async fn run_then(
    script: &OsStr,
    answered: usize,
    options: &Options,
    orphans: &Orphans,
) -> Result<(Exit, Vec<String>)> {
    let mut command = Command::new("sh");
    command.arg("-c").arg(script).env("ANSWERED", answered.to_string());
    let output = Output::default();
    let shell = Process::spawn(command, &output)?;
    let exit = shell.finish(Instant::now() + options.timeout, orphans).await?;
    Ok((exit, output.last_lines()))
}
