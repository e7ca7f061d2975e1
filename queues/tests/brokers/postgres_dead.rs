//! Burial on Postgres, and the way back.

use futures_util::future::join_all;
use tower_drain::worker::{Bury, Source};
use tower_drain_queues::Queue;

use crate::next;
use crate::postgres::{as_documented, documented, run};
use crate::support::fixture::{Fixture, TRACE, connect};
use crate::support::relay::{Network, Relay};
use crate::support::server::{Kind, PASSWORD};

async fn bury_next(queue: &Queue) {
    queue.fail(&next(queue).await, &Bury::new("bad").into()).await.unwrap();
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_burial_outlasts_a_broken_connection() {
    let fixture = Fixture::new(Kind::Postgres).await;
    fixture.push(["first", "second"]).await;
    let relay = Relay::to(fixture.server.port).await;
    let url = Kind::Postgres.url(relay.port, PASSWORD);
    let queue = connect(Kind::Postgres, &url, fixture.settings().attempts(1)).await.unwrap();
    let (first, second) = (next(&queue).await, next(&queue).await);
    relay.break_connections();
    queue.fail(&first, &"bad".into()).await.unwrap();

    relay.set(Network::Down);
    relay.break_connections();
    queue.fail(&second, &"bad".into()).await.unwrap_err();
    relay.set(Network::Healthy);
    queue.fail(&second, &"bad".into()).await.unwrap();
    assert_eq!(fixture.count(&fixture.dead).await, 2);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_job_that_the_dead_table_refuses_stays_queued() {
    let fixture = Fixture::new(Kind::Postgres).await;
    fixture.push(["job"]).await;
    run(&fixture, "ALTER TABLE DEAD ADD CHECK (false)").await;
    let queue = fixture.connect(fixture.settings().attempts(1)).await.unwrap();
    queue.fail(&next(&queue).await, &"bad".into()).await.unwrap_err();
    let waiting = format!("{} WHERE claims % 2 = 1 AND run_at > now()", fixture.queue);
    assert_eq!(fixture.count(&waiting).await, 1);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_buried_job_comes_back_whole_with_the_users_own_columns() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let queue = fixture.connect(fixture.settings()).await.unwrap();
    let add = r#"ALTER TABLE JOBS ADD tenant text NOT NULL, ADD "it's Odd" int[], ADD error text,
            ADD job jsonb, ADD own date, ADD twice int GENERATED ALWAYS AS (attempts * 2) STORED;
        ALTER TABLE DEAD ADD tenant text;
        INSERT INTO JOBS (payload, headers, tenant, "it's Odd", error, job, own)
            VALUES ('job', '{"traceparent": "00-trace-01"}', 'acme', '{1,2}', 'mine', '[1]', '2020-01-02')"#;
    run(&fixture, add).await;
    let mut job = next(&queue).await;
    job.set_payload("progress");
    queue.fail(&job, &Bury::new("bad").into()).await.unwrap();
    let kept = "WHERE tenant = 'acme' AND headers #>> '{tower-drain-v1-columns,error}' = 'mine'";
    assert_eq!(fixture.count(&format!("{} {kept}", fixture.dead)).await, 1);

    run(&fixture, "ALTER TABLE JOBS ADD later text NOT NULL DEFAULT 'usual'").await;
    assert_eq!(queue.retry_buried().await.unwrap(), 1);
    let read = r#"SELECT tenant, "it's Odd", error, job, own, later, headers FROM"#;
    let row = fixture.server.psql(&format!("{read} {}", fixture.queue), &[]);
    assert_eq!(
        row,
        format!(r#"acme|{{1,2}}|mine|[1]|2020-01-02|usual|{{"traceparent": "{TRACE}"}}"#)
    );
    let again = next(&queue).await;
    assert_eq!(
        (again.id(), &again.payload()[..], again.attempt()),
        (job.id(), &b"progress"[..], 1)
    );
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn two_callers_move_each_of_this_queues_jobs_once_whatever_its_id() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let fill = "INSERT INTO JOBS (payload) SELECT 'live' FROM generate_series(1, 3000);
        DELETE FROM JOBS WHERE id > 10;
        INSERT INTO DEAD (queue, id, payload, attempts, error)
            SELECT 'JOBS', n / 2 + 1, int4send(n), 1, '' FROM generate_series(1, 4500) AS n;
        INSERT INTO DEAD (queue, id, payload, attempts, error, buried_at)
            VALUES ('another', 1, '', 1, '', now()), ('JOBS', 1, '', 1, 'buried later', 'tomorrow')";
    run(&fixture, fill).await;
    let queue = fixture.connect(fixture.settings()).await.unwrap();
    let moved = join_all([queue.retry_buried(), queue.retry_buried()]).await;
    assert_eq!(moved.into_iter().map(Result::unwrap).sum::<u64>(), 4500);
    assert_eq!(queue.retry_buried().await.unwrap(), 0);
    let distinct = format!("(SELECT DISTINCT payload FROM {}) AS payloads", fixture.queue);
    let counts = [&fixture.queue, &distinct, &fixture.dead].map(|rows| fixture.count(rows));
    assert_eq!(join_all(counts).await, [4510, 4501, 2]);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_dead_table_works_under_a_publication_and_an_old_one_takes_the_documented_key() {
    let fixture = as_documented().await;
    fixture.push(["job"]).await;
    run(&fixture, "CREATE PUBLICATION everything FOR ALL TABLES").await;
    let queue = fixture.connect(fixture.settings()).await.unwrap();
    bury_next(&queue).await;
    assert_eq!(queue.retry_buried().await.unwrap(), 1);

    // This is the table of version 0.2.
    run(&fixture, "ALTER TABLE dead DROP burial").await;
    let queue = fixture.connect(fixture.settings()).await.unwrap();
    bury_next(&queue).await;
    let error = format!("{:?}", queue.retry_buried().await.unwrap_err());
    assert!(error.contains("replica identity"), "{error}");
    run(&fixture, documented("ALTER TABLE dead")).await;
    assert_eq!(queue.retry_buried().await.unwrap(), 1);

    run(&fixture, "DROP PUBLICATION everything; ALTER TABLE dead DROP burial").await;
    bury_next(&queue).await;
    assert_eq!(queue.retry_buried().await.unwrap(), 1);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_producers_header_sets_no_column_of_a_job_that_comes_back() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let add = r#"ALTER TABLE JOBS ADD tenant text; ALTER TABLE DEAD ADD tenant text;
        INSERT INTO JOBS (payload, tenant, headers)
            VALUES ('job', 'acme', '{"tower-drain-v1-columns": {"tenant": "another"}}')"#;
    run(&fixture, add).await;
    let queue = fixture.connect(fixture.settings()).await.unwrap();
    bury_next(&queue).await;
    queue.retry_buried().await.unwrap();
    assert_eq!(fixture.count(&format!("{} WHERE tenant = 'acme'", fixture.queue)).await, 1);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_job_comes_back_with_no_id_that_a_producer_is_yet_to_get() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let queue = fixture.connect(fixture.settings()).await.unwrap();
    // The table of jobs is younger than the dead one.
    let fill =
        "INSERT INTO DEAD (queue, id, payload, attempts, error) VALUES ('JOBS', 2, '', 1, '')";
    run(&fixture, fill).await;
    assert_eq!(queue.retry_buried().await.unwrap(), 1);
    fixture.push(["first", "second"]).await;
    assert_eq!(fixture.count(&fixture.queue).await, 3);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_null_comes_back_unless_its_column_can_no_longer_hold_one() {
    let fixture = Fixture::new(Kind::Postgres).await;
    let add = "ALTER TABLE JOBS ADD free text DEFAULT 'usual', ADD strict text DEFAULT 'usual';
        ALTER TABLE DEAD ADD free text, ADD strict text;
        INSERT INTO JOBS (payload, free, strict) VALUES ('job', NULL, NULL)";
    run(&fixture, add).await;
    let queue = fixture.connect(fixture.settings()).await.unwrap();
    bury_next(&queue).await;
    run(&fixture, "ALTER TABLE JOBS ALTER strict SET NOT NULL").await;
    queue.retry_buried().await.unwrap();
    let as_it_was = format!("{} WHERE free IS NULL AND strict = 'usual'", fixture.queue);
    assert_eq!(fixture.count(&as_it_was).await, 1);
}
