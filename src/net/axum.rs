//! What lets a listener and the layer fit `axum::serve`.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{ConnectInfo, Request};
use axum::middleware::AddExtension;
use axum::response::Response;
use axum::serve::IncomingStream;
use axum::{Extension, serve};
use pin_project_lite::pin_project;
use socket2::{SockRef, Socket};
use tower_layer::Layer;
use tower_service::Service;

use super::connection::Connection;
use super::listener::Listener;
use crate::http::DrainService;
use crate::socket::accept::{Accept, Source};
use crate::{BoxError, Drain};

impl<L: Accept> axum::serve::Listener for Listener<L> {
    type Io = Connection<L::Io>;
    type Addr = L::Addr;

    fn accept(&mut self) -> impl Future<Output = (Self::Io, Self::Addr)> + Send {
        self.count_signal_task();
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
        let mut inner = self.clone().comparing_probes();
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

impl<S, B> Service<Request> for WithAxumBody<S>
where
    S: Service<Request, Response = Response<B>>,
    B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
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

impl<F, B, E> Future for WithAxumBody<F>
where
    F: Future<Output = Result<Response<B>, E>>,
    B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Output = Result<Response, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().inner.poll(cx).map_ok(|response| response.map(Body::new))
    }
}

type Accepting<L> = Pin<Box<dyn Future<Output = (L, Accepted<L>)> + Send>>;
type Accepted<L> = (<L as serve::Listener>::Io, <L as serve::Listener>::Addr);

/// A listener of your own inside a [`Listener`]. See [`Listener::from_axum`].
pub struct AxumListener<L: serve::Listener> {
    /// The future owns the listener, because its `accept` need not be cancel safe.
    accepting: Accepting<L>,
    address: Option<Box<L::Addr>>,
}

impl<L: serve::Listener<Addr: Clone + fmt::Debug + 'static>> Listener<AxumListener<L>> {
    /// Wraps any `axum::serve::Listener`, such as one that does TLS itself.
    ///
    /// Its accept queue and its sockets cannot be asked. So it accepts until it has been quiet for
    /// half of the closing window, and a connection counts as sent once it has taken the bytes.
    pub fn from_axum(drain: &Drain, listener: L) -> Self {
        let address = listener.local_addr().ok().map(Box::new);
        Self::new(drain, AxumListener { accepting: accept(listener), address })
    }
}

fn accept<L: serve::Listener>(mut listener: L) -> Accepting<L> {
    Box::pin(async move {
        let accepted = listener.accept().await;
        (listener, accepted)
    })
}

impl<L: serve::Listener<Addr: Clone + fmt::Debug + 'static>> Accept for AxumListener<L> {
    type Io = L::Io;
    type Addr = L::Addr;
}

impl<L: serve::Listener<Addr: Clone>> Source for AxumListener<L> {
    type Stream = L::Io;
    type Peer = L::Addr;

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Accepted<L>>> {
        let (listener, accepted) = ready!(self.accepting.as_mut().poll(cx));
        self.accepting = accept(listener);
        Poll::Ready(Ok(accepted))
    }

    fn accept_now(&self) -> io::Result<Accepted<L>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn address(&self) -> io::Result<L::Addr> {
        self.address.as_deref().cloned().ok_or(io::ErrorKind::AddrNotAvailable.into())
    }

    fn socket(&self) -> Option<SockRef<'_>> {
        None
    }

    fn from_socket(_: Socket) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl<L: serve::Listener<Addr: fmt::Debug>> fmt::Debug for AxumListener<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AxumListener").field("address", &self.address).finish_non_exhaustive()
    }
}
