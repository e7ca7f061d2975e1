//! Counts the requests of any service, and refuses new ones once draining.
//!
//! A refused request never reaches the inner service, and fails with an error that downcasts to
//! [`Draining`](crate::Draining). `poll_ready` delegates until draining starts. From then on it is
//! ready at once, and a caller that was waiting in it is woken.
//!
//! Put one rejecting gate on a path, outside limits, buffers and retries. A second one would refuse
//! work that the first has admitted.
//!
//! ```
//! use tower::{BoxError, ServiceBuilder, ServiceExt};
//! use tower_drain::{Drain, Draining, reject::RejectLayer};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), BoxError> {
//! let drain = Drain::new();
//! let double = ServiceBuilder::new()
//!     .layer(RejectLayer::new(&drain))
//!     .concurrency_limit(64)
//!     .service_fn(|n: u32| async move { Ok::<_, BoxError>(n * 2) });
//! assert_eq!(double.clone().oneshot(21).await?, 42);
//!
//! drain.start();
//! assert!(double.oneshot(21).await.unwrap_err().is::<Draining>());
//! # Ok(()) }
//! ```

use std::task::{Context, Poll};

use tower_layer::Layer;
use tower_service::Service;

use crate::drain::Gate;
pub use crate::track::ResponseFuture;
use crate::{BoxError, Drain, Phase};

/// Wraps services in [`Reject`].
#[derive(Clone, Debug)]
pub struct RejectLayer {
    gate: Gate,
}

impl RejectLayer {
    /// Counts requests in `drain`, and refuses them once it is draining.
    pub fn new(drain: &Drain) -> Self {
        Self { gate: Gate::new(drain) }
    }
}

impl<S> Layer<S> for RejectLayer {
    type Service = Reject<S>;

    fn layer(&self, inner: S) -> Reject<S> {
        Reject { inner, gate: self.gate.clone() }
    }
}

/// Counts requests, and refuses new ones once draining. See the [module](self).
#[derive(Clone, Debug)]
pub struct Reject<S> {
    inner: S,
    gate: Gate,
}

impl<S> Reject<S> {
    /// Counts requests in `drain`, and refuses them once it is draining.
    pub fn new(inner: S, drain: &Drain) -> Self {
        Self { inner, gate: Gate::new(drain) }
    }

    inner_accessors!();
}

impl<S, R> Service<R> for Reject<S>
where
    S: Service<R>,
    S::Error: Into<BoxError>,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = ResponseFuture<S::Future>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.gate
            .poll_ready(cx, Phase::Draining, |cx| self.inner.poll_ready(cx).map_err(Into::into))
    }

    #[inline]
    fn call(&mut self, request: R) -> Self::Future {
        let Ok(guard) = self.gate.admit() else { return ResponseFuture::refused(request) };
        ResponseFuture::admitted(guard, self.inner.call(request))
    }
}
