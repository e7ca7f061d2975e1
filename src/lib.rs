//! Graceful shutdown for Tower services and background workers: a deploy loses no request and no job.
//!
//! For most services, `Shutdown::serve` is the whole set-up:
//!
//! ```no_run
//! use tower_drain::{BoxError, Report, Shutdown};
//!
//! #[tokio::main]
//! async fn main() -> Result<Report, BoxError> {
//!     let shutdown = Shutdown::from_env()?;
//!     let app = axum::Router::new().route("/", axum::routing::get("hello"));
//!     shutdown.serve("http", "0.0.0.0:8080", app).await?;
//!     shutdown.close("database", async { /* pool.close().await */ });
//!     Ok(shutdown.run().await)
//! }
//! ```
//!
//! *Work* is a request, a job or a tracked task, and each has a [`Guard`] while it runs. A [`Drain`]
//! counts the guards, and knows the [`Phase`] that its stop has reached. The [`manual`] defines the
//! other terms, and [takes your own service](manual::adopting) there step by step.
//!
//! # The layers
//!
//! The layers stand alone, for a program that has its own shutdown path. Each takes a guard on a
//! [`Drain`] for each request. They use no runtime, no timers and no signals.
//!
//! | layer | for | once draining |
//! |---|---|---|
//! | [`http::DrainLayer`] | HTTP and gRPC | answers 503 or UNAVAILABLE |
//! | [`reject::RejectLayer`] | any service | fails with [`Draining`] |
//! | [`route::RouteLayer`] | any service | calls a fallback |
//! | [`track::TrackLayer`] | any service | still admits |
//!
//! ```
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_drain::{BoxError, Drain, reject::RejectLayer};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), BoxError> {
//! let drain = Drain::new();
//! let service = ServiceBuilder::new()
//!     .layer(RejectLayer::new(&drain))
//!     .service_fn(|name: &'static str| async move { Ok::<_, BoxError>(name.len()) });
//! assert_eq!(service.oneshot("world").await?, 5);
//!
//! drain.start();
//! drain.drained().await;
//! // Nothing is using the pool any more, and nothing will: close it.
//! # Ok(()) }
//! ```
//!
//! # The other modules
//!
//! | module | does | feature |
//! |---|---|---|
//! | `shutdown` | signals, the delay, one deadline, hooks and the exit code. Start at `Shutdown` | `shutdown`, or a server's |
//! | `server` | serves HTTP and gRPC, and knows what each connection is owed | `axum`, `tonic` or `hyper`; `tls` |
//! | `net` | closes the listeners and connections of axum's or tonic's own server safely | the same, or `net` alone |
//! | `worker` | stops queue workers and periodic jobs | `worker` |
//! | `retry` | repeats a client's request if a draining server refused it | `retry` |
#![warn(missing_docs, missing_debug_implementations)]
#![cfg_attr(docsrs, feature(doc_cfg))]
// Features gate dependencies and public items. A private helper is dead only if no feature uses it.
#![cfg_attr(
    not(all(
        unix,
        feature = "axum",
        feature = "metrics",
        feature = "restart",
        feature = "serde",
        feature = "tls",
        feature = "tokio-util",
        feature = "tonic",
        feature = "worker"
    )),
    allow(dead_code, unused_imports, unused_macros)
)]

#[macro_use]
mod macros;
#[cfg(any(feature = "net", feature = "shutdown", feature = "worker"))]
#[macro_use]
mod log;

#[cfg(feature = "shutdown")]
mod budget;
mod drain;
#[cfg(all(unix, feature = "hyper"))]
mod inherit;
#[cfg(feature = "shutdown")]
mod os;
#[cfg(feature = "shutdown")]
mod report;
#[cfg(feature = "net")]
mod socket;
mod sync;
#[cfg(all(unix, any(feature = "net", feature = "shutdown")))]
mod sys;

pub mod http;
#[cfg(feature = "net")]
pub mod net;
pub mod reject;
#[cfg(feature = "retry")]
pub mod retry;
pub mod route;
#[cfg(feature = "hyper")]
pub mod server;
#[cfg(feature = "shutdown")]
pub mod shutdown;
pub mod track;
#[cfg(feature = "worker")]
pub mod worker;

#[cfg(feature = "rt")]
pub use self::drain::Maintenance;
pub use self::drain::{
    Cut, Dismissed, Drain, Draining, Guard, NotReady, Phase, ReadinessHold, Tracked, Wait,
};
#[cfg(feature = "hyper")]
#[doc(inline)]
pub use self::server::Server;
#[cfg(feature = "shutdown")]
#[doc(inline)]
pub use self::shutdown::{Budget, Report, Shutdown};

/// Any error, as in Tower.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

#[cfg(any(doc, doctest))]
pub mod manual;
