//! The service that hyper gets. It gives each request its debts, and hands hyper the layer's own
//! future, so that a request and its response pass through no other wrapper.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker, ready};

/// The body of the requests that an [`App`] gets. It is the same type as `axum::body::Body`.
pub use axum_core::body::Body;
use bytes::Bytes;
use http::{Request, Response, StatusCode, Version};
use http_body::{Frame, SizeHint};
use hyper::body::Incoming;

use super::app::App;
use super::handshake::Peer;
use super::io::Wire;
use crate::BoxError;
use crate::drain::{Event, describe_error};
use crate::http::debts::{Debt, Flag, Owed, Token};
use crate::http::{
    Answer, DrainService, Exempt, Pooled, Refuse, ResponseBody, ResponseFuture, plain_text,
};
use crate::route::Oneshot;
use crate::sync::Mutex;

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
        let mut upload = None;
        let mut request = request.map(|body| match http_body::Body::is_end_stream(&body) {
            true => Body::empty(),
            false => Upload::wrap(body, &inner.wire, &mut upload),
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
        let mut exchange = match inner.service.admit(&mut request) {
            Ok(exchange) => exchange,
            Err(detour) => return inner.service.divert(detour, request, Some(owed)),
        };
        exchange.owe(owed);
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

/// A request's body. It is a debt until it has been read or dropped, whatever became of the response.
struct Upload {
    body: Incoming,
    wire: Arc<Wire>,
    /// The exchange can excuse it.
    token: Option<Arc<Mutex<Token>>>,
}

impl Upload {
    fn wrap(body: Incoming, wire: &Arc<Wire>, shared: &mut Option<Weak<Mutex<Token>>>) -> Body {
        let token = Arc::new(Mutex::new(Token::new(&wire.debts, Debt::Upload)));
        *shared = Some(Arc::downgrade(&token));
        Body::new(Self { body, wire: wire.clone(), token: Some(token) })
    }
}

impl http_body::Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        // If the response came first, hyper signals no end until the connection's next request.
        if self.token.is_none() && self.body.is_end_stream() {
            return Poll::Ready(None);
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let has_more =
            matches!(&frame, Some(Ok(frame)) if frame.is_data()) && !self.body.is_end_stream();
        if !has_more && self.token.is_some() {
            self.wire.claim_input();
            self.token = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if self.token.is_some() {
            self.wire.debts.set(Flag::Abandoned);
        }
    }
}
