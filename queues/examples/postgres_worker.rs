//! An API that adds a job in the same transaction as its data, and a worker that runs it.
//! Settings: `DATABASE_URL`, `HOST` and `PORT`. Copy `tls/mod.rs` with it, for a hosted database.
//!
//! ```text
//! cargo run -p tower-drain-queues --features postgres --example postgres_worker
//! curl -X POST localhost:8080/orders/book
//! ```

mod tls;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::post;
use deadpool_postgres::{Manager, Pool};
use tower::service_fn;
use tower_drain::worker::{Bury, Job, Worker};
use tower_drain::{BoxError, Report, Shutdown};
use tower_drain_queues::{Message, Queue, Settings, postgres};

/// The lock lets several instances start at once.
const TABLES: &str = "
    SELECT pg_advisory_xact_lock(1);
    CREATE TABLE IF NOT EXISTS orders (id bigserial PRIMARY KEY, item text NOT NULL);
    CREATE TABLE IF NOT EXISTS shipments (order_id bigint PRIMARY KEY REFERENCES orders);";

/// Stores both the order and its job, or neither.
async fn add_order(pool: &Pool, item: &str) -> Result<(), BoxError> {
    let mut client = pool.get().await?;
    let transaction = client.transaction().await?;
    let insert = "INSERT INTO orders (item) VALUES ($1) RETURNING id";
    let order: i64 = transaction.query_one(insert, &[&item]).await?.get(0);
    let payload = order.to_string().into_bytes();
    transaction.execute("INSERT INTO jobs (payload) VALUES ($1)", &[&payload]).await?;
    Ok(transaction.commit().await?)
}

async fn order(State(pool): State<Pool>, Path(item): Path<String>) -> StatusCode {
    match add_order(&pool, &item).await {
        Ok(()) => StatusCode::ACCEPTED,
        Err(error) => {
            tracing::error!(error, "cannot add an order");
            StatusCode::INTERNAL_SERVER_ERROR
        }
    }
}

/// A job can run again after a crash. The primary key makes that harmless.
async fn ship(job: Job<Message>, pool: Pool) -> Result<(), BoxError> {
    let order: i64 = String::from_utf8_lossy(job.payload()).parse().map_err(Bury::new)?;
    let insert = "INSERT INTO shipments VALUES ($1) ON CONFLICT DO NOTHING";
    pool.get().await?.execute(insert, &[&order]).await?;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<Report, BoxError> {
    tracing_subscriber::fmt().init();
    let shutdown = Shutdown::from_env()?;
    Ok(shutdown.run_with(start(&shutdown)).await)
}

async fn start(shutdown: &Shutdown) -> Result<(), BoxError> {
    let setting = |name, default: &str| std::env::var(name).unwrap_or_else(|_| default.to_owned());

    let (config, tls) = tls::parse(&setting("DATABASE_URL", "host=127.0.0.1 user=postgres"))?;
    let pool = Pool::builder(Manager::new(config.clone(), tls.clone())).max_size(16).build()?;
    let settings = Settings::new("jobs", "dead");
    let client = pool.get().await?;
    client.batch_execute(TABLES).await?;
    postgres::create_tables(&client, &settings).await?;
    drop(client);

    let app = Router::new().route("/orders/{item}", post(order)).with_state(pool.clone());
    let queue = Queue::postgres(config, tls, settings).await?;
    let worker =
        Worker::new(&shutdown.drain(), queue, service_fn(move |job| ship(job, pool.clone())));
    shutdown.worker("shipping", worker.concurrency(8));
    let address = format!("{}:{}", setting("HOST", "127.0.0.1"), setting("PORT", "8080"));
    shutdown.serve("api", address, app).await?;
    Ok(())
}
