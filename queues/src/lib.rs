//! Postgres, Redis Streams, NATS JetStream and RabbitMQ as sources of jobs for a
//! [`tower_drain::worker::Worker`]. A deploy loses no job, and a crash loses none either.
//!
//! Each broker has a feature of its own: `postgres`, `redis`, `nats` or `rabbitmq`. Connect a
//! [`Queue`] with its [`Settings`], and give it to a worker whose handler takes a [`Message`].
//!
//! ```no_run
//! # #[cfg(feature = "redis")] mod example {
//! use tower::service_fn;
//! use tower_drain::worker::{Job, Worker};
//! use tower_drain::{BoxError, Report, Shutdown};
//! use tower_drain_queues::{Message, Queue, Settings};
//!
//! #[tokio::main]
//! async fn main() -> Result<Report, BoxError> {
//!     let shutdown = Shutdown::from_env()?;
//!     Ok(shutdown.run_with(start(&shutdown)).await)
//! }
//!
//! async fn start(shutdown: &Shutdown) -> Result<(), BoxError> {
//!     let client = redis::Client::open("redis://127.0.0.1")?;
//!     let queue = Queue::redis(client, Settings::new("jobs", "dead")).await?;
//!     let handler = service_fn(|job: Job<Message>| async move {
//!         println!("a job of {} bytes", job.payload().len());
//!         Ok::<_, BoxError>(())
//!     });
//!     shutdown.worker("jobs", Worker::new(&shutdown.drain(), queue, handler).concurrency(8));
//!     Ok(())
//! }
//! # }
//! # fn main() {}
//! ```
//!
//! The `manual` has each broker's set-up and limits.
#![forbid(unsafe_code)]
#![warn(missing_docs, missing_debug_implementations)]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![cfg(any(feature = "postgres", feature = "redis", feature = "nats", feature = "rabbitmq"))]
// The brokers share their helpers, and each uses only some.
#![cfg_attr(
    not(all(feature = "postgres", feature = "redis", feature = "nats", feature = "rabbitmq")),
    allow(dead_code)
)]

#[cfg(any(feature = "nats", feature = "rabbitmq"))]
mod apart;
mod batch;
mod broker;
#[cfg(feature = "nats")]
mod jetstream;
mod message;
#[cfg(feature = "postgres")]
pub mod postgres;
mod queue;
#[cfg(feature = "rabbitmq")]
mod rabbitmq;
mod reconnect;
#[cfg(feature = "redis")]
mod redis_streams;
mod settings;
mod turns;

pub use self::message::Message;
pub use self::queue::{ConnectError, Queue};
pub use self::settings::Settings;

#[cfg(all(
    any(doc, doctest),
    feature = "postgres",
    feature = "redis",
    feature = "nats",
    feature = "rabbitmq"
))]
#[doc = include_str!("../README.md")]
///
/// <script>
/// // The links are relative to tower-drain's docs. docs.rs shows each package's files.
/// for (const link of document.querySelectorAll(".docblock a:not([href^='#']):not([href*='://'])")) {
///   const file = link.getAttribute("href"), own = file.split("../queues/")[1];
///   link.href = own ? `/crate/tower-drain-queues/latest/source/${own}` : `/crate/tower-drain/latest/source/docs/${file}`;
/// }
/// </script>
pub mod manual {}
