//! The tables on Postgres, its pooler, and the example.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tower_drain::worker::{LeaseLost, Source};
use tower_drain_queues::{Settings, postgres};

use crate::support::fixture::{Client, Fixture};
use crate::support::relay::{Network, Relay};
use crate::support::server::{Kind, PASSWORD, free_port};
use crate::support::until;
use crate::support::worker::WorkerProcess;
use crate::{jobs, next, refusal, refusal_of_a_wrong_password};

/// Runs statements, with the fixture's table in place of `JOBS`.
async fn run(fixture: &Fixture, sql: &str) {
    let Client::Postgres(client) = &fixture.client else { unreachable!() };
    client.batch_execute(&sql.replace("JOBS", &fixture.queue)).await.unwrap();
}

async fn another_client(fixture: &Fixture) -> tokio_postgres::Client {
    let client = Client::connect(Kind::Postgres, &fixture.url()).await.unwrap();
    let Client::Postgres(client) = client else { unreachable!() };
    client
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_job_runs_only_once_it_is_committed_and_its_time_has_come() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let queue = fixture.connect(fixture.settings()).await.unwrap();
    run(&fixture, "INSERT INTO JOBS (payload, run_at) VALUES ('later', 'tomorrow')").await;
    run(&fixture, "BEGIN; INSERT INTO JOBS (payload) VALUES ('now')").await;
    assert!(queue.fetch(9).await.unwrap().is_empty());
    run(&fixture, "COMMIT").await;
    let [job] = &queue.fetch(9).await.unwrap()[..] else { panic!("one job is due") };
    assert_eq!((&job.payload()[..], job.headers().count()), (&b"now"[..], 0));
    queue.ack(job).await.unwrap();
    assert_eq!(fixture.count(&fixture.queue).await, 1, "a finished job is deleted");
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn many_instances_can_make_the_tables_at_once_whatever_their_names() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let settings = Settings::new(r#"Odd "; DROP $1 --"#, r"it's \ dead").attempts(1);
    let clients = join_all((0..8).map(|_| another_client(&fixture))).await;
    for made in join_all(clients.iter().map(|it| postgres::create_tables(it, &settings))).await {
        made.unwrap();
    }
    run(&fixture, r#"INSERT INTO "Odd ""; DROP $1 --" (payload) VALUES ('job')"#).await;
    let queue = fixture.connect(settings).await.unwrap();
    queue.fail(&next(&queue).await, &"a \0 b".into()).await.unwrap();
    assert_eq!(fixture.count(r#""it's \ dead""#).await, 1);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn the_schema_works_as_a_migration_and_start_up_waits_for_no_producer() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let settings = Settings::new("migrated", "migrated_dead");
    run(&fixture, &postgres::schema(&settings).unwrap()).await;
    run(&fixture, "BEGIN; INSERT INTO migrated (payload) VALUES ('job')").await;
    let client = another_client(&fixture).await;
    crate::support::soon(postgres::create_tables(&client, &settings)).await.unwrap();
    fixture.connect(settings).await.unwrap();
}

#[test]
fn the_manual_shows_the_schema() {
    let schema = postgres::schema(&Settings::new("jobs", "dead")).unwrap();
    assert!(include_str!("../../README.md").contains(&schema), "{schema}");
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn each_refusal_names_its_cause() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let dead = |name: &str| Settings::new(&fixture.queue, name);
    run(&fixture, "CREATE TABLE wrong (id bigint, payload text)").await;
    run(&fixture, "CREATE TABLE newer (); COMMENT ON TABLE newer IS 'tower-drain-v2'").await;
    let replica = format!("{}?options=-c%20default_transaction_read_only%3Don", fixture.url());
    let replica = crate::connect(Kind::Postgres, &replica, fixture.settings()).await.unwrap_err();
    for (error, cause) in [
        (refusal_of_a_wrong_password(&fixture).await, "password authentication failed"),
        (refusal(&fixture, dead("typo")).await, r#"the table "typo" does not exist"#),
        (refusal(&fixture, Settings::new("wrong", "dead")).await, "no column 'payload bytea'"),
        (refusal(&fixture, dead("newer")).await, "the format tower-drain-v2"),
        (refusal(&fixture, dead(&"x".repeat(64))).await, "at most 47 bytes"),
        (replica.to_string(), "read-only"),
    ] {
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_job_that_a_peer_has_claimed_cannot_be_renewed_or_settled() {
    let fixture = Fixture::new(Kind::Postgres).await;
    fixture.push(["job"]).await;
    let queue = fixture.connect(fixture.settings().attempts(1)).await.unwrap();
    let stale = next(&queue).await;
    run(&fixture, "UPDATE JOBS SET run_at = now()").await;
    let _claimed = next(&queue).await;
    for result in [
        queue.renew(&stale).await,
        queue.isolate(&stale).await,
        queue.ack(&stale).await,
        queue.hand_back(&stale).await,
        queue.fail(&stale, &"late".into()).await,
    ] {
        assert!(result.unwrap_err().is::<LeaseLost>());
    }
    assert_eq!((fixture.count(&fixture.queue).await, fixture.count(&fixture.dead).await), (1, 0));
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
async fn a_locked_table_collects_no_waiting_connections() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let queue = fixture.connect(fixture.settings().lease(Duration::from_secs(1))).await.unwrap();
    run(&fixture, "BEGIN; LOCK TABLE JOBS").await;
    for _ in 0..2 {
        assert!(queue.fetch(1).await.is_err());
    }
    let waiting =
        format!("pg_locks WHERE relation = '{}'::regclass AND NOT granted", fixture.queue);
    until(async || fixture.count(&waiting).await == 0).await;
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn workers_run_behind_pgbouncer_in_transaction_mode() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let pooler = fixture.server.pooler();
    let url = Kind::Postgres.url(pooler.port, PASSWORD);
    let settings = [("URL", &*url), ("ATTEMPTS", "2"), ("CONCURRENCY", "32")];
    let start = || WorkerProcess::start(&fixture, None, &settings);
    let mut workers = [start().await, start().await];
    fixture.push(jobs(500, 1, 5).chain(["long:0:20:100".into(), "poison:0:1:1".into()])).await;
    until(async || fixture.count(&fixture.queue).await == 0).await;
    for worker in &mut workers {
        worker.stops_with(0).await;
        assert!(!worker.output().contains("cannot"), "{}", worker.output());
    }
    assert_eq!(workers.iter().map(|worker| worker.lines("end ").len()).sum::<usize>(), 501);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn the_example_ships_each_order_once() {
    let (fixture, port) = (Fixture::new(Kind::Postgres).await, free_port());
    let settings =
        [("DATABASE_URL", &*fixture.url()), ("PORT", &port.to_string()), ("DRAIN_DELAY", "0")];
    let mut app = WorkerProcess::example("postgres_worker", "", &settings);
    until(async || TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;
    let (mut socket, mut answer) =
        (TcpStream::connect(("127.0.0.1", port)).await.unwrap(), String::new());
    socket.write_all(b"POST /orders/book HTTP/1.0\r\n\r\n").await.unwrap();
    socket.read_to_string(&mut answer).await.unwrap();
    assert!(answer.contains("202 Accepted"), "{answer}");
    run(&fixture, "INSERT INTO jobs (payload) VALUES ('1')").await;
    until(async || fixture.count("jobs").await == 0).await;
    assert_eq!(fixture.count("shipments").await, 1);
    app.stops_with(0).await;
}
