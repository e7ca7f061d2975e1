//! A seeded search for lost work, over whole stops of a real process.
//!
//! `SEARCH_STOPS` sets how many stops are tried, `SEARCH_SEED` the first seed, and `SEARCH_AT_ONCE`
//! how many run side by side. A seed fixes the server, the clients and the pauses, though not how
//! the kernel schedules them.
#![cfg(target_os = "linux")]

#[path = "../common/mod.rs"]
mod common;
mod http1;
mod http2;
mod judge;
mod link;
mod plan;
mod services;
mod stop;
mod websocket;

use std::collections::BTreeMap;
use std::pin::pin;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, stream};
use tokio::time::sleep;

/// A stop is busiest around its signal, so stops do not begin together.
const STAGGER: Duration = Duration::from_millis(150);

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

/// A doubtful stop is played once more.
async fn try_seed(seed: u64) -> stop::Stop {
    let stop = stop::run(plan::Plan::new(seed)).await;
    if judge::is_doubtful(&stop) { stop::run(stop.plan).await } else { stop }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_request_that_reached_the_server_is_answered_or_reported() {
    common::process::example("drill_server");
    // One stop can have a hundred clients.
    let (count, at_once) = if common::has_few_descriptors() { (6, 1) } else { (24, 24) };
    let (first, count) = (setting("SEARCH_SEED", 0), setting("SEARCH_STOPS", count));
    let seeds = stream::iter(first..first + count).then(|seed| sleep(STAGGER).map(move |()| seed));
    let tries = seeds.map(|seed| tokio::spawn(try_seed(seed)));
    let mut stops = pin!(tries.buffer_unordered(setting("SEARCH_AT_ONCE", at_once) as usize));
    let mut totals = BTreeMap::<String, usize>::new();
    let (mut failed, mut doubtful) = (Vec::new(), Vec::new());
    while let Some(stop) = stops.next().await {
        let stop = stop.unwrap();
        let outcomes = stop.exchanges.iter().map(|exchange| format!("{:?}", exchange.outcome));
        for name in outcomes.chain([format!("exit {:?}", stop.exit)]) {
            *totals.entry(name).or_default() += 1;
        }
        let faults = judge::faults(&stop);
        if faults.is_empty() {
            continue;
        }
        let is_doubtful = judge::is_doubtful(&stop);
        let (seed, lag) = (stop.plan.seed, stop.lag);
        let verdict = if is_doubtful { "is doubtful" } else { "fails" };
        println!("SEARCH_SEED={seed} SEARCH_STOPS=1 {verdict}, with clients up to {lag} ms late:");
        println!("  {}\n{:?}", faults.join("\n  "), stop.plan);
        let log = stop.log.lines().filter(|line| !judge::is_trace(line));
        println!("{}\n", log.collect::<Vec<_>>().join("\n"));
        if is_doubtful { &mut doubtful } else { &mut failed }.push(seed);
    }
    println!("{totals:?}, and these seeds are doubtful: {doubtful:?}");
    assert!(failed.is_empty() && totals.contains_key("Whole"), "these seeds fail: {failed:?}");
    assert!(doubtful.len() as u64 <= count / 3, "the machine was too busy to judge {doubtful:?}");
}
