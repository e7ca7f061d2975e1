//! What becomes of a request that arrives while draining.

use std::pin::Pin;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body::Body;
use tower_service::Service;

use super::answer::BoxBody;
use super::answer::plain_text;
use super::grpc::Grpc;
use super::request::{EVENT_STREAM, accepts_events};
use crate::BoxError;
use crate::route::Oneshot;

pub(crate) type Routed = Pin<Box<dyn Future<Output = Response<BoxBody>> + Send>>;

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
            None if request.method() == Method::GET && accepts_events(request.headers()) => {
                empty_event_stream()
            }
            None => plain_text(StatusCode::SERVICE_UNAVAILABLE, "shutting down\n"),
        };
        response.headers_mut().insert(RETRY_AFTER, self.retry_after_seconds.into());
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        Refusal::Answer(response)
    }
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

opaque_debug!(RejectWith<F>);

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
