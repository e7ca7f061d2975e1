//! Counts the requests of any service, and sends new ones to a fallback once draining.
//!
//! A routed request arrives intact. It does **not** hold up [`drained`](crate::Drain::drained),
//! since it uses none of the resources that are about to close, and a steady flow of them would
//! hold it for ever. It does hold up [`disconnected`](crate::Drain::disconnected), so the process
//! does not exit under it.
//!
//! `poll_ready` is the inner service's until draining starts. The fallback is cloned for each routed
//! request, and made ready inside the response future.
//!
//! ```
//! use tower::{BoxError, ServiceBuilder, ServiceExt, service_fn};
//! use tower_drain::{Drain, route::RouteLayer};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), BoxError> {
//! let drain = Drain::new();
//! let peer = service_fn(|key: u32| async move { Ok::<_, BoxError>(format!("{key} from a peer")) });
//! let service = ServiceBuilder::new()
//!     .layer(RouteLayer::new(&drain, peer))
//!     .service_fn(|key: u32| async move { Ok::<_, BoxError>(format!("{key} from here")) });
//!
//! drain.start();
//! assert_eq!(service.oneshot(7).await?, "7 from a peer");
//! # Ok(()) }
//! ```

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use crate::drain::Gate;
use crate::{BoxError, Drain, Guard, Phase, track};

/// Wraps services in [`Route`].
#[derive(Clone, Debug)]
pub struct RouteLayer<F> {
    gate: Gate,
    fallback: F,
}

impl<F> RouteLayer<F> {
    /// Counts requests in `drain`, and sends them to `fallback` once it is draining.
    pub fn new(drain: &Drain, fallback: F) -> Self {
        Self { gate: Gate::new(drain), fallback }
    }
}

impl<S, F: Clone> Layer<S> for RouteLayer<F> {
    type Service = Route<S, F>;

    fn layer(&self, inner: S) -> Route<S, F> {
        Route { inner, gate: self.gate.clone(), fallback: self.fallback.clone() }
    }
}

/// Counts requests, and sends new ones to a fallback once draining. See the [module](self).
#[derive(Clone, Debug)]
pub struct Route<S, F> {
    inner: S,
    gate: Gate,
    fallback: F,
}

impl<S, F> Route<S, F> {
    /// Counts requests in `drain`, and sends them to `fallback` once it is draining.
    pub fn new(inner: S, drain: &Drain, fallback: F) -> Self {
        Self { inner, gate: Gate::new(drain), fallback }
    }

    inner_accessors!();
}

impl<S, F, R> Service<R> for Route<S, F>
where
    S: Service<R>,
    S::Error: Into<BoxError>,
    F: Service<R, Response = S::Response> + Clone,
    F::Error: Into<BoxError>,
{
    type Response = S::Response;
    type Error = BoxError;
    type Future = ResponseFuture<S::Future, F, R>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        self.gate
            .poll_ready(cx, Phase::Draining, |cx| self.inner.poll_ready(cx).map_err(Into::into))
    }

    #[inline]
    fn call(&mut self, request: R) -> Self::Future {
        match self.gate.admit() {
            Ok(guard) => ResponseFuture::admitted(guard, self.inner.call(request)),
            Err(_) => ResponseFuture::routed(
                self.gate.route(),
                Oneshot::new(self.fallback.clone(), request),
            ),
        }
    }
}

pin_project! {
    /// The future of [`Route`].
    #[must_use = "futures do nothing unless awaited"]
    pub struct ResponseFuture<Fut, F: Service<R>, R> {
        #[pin]
        path: Path<Fut, Oneshot<F, R>>,
    }
}

pin_project! {
    #[project = PathProjection]
    enum Path<A, B> {
        Admitted { #[pin] future: track::ResponseFuture<A> },
        Routed { #[pin] future: track::ResponseFuture<B> },
    }
}

impl<Fut, F: Service<R>, R> ResponseFuture<Fut, F, R> {
    #[inline]
    fn admitted(guard: Guard, future: Fut) -> Self {
        Self { path: Path::Admitted { future: track::ResponseFuture::admitted(guard, future) } }
    }

    fn routed(guard: Guard, future: Oneshot<F, R>) -> Self {
        Self { path: Path::Routed { future: track::ResponseFuture::admitted(guard, future) } }
    }
}

impl<Fut, F, R, E> Future for ResponseFuture<Fut, F, R>
where
    Fut: Future<Output = Result<F::Response, E>>,
    E: Into<BoxError>,
    F: Service<R>,
    F::Error: Into<BoxError>,
{
    type Output = Result<F::Response, BoxError>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().path.project() {
            PathProjection::Admitted { future } => future.poll(cx),
            PathProjection::Routed { future } => future.poll(cx),
        }
    }
}

impl<Fut, F: Service<R>, R> fmt::Debug for ResponseFuture<Fut, F, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}

pin_project! {
    /// Waits for a service to be ready, then calls it. Tower has one, behind more dependencies
    /// than the core may have.
    pub(crate) struct Oneshot<S: Service<R>, R> {
        #[pin]
        called: Option<S::Future>,
        waiting: Option<(S, R)>,
    }
}

impl<S: Service<R>, R> Oneshot<S, R> {
    pub(crate) fn new(service: S, request: R) -> Self {
        Self { called: None, waiting: Some((service, request)) }
    }
}

impl<S: Service<R>, R> Future for Oneshot<S, R> {
    type Output = Result<S::Response, S::Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if let Some((service, _)) = this.waiting {
            ready!(service.poll_ready(cx))?;
        }
        if let Some((mut service, request)) = this.waiting.take() {
            this.called.set(Some(service.call(request)));
        }
        this.called.as_pin_mut().expect("a service that panicked was polled again").poll(cx)
    }
}
