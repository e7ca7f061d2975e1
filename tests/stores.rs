//! A source of the user's own, on a list in a real Redis that is started in a temporary folder.
//! Run them with `cargo test --all-features --test stores -- --ignored`.
#![cfg(unix)]

mod common;

use common::process::{Process, command};
use common::until;
use redis::AsyncCommands;
use rustix::process::Signal;
use tempfile::TempDir;

struct Redis {
    url: String,
    connection: redis::aio::MultiplexedConnection,
    _running: (Process, TempDir),
}

impl Redis {
    async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("redis").to_string_lossy().into_owned();
        let server = Process::spawn(
            command("redis-server")
                .args(["--port", "0", "--unixsocket", &socket])
                .current_dir(&folder),
        );
        let url = format!("unix://{socket}");
        let client = redis::Client::open(url.as_str()).unwrap();
        until(async || client.get_multiplexed_async_connection().await.is_ok()).await;
        Self {
            url,
            connection: client.get_multiplexed_async_connection().await.unwrap(),
            _running: (server, folder),
        }
    }

    async fn worker(&self) -> Process {
        let worker = Process::example(
            "drill_worker",
            &[],
            &[("REDIS_URL", &self.url), ("DRAIN_GRACE", "3")],
        );
        worker.printed("working").await;
        worker
    }

    async fn push(&self, jobs: &[&str]) {
        self.connection.clone().rpush("jobs", jobs).await.unwrap()
    }

    async fn list(&self, name: &str) -> Vec<String> {
        self.connection.clone().lrange(name, 0, -1).await.unwrap()
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn redis_a_job_checkpoints_and_resumes_and_a_bad_one_is_set_aside() {
    let redis = Redis::start().await;
    redis.push(&["nonsense", "7:0:120:30"]).await;
    let mut first = redis.worker().await;
    until(async || !redis.list("jobs:steps").await.is_empty()).await;
    first.stop_cleanly().await;
    assert_eq!(
        redis.list("jobs").await,
        [format!("7:{}:120:30", redis.list("jobs:steps").await.len())]
    );

    let _second = redis.worker().await;
    until(async || redis.list("jobs:done").await == ["7"]).await;
    assert_eq!(
        redis.list("jobs:steps").await,
        (0..120).map(|step| format!("7:{step}")).collect::<Vec<_>>()
    );
    assert_eq!(
        [redis.list("jobs:failed").await, redis.list("jobs:active").await],
        [&["nonsense"][..], &[]]
    );
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn redis_a_job_that_is_cut_is_handed_back() {
    let redis = Redis::start().await;
    redis.push(&["7:0:2:7000"]).await;
    let mut worker = redis.worker().await;
    // A job that is only fetched goes back cleanly, so wait for proof that it is running.
    until(async || !redis.list("jobs:steps").await.is_empty()).await;
    worker.signal(Signal::TERM);
    worker.expect_exit(1).await;
    assert_eq!(
        [redis.list("jobs").await, redis.list("jobs:active").await],
        [&["7:1:2:7000"][..], &[]]
    );
}
