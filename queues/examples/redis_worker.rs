//! A worker on a Redis stream, with a job that survives deploys. A job is a number to count down.
//!
//! ```text
//! redis-cli XGROUP CREATE jobs workers 0 MKSTREAM
//! redis-cli XADD jobs '*' job 60
//! cargo run -p tower-drain-queues --features redis --example redis_worker
//! ```
//!
//! Press Ctrl-C. It counts on until half-way to the deadline, and then saves its place, so the
//! next run goes on from there. For another broker, change only the lines that make the queue.

use std::time::Duration;

use tower::service_fn;
use tower_drain::worker::{Bury, Job, Progress, Worker};
use tower_drain::{BoxError, Report, Shutdown};
use tower_drain_queues::{Message, Queue, Settings};

async fn count_down(mut job: Job<Message>) -> Result<Progress, BoxError> {
    let start: u64 = String::from_utf8_lossy(job.payload()).trim().parse().map_err(Bury::new)?;
    for left in (0..start).rev() {
        // A step that cannot be dropped asks `job.is_cancelling()` before it begins instead.
        tokio::select! {
            () = job.cancelling() => return Ok(job.checkpoint()),
            () = tokio::time::sleep(Duration::from_secs(1)) => {}
        }
        println!("{left} left");
        job.set_payload(left.to_string());
        job.save();
    }
    Ok(Progress::done())
}

#[tokio::main]
async fn main() -> Result<Report, BoxError> {
    tracing_subscriber::fmt().init();
    let shutdown = Shutdown::from_env()?;
    Ok(shutdown.run_with(start(&shutdown)).await)
}

async fn start(shutdown: &Shutdown) -> Result<(), BoxError> {
    let url = std::env::var("REDIS_URL").unwrap_or_else(|_| "redis://127.0.0.1".to_owned());
    let settings = Settings::new("jobs", "dead").trim_finished();
    let queue = Queue::redis(redis::Client::open(url)?, settings).await?;

    let worker = Worker::new(&shutdown.drain(), queue, service_fn(count_down));
    shutdown.worker("jobs", worker.concurrency(8));
    Ok(())
}
