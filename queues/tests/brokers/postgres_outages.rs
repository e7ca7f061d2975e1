//! Postgres when it fails over, is locked, or is far away.

use std::sync::Arc;
use std::time::Duration;

use tower_drain::worker::{History, LeaseLost, QueueGone, Source};
use tower_drain_queues::{Message, Queue};

use crate::postgres::run;
use crate::support::fixture::{Fixture, TRACE, connect};
use crate::support::relay::{Network, Relay};
use crate::support::server::{Kind, PASSWORD, Server};
use crate::support::worker::WorkerProcess;
use crate::support::{soon, until};
use crate::{jobs, next};

const LEASE: Duration = Duration::from_secs(2);

async fn on_its_own_server() -> Fixture {
    Fixture::on(Arc::new(Server::start(Kind::Postgres, &[]))).await
}

fn url(ports: &[u16]) -> String {
    let hosts: Vec<_> = ports.iter().map(|port| format!("127.0.0.1:{port}")).collect();
    format!("postgres://test:{PASSWORD}@{}/postgres", hosts.join(","))
}

/// Fetches until jobs come, as a worker does after a failure.
async fn recovered(queue: &Queue, room: usize) -> Vec<Message> {
    soon(async {
        loop {
            match queue.fetch(room).await {
                Ok(jobs) if !jobs.is_empty() => return jobs,
                _ => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    })
    .await
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_job_of_the_old_primary_cannot_touch_the_job_that_has_its_id_now() {
    let fixture = on_its_own_server().await;
    let standby = fixture.server.standby(false);
    let both = url(&[fixture.server.port, standby.port]);
    let old = connect(Kind::Postgres, &both, fixture.settings().attempts(1)).await.unwrap();
    fixture.push(["old"]).await;
    let mut stale = next(&old).await;
    stale.set_payload("progress");

    let (settings, table) = (fixture.settings(), fixture.queue.clone());
    drop(fixture);
    standby.promote();
    standby.psql(&format!("INSERT INTO {table} (payload) VALUES ('new')"), &[]);
    let new = connect(Kind::Postgres, &both, settings).await.unwrap();
    let job = next(&new).await;
    assert_eq!(job.id(), stale.id());
    until(async || old.fetch(1).await.is_ok()).await;
    until(async || old.renew(&stale).await.is_err_and(|error| error.is::<LeaseLost>())).await;
    for result in
        [old.ack(&stale).await, old.hand_back(&stale).await, old.fail(&stale, &"bad".into()).await]
    {
        assert!(result.unwrap_err().is::<LeaseLost>());
    }
    assert_eq!(standby.psql(&format!("SELECT encode(payload, 'escape') FROM {table}"), &[]), "new");
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn the_second_host_is_reached_when_the_first_is_silent() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let first = Relay::to(fixture.server.port).await;
    let both = url(&[first.port, fixture.server.port]);
    let old = connect(Kind::Postgres, &both, fixture.settings().lease(LEASE)).await.unwrap();
    first.set(Network::Silent);
    let new = connect(Kind::Postgres, &both, fixture.settings()).await.unwrap();
    for queue in [old, new] {
        fixture.push(["job"]).await;
        let job = recovered(&queue, 1).await.remove(0);
        until(async || queue.ack(&job).await.is_ok()).await;
    }
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_read_only_host_is_passed_over_and_is_a_lasting_refusal_only_if_every_host_is() {
    let fixture = on_its_own_server().await;
    fixture.push(["job"]).await;
    let (standby, primary) = (fixture.server.standby(false), Relay::to(fixture.server.port).await);
    let queue = connect(Kind::Postgres, &url(&[standby.port, primary.port]), fixture.settings())
        .await
        .unwrap();
    assert_eq!(next(&queue).await.payload(), "job");

    primary.set(Network::Down);
    primary.break_connections();
    for _ in 0..3 {
        assert!(!queue.fetch(1).await.unwrap_err().is::<QueueGone>());
    }
    fixture.server.set("default_transaction_read_only", "on");
    primary.set(Network::Healthy);
    assert!(queue.fetch(1).await.unwrap_err().is::<QueueGone>());
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_silent_connection_is_given_up() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let relay = Relay::to(fixture.server.port).await;
    let worker = WorkerProcess::start(&fixture, Some(&relay), &[]).await;
    relay.set(Network::Silent);
    worker.prints("did not answer", 1).await;
    relay.set(Network::Healthy);
    fixture.push(jobs(1, 1, 1)).await;
    worker.prints("end j0", 1).await;
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_locked_table_collects_no_waiting_connections_behind_pgbouncer() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let pooler = fixture.server.pooler();
    let queue = connect(Kind::Postgres, &url(&[pooler.port]), fixture.settings().lease(LEASE))
        .await
        .unwrap();
    run(&fixture, "BEGIN; LOCK TABLE JOBS").await;
    let waiting =
        format!("pg_locks WHERE relation = '{}'::regclass AND NOT granted", fixture.queue);
    for _ in 0..2 {
        until(async || format!("{:?}", queue.fetch(1).await.unwrap_err()).contains("lock timeout"))
            .await;
        until(async || fixture.count(&waiting).await == 0).await;
    }
    run(&fixture, "COMMIT").await;
    fixture.push(["job"]).await;
    assert_eq!(recovered(&queue, 1).await[0].attempt(), 1);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn an_absent_synchronous_standby_costs_one_connection_and_no_attempt() {
    let fixture = on_its_own_server().await;
    fixture.push(vec!["job"; 8]).await;
    let queue = fixture.connect(fixture.settings().lease(LEASE)).await.unwrap();
    fixture.server.set("synchronous_standby_names", "absent");
    // The checkpointer has to read the setting too.
    run(&fixture, "CHECKPOINT").await;
    queue.fetch(2).await.unwrap_err();
    for _ in 0..3 {
        let error = queue.fetch(2).await.unwrap_err().to_string();
        assert!(error.contains("synchronous standby"), "{error}");
    }
    assert_eq!(fixture.count("pg_stat_activity WHERE wait_event = 'SyncRep'").await, 1);

    fixture.server.set("synchronous_standby_names", "");
    let mut held = Vec::new();
    while held.len() < 8 {
        held.extend(recovered(&queue, 8).await);
    }
    assert!(held.iter().all(|job| (job.attempt(), queue.history(job)) == (1, History::Clean)));
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_claim_whose_answer_is_lost_uses_no_attempt() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let relay = Relay::to(fixture.server.port).await;
    let queue = connect(Kind::Postgres, &url(&[relay.port]), fixture.settings().lease(LEASE))
        .await
        .unwrap();
    fixture.push(["job"]).await;
    run(&fixture, "UPDATE JOBS SET claims = 1").await;
    relay.set(Network::OneWay);
    queue.fetch(1).await.unwrap_err();
    assert_eq!(fixture.count(&format!("{} WHERE attempts = 1", fixture.queue)).await, 1);
    relay.set(Network::Healthy);
    assert_eq!(recovered(&queue, 1).await[0].attempt(), 1);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn large_payloads_on_a_slow_link_come_a_few_at_a_time() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let relay = Relay::to(fixture.server.port).await;
    let queue = connect(Kind::Postgres, &url(&[relay.port]), fixture.settings()).await.unwrap();
    relay.set(Network::Slow);
    for (size, count) in [(400_000, 2), (1 << 20, 1), (3_000_000, 1)] {
        let fill =
            format!("SELECT convert_to(repeat('x', {size}), 'UTF8') FROM generate_series(1, 40)");
        run(&fixture, &format!("TRUNCATE JOBS; INSERT INTO JOBS (payload) {fill}")).await;
        let jobs = queue.fetch(40).await.unwrap();
        assert_eq!(
            jobs.iter().map(|job| job.payload().len()).collect::<Vec<_>>(),
            vec![size; count]
        );
    }
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_payload_that_cannot_arrive_in_time_holds_up_no_other_job() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let relay = Relay::to(fixture.server.port).await;
    let settings = fixture.settings().lease(LEASE).retry_pause(Duration::from_secs(600));
    let queue = connect(Kind::Postgres, &url(&[relay.port]), settings).await.unwrap();
    relay.set(Network::Slow);
    run(&fixture, "INSERT INTO JOBS (payload) VALUES (convert_to(repeat('x', 30000000), 'UTF8'))")
        .await;
    fixture.push(["small"]).await;
    assert_eq!(recovered(&queue, 2).await[0].payload(), "small");
    let waiting = "WHERE attempts = 1 AND strikes = 0 AND length(payload) > 9 AND claims % 2 = 1";
    assert_eq!(fixture.count(&format!("{} {waiting}", fixture.queue)).await, 1);

    run(&fixture, "UPDATE JOBS SET attempts = 99, run_at = now() WHERE length(payload) > 9").await;
    // The small job may come again first.
    soon(async { while queue.fetch(2).await.is_ok() {} }).await;
    assert_eq!(fixture.count(&format!("{} WHERE length(payload) > 9", fixture.dead)).await, 1);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn headers_that_cannot_arrive_in_time_hold_up_no_other_job() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let relay = Relay::to(fixture.server.port).await;
    let settings = fixture.settings().lease(LEASE).attempts(1);
    let queue = connect(Kind::Postgres, &url(&[relay.port]), settings).await.unwrap();
    relay.set(Network::Slow);
    let large = "jsonb_build_object('note', repeat('x', 30000000))";
    run(&fixture, &format!("INSERT INTO JOBS (payload, headers) VALUES ('', {large})")).await;
    fixture.push(["small"]).await;
    let job = recovered(&queue, 2).await.remove(0);
    assert_eq!(
        (&job.payload()[..], job.header("traceparent")),
        (&b"small"[..], Some(TRACE.into()))
    );
    queue.ack(&job).await.unwrap();
    until(async || queue.fetch(2).await.is_ok() && fixture.count(&fixture.queue).await == 0).await;
    assert_eq!(fixture.count(&format!("{} WHERE headers ? 'note'", fixture.dead)).await, 1);
}
