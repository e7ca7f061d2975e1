//! The HTTP and gRPC layer, and the probes.
//!
//! `Shutdown::serve` puts a [`DrainLayer`] around your app. Under another server, it is one line:
//!
//! ```
//! use axum::{Router, body::Body, http::Request, routing::get};
//! use tower::{Layer, ServiceExt};
//! use tower_drain::{Drain, http::DrainLayer};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), tower::BoxError> {
//! let drain = Drain::new();
//! let app = DrainLayer::new(&drain).layer(Router::new().route("/", get("hello")));
//! assert_eq!(app.clone().oneshot(Request::new(Body::empty())).await?.status(), 200);
//!
//! drain.start();
//! assert_eq!(app.oneshot(Request::new(Body::empty())).await?.status(), 503);
//! # Ok(()) }
//! ```
//!
//! - It counts each request until its response's body has ended.
//! - From the signal on, and in maintenance, HTTP/1 responses say `Connection: close`.
//! - While draining it answers 503 with `Retry-After`, and gRPC and gRPC-Web with UNAVAILABLE.
//! - It answers `/readyz` and `/livez`. If the app has routes of those names, they can fail them too.
//! - It ends event streams and [`Endless`] responses between two messages.
//!
//! It keeps the inner service's error type, so it needs no `HandleErrorLayer`. Its `poll_ready` is
//! the inner service's while serving, so under another server a saturated limit delays the probes
//! too. Shed load, or serve the [`Probe`]s on another port, if that could get the instance restarted.

// From the bottom up: the parts, `served` and `stock`, `exchange`, `pool`, `body`, and `service`.
mod answer;
mod body;
pub(crate) mod debts;
mod endless;
mod exchange;
#[cfg(feature = "axum")]
mod extract;
mod framing;
mod grpc;
#[cfg(feature = "tonic")]
mod health;
mod inbox;
mod layer;
mod pool;
mod probes;
mod question;
mod refusal;
mod request;
mod served;
mod service;
mod stock;

pub(crate) use self::answer::{BoxBody, plain_text};
pub use self::answer::{TextBody, is_refusal};
pub use self::body::ResponseBody;
pub use self::endless::Endless;
pub(crate) use self::grpc::Grpc;
#[cfg(feature = "tonic")]
pub use self::health::grpc_health;
#[cfg(feature = "net")]
pub(crate) use self::inbox::Inbox;
pub(crate) use self::inbox::Notice;
pub use self::layer::{DrainLayer, Exempt, NoExemptions};
pub(crate) use self::pool::Pooled;
pub use self::probes::Probe;
pub(crate) use self::probes::answer_reads;
pub use self::refusal::{Fallback, Refuse, RejectWith, Unavailable};
pub(crate) use self::service::Answer;
pub use self::service::{DrainService, ResponseFuture};
pub(crate) use self::stock::FITS_A_WINDOW;
