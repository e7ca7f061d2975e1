//! Workers on Postgres as a user with few rights, and one that loses them.

use std::sync::{Arc, Mutex};

use tokio_postgres::NoTls;
use tower_drain::worker::{QueueGone, Source};
use tower_drain_queues::Queue;

use crate::postgres::{as_documented, documented, run};
use crate::support::fixture::{Fixture, connect};
use crate::support::server::Kind;
use crate::support::until;
use crate::support::worker::WorkerProcess;
use crate::{jobs, next};

/// Makes a user with the fixture's name and the rights that the manual gives a worker. Returns its URL.
async fn add_user(fixture: &Fixture) -> String {
    let rights = documented("GRANT").lines().filter(|line| line.contains("TO worker"));
    let rights = rights.collect::<String>().replace("jobs", "JOBS").replace("dead", "DEAD");
    run(
        fixture,
        &format!("CREATE ROLE JOBS LOGIN PASSWORD 'first'; {}", rights.replace("worker", "JOBS")),
    )
    .await;
    fixture.url().replace("test:guest", &format!("{}:first", fixture.queue))
}

const DISCONNECT: &str =
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'JOBS'";

#[tokio::test]
#[ignore = "needs the broker"]
async fn the_documented_rights_are_enough_and_each_is_needed_at_start_up() {
    let fixture = as_documented().await;
    let roles =
        "REVOKE ALL ON SCHEMA public FROM PUBLIC; CREATE ROLE producer LOGIN PASSWORD 'guest';
        CREATE ROLE worker LOGIN PASSWORD 'guest'; CREATE ROLE operator LOGIN PASSWORD 'guest'";
    run(&fixture, &format!("{roles}; {}", documented("GRANT"))).await;
    let url = |user| fixture.url().replace("test:", user);
    let add = "SET ROLE producer; INSERT INTO jobs (payload) VALUES ('long:0:9999:50'), ('j0:0:1:1'), ('poison:0:1:1')";
    fixture.server.psql(add, &[]);
    let settings = [("URL", &*url("worker:")), ("ATTEMPTS", "2"), ("DRAIN_GRACE", "4s")];
    let mut worker = WorkerProcess::start(&fixture, None, &settings).await;
    worker.prints("a job was buried", 1).await;
    worker.prints("step long", 30).await;
    worker.stops_with(0).await;
    assert!(!worker.output().contains("denied"), "{}", worker.output());
    assert_eq!(fixture.count("jobs").await, 1);
    let queue = connect(Kind::Postgres, &url("operator:"), fixture.settings()).await.unwrap();
    assert_eq!(queue.retry_buried().await.unwrap(), 1);
    run(&fixture, "REVOKE SELECT ON SEQUENCE jobs_id_seq FROM operator").await;
    let error = queue.retry_buried().await.unwrap_err().to_string();
    assert!(error.contains("needs SELECT on the sequence"), "{error}");

    for right in ["SELECT ON jobs", "UPDATE ON jobs", "DELETE ON jobs", "INSERT ON dead"] {
        run(&fixture, &format!("REVOKE {right} FROM worker")).await;
        let error = connect(Kind::Postgres, &url("worker:"), fixture.settings()).await.unwrap_err();
        let table = right.rsplit(' ').next().unwrap();
        assert!(
            error.to_string().ends_with(&format!("permission denied for table {table}")),
            "{error}"
        );
        run(&fixture, &format!("GRANT {right} TO worker")).await;
    }
    let all_but_payload = "REVOKE UPDATE ON jobs FROM worker;
        GRANT UPDATE (run_at, attempts, strikes, claims) ON jobs TO worker";
    run(&fixture, all_but_payload).await;
    connect(Kind::Postgres, &url("worker:"), fixture.settings()).await.unwrap_err();
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn row_level_security_needs_a_policy_for_each_command() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let url = add_user(&fixture).await;
    fixture.push(["job"]).await;
    let secure =
        "ALTER TABLE JOBS ENABLE ROW LEVEL SECURITY; ALTER TABLE DEAD ENABLE ROW LEVEL SECURITY;
        CREATE POLICY others ON JOBS TO test USING (true)";
    run(&fixture, secure).await;
    for (command, policy) in [
        ("INSERT", "a ON DEAD FOR INSERT WITH CHECK (true)"),
        ("SELECT", "r ON JOBS FOR SELECT TO JOBS USING (true)"),
        ("UPDATE", "w ON JOBS FOR UPDATE USING (true)"),
        ("DELETE", "every ON JOBS USING (true)"),
    ] {
        let error =
            connect(Kind::Postgres, &url, fixture.settings()).await.unwrap_err().to_string();
        assert!(error.ends_with(&format!("no policy lets this user {command}")), "{error}");
        run(&fixture, &format!("CREATE POLICY {policy}")).await;
    }
    let queue = connect(Kind::Postgres, &url, fixture.settings()).await.unwrap();
    assert_eq!(next(&queue).await.payload(), "job");
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_refusal_that_lasts_ends_the_worker_with_its_cause() {
    let refuse = async |change: &str, job: &str, cause: &str| {
        let fixture = Fixture::new(Kind::Postgres).await;
        let url = add_user(&fixture).await;
        let mut worker =
            WorkerProcess::start(&fixture, None, &[("URL", &url), ("ATTEMPTS", "1")]).await;
        run(&fixture, change).await;
        fixture.push([job]).await;
        assert_eq!(worker.exit().await, Some(1));
        let output = worker.output();
        assert!(output.lines().last().unwrap().contains(cause), "{output}");
        assert!(worker.lines("start ").len() <= 1, "{output}");
        assert_eq!(fixture.count(&fixture.queue).await, 1);
    };
    let expire = format!("ALTER ROLE JOBS VALID UNTIL 'yesterday'; COMMIT; {DISCONNECT}");
    // Only the connection that renews is closed here, as by a limit on idle time.
    let expire_one = format!("{expire} ORDER BY backend_start DESC LIMIT 1");
    let freeze =
        format!("ALTER ROLE JOBS SET default_transaction_read_only = on; COMMIT; {DISCONNECT}");
    tokio::join!(
        refuse(&expire, "j:0:1:1", "password"),
        refuse(&expire_one, "j:0:9999:50", "password"),
        refuse(&freeze, "j:0:1:1", "read-only"),
        refuse("ALTER TABLE JOBS ENABLE ROW LEVEL SECURITY", "j:0:9999:50", "row-level security"),
        refuse("REVOKE DELETE ON JOBS FROM JOBS", "j:0:1:1", "permission denied"),
        refuse("REVOKE INSERT ON DEAD FROM JOBS", "poison:0:1:1", "permission denied"),
    );
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn each_new_connection_asks_for_its_password() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let url = Arc::new(Mutex::new(add_user(&fixture).await));
    let current = url.clone();
    let config = move || std::future::ready(current.lock().unwrap().parse().map_err(Into::into));
    let queue = Queue::postgres_with(config, NoTls, fixture.settings()).await.unwrap();
    run(&fixture, &format!("ALTER ROLE JOBS PASSWORD 'second'; COMMIT; {DISCONNECT}")).await;
    until(async || queue.fetch(1).await.is_err_and(|error| error.is::<QueueGone>())).await;

    let rotated = url.lock().unwrap().replace("first", "second");
    *url.lock().unwrap() = rotated;
    fixture.push(jobs(1, 1, 1)).await;
    queue.ack(&next(&queue).await).await.unwrap();
}
