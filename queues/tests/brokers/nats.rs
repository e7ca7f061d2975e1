//! The traps of NATS.

use std::time::Duration;

use async_nats::HeaderMap;
use async_nats::jetstream::consumer::pull;
use async_nats::jetstream::stream::{self, DiscardPolicy, RetentionPolicy};
use futures_util::StreamExt;
use tower_drain::worker::Source;
use tower_drain_queues::Settings;

use crate::outages::behind_relay;
use crate::support::fixture::{Client, Fixture};
use crate::support::relay::Relay;
use crate::support::server::{Kind, Server};
use crate::support::worker::WorkerProcess;
use crate::support::{soon, until};
use crate::{next, refusal};

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_copy_keeps_the_headers_and_is_not_taken_for_a_duplicate() {
    let fixture = Fixture::new(Kind::Nats).await;
    let Client::Nats(nats) = &fixture.client else { unreachable!() };
    let mut headers = HeaderMap::new();
    headers.insert("Nats-Msg-Id", "order-7");
    headers.insert("Nats-Expected-Last-Sequence", "0");
    headers.insert("traceparent", "trace");
    let sent = nats.publish_with_headers(fixture.queue.clone(), headers, "job".into()).await;
    sent.unwrap().await.unwrap();
    let queue = fixture.connect(fixture.settings()).await.unwrap();
    queue.hand_back(&next(&queue).await).await.unwrap();
    let copy = nats.get_stream(&fixture.queue).await.unwrap().get_raw_message(2).await.unwrap();
    assert_eq!(copy.headers.get("traceparent").unwrap().as_str(), "trace");
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn each_refusal_names_its_cause() {
    let fixture = Fixture::new(Kind::Nats).await;
    let Client::Nats(nats) = &fixture.client else { unreachable!() };
    let config = stream::Config { name: "log".to_owned(), ..Default::default() };
    let log = nats.create_stream(config).await.unwrap();
    let named =
        |name: &str| pull::Config { durable_name: Some(name.to_owned()), ..Default::default() };
    log.create_consumer(named("audit")).await.unwrap();
    let jobs = nats.get_stream(&fixture.queue).await.unwrap();
    jobs.create_consumer(pull::Config { max_deliver: 3, ..named("workers") }).await.unwrap();
    for (settings, cause) in [
        (fixture.settings(), "no max_deliver"),
        (fixture.settings().lease(Duration::from_secs(99)), "an ack_wait of at least"),
        (Settings::new("missing", &fixture.dead), "stream not found"),
        (Settings::new(&fixture.queue, "nowhere"), "the dead subject 'nowhere'"),
        (Settings::new("log", &fixture.dead), "its consumer 'audit'"),
    ] {
        let error = refusal(&fixture, settings).await;
        assert!(error.contains(cause), "{error}");
    }
}

/// Makes one of the fixture's streams again, as a work queue with this change.
async fn remake(fixture: &Fixture, name: &str, change: impl FnOnce(&mut stream::Config)) {
    let Client::Nats(nats) = &fixture.client else { unreachable!() };
    let (name, retention) = (name.to_owned(), RetentionPolicy::WorkQueue);
    let mut config = stream::Config { name, retention, ..Default::default() };
    change(&mut config);
    fixture.delete(&config.name).await;
    nats.create_stream(config).await.unwrap();
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn streams_that_could_lose_a_job_are_refused() {
    type Change = fn(&mut stream::Config);
    let cases: [(bool, Change, &str); 5] = [
        (true, |it| it.retention = RetentionPolicy::Interest, "another retention"),
        (true, |it| it.max_messages_per_subject = 1, "max_msgs_per_subject"),
        (true, |it| it.max_message_size = 99, "max_msg_size"),
        (false, |it| it.max_messages_per_subject = 9, "max_msgs_per_subject"),
        (false, |it| it.max_messages = 9, "discard policy of new"),
    ];
    for (is_dead, change, cause) in cases {
        let fixture = Fixture::new(Kind::Nats).await;
        remake(&fixture, if is_dead { &fixture.dead } else { &fixture.queue }, change).await;
        let error = refusal(&fixture, fixture.settings()).await;
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn consumers_that_could_repeat_or_stall_jobs_are_refused() {
    for (seconds, cause) in [(99, "no inactive_threshold"), (0, "max_ack_pending of -1")] {
        let fixture = Fixture::new(Kind::Nats).await;
        let Client::Nats(nats) = &fixture.client else { unreachable!() };
        let config = pull::Config {
            durable_name: Some("workers".to_owned()),
            inactive_threshold: Duration::from_secs(seconds),
            ..Default::default()
        };
        nats.create_consumer_on_stream(config, &fixture.queue).await.unwrap();
        let error = refusal(&fixture, fixture.settings()).await;
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_job_near_the_size_limit_is_retried_and_buried() {
    for limit in [1 << 20, 4096] {
        let fixture = Fixture::new(Kind::Nats).await;
        for name in [&fixture.queue, &fixture.dead] {
            remake(&fixture, name, |it| it.max_message_size = limit).await;
        }
        let payload = vec![b'x'; limit as usize - 60];
        fixture.push([payload.clone()]).await;
        let _worker = WorkerProcess::start(&fixture, None, &[("ATTEMPTS", "2")]).await;
        assert!(fixture.buried().await.payload == payload);
    }
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_full_stream_takes_a_job_back_but_does_not_pretend_to_keep_its_progress() {
    let fixture = Fixture::new(Kind::Nats).await;
    let full = |it: &mut stream::Config| (it.max_messages, it.discard) = (1, DiscardPolicy::New);
    remake(&fixture, &fixture.queue, full).await;
    fixture.push(["job"]).await;
    let queue = fixture.connect(fixture.settings()).await.unwrap();
    queue.hand_back(&next(&queue).await).await.unwrap();
    let mut job = next(&queue).await;
    job.set_payload("progress");
    for _ in 0..2 {
        assert!(queue.hand_back(&job).await.unwrap_err().to_string().contains("maximum messages"));
    }
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_deleted_consumer_is_made_again_only_if_that_repeats_nothing() {
    for retention in [RetentionPolicy::WorkQueue, RetentionPolicy::Limits] {
        let fixture = Fixture::new(Kind::Nats).await;
        let Client::Nats(nats) = &fixture.client else { unreachable!() };
        remake(&fixture, &fixture.queue, |it| it.retention = retention).await;
        let worker = WorkerProcess::start(&fixture, None, &[]).await;
        nats.delete_consumer_from_stream("workers", &fixture.queue).await.unwrap();
        fixture.push(["after:0:1:1"]).await;
        let is_safe = retention == RetentionPolicy::WorkQueue;
        worker.prints(if is_safe { "end after" } else { "would repeat finished jobs" }, 1).await;
    }
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn an_old_claim_does_not_settle_the_job_that_has_its_sequence_number_now() {
    let fixture = Fixture::new(Kind::Nats).await;
    fixture.push(["old"]).await;
    let (queue, relay) = behind_relay(&fixture, fixture.settings()).await;
    let old = next(&queue).await;
    // This is what a server has that lost its newest messages.
    remake(&fixture, &fixture.queue, |_| {}).await;
    relay.break_connections();
    fixture.push(["new"]).await;
    let peer = fixture.connect(fixture.settings()).await.unwrap();
    let new = next(&peer).await;
    assert_eq!(new.id(), old.id());
    until(async || queue.ack(&old).await.is_ok()).await;
    assert_eq!(fixture.count(&fixture.queue).await, 1);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_job_from_a_backlog_is_renewed_without_waiting_for_the_worker() {
    let fixture = Fixture::new(Kind::Nats).await;
    let Client::Nats(nats) = &fixture.client else { unreachable!() };
    let lease = Duration::from_secs(9);
    let queue = fixture.connect(fixture.settings().lease(lease)).await.unwrap();
    let mut acks = nats.client().subscribe(format!("$JS.ACK.{}.>", fixture.queue)).await.unwrap();
    fixture.push(["job"]).await;
    tokio::time::sleep(lease / 2).await;
    let _job = next(&queue).await;
    assert_eq!(soon(acks.next()).await.unwrap().payload, "+WPI");
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn the_notes_get_as_many_replicas_as_the_jobs() {
    let nodes = Server::nats_cluster();
    let url = Kind::Nats.url(nodes[0].port, "");
    let nats = async_nats::jetstream::new(async_nats::connect(url).await.unwrap());
    let config = |name: &str, num_replicas| stream::Config {
        name: name.to_owned(),
        retention: RetentionPolicy::WorkQueue,
        num_replicas,
        ..Default::default()
    };
    for name in ["jobs", "dead"] {
        until(async || nats.create_stream(config(name, 1)).await.is_ok()).await;
    }
    for replicas in [1, 3] {
        until(async || nats.update_stream(config("jobs", replicas)).await.is_ok()).await;
        let connect =
            || tower_drain_queues::Queue::nats(nats.clone(), Settings::new("jobs", "dead"));
        until(async || connect().await.is_ok()).await;
        let notes = nats.get_stream("jobs_tower-drain-v1").await.unwrap();
        assert_eq!(notes.cached_info().config.num_replicas, replicas);
    }
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_client_that_looks_for_its_server_is_no_task_of_the_users() {
    let fixture = Fixture::new(Kind::Nats).await;
    let relay = Relay::to(fixture.server.port).await;
    let mut worker = WorkerProcess::start(&fixture, Some(&relay), &[]).await;
    drop(relay);
    worker.prints("cannot fetch jobs", 1).await;
    worker.stops_with(0).await;
    assert!(worker.output().contains("stopped cleanly"), "{}", worker.output());
}
