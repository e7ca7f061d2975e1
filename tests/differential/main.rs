//! A seeded search for requests that stock axum or tonic answers, and this crate does not.
//!
//! There is no stop. A seed fixes what one client does on one connection, and that is played against
//! both servers. `DIFFERENTIAL_SEEDS` sets how many seeds are tried, `DIFFERENTIAL_SEED` the first,
//! and `DIFFERENTIAL_AT_ONCE` how many run side by side.
#![cfg(target_os = "linux")]

mod app;
mod http1;
mod http2;
mod judge;
mod outcome;
mod script;
mod servers;

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use tokio::runtime::Builder;
use tokio::task::spawn_blocking;

use crate::judge::Verdict;
use crate::script::Script;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

/// Each seed has its own runtime, and its servers end with that.
fn try_seed(seed: u64) -> (Arc<Script>, Verdict) {
    let script = Arc::new(Script::new(seed));
    let mut builder = if script.is_threaded {
        Builder::new_multi_thread()
    } else {
        Builder::new_current_thread()
    };
    let runtime = builder.worker_threads(2).enable_all().build().unwrap();
    let verdict = runtime.block_on(judge::compare(&script));
    (script, verdict)
}

#[tokio::test]
async fn whatever_a_stock_server_answers_whole_is_answered_alike() {
    let (first, seeds) = (setting("DIFFERENTIAL_SEED", 0), setting("DIFFERENTIAL_SEEDS", 200));
    let tries =
        stream::iter(first..first + seeds).map(|seed| spawn_blocking(move || try_seed(seed)));
    // Each seed has a runtime, two servers and their connections.
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    let at_once = (limit.unwrap_or(u64::MAX) / 32).clamp(1, 32);
    let mut tries = tries.buffer_unordered(setting("DIFFERENTIAL_AT_ONCE", at_once) as usize);
    let (mut asked, mut alike, mut races, mut failed) = (0, 0, 0, Vec::new());
    while let Some(tried) = tries.next().await {
        let (script, verdict) = tried.unwrap();
        asked += script.asks.len();
        alike += verdict.alike;
        races += verdict.races;
        if !verdict.faults.is_empty() {
            println!("DIFFERENTIAL_SEED={} DIFFERENTIAL_SEEDS=1 fails:\n{script}", script.seed);
            println!("{}\n", verdict.faults[..verdict.faults.len().min(3)].join("\n"));
            failed.push(script.seed);
        }
    }
    println!("{asked} requests, {alike} answered alike, {races} differed only in a race");
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
    assert!(seeds < 100 || alike > asked / 2, "too little was answered for this to show anything");
}
