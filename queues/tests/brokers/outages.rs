//! A broker that was out of reach, or a link that is slow, is not held against a job.

use std::time::Duration;

use futures_util::future::join_all;
use tower_drain::worker::{History, Source};
use tower_drain_queues::{Message, Queue, Settings};

use crate::support::fixture::{Fixture, connect};
use crate::support::relay::{Network, Relay};
use crate::support::server::{Kind, PASSWORD};
use crate::support::until;
use crate::support::worker::WorkerProcess;
use crate::{jobs, next};

on_every_broker! {
    outages_bury_no_job_of_a_worker_that_lives,
    stored_progress_clears_a_suspect_but_not_on_its_last_attempt,
}

mod large {
    use super::{Fixture, large_jobs_get_through_a_narrow_link};

    on_every_broker!(redis Redis large_jobs_get_through_a_narrow_link);
    on_every_broker!(nats Nats large_jobs_get_through_a_narrow_link);
    on_every_broker!(rabbitmq RabbitMq large_jobs_get_through_a_narrow_link);
}

/// Dropping the relay is, to the broker, the death of the worker.
pub async fn behind_relay(fixture: &Fixture, settings: Settings) -> (Queue, Relay) {
    let (kind, relay) = (fixture.server.kind, Relay::to(fixture.server.port).await);
    (connect(kind, &kind.url(relay.port, PASSWORD), settings).await.unwrap(), relay)
}

/// Has two workers die with the only job, and gives it to a third, which runs it alone.
pub async fn suspect(fixture: &Fixture, settings: &Settings) -> (Queue, Relay, Message) {
    for _ in 0..2 {
        let (queue, relay) = behind_relay(fixture, settings.clone()).await;
        let _job = next(&queue).await;
        drop(relay);
    }
    let (queue, relay) = behind_relay(fixture, settings.clone()).await;
    let job = next(&queue).await;
    assert_eq!(queue.history(&job), History::Suspect);
    queue.isolate(&job).await.unwrap();
    (queue, relay, job)
}

async fn outages_bury_no_job_of_a_worker_that_lives(fixture: Fixture) {
    fixture.push(jobs(1, 1, 999_000)).await;
    let relay = Relay::to(fixture.server.port).await;
    let worker = WorkerProcess::start(&fixture, Some(&relay), &[("ATTEMPTS", "30")]).await;
    for run in 1..=3 {
        worker.prints("start j0", run).await;
        relay.set(Network::Down);
        relay.break_connections();
        worker.prints("lost the lease", run).await;
        relay.set(Network::Healthy);
    }
    worker.prints("start j0", 4).await;
    assert!(!worker.output().contains("runs alone"), "{}", worker.output());
}

async fn stored_progress_clears_a_suspect_but_not_on_its_last_attempt(fixture: Fixture) {
    for attempts in [30, 3] {
        fixture.push(["job"]).await;
        let settings = fixture.settings().attempts(attempts).lease(Duration::from_secs(2));
        let (queue, relay, mut job) = suspect(&fixture, &settings).await;
        job.set_payload("progress");
        // RabbitMQ stores a payload once in each lease.
        for _ in 0..8 {
            tokio::time::sleep(Duration::from_millis(400)).await;
            queue.renew(&job).await.unwrap();
        }
        drop(relay);
        let heir = fixture.connect(settings).await.unwrap();
        let job = next(&heir).await;
        // A renewal on NATS stores nothing, so the job would meet the same end again.
        if attempts == 3 || fixture.server.kind == Kind::Nats {
            assert!(matches!(heir.history(&job), History::Hopeless(_)));
        } else {
            assert_eq!((heir.history(&job), job.attempt()), (History::Failed, 4));
        }
        heir.ack(&job).await.unwrap();
        heir.close().await.unwrap();
    }
}

/// Together the jobs take more than twice as long as a fetch may.
async fn large_jobs_get_through_a_narrow_link(fixture: Fixture) {
    const COUNT: usize = 24;
    let settings = fixture.settings().lease(Duration::from_secs(2));
    let (mut queue, relay) = behind_relay(&fixture, settings).await;
    queue.set_concurrency(2 * COUNT);
    fixture.push((0..COUNT).map(|id| vec![id as u8; 900_000])).await;
    relay.set(Network::Slow);
    let mut seen = std::collections::BTreeSet::new();
    until(async || {
        let jobs = queue.fetch(2 * COUNT).await.unwrap_or_default();
        seen.extend(jobs.iter().map(|job| job.payload()[0]));
        join_all(jobs.iter().map(|job| queue.ack(job))).await;
        seen.len() == COUNT && fixture.count(&fixture.queue).await == 0
    })
    .await;
}
