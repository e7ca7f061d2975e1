use std::convert::Infallible;
use std::future::{Ready, ready};
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use axum::Extension;
use axum::body::Body;
use axum::extract::{ConnectInfo, Request};
use axum::middleware::AddExtension;
use axum::response::Response;
use axum::serve::IncomingStream;
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use crate::http::{DrainService, ResponseBody};
use crate::net::connection::Connection;
use crate::net::listener::Listener;
use crate::socket::accept::Accept;

impl<L: Accept> axum::serve::Listener for Listener<L> {
    type Io = Connection<L::Io>;
    type Addr = L::Addr;

    fn accept(&mut self) -> impl Future<Output = (Self::Io, Self::Addr)> + Send {
        Listener::accept(self)
    }

    fn local_addr(&self) -> io::Result<L::Addr> {
        Listener::local_addr(self)
    }
}

/// Lets `axum::serve` take a whole router wrapped in the layer, as it takes a bare router. That
/// covers every route whenever it was added, and costs less than `Router::layer`.
impl<L, S, R, E> Service<IncomingStream<'_, L>> for DrainService<S, R, E>
where
    L: axum::serve::Listener,
    S: 'static,
    Self: Clone,
{
    type Response = WithAxumBody<Self>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: IncomingStream<'_, L>) -> Self::Future {
        ready(Ok(self.for_connection()))
    }
}

impl<S: 'static, R, E> DrainService<S, R, E>
where
    Self: Clone,
{
    /// Gives handlers axum's `ConnectInfo` with the listener's type of address, when this service is
    /// passed to `axum::serve`.
    pub fn with_connect_info(self) -> WithConnectInfo<Self> {
        WithConnectInfo(self)
    }

    fn for_connection(&self) -> WithAxumBody<Self> {
        let mut inner = self.clone();
        prepare_router(inner.get_mut());
        WithAxumBody { inner }
    }
}

/// If `app` is a router, turns its handlers into routes now, as `axum::serve` does. Otherwise that
/// is done again for each request.
pub(crate) fn prepare_router(app: &mut dyn std::any::Any) {
    if let Some(router) = app.downcast_mut::<axum::Router>() {
        *router = router.clone().with_state(());
    }
}

/// What [`DrainService::with_connect_info`] returns.
#[derive(Clone, Debug)]
pub struct WithConnectInfo<S>(S);

impl<L, S, R, E> Service<IncomingStream<'_, L>> for WithConnectInfo<DrainService<S, R, E>>
where
    L: axum::serve::Listener<Addr: Clone + Sync + 'static>,
    S: 'static,
    DrainService<S, R, E>: Clone,
{
    type Response = AddExtension<WithAxumBody<DrainService<S, R, E>>, ConnectInfo<L::Addr>>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, stream: IncomingStream<'_, L>) -> Self::Future {
        ready(Ok(
            Extension(ConnectInfo(stream.remote_addr().clone())).layer(self.0.for_connection())
        ))
    }
}

pin_project! {
    /// A service, or its future, whose response gets axum's own body type.
    #[derive(Clone, Debug)]
    pub struct WithAxumBody<T> {
        #[pin]
        inner: T,
    }
}

impl<S: Service<Request, Response = Response<ResponseBody<Body>>>> Service<Request>
    for WithAxumBody<S>
{
    type Response = Response;
    type Error = S::Error;
    type Future = WithAxumBody<S::Future>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Request) -> Self::Future {
        WithAxumBody { inner: self.inner.call(request) }
    }
}

impl<F: Future<Output = Result<Response<ResponseBody<Body>>, E>>, E> Future for WithAxumBody<F> {
    type Output = Result<Response, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().inner.poll(cx).map_ok(|response| response.map(Body::new))
    }
}
