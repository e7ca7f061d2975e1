//! A seeded search for lost and repeated work, over whole stops of a real worker process.
//!
//! `SEARCH_STOPS` is the number of stops. `SEARCH_SEED` is the seed of the first, and each next stop
//! adds one. A seed fixes the broker, the jobs, the settings and the fault, but not the timing.

use std::collections::{BTreeMap, BTreeSet};
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use rustix::process::Signal;
use tokio::time::sleep;

use crate::support::fixture::Fixture;
use crate::support::relay::{Network, Relay};
use crate::support::server::{Kind, Server};
use crate::support::until;
use crate::support::worker::WorkerProcess;

const AT_ONCE: usize = 4;
/// The lease is short, so that a fault can outlast it. No job has the time to use up
/// these attempts.
const COMMON: [(&str, &str); 2] = [("LEASE_MS", "3000"), ("ATTEMPTS", "6")];
/// The steps of the job `flaky`, which fails once on its way.
const FLAKY_STEPS: u32 = 25;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    Kill,
    /// The process does not run for a while.
    Pause(Duration),
    /// The network is like this for a while, and then every connection breaks.
    Break(Network, Duration),
    /// The network is like this for a while, and then delivers what it held back.
    Delay(Network, Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum When {
    BeforeTheSignal,
    DuringTheStop,
}

#[derive(Debug)]
struct Plan {
    kind: Kind,
    /// The number of steps of each job, and the milliseconds that each step takes.
    jobs: Vec<(u32, u32)>,
    /// Whether there are also jobs that always fail, and one that fails once.
    has_failing: bool,
    /// Whether a job that crashes its workers follows the stop.
    has_crasher: bool,
    concurrency: usize,
    threads: usize,
    grace: &'static str,
    has_peer: bool,
    fault: Option<(Fault, When)>,
    /// The time from the first job to the first of the signal and the fault, and between those two.
    waits: [Duration; 2],
}

impl Plan {
    fn from_seed(seed: u64) -> Self {
        let mut dice = fastrand::Rng::with_seed(seed);
        let mut jobs: Vec<_> =
            (0..dice.u32(1..150)).map(|_| (dice.u32(1..5), dice.u32(0..40))).collect();
        // A long job is still running at the notice if the grace is short.
        for job in jobs.iter_mut().take(dice.usize(0..4)) {
            *job = (dice.u32(20..80), 40);
        }
        // A very long job outlasts its lease, and on RabbitMQ moves to another queue as it runs.
        if dice.u8(0..4) == 0 {
            jobs.push((120, 40));
        }
        let lasts = Duration::from_millis(dice.choice([5, 100, 1200, 4000]).unwrap());
        let stall = dice.choice([Network::Silent, Network::OneWay]).unwrap();
        let faults = [
            Fault::Kill,
            Fault::Pause(lasts),
            Fault::Break(Network::Healthy, Duration::ZERO),
            Fault::Break(Network::Down, lasts),
            Fault::Break(stall, lasts),
            Fault::Delay(stall, lasts),
        ];
        let when = dice.choice([When::BeforeTheSignal, When::DuringTheStop]).unwrap();
        Self {
            kind: Kind::ALL[(seed % 4) as usize],
            jobs,
            has_failing: dice.bool(),
            has_crasher: dice.u8(0..3) == 0,
            concurrency: dice.choice([1, 2, 8, 64]).unwrap(),
            threads: dice.usize(1..=4),
            grace: dice.choice(["4s", "6s", "30s"]).unwrap(),
            has_peer: dice.bool(),
            fault: dice.choice(faults).filter(|_| dice.u8(0..3) > 0).map(|fault| (fault, when)),
            waits: [400, dice.choice([10, 300, 2000]).unwrap()]
                .map(|most| Duration::from_millis(dice.u64(0..most))),
        }
    }
}

async fn inflict(fault: Fault, worker: &WorkerProcess, relay: &Relay) {
    match fault {
        Fault::Kill => worker.signal(Signal::KILL),
        Fault::Pause(lasts) => {
            worker.signal(Signal::STOP);
            sleep(lasts).await;
            worker.signal(Signal::CONT);
        }
        Fault::Break(network, lasts) | Fault::Delay(network, lasts) => {
            relay.set(network);
            if network == Network::Down {
                relay.break_connections();
            }
            sleep(lasts).await;
            if matches!(fault, Fault::Break(..)) {
                relay.break_connections();
            }
            relay.set(Network::Healthy);
        }
    }
}

/// Stops one worker as the plan says, lets healthy ones finish the queue, and judges what they printed.
async fn stop(plan: &Plan, workers: &mut Vec<WorkerProcess>) {
    let fixture = Fixture::new(plan.kind).await;
    let relay = Relay::to(fixture.server.port).await;
    if plan.has_failing {
        fixture.push(vec!["poison:0:1:1"; 3]).await;
        fixture.push([format!("flaky:0:{FLAKY_STEPS}:5")]).await;
    }
    let jobs = plan.jobs.iter().enumerate();
    fixture.push(jobs.map(|(id, (steps, ms))| format!("{id}:0:{steps}:{ms}"))).await;

    let (concurrency, threads) = (plan.concurrency.to_string(), plan.threads.to_string());
    let own = [
        ("CONCURRENCY", &*concurrency),
        ("TOKIO_WORKER_THREADS", &threads),
        ("DRAIN_GRACE", plan.grace),
    ];
    workers.push(WorkerProcess::start(&fixture, Some(&relay), &[&COMMON[..], &own].concat()).await);
    workers[0].prints("start ", 1).await;
    if plan.has_peer {
        workers.push(
            WorkerProcess::start(&fixture, None, &[&COMMON[..], &[("CONCURRENCY", "2")]].concat())
                .await,
        );
    }

    let stopped = &mut workers[0];
    sleep(plan.waits[0]).await;
    if let Some((fault, When::BeforeTheSignal)) = plan.fault {
        inflict(fault, stopped, &relay).await;
        sleep(plan.waits[1]).await;
    }
    stopped.signal(Signal::TERM);
    if let Some((fault, When::DuringTheStop)) = plan.fault {
        stopped.prints("stopping\n", 1).await;
        sleep(plan.waits[1]).await;
        inflict(fault, stopped, &relay).await;
    }
    let is_clean = stopped.exit().await == Some(0);
    assert!(is_clean || plan.fault.is_some(), "the exit was unclean, with no fault");

    let heir = [&COMMON[..], &[("CONCURRENCY", "64")]].concat();
    workers.push(WorkerProcess::start(&fixture, None, &heir).await);
    let healthy = plan.jobs.len() + usize::from(plan.has_failing);
    until(async || count(workers, "end ").len() == healthy).await;
    // The jobs that always fail are still waiting for their later attempts.
    let waiting = if plan.has_failing { 3 + plan.concurrency as u64 } else { 0 };
    until(async || fixture.count(&fixture.queue).await <= waiting).await;
    for worker in &mut workers[1..] {
        worker.stops_with(0).await;
    }
    assert_eq!(fixture.count(&fixture.dead).await, 0, "a job was buried before its time");
    judge(plan, is_clean, workers);
    if plan.has_crasher {
        crash(plan, &fixture, workers).await;
    }
}

/// Restarts a worker until a job that crashes it is buried and its neighbours are done.
async fn crash(plan: &Plan, fixture: &Fixture, workers: &mut Vec<WorkerProcess>) {
    let fixture = Fixture::on(fixture.server.clone()).await;
    let mut jobs: Vec<_> = crate::jobs(plan.jobs.len().min(12), 3, 30).collect();
    jobs.insert(plan.threads % jobs.len(), "crash:0:1:1".to_owned());
    fixture.push(jobs.clone()).await;
    let concurrency = plan.concurrency.to_string();
    let settings = [&COMMON[..], &[("CONCURRENCY", &*concurrency)]].concat();
    crate::setbacks::restart_until(&fixture, &settings, jobs.len() - 1, workers).await;
    assert_eq!(fixture.buried().await.payload, b"crash:0:1:1");
}

/// How often each line that starts so was printed.
fn count(workers: &[WorkerProcess], start: &str) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for line in workers.iter().flat_map(|worker| worker.lines(start)) {
        *counts.entry(line).or_default() += 1;
    }
    counts
}

fn judge(plan: &Plan, is_clean: bool, workers: &[WorkerProcess]) {
    let steps: u32 = plan.jobs.iter().map(|(steps, _)| steps).sum();
    let steps = steps + if plan.has_failing { FLAKY_STEPS } else { 0 };
    assert_eq!(count(workers, "step ").len(), steps as usize, "a step never ran");

    let jobs_repeated_by = |workers| -> BTreeSet<String> {
        let repeated = count(workers, "step ").into_iter().filter(|(_, runs)| *runs > 1);
        repeated.map(|(step, _)| step.split(' ').next().unwrap().to_owned()).collect()
    };
    match plan.fault {
        Some((_, when)) if when == When::BeforeTheSignal || !is_clean => {
            // The steps of the worker that had the fault may run again. Those of the others may
            // only if the fault came between storing a job's copy and acknowledging the original.
            let is_atomic = matches!(plan.kind, Kind::Redis | Kind::Postgres);
            let copies = if is_atomic { 0 } else { plan.concurrency };
            let repeated = jobs_repeated_by(&workers[1..]);
            assert!(repeated.len() <= copies, "healthy workers repeated steps of {repeated:?}");
        }
        _ => assert_eq!(jobs_repeated_by(workers), BTreeSet::new(), "steps ran twice, with exit 0"),
    }
}

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    let number = text.trim().trim_matches(['"', '\'']).replace([',', '_'], "").parse();
    Some(number.unwrap_or_else(|_| panic!("{name} is {text:?}, and must be a whole number")))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
#[ignore = "needs the brokers"]
async fn no_stop_loses_a_job_or_repeats_a_step_without_a_fault() {
    let (first, stops) =
        (setting("SEARCH_SEED").unwrap_or(0), setting("SEARCH_STOPS").unwrap_or(16));
    let _brokers = Kind::ALL.map(Server::shared);
    let search = futures_util::stream::iter(0..stops).map(async |number| {
        let seed = first.wrapping_add(number);
        let (plan, mut workers) = (Plan::from_seed(seed), Vec::new());
        AssertUnwindSafe(stop(&plan, &mut workers)).catch_unwind().await.err()?;
        println!("FAILED: run it again with SEARCH_SEED={seed} SEARCH_STOPS=1\n{plan:?}");
        for (number, worker) in workers.iter().enumerate() {
            println!("--- worker {number} of seed {seed}\n{}", worker.output());
        }
        Some(seed)
    });
    let failed: Vec<u64> =
        search.buffer_unordered(AT_ONCE).filter_map(std::future::ready).collect().await;
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    println!("{stops} stops from seed {first} lost no job");
}
