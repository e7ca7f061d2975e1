//! What all the sources promise when jobs fail or crash, and when the broker is in trouble.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use tower_drain::BoxError;
use tower_drain::worker::{Bury, History, Source};

use crate::support::fixture::{Fixture, TRACE, connect};
use crate::support::relay::Relay;
use crate::support::server::{Kind, PASSWORD};
use crate::support::until;
use crate::support::worker::WorkerProcess;
use crate::{jobs, next};

on_every_broker! {
    a_job_that_crashes_its_workers_takes_no_neighbour_with_it,
    kills_bury_no_job_that_was_not_running_alone,
    one_kill_makes_no_job_run_alone,
    a_retry_goes_on_from_the_last_save,
    a_crash_keeps_the_progress_of_an_earlier_renewal,
    a_postponed_job_waits_and_uses_no_attempt,
    the_id_and_headers_last_until_a_burial_that_keeps_every_cause,
    a_deploy_that_shortens_the_lease_repeats_nothing,
    retries_that_are_due_do_not_crowd_out_a_new_job,
    a_worker_whose_queue_is_gone_ends_uncleanly,
}

/// Keeps one worker running until one job is buried, and so many others have ended.
pub async fn restart_until(
    fixture: &Fixture,
    settings: &[(&str, &str)],
    ends: usize,
    workers: &mut Vec<WorkerProcess>,
) {
    let first = workers.len();
    until(async || {
        if workers[first..].last_mut().is_none_or(WorkerProcess::has_ended) {
            workers.push(WorkerProcess::start(fixture, None, settings).await);
        }
        let ended = workers[first..].iter().flat_map(|worker| worker.lines("end "));
        let ended: std::collections::BTreeSet<_> = ended.collect();
        ended.len() == ends && fixture.count(&fixture.dead).await > 0
    })
    .await;
    assert_eq!(fixture.count(&fixture.dead).await, 1);
}

async fn a_job_that_crashes_its_workers_takes_no_neighbour_with_it(fixture: Fixture) {
    fixture.push(jobs(3, 1, 500)).await;
    fixture.push(["crash:0:1:1"]).await;
    let mut workers = Vec::new();
    restart_until(&fixture, &[("LEASE_MS", "2000"), ("ATTEMPTS", "30")], 3, &mut workers).await;
    assert_eq!(fixture.buried().await.payload, b"crash:0:1:1");
    assert!(workers.len() <= 4, "it killed {} workers", workers.len() - 1);
}

async fn kills_bury_no_job_that_was_not_running_alone(fixture: Fixture) {
    fixture.push(["job"]).await;
    let settings = fixture.settings().attempts(2).lease(Duration::from_secs(1));
    for delivery in 0..5 {
        let relay = Relay::to(fixture.server.port).await;
        let url = fixture.server.kind.url(relay.port, PASSWORD);
        let queue = connect(fixture.server.kind, &url, settings.clone()).await.unwrap();
        let job = next(&queue).await;
        let expected = if delivery == 0 { History::Clean } else { History::Suspect };
        assert_eq!((queue.history(&job), job.attempt()), (expected, delivery + 1));
        if delivery == 4 {
            queue.isolate(&job).await.unwrap();
        }
        // To the broker, this is the death of the worker.
        drop(relay);
    }
    let queue = fixture.connect(settings).await.unwrap();
    assert!(matches!(queue.history(&next(&queue).await), History::Hopeless(_)));
}

async fn one_kill_makes_no_job_run_alone(fixture: Fixture) {
    fixture.push(jobs(8, 9999, 1000)).await;
    let killed = WorkerProcess::start(&fixture, None, &[]).await;
    // By then each job has been renewed, and on RabbitMQ has moved to another queue.
    killed.prints("step ", 8 * 5).await;
    killed.signal(Signal::KILL);
    let heir = WorkerProcess::start(&fixture, None, &[]).await;
    heir.prints("start ", 8).await;
    assert!(heir.lines("end ").is_empty());
}

async fn a_retry_goes_on_from_the_last_save(fixture: Fixture) {
    fixture.push(["flaky:0:30:1"]).await;
    let worker = WorkerProcess::start(&fixture, None, &[]).await;
    worker.prints("end flaky", 1).await;
    assert_eq!((worker.lines("start ").len(), worker.lines("step ").len()), (2, 30));
}

async fn a_crash_keeps_the_progress_of_an_earlier_renewal(fixture: Fixture) {
    fixture.push(jobs(1, 9999, 50)).await;
    let killed = WorkerProcess::start(&fixture, None, &[("LEASE_MS", "2000")]).await;
    killed.prints("step j0", 80).await;
    killed.signal(Signal::KILL);
    let heir = WorkerProcess::start(&fixture, None, &[("LEASE_MS", "2000")]).await;
    heir.prints("step j0", 1).await;
    // A renewal on NATS can carry nothing.
    assert_eq!(heir.lines("step j0 ")[0] == "0", fixture.server.kind == Kind::Nats);
}

async fn a_postponed_job_waits_and_uses_no_attempt(fixture: Fixture) {
    fixture.push(["job"]).await;
    let queue = fixture.connect(fixture.settings()).await.unwrap();
    let mut job = next(&queue).await;
    job.set_payload("progress");
    let (began, pause) = (Instant::now(), Duration::from_millis(1500));
    queue.postpone(&job, pause).await.unwrap();
    let job = next(&queue).await;
    assert!(began.elapsed() + Duration::from_millis(5) >= pause);
    assert_eq!((&job.payload()[..], job.attempt()), (&b"progress"[..], 1));
    assert_eq!(queue.history(&job), History::Clean);
    queue.postpone(&job, Duration::MAX).await.unwrap();
    assert!(queue.fetch(1).await.unwrap().is_empty());
}

async fn the_id_and_headers_last_until_a_burial_that_keeps_every_cause(fixture: Fixture) {
    fixture.push(["job"]).await;
    let settings = fixture.settings().retry_pause(Duration::from_millis(1));
    let queue = fixture.connect(settings).await.unwrap();
    let first = next(&queue).await;
    queue.hand_back(&first).await.unwrap();
    queue.fail(&next(&queue).await, &"once".into()).await.unwrap();
    let last = next(&queue).await;
    assert_eq!((last.id(), queue.history(&last)), (first.id(), History::Failed));
    assert_eq!(last.headers().collect::<Vec<_>>(), [("traceparent".to_owned(), TRACE.to_owned())]);

    let error: BoxError = Bury::new(tower_drain::worker::QueueGone::new("root cause")).into();
    queue.fail(&last, &error).await.unwrap();
    let buried = fixture.buried().await;
    assert_eq!((buried.id, &*buried.attempts), (first.id(), "2"));
    assert_eq!(buried.error, "the job cannot succeed: the queue cannot be used: root cause");
}

async fn a_deploy_that_shortens_the_lease_repeats_nothing(fixture: Fixture) {
    fixture.push(jobs(1, 1, 4000)).await;
    let old = WorkerProcess::start(&fixture, None, &[("LEASE_MS", "30000")]).await;
    old.prints("start j0", 1).await;
    let new = WorkerProcess::start(&fixture, None, &[("LEASE_MS", "1000")]).await;
    old.prints("end j0", 1).await;
    assert!(new.lines("start ").is_empty());
}

async fn retries_that_are_due_do_not_crowd_out_a_new_job(fixture: Fixture) {
    fixture.push(vec!["bad"; 20]).await;
    let settings = fixture.settings().retry_pause(Duration::from_millis(1));
    let mut queue = fixture.connect(settings).await.unwrap();
    queue.set_concurrency(20);
    let mut held = Vec::new();
    while held.len() < 20 {
        held.push(next(&queue).await);
    }
    for job in held.drain(..) {
        queue.fail(&job, &"bad".into()).await.unwrap();
    }
    held.push(next(&queue).await);
    fixture.push(["new"]).await;
    while held.last().unwrap().payload() != "new" {
        held.push(next(&queue).await);
    }
    // NATS has one line for all jobs, in the order in which they became due.
    assert!(held.len() <= 11 || fixture.server.kind == Kind::Nats, "{} came first", held.len());
}

async fn a_worker_whose_queue_is_gone_ends_uncleanly(fixture: Fixture) {
    let mut worker = WorkerProcess::start(&fixture, None, &[("LEASE_MS", "1000")]).await;
    fixture.delete(&fixture.queue).await;
    assert_eq!(worker.exit().await, Some(1));
    assert!(
        worker.output().contains("jobs failed: the queue cannot be used"),
        "{}",
        worker.output()
    );
}
