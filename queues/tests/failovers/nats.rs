//! Three nodes, whose consumer changes its leader by plan or by a death.

use std::time::Duration;

use async_nats::jetstream::{self, Context, stream};
use rustix::process::Signal;

use crate::deploys::{Deploys, jobs};
use crate::support::server::{Kind, Server};
use crate::support::until;
use crate::support::worker::WorkerProcess;

/// Returns the URL of all the nodes, and a client.
async fn fill(nodes: &[Server], jobs: impl Iterator<Item = String>) -> (String, Context) {
    let urls: Vec<_> = nodes.iter().map(|node| Kind::Nats.url(node.port, "")).collect();
    let nats = jetstream::new(async_nats::connect(&urls).await.unwrap());
    for name in ["jobs", "dead"] {
        let (name, retention) = (name.to_owned(), stream::RetentionPolicy::WorkQueue);
        let config = stream::Config { name, retention, num_replicas: 3, ..Default::default() };
        until(async || nats.create_stream(config.clone()).await.is_ok()).await;
    }
    for job in jobs {
        nats.publish("jobs", job.into()).await.unwrap().await.unwrap();
    }
    (urls.join(","), nats)
}

async fn leader(nats: &Context) -> Option<String> {
    let stream = nats.get_stream_no_info("jobs").await.ok()?;
    stream.consumer_info("workers").await.ok()?.cluster?.leader
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn the_death_of_the_leader_loses_no_job() {
    let nodes = Server::nats_cluster();
    let (url, nats) = fill(&nodes, jobs()).await;
    let deploys = Deploys::start(Kind::Nats, &[("URL", &url)]).await;
    let failover = async {
        let old = leader(&nats).await.unwrap();
        nodes[old.trim_start_matches("node").parse::<usize>().unwrap()].signal_group(Signal::KILL);
        until(async || leader(&nats).await.is_some_and(|new| new != old)).await;
    };
    println!("{} steps ran twice", deploys.through(failover).await);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_planned_change_of_leader_runs_no_job_of_a_backlog_twice() {
    let nodes = Server::nats_cluster();
    let (url, nats) = fill(&nodes, (0..8).map(|id| format!("j{id}:0:20:400"))).await;
    // The jobs are older than the lease, and the leader changes before their first renewal.
    tokio::time::sleep(Duration::from_secs(21)).await;
    let settings = [("URL", &*url), ("LEASE_MS", "20000"), ("CONCURRENCY", "16")];
    let mut worker = WorkerProcess::example("drill_queue", "nats", &settings);
    worker.prints("step ", 16).await;
    let old = leader(&nats).await.unwrap();
    let step_down = "$JS.API.CONSUMER.LEADER.STEPDOWN.jobs.workers";
    nats.client().request(step_down, "".into()).await.unwrap();
    until(async || leader(&nats).await.is_some_and(|new| new != old)).await;
    worker.prints("end j", 8).await;
    worker.stops_with(0).await;
    assert_eq!(worker.lines("start ").len(), 8);
}
