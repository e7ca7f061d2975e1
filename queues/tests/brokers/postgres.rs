//! The tables on Postgres, its pooler, and the example.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tower_drain::worker::{LeaseLost, Source};
use tower_drain_queues::{Settings, postgres};

use crate::support::fixture::{Client, Fixture};
use crate::support::server::{Kind, PASSWORD, Server, free_port};
use crate::support::until;
use crate::support::worker::WorkerProcess;
use crate::{jobs, next, refusal, refusal_of_a_wrong_password};

/// Runs statements, with the fixture's tables in place of `JOBS` and `DEAD`.
pub async fn run(fixture: &Fixture, sql: &str) {
    let Client::Postgres(client) = &fixture.client else { unreachable!() };
    client
        .batch_execute(&sql.replace("JOBS", &fixture.queue).replace("DEAD", &fixture.dead))
        .await
        .unwrap();
}

/// The block of SQL in the manual that has this text.
pub fn documented(text: &str) -> &'static str {
    let blocks = include_str!("../../README.md").split("```sql\n").skip(1);
    blocks.filter_map(|rest| rest.split("```").next()).find(|block| block.contains(text)).unwrap()
}

/// A server of the test's own, whose tables have the names that the manual uses.
pub async fn as_documented() -> Fixture {
    let mut fixture = Fixture::on(Arc::new(Server::start(Kind::Postgres, &[]))).await;
    (fixture.queue, fixture.dead) = ("jobs".to_owned(), "dead".to_owned());
    run(&fixture, documented("CREATE TABLE")).await;
    fixture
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
async fn a_header_that_is_no_string_is_read_as_its_json() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let json = r#"{"a": "é\n", "b": null, "c": 123456789012345678901.50, "d": [{"e": true}]}"#;
    run(&fixture, &format!("INSERT INTO JOBS (payload, headers) VALUES ('', '{json}')")).await;
    let job = next(&fixture.connect(fixture.settings()).await.unwrap()).await;
    let values = ["a", "b", "c", "d"].map(|name| job.header(name).unwrap());
    assert_eq!(values, ["é\n", "", "123456789012345678901.50", r#"[{"e": true}]"#]);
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

#[tokio::test]
#[ignore = "needs the broker"]
async fn the_documented_insert_keeps_text_as_it_is() {
    let fixture = as_documented().await;
    let queue = fixture.connect(fixture.settings()).await.unwrap();
    let insert = documented("convert_to").lines().next().unwrap();
    let Client::Postgres(client) = &fixture.client else { unreachable!() };
    for text in [r#"{"say": "\"hi\"\n", "path": "C:\\101", "é": "\u00e9"}"#, r"\x41", "it's"] {
        fixture.server.psql(&insert.replace("$1", ":'text'"), &[("text", text)]);
        client.execute(insert, &[&text]).await.unwrap();
        for _ in 0..2 {
            assert_eq!(next(&queue).await.payload(), text);
        }
    }
    fixture.server.psql(&documented("convert_to").replace("$1", "'job'"), &[]);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_dot_means_a_schema() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let settings = Settings::new("app.jobs", "app.dead").attempts(1);
    run(&fixture, "CREATE SCHEMA app").await;
    postgres::create_tables(&another_client(&fixture).await, &settings).await.unwrap();
    run(&fixture, "INSERT INTO app.jobs (payload) VALUES ('job')").await;
    let queue = fixture.connect(settings).await.unwrap();
    queue.fail(&next(&queue).await, &"bad".into()).await.unwrap();
    assert_eq!(fixture.count("app.dead").await, 1);
    for name in ["db.app.jobs", "app.", ".jobs", r#""app"."jobs""#, "app. jobs"] {
        let error = refusal(&fixture, Settings::new(name, "app.dead")).await;
        assert!(error.contains("SCHEMA.TABLE"), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_table_with_a_dot_in_its_name_goes_on_working() {
    let fixture = Fixture::new(Kind::Postgres).await;
    run(&fixture, r#"ALTER TABLE JOBS RENAME TO "old.jobs"; CREATE SCHEMA old"#).await;
    run(&fixture, r#"INSERT INTO "old.jobs" (payload) VALUES ('job')"#).await;
    let settings = Settings::new("old.jobs", &fixture.dead);
    postgres::create_tables(&another_client(&fixture).await, &settings).await.unwrap();
    assert_eq!(next(&fixture.connect(settings.clone()).await.unwrap()).await.payload(), "job");
    run(&fixture, &postgres::schema(&settings).unwrap()).await;
    assert!(refusal(&fixture, settings).await.contains(r#""old"."jobs" or "old.jobs""#));
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_worker_of_the_last_release_can_take_over_a_claim_and_give_it_back() {
    let fixture = Fixture::new(Kind::Postgres).await;
    fixture.push(["job"]).await;
    let queue = fixture.connect(fixture.settings()).await.unwrap();
    let stale = next(&queue).await;
    let claim = "UPDATE JOBS SET claims = (claims | 1) + 1, attempts = attempts + 1,
        strikes = strikes + (claims > 0 AND claims % 2 = 0)::integer";
    run(&fixture, claim).await;
    assert!(queue.hand_back(&stale).await.unwrap_err().is::<LeaseLost>());
    run(&fixture, "UPDATE JOBS SET claims = claims + 1, attempts = 1, run_at = created_at").await;
    assert_eq!(next(&queue).await.attempt(), 2);
    assert_eq!(fixture.count(&format!("{} WHERE strikes = 1", fixture.queue)).await, 1);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn workers_do_not_conflict_where_transactions_are_serializable() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let url =
        format!("{}?options=-c%20default_transaction_isolation%3Dserializable", fixture.url());
    fixture.push(vec!["job"; 400]).await;
    let work = async |_| {
        let queue = crate::connect(Kind::Postgres, &url, fixture.settings()).await.unwrap();
        while let Some(job) = queue.fetch(1).await.unwrap().pop() {
            queue.ack(&job).await.unwrap();
        }
    };
    join_all((0..4).map(work)).await;
    assert_eq!(fixture.count(&fixture.queue).await, 0);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn the_example_takes_the_urls_of_hosted_databases_or_names_what_it_cannot() {
    let fixture = as_documented().await;
    let [trusted, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap());
    fixture.server.require_tls(&trusted.cert.pem(), &trusted.signing_key.serialize_pem());
    run(&fixture, "SET password_encryption = 'scram-sha-256'; CREATE ROLE app LOGIN SUPERUSER PASSWORD 'se?cret'").await;
    let folder = tempfile::tempdir().unwrap();
    let bundle = folder.path().join("global bundle.pem");
    std::fs::write(&bundle, other.cert.pem() + &trusted.cert.pem()).unwrap();
    let bundle = bundle.to_str().unwrap().replace(' ', "%20");
    let start = |url: &str| {
        let url =
            url.replace("AT", &format!("app:se?cret@localhost:{}/postgres", fixture.server.port));
        let (url, port) = (url.replace("BUNDLE", &bundle), free_port().to_string());
        let settings =
            [("DATABASE_URL", &*url), ("PORT", &port), ("DRAIN_DELAY", "0"), ("DRAIN_GRACE", "3s")];
        WorkerProcess::example("postgres_worker", "", &settings)
    };
    for url in [
        // Heroku's, two of Neon's, and two for RDS.
        "postgres://AT",
        "postgresql://AT?sslmode=require&channel_binding=require",
        " 'postgresql://AT?sslmode=require&options=-c%20work_mem%3D8MB'\r\n",
        "postgresql://AT?sslmode=require",
        "postgresql://AT?sslmode=verify-full&sslrootcert=BUNDLE",
    ] {
        run(&fixture, "INSERT INTO jobs (payload) VALUES ('no number'); TRUNCATE dead").await;
        start(url).prints("a job was buried", 1).await;
    }
    for (url, cause) in [
        ("postgres://AT?sslmode=disable", "no encryption"),
        ("postgresql+asyncpg://AT?sslmode=require", "must start with postgres://"),
        ("postgres://AT?sslmode=verify-full", "UnknownIssuer"),
        ("postgres://AT?sslrootcert=BUNDLE&sslcert=mine.pem", "sslcert"),
        ("postgres://AT?sslmode=verify-ca&sslrootcert=BUNDLE", "sslmode"),
        ("postgres://AT?sslrootcert=missing.pem", "sslrootcert=missing.pem"),
    ] {
        let mut app = start(url);
        assert_eq!(app.exit().await, Some(1));
        assert!(app.output().contains(cause) && !app.output().contains("cret"), "{}", app.output());
    }
}
