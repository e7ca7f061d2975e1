//! The service that hyper gets. It gives each request its debts, and hands hyper the layer's own
//! future, so that a request and its response pass through no other wrapper.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::{Request, Response, StatusCode, Version};
use hyper::body::Incoming;

use super::app::{App, Body};
use super::handshake::Peer;
use super::io::Wire;
use super::upload::Upload;
use crate::BoxError;
use crate::drain::{Event, describe_error};
use crate::http::debts::{Debt, Owed, Token};
use crate::http::{
    Answer, DrainService, Exempt, Pooled, Refuse, ResponseBody, ResponseFuture, plain_text,
};
use crate::route::Oneshot;

/// Only the connection's task calls it, so the app is not cloned for each request.
pub(super) struct Service<S, R, E>(RefCell<Inner<S, R, E>>);

struct Inner<S, R, E> {
    service: DrainService<S, R, E>,
    wire: Arc<Wire>,
    peer: Peer,
}

impl<S, R, E> Service<S, R, E> {
    pub(super) fn new(service: DrainService<S, R, E>, wire: &Arc<Wire>, peer: Peer) -> Self {
        Self(RefCell::new(Inner { service, wire: wire.clone(), peer }))
    }
}

impl<S: App, R: Refuse<Body>, E: Exempt<Body>> hyper::service::Service<Request<Incoming>>
    for Service<S, R, E>
{
    type Response = Response<ResponseBody<S::Body>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, Body>;

    #[inline]
    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let inner = &mut *self.0.borrow_mut();
        let (mut upload, version) = (None, request.version());
        let mut request = request.map(|body| match http_body::Body::is_end_stream(&body) {
            true => Body::empty(),
            false => Upload::wrap(body, version, &inner.wire, &mut upload),
        });
        inner.wire.claim_input();
        if inner.wire.is_closed() {
            return inner.too_late();
        }
        if !inner.peer.for_all.is_empty() {
            request.extensions_mut().extend(inner.peer.for_all.clone());
        }
        #[cfg(feature = "tonic")]
        let grpc = match *request.method() {
            http::Method::POST => {
                super::grpc::Call::begin(&mut request, &inner.wire, &mut inner.peer)
            }
            _ => None,
        };
        let owed = Owed { response: Token::new(&inner.wire.debts, Debt::Request), upload };
        let exchange = match inner.service.admit(&mut request) {
            Ok(exchange) => exchange.on(Some(owed)),
            Err(detour) => return inner.service.divert(detour, request, Some(owed)),
        };
        #[cfg(feature = "tonic")]
        if let Some(call) = grpc.filter(super::grpc::Call::needs_watching::<S::Error>) {
            let answer =
                Answer::Foreign(call.watch(Oneshot::new(inner.service.take_inner(), request)));
            return ResponseFuture::other(exchange, answer, inner.service.state());
        }
        if request.version() <= Version::HTTP_11 {
            inner.call_app(exchange, request)
        } else {
            inner.call_app_for_stream(exchange, request)
        }
    }
}

impl<S: App, R, E> Inner<S, R, E> {
    /// A request that has arrived is admitted at once, however long it has to queue for the app.
    #[inline(always)]
    fn call_app(&mut self, exchange: Pooled, request: Request<Body>) -> ResponseFuture<S, Body> {
        let answer =
            match self.service.get_mut().poll_ready(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(Ok(())) => {
                    return ResponseFuture::admitted(exchange, self.service.get_mut(), request);
                }
                Poll::Ready(Err(error)) => Answer::Ready(failed(error.into())),
                Poll::Pending => {
                    Answer::Called(Box::pin(Oneshot::new(self.service.take_inner(), request)))
                }
            };
        ResponseFuture::other(exchange, answer, self.service.state())
    }

    /// This runs in the connection's task, where a panic would end every stream. So the panic waits
    /// for the stream's own task.
    #[inline(never)]
    fn call_app_for_stream(
        &mut self,
        exchange: Pooled,
        request: Request<Body>,
    ) -> ResponseFuture<S, Body> {
        catch_unwind(AssertUnwindSafe(|| self.call_app(exchange, request))).unwrap_or_else(
            |panic| {
                let answer = Answer::Foreign(Box::pin(async move { resume_unwind(panic) }));
                ResponseFuture::other(Pooled::detached(), answer, self.service.state())
            },
        )
    }

    /// The request has crossed the FIN, so its answer goes nowhere.
    #[cold]
    fn too_late(&self) -> ResponseFuture<S, Body> {
        self.service.state().record(Event::TooLate);
        let answer = Answer::Ready(plain_text(StatusCode::SERVICE_UNAVAILABLE, ""));
        ResponseFuture::other(Pooled::detached(), answer, self.service.state())
    }
}

#[cold]
fn failed(error: BoxError) -> Response<Bytes> {
    log!(error, "the app cannot take requests: {}", describe_error(&*error));
    plain_text(StatusCode::INTERNAL_SERVER_ERROR, "")
}
