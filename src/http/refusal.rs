//! What becomes of a request that arrives while draining.

use std::fmt;
use std::pin::Pin;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode};
use http_body::Body;
use tower_service::Service;

use super::answer::BoxBody;
use super::answer::plain_text;
use super::grpc::{Grpc, starts_with};
use crate::BoxError;
use crate::route::Oneshot;

const EVENT_STREAM: &str = "text/event-stream";
pub(super) const REFUSED: HeaderName = HeaderName::from_static("drain-refused");

/// Whether a response with these headers is a refusal. A refused request was never started, so it
/// is safe to send again, whatever its method.
///
/// The layer puts the header `drain-refused` on its refusals, and takes it off a response that a
/// handler has passed on from another service.
pub fn is_refusal(headers: &HeaderMap) -> bool {
    headers.contains_key(REFUSED)
}

pub(super) type Routed = Pin<Box<dyn Future<Output = Response<BoxBody>> + Send>>;

#[allow(missing_debug_implementations)]
pub enum Refusal {
    Answer(Response<Bytes>),
    Route(Routed),
}

/// A way to refuse a request: [`Unavailable`], [`RejectWith`] or [`Fallback`]. It is sealed, and
/// public for use in bounds.
pub trait Refuse<B> {
    #[doc(hidden)]
    fn refuse(&self, request: Request<B>) -> Refusal;
}

/// The default refusal: 503 with `Retry-After`, UNAVAILABLE for gRPC and gRPC-Web, or an event
/// stream with no events for a browser's `EventSource`, which then reconnects.
#[derive(Clone, Copy, Debug)]
pub struct Unavailable {
    retry_after_seconds: u64,
}

impl Unavailable {
    pub(super) fn retry_after(wait: Duration) -> Self {
        Self {
            retry_after_seconds: wait.as_secs().saturating_add((wait.subsec_nanos() > 0).into()),
        }
    }
}

impl<B> Refuse<B> for Unavailable {
    fn refuse(&self, request: Request<B>) -> Refusal {
        let mut response = match Grpc::of(request.headers()) {
            Some(grpc) => grpc.unavailable(),
            None if is_event_source(&request) => empty_event_stream(),
            None => plain_text(StatusCode::SERVICE_UNAVAILABLE, "shutting down\n"),
        };
        response.headers_mut().insert(RETRY_AFTER, self.retry_after_seconds.into());
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        Refusal::Answer(response)
    }
}

fn is_event_source<B>(request: &Request<B>) -> bool {
    let accepts = |value: &HeaderValue| starts_with(value.as_bytes(), EVENT_STREAM);
    request.method() == Method::GET && request.headers().get(ACCEPT).is_some_and(accepts)
}

/// A browser gives up on an `EventSource` after any status but 200, and reconnects after its end.
fn empty_event_stream() -> Response<Bytes> {
    let mut response = Response::new(Bytes::from_static(b": shutting down\n\n"));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(EVENT_STREAM));
    response
}

/// The refusal set by [`DrainLayer::reject_with`](super::DrainLayer::reject_with).
#[derive(Clone, Copy)]
pub struct RejectWith<F>(pub(super) F);

impl<B, F, T> Refuse<B> for RejectWith<F>
where
    F: Fn(&Request<B>) -> Response<T>,
    T: Into<Bytes>,
{
    fn refuse(&self, request: Request<B>) -> Refusal {
        Refusal::Answer((self.0)(&request).map(Into::into))
    }
}

impl<F> fmt::Debug for RejectWith<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RejectWith").finish_non_exhaustive()
    }
}

/// The refusal set by [`DrainLayer::fallback`](super::DrainLayer::fallback).
#[derive(Clone, Copy, Debug)]
pub struct Fallback<S>(pub(super) S);

impl<B, S, ResBody> Refuse<B> for Fallback<S>
where
    B: Send + 'static,
    S: Service<Request<B>, Response = Response<ResBody>> + Clone + Send + 'static,
    S::Future: Send,
    ResBody: Body<Data = Bytes> + Send + 'static,
    ResBody::Error: Into<BoxError>,
{
    fn refuse(&self, request: Request<B>) -> Refusal {
        let grpc = Grpc::of(request.headers());
        let call = Oneshot::new(self.0.clone(), request);
        Refusal::Route(Box::pin(async move {
            match call.await {
                Ok(response) => response.map(BoxBody::new),
                Err(_) => {
                    let bad_gateway =
                        || plain_text(StatusCode::BAD_GATEWAY, "the fallback failed\n");
                    grpc.map_or_else(bad_gateway, Grpc::unavailable).map(BoxBody::text)
                }
            }
        }))
    }
}
