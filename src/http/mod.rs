//! The HTTP and gRPC layer, and the probes.
//!
//! [`DrainLayer`] is one line in an axum, tonic or hyper stack:
//!
//! - It counts each request until its response body has ended.
//! - From the signal on, and in maintenance, HTTP/1 responses say `Connection: close`.
//! - While draining it answers 503 with `Retry-After`, and gRPC and gRPC-Web with UNAVAILABLE.
//! - It answers `/readyz` and `/livez`.
//! - It ends responses marked [`Endless`] on a message boundary.
//!
//! It keeps the inner service's error type, so it needs no `HandleErrorLayer`.
//!
//! ```
//! use axum::{Router, body::Body, http::Request, routing::get};
//! use tower::ServiceExt;
//! use tower_drain::{Drain, http::DrainLayer};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), tower::BoxError> {
//! let drain = Drain::new();
//! let app = Router::new().route("/", get("hello")).layer(DrainLayer::new(&drain));
//! assert_eq!(app.clone().oneshot(Request::new(Body::empty())).await?.status(), 200);
//!
//! drain.start();
//! assert_eq!(app.oneshot(Request::new(Body::empty())).await?.status(), 503);
//! # Ok(()) }
//! ```
//!
//! `Shutdown::serve` and `Server` apply this layer for you.
//!
//! # Order
//!
//! From the outside in: tracing and CORS, this layer, then compression, load shedding, timeouts,
//! limits, buffers and retries. Outside it, a layer sees and decorates refusals. Inside it, a request
//! that is queued or retried stays admitted. `Router::layer` covers only the routes added before it.
//!
//! While serving, `poll_ready` is the inner service's, so a saturated limit delays the probes too.
//! Shed load, or serve the [`Probe`]s on another port, if that could get the instance restarted.

mod answer;
mod body;
mod endless;
mod exchange;
#[cfg(feature = "axum")]
mod extract;
mod framing;
mod grpc;
#[cfg(feature = "tonic")]
mod health;
#[cfg(feature = "net")]
mod inbox;
mod layer;
mod notice;
mod probes;
mod refusal;
mod request;
mod service;

pub use self::answer::TextBody;
pub use self::body::ResponseBody;
pub use self::endless::Endless;
#[cfg(feature = "tonic")]
pub use self::health::grpc_health;
pub use self::layer::DrainLayer;
pub use self::layer::{Exempt, NoExemptions};
pub use self::probes::Probe;
pub use self::refusal::{Fallback, Refuse, RejectWith, Unavailable, is_refusal};
pub use self::service::DrainService;
pub use self::service::ResponseFuture;

#[cfg(feature = "tonic")]
pub(crate) use self::grpc::Grpc;
#[cfg(feature = "serde")]
pub(crate) use self::probes::answer_reads;
#[cfg(feature = "net")]
pub(crate) use self::{exchange::FITS_A_WINDOW, inbox::Inbox, notice::Notice};
