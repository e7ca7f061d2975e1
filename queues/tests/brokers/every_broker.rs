//! What all the sources promise.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use tower_drain::worker::Source;
use tower_drain_queues::Settings;

use crate::support::fixture::Fixture;
use crate::support::relay::{Network, Relay};
use crate::support::until;
use crate::support::worker::WorkerProcess;
use crate::{jobs, next};

on_every_broker! {
    a_hand_back_keeps_progress_and_uses_no_attempt,
    a_failing_job_waits_longer_each_time_and_is_buried_unchanged,
    a_job_that_crashes_its_workers_is_buried,
    the_jobs_of_a_killed_worker_come_back,
    a_job_may_run_for_longer_than_its_lease,
    a_worker_that_is_cut_off_stops_its_job_when_the_lease_ends,
    a_broken_connection_is_made_again_and_a_later_stop_is_clean,
    an_acknowledgement_without_an_answer_makes_the_exit_unclean,
    an_idle_worker_stops_cleanly_while_the_broker_is_down,
    a_stopping_worker_leaves_the_other_jobs_to_its_peers,
    a_burst_of_acknowledgements_just_before_the_exit_is_stored,
    what_cannot_work_is_refused_at_start_up,
}

async fn a_hand_back_keeps_progress_and_uses_no_attempt(fixture: Fixture) {
    fixture.push([[0]]).await;
    let queue = fixture.connect(fixture.settings().attempts(2)).await.unwrap();
    queue.fail(&next(&queue).await, &"once".into()).await.unwrap();
    for progress in 0..5 {
        let mut job = next(&queue).await;
        assert_eq!((&job.payload()[..], job.attempt()), (&[progress][..], 2));
        job.set_payload(vec![progress + 1]);
        queue.hand_back(&job).await.unwrap();
        // The worker repeats a call whose answer was lost. That must not add a job.
        let _ = queue.hand_back(&job).await;
    }
    queue.ack(&next(&queue).await).await.unwrap();
    assert!(queue.fetch(9).await.unwrap().is_empty());
    until(async || fixture.count(&fixture.queue).await == 0).await;
}

async fn a_failing_job_waits_longer_each_time_and_is_buried_unchanged(fixture: Fixture) {
    let (payload, pause) = (b"\xff\0\r\n".to_vec(), Duration::from_millis(500));
    fixture.push([payload.clone()]).await;
    // The second pause is longer than the lease.
    let settings = fixture.settings().attempts(3).retry_pause(pause).lease(pause * 3);
    let queue = fixture.connect(settings).await.unwrap();
    let mut failed_at = Instant::now();
    for (attempt, least) in [(1, Duration::ZERO), (2, pause), (3, pause * 4)] {
        let job = next(&queue).await;
        assert_eq!(job.attempt(), attempt);
        assert!(failed_at.elapsed() + Duration::from_millis(5) >= least);
        failed_at = Instant::now();
        queue.fail(&job, &"two\r\nlines".into()).await.unwrap();
    }
    let buried = fixture.buried().await;
    assert_eq!((buried.payload, &*buried.attempts, &*buried.error), (payload, "3", "two  lines"));
    until(async || fixture.count(&fixture.queue).await == 0).await;
}

pub async fn a_job_that_crashes_its_workers_is_buried(fixture: Fixture) {
    let settings = [("ATTEMPTS", "2"), ("LEASE_MS", "2000")];
    fixture.push(["crash:0:1:1"]).await;
    for _ in 0..2 {
        assert_eq!(WorkerProcess::start(&fixture, None, &settings).await.exit().await, None);
    }
    let mut survivor = WorkerProcess::start(&fixture, None, &settings).await;
    survivor.prints("a job was buried", 1).await;
    survivor.stops_with(0).await;
    let buried = fixture.buried().await;
    assert_eq!((&*buried.payload, &*buried.attempts), (&b"crash:0:1:1"[..], "2"));
}

async fn the_jobs_of_a_killed_worker_come_back(fixture: Fixture) {
    fixture.push(jobs(12, 1, 1000)).await;
    let mut killed = WorkerProcess::start(&fixture, None, &[]).await;
    killed.prints("start ", 8).await;
    killed.signal(Signal::KILL);
    killed.exit().await;
    let heir = WorkerProcess::start(&fixture, None, &[]).await;
    heir.prints("end ", 12 - killed.lines("end ").len()).await;
}

async fn a_job_may_run_for_longer_than_its_lease(fixture: Fixture) {
    fixture.push(jobs(1, 1, 7000)).await;
    let owner = WorkerProcess::start(&fixture, None, &[]).await;
    owner.prints("start j0", 1).await;
    let peer = WorkerProcess::start(&fixture, None, &[]).await;
    owner.prints("end j0", 1).await;
    assert_eq!((owner.lines("start ").len(), peer.lines("start ").len()), (1, 0));
}

async fn a_worker_that_is_cut_off_stops_its_job_when_the_lease_ends(fixture: Fixture) {
    fixture.push(jobs(1, 9999, 50)).await;
    let relay = Relay::to(fixture.server.port).await;
    let worker = WorkerProcess::start(&fixture, Some(&relay), &[]).await;
    worker.prints("step j0", 1).await;
    relay.set(Network::Silent);
    worker.prints("lost the lease", 1).await;
    relay.set(Network::Down);
    relay.break_connections();
    let peer = WorkerProcess::start(&fixture, None, &[]).await;
    peer.prints("step j0", 10).await;
    let output = worker.output();
    assert!(
        output.split_once("lost the lease").unwrap().1.matches("step").count() <= 1,
        "{output}"
    );
}

async fn a_broken_connection_is_made_again_and_a_later_stop_is_clean(fixture: Fixture) {
    fixture.push(jobs(24, 1, 300)).await;
    let relay = Relay::to(fixture.server.port).await;
    let mut worker = WorkerProcess::start(&fixture, Some(&relay), &[]).await;
    worker.prints("start ", 8).await;
    relay.break_connections();
    for id in 0..24 {
        worker.prints(&format!("end j{id}\n"), 1).await;
    }
    worker.stops_with(0).await;
}

async fn an_acknowledgement_without_an_answer_makes_the_exit_unclean(fixture: Fixture) {
    fixture.push(jobs(1, 1, 1000)).await;
    let relay = Relay::to(fixture.server.port).await;
    let settings = [("DRAIN_GRACE", "5s"), ("LEASE_MS", "30000")];
    let mut worker = WorkerProcess::start(&fixture, Some(&relay), &settings).await;
    worker.prints("start j0", 1).await;
    relay.set(Network::Silent);
    worker.stops_with(1).await;
    assert!(worker.output().contains("not settled"), "{}", worker.output());
}

async fn an_idle_worker_stops_cleanly_while_the_broker_is_down(fixture: Fixture) {
    let relay = Relay::to(fixture.server.port).await;
    let mut worker = WorkerProcess::start(&fixture, Some(&relay), &[]).await;
    relay.set(Network::Down);
    relay.break_connections();
    worker.prints("cannot fetch jobs", 2).await;
    worker.stops_with(0).await;
}

async fn a_stopping_worker_leaves_the_other_jobs_to_its_peers(fixture: Fixture) {
    fixture.push(["long:0:1:50000"]).await;
    let leaving = WorkerProcess::start(&fixture, None, &[]).await;
    leaving.prints("start long", 1).await;
    leaving.signal(Signal::TERM);
    leaving.prints("stopping", 1).await;
    fixture.push(jobs(20, 1, 1)).await;
    WorkerProcess::start(&fixture, None, &[("ATTEMPTS", "2")]).await.prints("end j", 20).await;
    assert_eq!((leaving.lines("start "), leaving.lines("end ")), (vec!["long".to_owned()], vec![]));
}

async fn a_burst_of_acknowledgements_just_before_the_exit_is_stored(fixture: Fixture) {
    const BURST: usize = 64;
    // Losing them takes a race with the broker's disk, so there are many rounds.
    for round in 0..40 {
        fixture.push(vec![[round]; BURST]).await;
        let mut queue = fixture.connect(fixture.settings().attempts(2)).await.unwrap();
        queue.set_concurrency(BURST);
        let mut held = Vec::new();
        while held.len() < BURST {
            held.extend(queue.fetch(BURST).await.unwrap());
        }
        assert!(held.iter().all(|job| job.payload()[..] == [round]), "a finished job came back");
        assert!(queue.stop_fetching().await.unwrap().is_empty());
        futures_util::future::try_join_all(held.iter().map(|job| queue.ack(job))).await.unwrap();
        queue.close().await.unwrap();
    }
    until(async || fixture.count(&fixture.queue).await == 0).await;
}

async fn what_cannot_work_is_refused_at_start_up(fixture: Fixture) {
    let good = fixture.settings();
    for (settings, cause) in [
        (Settings::new("missing", &fixture.dead), "cannot use 'missing'"),
        (Settings::new("", &fixture.dead), "the name of the queue is empty"),
        (Settings::new("a b\n".repeat(99), &fixture.dead), "cannot use 'a b a b"),
        (Settings::new(&fixture.queue, &fixture.queue), "the dead queue is the queue itself"),
        (good.clone().lease(Duration::from_millis(30)), "the lease is 30ms"),
        (good.clone().lease(Duration::MAX), "the lease is"),
        (good.clone().attempts(0), "attempts is 0"),
        (good.clone().retry_pause(Duration::ZERO), "the retry pause is 0ns"),
    ] {
        let error = fixture.connect(settings).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
