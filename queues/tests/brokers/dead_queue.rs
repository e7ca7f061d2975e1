//! Running buried jobs again, on the brokers whose dead queue is not a table.

use std::collections::BTreeSet;
use std::time::Duration;

use tower_drain::worker::{History, Source};
use tower_drain_queues::{Queue, Settings};

use crate::next;
use crate::support::fixture::{Fixture, TRACE};
use crate::support::until;

macro_rules! on_three_brokers {
    ($($test:ident,)*) => {
        on_every_broker!(redis Redis $($test)*);
        on_every_broker!(nats Nats $($test)*);
        on_every_broker!(rabbitmq RabbitMq $($test)*);
    };
}

on_three_brokers! {
    a_buried_job_comes_back_whole_with_all_its_attempts,
    a_shared_dead_queue_keeps_the_jobs_of_other_queues,
    calls_that_are_interrupted_or_overlap_move_each_job_once,
}

/// Buries this many jobs, and returns their ids.
async fn bury(fixture: &Fixture, settings: Settings, count: usize) -> (Queue, BTreeSet<String>) {
    fixture.push(vec!["job"; count]).await;
    let queue = fixture.connect(settings.attempts(1)).await.unwrap();
    let mut ids = BTreeSet::new();
    while ids.len() < count {
        let mut job = next(&queue).await;
        job.set_payload("progress");
        queue.fail(&job, &"bad".into()).await.unwrap();
        ids.insert(job.id());
    }
    (queue, ids)
}

async fn a_buried_job_comes_back_whole_with_all_its_attempts(fixture: Fixture) {
    let (queue, ids) = bury(&fixture, fixture.settings(), 1).await;
    // The second round shows that a job which is buried anew is not taken for a duplicate.
    for _ in 0..2 {
        assert_eq!(queue.retry_buried().await.unwrap(), 1);
        assert_eq!(queue.retry_buried().await.unwrap(), 0);
        let job = next(&queue).await;
        assert!(ids.contains(&job.id()));
        assert_eq!((&job.payload()[..], job.attempt()), (&b"progress"[..], 1));
        assert_eq!(queue.history(&job), History::Clean);
        assert_eq!(job.headers().collect::<Vec<_>>(), [("traceparent".into(), TRACE.into())]);
        queue.fail(&job, &"again".into()).await.unwrap();
    }
}

async fn a_shared_dead_queue_keeps_the_jobs_of_other_queues(fixture: Fixture) {
    let other = Fixture::on(fixture.server.clone()).await;
    let (theirs, _) = bury(&other, Settings::new(&other.queue, &fixture.dead), 2).await;
    let (ours, _) = bury(&fixture, fixture.settings(), 1).await;
    assert_eq!(ours.retry_buried().await.unwrap(), 1);
    assert_eq!(fixture.count(&fixture.dead).await, 2);
    assert_eq!(theirs.retry_buried().await.unwrap(), 2);
    assert_eq!(next(&theirs).await.header("traceparent").as_deref(), Some(TRACE));
}

async fn calls_that_are_interrupted_or_overlap_move_each_job_once(fixture: Fixture) {
    // This is more than Redis moves in one call.
    const COUNT: usize = 300;
    let (queue, mut ids) = bury(&fixture, fixture.settings(), COUNT).await;
    let mut patience = Duration::from_millis(1);
    while fixture.count(&fixture.dead).await == COUNT as u64 {
        let _ = tokio::time::timeout(patience, queue.retry_buried()).await;
        patience *= 2;
    }
    tokio::try_join!(queue.retry_buried(), queue.retry_buried()).unwrap();
    while !ids.is_empty() {
        let job = next(&queue).await;
        assert!(ids.remove(&job.id()), "{} came twice", job.id());
        queue.ack(&job).await.unwrap();
    }
    until(async || fixture.count(&fixture.dead).await + fixture.count(&fixture.queue).await == 0)
        .await;
}
