//! The traps of RabbitMQ.

use std::sync::Arc;
use std::time::{Duration, Instant};

use lapin::options::QueueDeclareOptions;
use lapin::types::{AMQPValue, FieldTable};
use tower_drain::worker::{History, LeaseLost, Source};
use tower_drain_queues::Settings;

use crate::outages::{behind_relay, suspect};
use crate::rights::next_in_spite_of_errors;
use crate::support::fixture::{Client, Fixture, connect};
use crate::support::server::{Kind, PASSWORD, Server, free_port};
use crate::support::until;
use crate::support::worker::WorkerProcess;
use crate::{jobs, next, refusal, refusal_of_a_wrong_password};

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_classic_queue_counts_crashes_too() {
    let mut fixture = Fixture::new(Kind::RabbitMq).await;
    let Client::RabbitMq(channel) = &fixture.client else { unreachable!() };
    fixture.queue += "-classic";
    let durable = QueueDeclareOptions { durable: true, ..Default::default() };
    channel
        .queue_declare(fixture.queue.as_str().into(), durable, Default::default())
        .await
        .unwrap();
    crate::every_broker::a_job_that_crashes_its_workers_is_buried(fixture).await;
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_job_that_cannot_be_buried_waits_where_no_delivery_limit_deletes_it() {
    let fixture = Fixture::new(Kind::RabbitMq).await;
    remake(&fixture, "x-delivery-limit", 0).await;
    fixture.push(["job"]).await;
    let queue = fixture.connect(fixture.settings().attempts(1)).await.unwrap();
    fixture.delete(&fixture.dead).await;
    let job = next(&queue).await;
    assert!(queue.fail(&job, &"bad".into()).await.unwrap_err().is::<LeaseLost>());
    let waiting = format!("{}.tower-drain-v1.wait.65536ms", fixture.queue);
    assert_eq!(fixture.ready_on_rabbitmq(&waiting).await, Some(1));
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn what_was_prefetched_is_given_up_at_the_stop() {
    let fixture = Fixture::new(Kind::RabbitMq).await;
    fixture.push(["a", "b", "c", "d"]).await;
    let mut queue = fixture.connect(fixture.settings().attempts(1)).await.unwrap();
    queue.set_concurrency(3);
    let _running = next(&queue).await;
    let prefetched = queue.stop_fetching().await.unwrap();
    assert_eq!(prefetched.iter().map(|job| job.payload()).collect::<Vec<_>>(), ["b", "c"]);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn each_refusal_names_its_cause() {
    let fixture = Fixture::new(Kind::RabbitMq).await;
    for (error, cause) in [
        (refusal_of_a_wrong_password(&fixture).await, "Login was refused"),
        (refusal(&fixture, Settings::new("typo", &fixture.dead)).await, "no queue 'typo'"),
        (refusal(&fixture, Settings::new(&fixture.queue, "typo")).await, "no queue 'typo'"),
        (refusal(&fixture, fixture.settings().lease(Duration::from_secs(99))).await, "heartbeat"),
    ] {
        assert!(error.contains(cause), "{error}");
    }
}

/// A broker with several threads can take minutes to start on a busy machine.
const ONE_THREAD: &str = "+S 1";

#[tokio::test]
async fn a_refused_connection_leaves_no_task_behind() {
    let url = Kind::RabbitMq.url(free_port(), PASSWORD);
    connect(Kind::RabbitMq, &url, Settings::new("jobs", "dead")).await.unwrap_err();
    until(async || tokio::runtime::Handle::current().metrics().num_alive_tasks() == 0).await;
}

/// Makes the fixture's queue again, with one more argument.
async fn remake(fixture: &Fixture, name: &str, value: i32) {
    let Client::RabbitMq(channel) = &fixture.client else { unreachable!() };
    let mut arguments = FieldTable::default();
    arguments.insert("x-queue-type".into(), AMQPValue::LongString("quorum".into()));
    arguments.insert(name.into(), AMQPValue::LongInt(value));
    let durable = QueueDeclareOptions { durable: true, ..Default::default() };
    fixture.delete(&fixture.queue).await;
    channel.queue_declare(fixture.queue.as_str().into(), durable, arguments).await.unwrap();
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_hand_back_pushes_no_job_out_of_a_full_queue() {
    let fixture = Fixture::new(Kind::RabbitMq).await;
    remake(&fixture, "x-max-length", 2).await;
    fixture.push(["running"]).await;
    let queue = fixture.connect(fixture.settings()).await.unwrap();
    let job = next(&queue).await;
    fixture.push(["a", "b"]).await;
    queue.hand_back(&job).await.unwrap();
    let mut left = vec!["running", "a", "b"];
    while !left.is_empty() {
        let job = next(&queue).await;
        left.retain(|payload| job.payload() != payload);
        queue.ack(&job).await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_retry_queue_that_was_deleted_is_made_again() {
    let fixture = Fixture::new(Kind::RabbitMq).await;
    fixture.push(["job"]).await;
    let settings = fixture.settings().retry_pause(Duration::from_millis(1));
    let queue = fixture.connect(settings).await.unwrap();
    queue.fail(&next(&queue).await, &"once".into()).await.unwrap();
    let job = next(&queue).await;
    let waiting = format!("{}.tower-drain-v1.wait.256ms", fixture.queue);
    assert!(fixture.ready_on_rabbitmq(&waiting).await.is_some());
    fixture.delete(&waiting).await;
    queue.fail(&job, &"twice".into()).await.unwrap();
    assert_eq!(next(&queue).await.attempt(), 3);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn jobs_that_a_worker_has_no_room_for_go_to_its_peers() {
    let fixture = Fixture::new(Kind::RabbitMq).await;
    fixture.push(["a", "b"]).await;
    let mut slow = fixture.connect(fixture.settings()).await.unwrap();
    slow.set_concurrency(2);
    let _running = next(&slow).await;
    let job = next(&fixture.connect(fixture.settings()).await.unwrap()).await;
    assert_eq!((&job.payload()[..], job.attempt()), (&b"b"[..], 1));
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_cancelled_consumer_gives_up_its_running_jobs() {
    let fixture = Fixture::new(Kind::RabbitMq).await;
    fixture.push(["job"]).await;
    let queue = fixture.connect(fixture.settings()).await.unwrap();
    let job = next(&queue).await;
    // On any version, this makes the broker cancel the consumer and leave the channel open.
    fixture.delete(&fixture.queue).await;
    until(async || queue.renew(&job).await.is_err_and(|error| error.is::<LeaseLost>())).await;
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_job_may_outlast_the_consumer_timeout() {
    let options = [ONE_THREAD, "-rabbit consumer_timeout 6000 -rabbit channel_tick_interval 500"];
    let fixture = Fixture::on(Arc::new(Server::start(Kind::RabbitMq, &options))).await;
    fixture.push(jobs(2, 1, 10_000)).await;
    let mut worker = WorkerProcess::start(&fixture, None, &[("LEASE_MS", "2000")]).await;
    worker.prints("end j", 2).await;
    worker.stops_with(0).await;
    assert_eq!((worker.lines("start ").len(), fixture.count(&fixture.queue).await), (2, 0));
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_backlog_drains_under_a_memory_alarm_with_more_failures_than_slots() {
    let fixture = Fixture::on(Arc::new(Server::start(Kind::RabbitMq, &[ONE_THREAD]))).await;
    fixture.push(vec!["poison:0:1:1"; 5]).await;
    fixture.push(jobs(50, 1, 1)).await;
    fixture.server.control(&["set_vm_memory_high_watermark", "0.0001"]);
    let settings = [("CONCURRENCY", "2"), ("LEASE_MS", "30000")];
    let worker = WorkerProcess::start(&fixture, None, &settings).await;
    worker.prints("end j", 50).await;
    fixture.server.control(&["set_vm_memory_high_watermark", "0.9"]);
    until(async || fixture.count(&fixture.dead).await == 5).await;
    assert_eq!(worker.lines("start poison").len(), 15);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_worker_that_comes_back_frees_its_job_of_the_blame_for_its_death() {
    let fixture = Fixture::new(Kind::RabbitMq).await;
    fixture.push(["job"]).await;
    let (queue, relay, job) = suspect(&fixture, &fixture.settings()).await;
    let peer = fixture.connect(fixture.settings()).await.unwrap();
    relay.break_connections();
    until(async || queue.renew(&job).await.is_err()).await;
    // The peer was never out of touch, so it goes by the record alone.
    let (judge, again) = tokio::select! {
        job = next(&peer) => (&peer, job),
        job = next_in_spite_of_errors(&queue) => (&queue, job),
    };
    assert!(!matches!(judge.history(&again), History::Hopeless(_)));
    assert_eq!(again.attempt(), job.attempt());
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn workers_that_die_leave_no_pile_of_queues() {
    let fixture = Fixture::new(Kind::RabbitMq).await;
    fixture.push(["job"]).await;
    for _ in 0..4 {
        let settings = fixture.settings().lease(Duration::from_secs(1));
        let (queue, relay) = behind_relay(&fixture, settings).await;
        let job = next(&queue).await;
        queue.isolate(&job).await.unwrap();
        drop(relay);
    }
    let queues = fixture.server.control(&["list_queues", "name"]);
    let held = format!("{}.tower-drain-v1.held.", fixture.queue);
    let held = queues.lines().filter(|name| name.starts_with(&held) && !name.ends_with(".lock"));
    assert_eq!(held.count(), 1, "{queues}");
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_policy_neither_expires_the_jobs_that_wait_nor_shortens_their_pause() {
    let fixture = Fixture::new(Kind::RabbitMq).await;
    let [heir, mut first] = [
        fixture.connect(fixture.settings()).await.unwrap(),
        fixture.connect(fixture.settings()).await.unwrap(),
    ];
    let policy = r#"{"expires": 10000, "delivery-limit": 8}"#;
    fixture.server.control(&[
        "set_policy",
        &fixture.queue,
        &format!("^{}[.]", fixture.queue),
        policy,
    ]);
    fixture.push(["postponed", "handed back"]).await;
    first.set_concurrency(2);
    let (postponed, handed_back) = (next(&first).await, next(&first).await);
    assert!(heir.fetch(1).await.unwrap().is_empty());
    let (began, pause) = (Instant::now(), Duration::from_secs(30));
    first.postpone(&postponed, pause).await.unwrap();
    first.hand_back(&handed_back).await.unwrap();
    first.stop_fetching().await.unwrap();
    first.close().await.unwrap();

    // The heir has stored nothing in those queues, and has no room for a job.
    tokio::time::sleep(Duration::from_secs(20)).await;
    for payload in ["handed back", "postponed"] {
        let job = next(&heir).await;
        assert_eq!((&job.payload()[..], job.attempt()), (payload.as_bytes(), 1));
        heir.ack(&job).await.unwrap();
    }
    assert!(began.elapsed() + Duration::from_secs(1) >= pause);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_queue_that_is_deleted_while_a_job_waits_in_it_makes_the_exit_unclean() {
    let fixture = Fixture::new(Kind::RabbitMq).await;
    let mut worker = WorkerProcess::start(&fixture, None, &[("DRAIN_GRACE", "10s")]).await;
    let queue = fixture.connect(fixture.settings()).await.unwrap();
    // The worker is the keeper once it has fetched, and then has no room for more.
    fixture.push(jobs(8, 9999, 100)).await;
    worker.prints("step ", 8 * 30).await;
    fixture.push(vec!["job"; 9]).await;
    queue.postpone(&next(&queue).await, Duration::from_secs(60)).await.unwrap();
    fixture.delete(&format!("{}.tower-drain-v1.wait.65536ms", fixture.queue)).await;
    worker.prints("any jobs that waited in it are lost", 1).await;
    worker.stops_with(1).await;
    assert!(worker.output().contains("while jobs waited in it"), "{}", worker.output());
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_worker_warns_if_not_even_the_index_of_the_waiting_jobs_is_left() {
    let fixture = Fixture::new(Kind::RabbitMq).await;
    let index = format!("{}.tower-drain-v1.index", fixture.queue);
    let mut warnings = Vec::new();
    for is_deleted in [false, false, true] {
        if is_deleted {
            fixture.delete(&index).await;
        }
        let mut worker = WorkerProcess::start(&fixture, None, &[]).await;
        fixture.push(jobs(1, 20, 100)).await;
        worker.prints("end ", 1).await;
        worker.stops_with(0).await;
        warnings.push(worker.output().matches("unless this is the queue's first worker").count());
    }
    assert_eq!(warnings, [1, 0, 1]);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn workers_log_no_error_and_leave_no_task_behind() {
    let fixture = Fixture::new(Kind::RabbitMq).await;
    fixture.push(jobs(2, 1, 5000)).await;
    let mut workers = Vec::new();
    // The jobs outlast their lease, so both workers look for a queue to hold them in.
    for _ in 0..2 {
        workers.push(WorkerProcess::start(&fixture, None, &[("CONCURRENCY", "1")]).await);
        workers.last().unwrap().prints("start j", 1).await;
    }
    for worker in &mut workers {
        worker.prints("end j", 1).await;
        worker.stops_with(0).await;
        let output = worker.output();
        assert!(output.contains("stopped cleanly") && !output.contains("ERROR"), "{output}");
    }
}
