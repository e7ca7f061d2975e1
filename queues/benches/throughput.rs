//! Empty jobs a second, and peak memory, of a worker against a bare loop on the same client.
//!
//! Both run 64 jobs at once, fetch no more than they have room for, and have the broker confirm each
//! job's acknowledgement. On Redis and Postgres both also check that the job is still theirs. Each run is a
//! process of its own. It needs Linux and the brokers, which it starts.
//!
//! For Postgres it also measures what a long backlog and an idle worker cost.

#[path = "../tests/support/mod.rs"]
mod support;

use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use async_nats::jetstream::consumer::pull;
use futures_util::future::try_join;
use futures_util::{StreamExt, TryStreamExt};
use redis::{Script, Value, cmd};
use support::fixture::{Client, Fixture, connect};
use support::server::{Kind, Server};
use tokio::sync::Semaphore;
use tower::service_fn;
use tower_drain::worker::Worker;
use tower_drain::{BoxError, Drain, Phase};
use tower_drain_queues::{Queue, Settings};

const CONCURRENCY: usize = 64;
const PAIRS: usize = 31;

/// About half a second of work.
fn job_count(kind: Kind) -> usize {
    [30_000, 15_000, 4_000, 10_000][kind as usize]
}

const ACK_IF_OURS: &str = "
    local pending = redis.call('XPENDING', KEYS[1], 'workers', ARGV[1], ARGV[1], 1)[1]
    return pending and pending[2] == 'bare' and redis.call('XACK', KEYS[1], 'workers', ARGV[1])";

/// Fetches as many jobs as there is room for, and acknowledges each in a task. Returns the seconds.
async fn bare_loop<J, F>(
    mut left: usize,
    mut fetch: impl AsyncFnMut(usize) -> Result<Vec<J>, BoxError>,
    ack: impl Fn(J) -> F,
) -> Result<f64, BoxError>
where
    F: Future<Output = Result<(), BoxError>> + Send + 'static,
{
    let (began, slots) = (Instant::now(), Arc::new(Semaphore::new(CONCURRENCY)));
    while left > 0 {
        drop(slots.acquire().await?);
        for job in fetch(slots.available_permits()).await? {
            let (slot, ack) = (slots.clone().acquire_owned().await?, ack(job));
            tokio::spawn(async move {
                ack.await.unwrap();
                drop(slot);
            });
            left -= 1;
        }
    }
    drop(slots.acquire_many(CONCURRENCY as u32).await?);
    Ok(began.elapsed().as_secs_f64())
}

async fn bare(kind: Kind, url: String, queue: String) -> Result<f64, BoxError> {
    let jobs = job_count(kind);
    match Client::connect(kind, &url).await? {
        Client::Redis(acks) => {
            let Client::Redis(mut reads) = Client::connect(kind, &url).await? else {
                unreachable!()
            };
            let (script, stream) = (Arc::new(Script::new(ACK_IF_OURS)), queue.clone());
            let fetch = async move |room| {
                let mut read = cmd("XREADGROUP");
                read.arg(&["GROUP", "workers", "bare", "BLOCK", "250", "COUNT"]).arg(room);
                read.arg(&["STREAMS", &stream, ">"]);
                let [(_, entries)]: [(Value, Vec<(String, Value)>); 1] =
                    read.query_async(&mut reads).await?;
                Ok(entries)
            };
            let ack = move |(id, _): (String, Value)| {
                let (script, queue, mut acks) = (script.clone(), queue.clone(), acks.clone());
                async move { Ok(script.key(queue).arg(id).invoke_async(&mut acks).await?) }
            };
            bare_loop(jobs, fetch, ack).await
        }
        Client::Nats(nats) => {
            let config =
                pull::Config { durable_name: Some("workers".to_owned()), ..Default::default() };
            let (consumer, client) =
                (nats.create_consumer_on_stream(config, queue).await?, nats.client());
            let fetch = async move |room| {
                consumer.fetch().max_messages(room).messages().await?.try_collect().await
            };
            // This is faster than the client's `double_ack`, which subscribes for each reply.
            let ack = move |job: async_nats::jetstream::Message| {
                let (client, reply) = (client.clone(), job.message.reply.unwrap());
                async move { Ok(client.request(reply, "+ACK".into()).await.map(drop)?) }
            };
            bare_loop(jobs, fetch, ack).await
        }
        Client::RabbitMq(channel) => {
            channel.basic_qos(CONCURRENCY as u16, Default::default()).await?;
            let consumer = channel.basic_consume(
                queue.into(),
                "".into(),
                Default::default(),
                Default::default(),
            );
            let mut consumer = consumer.await?;
            let fetch = async move |_| Ok(vec![consumer.next().await.ok_or("cancelled")??]);
            let ack = move |job: lapin::message::Delivery| {
                let channel = channel.clone();
                async move {
                    let ack = channel.basic_ack(job.delivery_tag, Default::default());
                    try_join(ack, channel.basic_qos(CONCURRENCY as u16, Default::default()))
                        .await?;
                    Ok(())
                }
            };
            bare_loop(jobs, fetch, ack).await
        }
        Client::Postgres(acks) => {
            let Client::Postgres(claims) = Client::connect(kind, &url).await? else {
                unreachable!()
            };
            let claim = format!(
                "UPDATE {queue} SET run_at = now() + interval '30 s', claims = claims + 2
                WHERE id = ANY (ARRAY(
                    SELECT id FROM {queue} WHERE claims < 1 AND run_at <= now()
                    ORDER BY run_at LIMIT $1 FOR UPDATE SKIP LOCKED))
                RETURNING id, claims, payload"
            );
            let claim = claims.prepare(&claim).await?;
            let delete = format!("DELETE FROM {queue} WHERE id = $1 AND claims = $2");
            let (delete, acks) = (acks.prepare(&delete).await?, Arc::new(acks));
            let fetch = async move |room| Ok(claims.query(&claim, &[&(room as i64)]).await?);
            let ack = move |row: tokio_postgres::Row| {
                let (acks, delete) = (acks.clone(), delete.clone());
                let key: [i64; 2] = [row.get(0), row.get(1)];
                async move { Ok(acks.execute(&delete, &[&key[0], &key[1]]).await.map(drop)?) }
            };
            bare_loop(jobs, fetch, ack).await
        }
    }
}

/// The microseconds for each of the first jobs of a table in which so many are waiting.
async fn time_per_job(waiting: u32) -> Result<f64, BoxError> {
    const JOBS: usize = 8000;
    let fixture = Fixture::new(Kind::Postgres).await;
    let Client::Postgres(client) = &fixture.client else { unreachable!() };
    let table = &fixture.queue;
    let fill =
        format!("INSERT INTO {table} (payload) SELECT '' FROM generate_series(1, {waiting})");
    client.batch_execute(&fill).await?;
    client.batch_execute("CHECKPOINT").await?;

    let (queue, drain) = (fixture.connect(fixture.settings()).await?, Drain::new());
    let (began, count, stopper) = (Instant::now(), AtomicUsize::new(0), drain.clone());
    let handler = service_fn(move |_| {
        if count.fetch_add(1, Relaxed) == JOBS {
            stopper.start();
        }
        async { Ok::<_, BoxError>(()) }
    });
    let worker =
        tokio::spawn(Worker::new(&drain, queue, handler).concurrency(CONCURRENCY).into_future());
    drain.reached(Phase::Draining).await;
    let time = began.elapsed().as_secs_f64() * 1e6 / JOBS as f64;
    worker.await??;
    fixture.delete(table).await;
    Ok(time)
}

/// The milliseconds of the server's CPU time that an idle worker uses in a second.
async fn idle_cost() -> Result<f64, BoxError> {
    const SECONDS: u32 = 10;
    let fixture = Fixture::new(Kind::Postgres).await;
    let Client::Postgres(client) = &fixture.client else { unreachable!() };
    let (queue, drain) = (fixture.connect(fixture.settings()).await?, Drain::new());
    let backends = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'client backend'";
    let backends = client.query(backends, &[]).await?;
    let nanoseconds = || -> f64 {
        let path = |row: &tokio_postgres::Row| format!("/proc/{}/schedstat", row.get::<_, i32>(0));
        let lines = backends.iter().filter_map(|row| std::fs::read_to_string(path(row)).ok());
        lines.filter_map(|line| line.split(' ').next()?.parse::<f64>().ok()).sum()
    };
    let handler = service_fn(async |_| Ok::<_, BoxError>(()));
    let before = nanoseconds();
    let worker = tokio::spawn(Worker::new(&drain, queue, handler).into_future());
    tokio::time::sleep(Duration::from_secs(SECONDS.into())).await;
    let used = nanoseconds() - before;
    drain.start();
    worker.await??;
    Ok(used / 1e6 / f64::from(SECONDS))
}

async fn postgres_costs() -> Result<(), BoxError> {
    println!("postgres idle_cpu_ms_per_second: {:.2}", idle_cost().await?);
    let mut pairs = Vec::new();
    for _ in 0..3 {
        pairs.push([time_per_job(10_000).await?, time_per_job(1_000_000).await?]);
    }
    let [few, many] = [0, 1].map(|side| median(pairs.iter().map(|pair| pair[side])));
    println!("postgres microseconds_per_job: 10,000 waiting {few:.0}, 1,000,000 waiting {many:.0}");
    println!("ratio postgres_backlog {:.2}", many / few);
    Ok(())
}

async fn worker(kind: Kind, url: String, settings: Settings) -> Result<f64, BoxError> {
    let (settings, drain) = (settings.attempts(1), Drain::new());
    // These are the ways that the manual gives.
    let queue = match kind {
        Kind::Nats => {
            let client =
                || async { Ok(async_nats::jetstream::new(async_nats::connect(url).await?)) };
            Queue::nats_with(client, settings).await?
        }
        Kind::RabbitMq => {
            let builder = move || {
                let builder = lapin::DefaultConnectionBuilder::new();
                ready(builder.map(|it| it.with_uri_str(url.clone())).map_err(Into::into))
            };
            Queue::rabbitmq_with(builder, settings).await?
        }
        Kind::Postgres | Kind::Redis => connect(kind, &url, settings).await?,
    };
    let (began, left) = (Instant::now(), AtomicUsize::new(job_count(kind)));
    let (finish, mut finished) = tokio::sync::mpsc::unbounded_channel();
    let handler = service_fn(move |_| {
        if left.fetch_sub(1, Relaxed) == 1 {
            let _ = finish.send(());
        }
        async { Ok::<_, BoxError>(()) }
    });
    let running =
        tokio::spawn(Worker::new(&drain, queue, handler).concurrency(CONCURRENCY).into_future());
    finished.recv().await;
    // The time ends with the last acknowledgement, as the bare loop's does.
    while drain.in_flight() > 0 {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    let seconds = began.elapsed().as_secs_f64();
    drain.start();
    running.await??;
    Ok(seconds)
}

/// Runs one side in a new process, on a new queue. Returns its jobs a second and its peak KiB.
async fn measure(kind: Kind, side: &str) -> Result<[f64; 2], BoxError> {
    let fixture = Fixture::new(kind).await;
    fixture.push(vec![""; job_count(kind)]).await;
    let mut child = tokio::process::Command::new(std::env::current_exe()?);
    child.args([side, kind.name(), &fixture.url(), &fixture.queue, &fixture.dead]);
    let output = child.output().await?;
    let figures = str::from_utf8(&output.stdout)?.trim().split_once(' ');
    let (rate, memory) = figures.ok_or_else(|| String::from_utf8_lossy(&output.stderr))?;
    Ok([rate.parse()?, memory.parse()?])
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let arguments: Vec<String> =
        std::env::args().skip(1).filter(|word| word != "--bench").collect();
    if let [side, name, url, queue, dead] = &arguments[..] {
        let kind =
            Kind::ALL.into_iter().find(|kind| kind.name() == name).ok_or("no such broker")?;
        let seconds = match side.as_str() {
            "bare" => tokio::spawn(bare(kind, url.clone(), queue.clone())).await??,
            _ => worker(kind, url.clone(), Settings::new(queue, dead)).await?,
        };
        let status = std::fs::read_to_string("/proc/self/status")?;
        let peak = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
        println!("{} {}", job_count(kind) as f64 / seconds, peak.ok_or("no peak memory")?);
        return Ok(());
    }
    let is_chosen = |kind: &Kind| arguments.iter().all(|name| name == kind.name());
    for kind in Kind::ALL.into_iter().filter(is_chosen) {
        let (_broker, name, mut pairs) = (Server::shared(kind), kind.name(), Vec::new());
        for pair in 0..PAIRS {
            // The sides take turns to go first.
            let mut runs = [[0.0; 2]; 2];
            for side in [pair % 2, 1 - pair % 2] {
                runs[side] = measure(kind, ["worker", "bare"][side]).await?;
            }
            pairs.push(runs);
        }
        for (figure, unit) in ["jobs_per_second", "peak_kib"].into_iter().enumerate() {
            let [ours, bare] =
                [0, 1].map(|side| median(pairs.iter().map(|runs| runs[side][figure])));
            let ratio = median(pairs.iter().map(|[ours, bare]| ours[figure] / bare[figure]));
            println!("{name} {unit}: worker {ours:.0}, bare loop {bare:.0}");
            println!("ratio {name}_{unit} {ratio:.2}");
        }
        if kind == Kind::Postgres {
            postgres_costs().await?;
        }
    }
    Ok(())
}
