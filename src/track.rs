//! Counts the requests of any service, and lets them in even while draining.
//!
//! Use it behind the one rejecting gate of a path: on a client or an inner service that
//! admitted work still has to reach. It fails with [`Draining`] only once the
//! drain is drained, when the resources behind it may be closed.
//!
//! ```
//! use tower::{BoxError, ServiceBuilder, ServiceExt};
//! use tower_drain::{Drain, track::TrackLayer};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), BoxError> {
//! let drain = Drain::new();
//! let audit = ServiceBuilder::new()
//!     .layer(TrackLayer::new(&drain))
//!     .service_fn(|line: &'static str| async move { Ok::<_, BoxError>(line.len()) });
//!
//! let _request = drain.admit()?;
//! drain.start();
//! assert_eq!(audit.oneshot("paid").await?, 4);
//! # Ok(()) }
//! ```

use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use crate::drain::Gate;
use crate::{BoxError, Cut, Drain, Draining, Guard, Phase};

/// Wraps services in [`Track`].
#[derive(Clone, Debug)]
pub struct TrackLayer {
    gate: Gate,
}

impl TrackLayer {
    /// Counts requests in `drain`.
    pub fn new(drain: &Drain) -> Self {
        Self { gate: Gate::new(drain) }
    }
}

impl<S> Layer<S> for TrackLayer {
    type Service = Track<S>;

    fn layer(&self, inner: S) -> Track<S> {
        Track { inner, gate: self.gate.clone() }
    }
}

/// Counts each request until its response is ready. See the [module](self).
#[derive(Clone, Debug)]
pub struct Track<S> {
    inner: S,
    gate: Gate,
}

impl<S> Track<S> {
    /// Counts requests in `drain`.
    pub fn new(inner: S, drain: &Drain) -> Self {
        Self { inner, gate: Gate::new(drain) }
    }

    inner_accessors!();
}

impl<S, R> Service<R> for Track<S>
where
    S: Service<R>,
    S::Error: Into<BoxError>,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = ResponseFuture<S::Future>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.gate.poll_ready(cx, Phase::Drained, |cx| self.inner.poll_ready(cx).map_err(Into::into))
    }

    #[inline]
    fn call(&mut self, request: R) -> Self::Future {
        let Ok(guard) = self.gate.track() else { return ResponseFuture::refused(request) };
        ResponseFuture::admitted(guard, self.inner.call(request))
    }
}

pin_project! {
    /// The future of [`Track`] and [`Reject`](crate::reject::Reject). The request
    /// counts until this resolves or is dropped.
    ///
    /// It fails with [`Draining`] if the request was refused, and with [`Cut`] if it
    /// outlasted the deadline.
    #[must_use = "futures do nothing unless awaited"]
    pub struct ResponseFuture<F> {
        // Fields drop in order: the work is gone before it stops counting.
        #[pin]
        inner: Option<F>,
        guard: Option<Guard>,
    }
}

impl<F> ResponseFuture<F> {
    #[inline]
    pub(crate) fn admitted(guard: Guard, inner: F) -> Self {
        Self { inner: Some(inner), guard: Some(guard) }
    }

    /// It takes the request, because dropping that in the caller would cost every request a copy.
    #[cold]
    pub(crate) fn refused<R>(_request: R) -> Self {
        Self { inner: None, guard: None }
    }

    #[cold]
    fn fail(self: Pin<&mut Self>) -> BoxError {
        let mut this = self.project();
        this.inner.set(None);
        this.guard.take().map_or_else(|| Draining::new().into(), |_| Cut.into())
    }
}

impl<F, T, E> Future for ResponseFuture<F>
where
    F: Future<Output = Result<T, E>>,
    E: Into<BoxError>,
{
    type Output = Result<T, BoxError>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.as_mut().project();
        let (Some(inner), Some(mut guard)) =
            (this.inner.as_pin_mut(), this.guard.take_if(|guard| !guard.is_cut()))
        else {
            return Poll::Ready(Err(self.fail()));
        };
        // The guard is dropped after the response is in place, which saves copying that.
        match inner.poll(cx) {
            Poll::Ready(result) => Poll::Ready(result.map_err(Into::into)),
            Poll::Pending => {
                guard.listen_as_request(cx);
                *this.guard = Some(guard);
                Poll::Pending
            }
        }
    }
}

opaque_debug!(ResponseFuture<F>);
