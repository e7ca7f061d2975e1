//! The traps of Redis.

use std::sync::Arc;
use std::time::Duration;

use ::redis::{FromRedisValue, Value, cmd};
use tower_drain::worker::{LeaseLost, Source};
use tower_drain_queues::Settings;

use crate::outages::behind_relay;
use crate::rights::next_in_spite_of_errors;
use crate::support::fixture::{Client, Fixture, connect};
use crate::support::server::{Kind, PASSWORD, Server, free_port};
use crate::support::worker::WorkerProcess;
use crate::{next, refusal, refusal_of_a_wrong_password};

pub async fn run<T: FromRedisValue>(fixture: &Fixture, words: &[&str]) -> T {
    let Client::Redis(redis) = &fixture.client else { unreachable!() };
    cmd(words[0]).arg(&words[1..]).query_async(&mut redis.clone()).await.unwrap()
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_job_that_a_peer_has_claimed_cannot_be_renewed_or_settled() {
    let fixture = Fixture::new(Kind::Redis).await;
    fixture.push(["job"]).await;
    let settings = fixture.settings().lease(Duration::from_secs(2)).attempts(1);
    let owner = fixture.connect(settings.clone()).await.unwrap();
    let peer = fixture.connect(settings.attempts(2)).await.unwrap();
    let (stale, _claimed) = (next(&owner).await, next(&peer).await);
    for result in [
        owner.renew(&stale).await,
        owner.ack(&stale).await,
        owner.hand_back(&stale).await,
        owner.fail(&stale, &"late".into()).await,
    ] {
        assert!(result.unwrap_err().is::<LeaseLost>());
    }
    assert_eq!((fixture.count(&fixture.queue).await, fixture.count(&fixture.dead).await), (1, 0));
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_worker_adds_nothing_to_the_stream_and_leaves_nothing_behind() {
    let fixture = Fixture::new(Kind::Redis).await;
    fixture.push(["job"]).await;
    let url = format!("{}?protocol=resp3", fixture.url());
    let queue = connect(Kind::Redis, &url, fixture.settings()).await.unwrap();
    let mut job = next(&queue).await;
    job.set_payload("progress");
    queue.hand_back(&job).await.unwrap();
    let progress = format!("{}:tower-drain-v1:workers", fixture.queue);
    assert_eq!(run::<String>(&fixture, &["HGET", &progress, &job.id()]).await, "progress");
    queue.ack(&next(&queue).await).await.unwrap();
    queue.close().await.unwrap();
    assert_eq!(run::<u32>(&fixture, &["XLEN", &fixture.queue]).await, 1);
    assert!(
        run::<Vec<String>>(&fixture, &["KEYS", &format!("{}:*", fixture.queue)]).await.is_empty()
    );
    let consumers: Vec<Value> =
        run(&fixture, &["XINFO", "CONSUMERS", &fixture.queue, "workers"]).await;
    assert_eq!(consumers.len(), 1, "only the consumer for waiting jobs stays");
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_job_that_is_trimmed_while_it_runs_can_still_be_handed_back() {
    let fixture = Fixture::new(Kind::Redis).await;
    fixture.push(["job"]).await;
    let queue = fixture.connect(fixture.settings()).await.unwrap();
    let mut job = next(&queue).await;
    run::<()>(&fixture, &["XTRIM", &fixture.queue, "MAXLEN", "0"]).await;
    queue.renew(&job).await.unwrap();
    job.set_payload("progress");
    queue.hand_back(&job).await.unwrap();
    assert_eq!(next(&queue).await.payload(), "progress");
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn an_entry_without_the_field_is_buried_and_never_run() {
    let fixture = Fixture::new(Kind::Redis).await;
    run::<()>(&fixture, &["XADD", &fixture.queue, "*", "other", "value"]).await;
    fixture.push(["job"]).await;
    let _worker = WorkerProcess::start(&fixture, None, &[]).await;
    assert!(fixture.buried().await.error.ends_with("it has no field 'job'"));
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn each_refusal_names_its_cause() {
    let fixture = Fixture::new(Kind::Redis).await;
    fixture.push(["job"]).await;
    run::<()>(&fixture, &["SET", "text", "value"]).await;
    for (error, cause) in [
        (refusal_of_a_wrong_password(&fixture).await, "assword"),
        (refusal(&fixture, fixture.settings().group("typo")).await, "XGROUP CREATE"),
        (refusal(&fixture, fixture.settings().field("typo")).await, "no field 'typo'"),
        (refusal(&fixture, Settings::new(&fixture.queue, "text")).await, "is a string"),
    ] {
        assert!(error.contains(cause), "{error}");
    }
}

/// A number from `INFO`, such as the calls of one command.
async fn statistic(fixture: &Fixture, prefix: &str) -> u64 {
    let info: String = run(fixture, &["INFO", "all"]).await;
    let rest = info.split_once(prefix).unwrap().1;
    rest.split([',', '\r']).next().unwrap().parse().unwrap()
}

async fn private_fixture() -> Fixture {
    Fixture::on(Arc::new(Server::start(Kind::Redis, &[]))).await
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_due_job_is_found_in_a_few_commands_behind_thousands_that_version_0_1_parked() {
    let fixture = private_fixture().await;
    fixture.push(vec!["bad"; 5000]).await;
    let park = "local waiting = 'tower-drain-v1-waiting'
        local rows = redis.call('XREADGROUP', 'GROUP', 'workers', waiting, 'STREAMS', KEYS[1], '>')
        for number, row in ipairs(rows[1][2]) do
            local hash = KEYS[1] .. ':tower-drain-v1:workers'
            redis.call('XCLAIM', KEYS[1], 'workers', waiting, 0, row[1], 'IDLE', 30000, 'JUSTID')
            if number < 5000 then redis.call('HSET', hash, row[1] .. ':due', '9999999999999')
            else redis.call('HSET', hash, row[1], 'handed back') end
        end";
    run::<()>(&fixture, &["EVAL", park, "1", &fixture.queue]).await;

    let queue = fixture.connect(fixture.settings()).await.unwrap();
    let job = next(&queue).await;
    assert_eq!(job.payload(), "handed back");
    let before = statistic(&fixture, "total_commands_processed:").await;
    queue.hand_back(&job).await.unwrap();
    assert_eq!(next(&queue).await.id(), job.id());
    let commands = statistic(&fixture, "total_commands_processed:").await - before;
    assert!(commands < 200, "{commands}");
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_payload_is_sent_once_if_it_has_changed_and_otherwise_not_at_all() {
    const SIZE: u64 = 100_000;
    let fixture = private_fixture().await;
    fixture.push([vec![0; SIZE as usize]]).await;
    let queue = fixture.connect(fixture.settings()).await.unwrap();
    for (filler, copies) in [(0, 0), (1, 1)] {
        let mut job = next(&queue).await;
        job.set_payload(vec![filler; SIZE as usize]);
        let before = statistic(&fixture, "total_net_input_bytes:").await;
        queue.hand_back(&job).await.unwrap();
        assert_eq!((statistic(&fixture, "total_net_input_bytes:").await - before) / SIZE, copies);
    }
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_job_that_is_trimmed_after_its_hand_back_still_runs() {
    for payload in ["job", "progress"] {
        let fixture = Fixture::new(Kind::Redis).await;
        fixture.push(["job"]).await;
        let queue = fixture.connect(fixture.settings()).await.unwrap();
        let mut job = next(&queue).await;
        job.set_payload(payload);
        queue.hand_back(&job).await.unwrap();
        run::<()>(&fixture, &["XTRIM", &fixture.queue, "MAXLEN", "0"]).await;
        let again = next(&queue).await;
        assert_eq!((again.payload(), again.id()), (job.payload(), job.id()));
        assert_eq!(again.header("traceparent"), job.header("traceparent"));
    }
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn trimming_keeps_what_any_group_has_yet_to_finish() {
    let fixture = Fixture::new(Kind::Redis).await;
    fixture.push(vec!["job"; 1000]).await;
    run::<()>(&fixture, &["XGROUP", "CREATE", &fixture.queue, "audit", "0"]).await;
    let queue = fixture.connect(fixture.settings().trim_finished()).await.unwrap();
    let length = async || {
        while !queue.fetch(1).await.unwrap().is_empty() {}
        queue.fetch(1).await.unwrap();
        run::<u32>(&fixture, &["XLEN", &fixture.queue]).await
    };
    let mut unfinished = None;
    for number in 0..1000 {
        match (number, next(&queue).await) {
            (550, job) => unfinished = Some(job),
            (_, job) => queue.ack(&job).await.unwrap(),
        }
    }
    assert_eq!(length().await, 1000, "the other group has read nothing");
    run::<()>(&fixture, &["XGROUP", "SETID", &fixture.queue, "audit", "$"]).await;
    assert!((450..600).contains(&length().await));
    queue.ack(&unfinished.unwrap()).await.unwrap();
    assert!(length().await <= 100);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_cluster_is_refused() {
    // The cluster's own port is 10,000 above the other, unless it is given.
    let bus = free_port().to_string();
    let server = Server::start(Kind::Redis, &["--cluster-enabled", "yes", "--cluster-port", &bus]);
    let url = Kind::Redis.url(server.port, PASSWORD);
    let error = connect(Kind::Redis, &url, Settings::new("jobs", "dead")).await.unwrap_err();
    assert!(error.to_string().contains("Redis Cluster is not supported"), "{error}");
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_server_that_is_out_of_memory_still_has_its_jobs_run() {
    let fixture = private_fixture().await;
    fixture.push(["job"]).await;
    let queue = fixture.connect(fixture.settings()).await.unwrap();
    run::<()>(&fixture, &["CONFIG", "SET", "maxmemory", "1"]).await;
    let job = next(&queue).await;
    queue.renew(&job).await.unwrap();
    queue.hand_back(&job).await.unwrap();
    queue.ack(&next(&queue).await).await.unwrap();
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn an_idle_worker_that_claims_a_job_does_not_tidy_its_own_consumer_away() {
    let fixture = Fixture::new(Kind::Redis).await;
    fixture.push(["first", "orphan"]).await;
    let queue = fixture.connect(fixture.settings().lease(Duration::from_secs(1))).await.unwrap();
    queue.ack(&next(&queue).await).await.unwrap();
    // This dead worker comes first in the list of consumers, and its lease ends after ours.
    let read = ["XREADGROUP", "GROUP", "workers", "a-2000ms", "STREAMS", &fixture.queue, ">"];
    run::<Value>(&fixture, &read).await;
    tokio::time::sleep(Duration::from_millis(2100)).await;
    queue.renew(&next(&queue).await).await.unwrap();
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn an_old_claim_does_not_touch_the_job_that_a_new_primary_gives_its_id() {
    let fixture = Fixture::new(Kind::Redis).await;
    let add = async |job| run::<()>(&fixture, &["XADD", &fixture.queue, "1-1", "job", job]).await;
    add("old").await;
    let (queue, relay) = behind_relay(&fixture, fixture.settings()).await;
    let mut old = next(&queue).await;
    // This is what a replica has that never heard of the job.
    fixture.delete(&fixture.queue).await;
    run::<()>(&fixture, &["XGROUP", "CREATE", &fixture.queue, "workers", "0", "MKSTREAM"]).await;
    relay.break_connections();
    add("new").await;
    let new = next_in_spite_of_errors(&queue).await;

    old.set_payload("the old job's progress");
    // The first call finds that its connection is broken.
    let _ = queue.renew(&old).await;
    for result in [queue.renew(&old).await, queue.ack(&old).await] {
        assert!(result.unwrap_err().is::<LeaseLost>());
    }
    queue.hand_back(&new).await.unwrap();
    assert_eq!(next(&queue).await.payload(), "new");
}
