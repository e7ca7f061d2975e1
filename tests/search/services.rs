//! Stops ordinary services under the defaults of each platform, and holds what they acknowledged
//! against what they did. The times that count as promised are those of `docs/stop.md`.

use std::net::SocketAddr;
use std::pin::pin;
use std::time::Duration;

use fastrand::Rng;
use futures_util::{FutureExt, StreamExt, stream};
use rustix::process::Signal;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep};

use crate::common::process::{Process, command, example};
use crate::common::{client, has_few_descriptors};
use crate::{STAGGER, setting};

/// A variable that gives a platform's times, its grace and its shortest delay. Docker and systemd
/// are known by more than a variable, so the last two stand for them.
const PLATFORMS: [((&str, &str), f64, f64); 6] = [
    (("KUBERNETES_SERVICE_HOST", "cluster"), 30.0, 5.0),
    (("RENDER", "true"), 30.0, 0.0),
    (("K_SERVICE", "web"), 10.0, 0.0),
    (("FLY_APP_NAME", "web"), 5.0, 5.0 / 6.0),
    (("DRAIN_GRACE", "10"), 10.0, 10.0 / 6.0),
    (("DRAIN_GRACE", "90"), 90.0, 5.0),
];
/// What a busy machine may add to the length of some work.
const SLACK: f64 = 0.4;

#[derive(Debug)]
struct Plan {
    marker: (&'static str, &'static str),
    grace: f64,
    delay: f64,
    pool: &'static str,
    client: &'static str,
    writer: &'static str,
    tick: &'static str,
    loop_sends: bool,
    hooks: Vec<u64>,
    /// How each piece of work is handed on, and its length in seconds.
    work: Vec<(&'static str, f64)>,
    /// So many are asked for before the signal, and the rest after it.
    early: usize,
}

impl Plan {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (marker, grace, delay) = rng.choice(PLATFORMS).unwrap();
        let writer = rng.choice(["", "plain", "background", "actor"]).unwrap();
        let scale = grace.min(30.0);
        // Most services have only short work, so that a clean verdict is common.
        let longest = scale * rng.choice([0.1, 0.3, 0.5, 0.75]).unwrap();
        let mut work = Vec::new();
        for _ in 0..rng.usize(0..5) {
            let how = rng.choice(["spawn", "spawn", "blocking", "thread", "counted"]).unwrap();
            work.push((how, rng.f64() * longest));
        }
        let rows = if writer.is_empty() { 0 } else { rng.usize(1..12) };
        work.extend(std::iter::repeat_n(("row", rng.f64() * longest / rows as f64), rows));
        rng.shuffle(&mut work);
        Self {
            marker,
            grace,
            delay,
            pool: rng.choice(["none", "none", "warm", "lazy"]).unwrap(),
            client: rng.choice(["", "", "state", "state", "static"]).unwrap(),
            writer,
            tick: rng.choice(["", "", "plain", "declared", "declared", "undeclared"]).unwrap(),
            loop_sends: rng.bool(),
            hooks: (0..rng.usize(0..4)).map(|_| rng.u64(0..scale as u64 * 20)).collect(),
            early: work.len().saturating_sub(rng.usize(0..3)),
            work,
        }
    }

    /// Until how long after the signal the docs promise to wait for work that was handed on so.
    fn promised(&self, how: &str) -> f64 {
        let scale = self.grace.min(30.0);
        let end = self.grace - (scale / 30.0).max(0.25);
        let cut = end - scale * 4.0 / 30.0;
        let half = if self.hooks.is_empty() { f64::MAX } else { (end - self.delay) / 2.0 };
        match (how, self.writer) {
            // Nothing ends a plain loop, so the writer never hears that it has had its last row.
            ("row", _) if self.tick == "plain" && self.loop_sends => f64::MIN,
            ("counted", _) | ("row", "actor") => cut,
            ("row", "plain") => self.delay + scale / 6.0,
            _ => cut.min(self.delay + half.min(25.0)),
        }
    }
}

/// Work that was acknowledged, and when it could have been done, in seconds after the signal.
#[derive(Debug)]
struct Accepted {
    id: usize,
    how: &'static str,
    due: f64,
}

struct Stop {
    plan: Plan,
    accepted: Vec<Accepted>,
    log: String,
    exit: Option<i32>,
}

async fn run(seed: u64, upstream: SocketAddr) -> Stop {
    let plan = Plan::new(seed);
    let hooks: String = plan.hooks.iter().map(|time| format!("{time} ")).collect();
    let mut service = command(example("drill_service"));
    service.env_remove("DRAIN_GRACE").env_remove("DRAIN_DELAY").envs([
        plan.marker,
        ("UPSTREAM", &format!("http://{upstream}/")),
        ("POOL", plan.pool),
        ("CLIENT", plan.client),
        ("WRITER", plan.writer),
        ("LOOP", plan.tick),
        ("LOOP_SENDS", &plan.loop_sends.to_string()),
        ("HOOKS", &hooks),
    ]);
    let mut service = block_in_place(|| Process::spawn(&mut service));
    let address = service.address().await;
    service.printed("shutdown budget").await;
    sleep(Duration::from_millis(300)).await;

    let (start, mut accepted, mut backlog_ends) = (Instant::now(), Vec::new(), 0.0_f64);
    let mut ask = async |id: usize| {
        let (how, time) = plan.work[id];
        let path = format!("/{how}/{id}/{}", (time * 1000.0) as u64);
        if client::get(address, &path).await.is_ok_and(|(status, _)| status == 202) {
            let now = start.elapsed().as_secs_f64();
            if how == "row" {
                backlog_ends = backlog_ends.max(now) + time;
            }
            accepted.push(Accepted { id, how, due: now + time });
        }
    };
    for id in 0..plan.early {
        ask(id).await;
    }
    let signalled_at = start.elapsed().as_secs_f64();
    service.signal(Signal::TERM);
    for id in plan.early..plan.work.len() {
        ask(id).await;
    }
    for work in &mut accepted {
        // A row may lie in a batch until the last one is written.
        work.due = if work.how == "row" { backlog_ends } else { work.due } - signalled_at;
    }
    // The longest grace is longer than the wait for an exit.
    while !service.output().contains("stopped ") && start.elapsed().as_secs_f64() < plan.grace {
        sleep(Duration::from_millis(200)).await;
    }
    let exit = service.exit().await;
    Stop { accepted, log: service.output(), exit, plan }
}

impl Stop {
    fn is_called_clean(&self) -> bool {
        self.log.contains("stopped cleanly")
    }

    fn lost(&self) -> impl Iterator<Item = &Accepted> {
        self.accepted.iter().filter(|work| !self.log.contains(&format!("done {}.", work.id)))
    }

    fn is_counted(&self, work: &Accepted) -> bool {
        work.how == "counted" || (work.how, self.plan.writer) == ("row", "actor")
    }

    fn fits(&self, work: &Accepted) -> bool {
        work.due + SLACK < self.plan.promised(work.how)
    }

    /// No machine is slow enough to excuse these.
    fn untruths(&self) -> Vec<String> {
        let is_denied = |work: &&Accepted| {
            self.is_called_clean() || (self.exit == Some(0) && self.is_counted(work))
        };
        self.lost().filter(is_denied).map(|work| format!("the verdict hides {work:?}")).collect()
    }

    fn broken_promises(&self) -> Vec<String> {
        let lost = self.lost().filter(|work| self.fits(work));
        let mut faults: Vec<_> = lost.map(|work| format!("there was time for {work:?}")).collect();
        let may_overrun =
            self.accepted.iter().any(|work| self.is_counted(work) && !self.fits(work));
        if self.exit != Some(0) && !(may_overrun && self.exit == Some(1)) {
            faults.push(format!("it exited with {:?}", self.exit));
        }
        faults
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_an_ordinary_service_acknowledged_is_done_or_the_verdict_is_not_clean() {
    example("drill_service");
    let store = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let upstream = store.local_addr().unwrap();
    tokio::spawn(axum::serve(store, axum::Router::new().fallback(())).into_future());

    let (first, count) = (setting("SEARCH_SEED", 0), setting("SEARCH_STOPS", 12));
    let seeds = stream::iter(first..first + count).then(|seed| sleep(STAGGER).map(move |()| seed));
    let try_seed = move |seed| async move {
        let stop = run(seed, upstream).await;
        // A busy machine can make work late, but hardly twice.
        let is_doubtful = stop.untruths().is_empty() && !stop.broken_promises().is_empty();
        (seed, is_doubtful, if is_doubtful { run(seed, upstream).await } else { stop })
    };
    let tries = seeds.map(|seed| tokio::spawn(try_seed(seed)));
    let at_once = if has_few_descriptors() { 4 } else { 12 };
    let mut stops = pin!(tries.buffer_unordered(setting("SEARCH_AT_ONCE", at_once) as usize));
    let (mut accepted, mut lost, mut clean) = (0, 0, 0);
    let (mut failed, mut replayed) = (Vec::new(), Vec::new());
    while let Some(stop) = stops.next().await {
        let (seed, was_replayed, stop) = stop.unwrap();
        replayed.extend(was_replayed.then_some(seed));
        accepted += stop.accepted.len();
        lost += stop.lost().count();
        clean += usize::from(stop.is_called_clean());
        let faults = [stop.untruths(), stop.broken_promises()].concat();
        if !faults.is_empty() {
            println!("SEARCH_SEED={seed} SEARCH_STOPS=1 fails:\n  {}", faults.join("\n  "));
            println!("{:?}\n{}", stop.plan, stop.log);
            failed.push(seed);
        }
    }
    println!(
        "{accepted} acknowledged, {lost} not done, {clean} of {count} stopped cleanly; replayed {replayed:?}"
    );
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
    assert!(count < 12 || (accepted > 0 && clean > 0), "the search showed nothing");
}
