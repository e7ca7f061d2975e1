//! The program that the tests of real brokers run: `drill_queue redis|nats|rabbitmq|postgres`.
//!
//! A job is the text `id:next:steps:ms`. The id `poison` fails, and `crash` aborts the process.
//! `flaky` fails after twenty steps of each run.
//!
//! Settings: `URL`, `QUEUE`, `DEAD`, `CONCURRENCY`, `LEASE_MS` and `ATTEMPTS`. With `SET_UP=1` it
//! makes the tables on Postgres, and exits. With `SENTINEL`, a URL, it asks there for Redis's address.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use redis::IntoConnectionInfo;
use redis::sentinel::{Sentinel, SentinelNodeConnectionInfo};
use tokio_postgres::NoTls;
use tower::service_fn;
use tower_drain::worker::{Job, Progress, Worker};
use tower_drain::{BoxError, Report, Shutdown};
use tower_drain_queues::{Message, Queue, Settings, postgres};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

async fn run(mut job: Job<Message>) -> Result<Progress, BoxError> {
    let text = String::from_utf8(job.payload().to_vec())?;
    let [id, next, steps, ms] = text.split(':').collect::<Vec<_>>()[..] else {
        return Err("a job is id:next:steps:ms".into());
    };
    println!("start {id}");
    match id {
        "poison" => return Err("this job always fails".into()),
        "crash" => std::process::abort(),
        _ => {}
    }
    let first: u64 = next.parse()?;
    for step in first..steps.parse()? {
        if job.is_cancelling() {
            return Ok(job.checkpoint());
        }
        tokio::time::sleep(Duration::from_millis(ms.parse()?)).await;
        println!("step {id} {step}");
        job.set_payload(format!("{id}:{}:{steps}:{ms}", step + 1));
        job.save();
        if id == "flaky" && step - first == 19 {
            return Err("a passing fault".into());
        }
    }
    println!("end {id}");
    Ok(Progress::done())
}

fn setting<T: FromStr<Err: Display>>(name: &str, default: &str) -> Result<T, String> {
    let text = std::env::var(name).unwrap_or_else(|_| default.to_owned());
    let value = text.trim().trim_matches(['"', '\'']).parse();
    value.map_err(|error| format!("{name} is {text:?}: {error}"))
}

#[tokio::main]
async fn main() -> Result<Report, BoxError> {
    // The NATS client notes its own end from another task, which can come after the verdict.
    let levels = Targets::new().with_default(Level::INFO).with_target("async_nats", Level::WARN);
    tracing_subscriber::fmt().finish().with(levels).init();
    let shutdown = Shutdown::from_env()?;
    let url: String = setting("URL", "127.0.0.1")?;
    let settings =
        Settings::new(setting::<String>("QUEUE", "jobs")?, setting::<String>("DEAD", "dead")?)
            .lease(Duration::from_millis(setting("LEASE_MS", "30000")?))
            .attempts(setting("ATTEMPTS", "3")?);
    let queue = match std::env::args().nth(1).as_deref() {
        Some("redis") if std::env::var_os("SENTINEL").is_some() => {
            let sentinel: String = setting("SENTINEL", "")?;
            let login = url.into_connection_info()?.redis_settings().clone();
            let login = SentinelNodeConnectionInfo::default().set_redis_connection_info(login);
            let primary = move || {
                let (sentinels, login) = (Sentinel::build(vec![&*sentinel]), login.clone());
                async move { Ok(sentinels?.async_master_for("main", Some(&login)).await?) }
            };
            Queue::redis_with(primary, settings).await?
        }
        Some("redis") => Queue::redis(redis::Client::open(url)?, settings).await?,
        Some("nats") => {
            let jetstream = move || async move {
                let client = async_nats::connect(url.split(',').collect::<Vec<_>>()).await?;
                Ok(async_nats::jetstream::new(client))
            };
            Queue::nats_with(jetstream, settings).await?
        }
        Some("rabbitmq") => {
            let connection = move || {
                let url = url.clone();
                async { Ok(lapin::DefaultConnectionBuilder::new()?.with_uri_str(url)) }
            };
            Queue::rabbitmq_with(connection, settings).await?
        }
        Some("postgres") if setting::<u8>("SET_UP", "0")? == 1 => {
            let (client, connection) = tokio_postgres::connect(&url, NoTls).await?;
            tokio::spawn(connection);
            postgres::create_tables(&client, &settings).await?;
            std::process::exit(0);
        }
        Some("postgres") => Queue::postgres(url.parse()?, NoTls, settings).await?,
        _ => return Err("usage: drill_queue redis|nats|rabbitmq|postgres".into()),
    };
    let worker = Worker::new(&shutdown.drain(), queue, service_fn(run));
    shutdown.worker("jobs", worker.concurrency(setting("CONCURRENCY", "8")?));
    shutdown.before_close("announce", async { println!("stopping") });
    println!("working");
    Ok(shutdown.run().await)
}
