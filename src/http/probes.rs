use std::convert::Infallible;
use std::fmt::Display;
use std::future::{Ready, ready};
use std::task::{Context, Poll};

use bytes::Bytes;
use http::header::{ALLOW, CACHE_CONTROL, CONTENT_LENGTH};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use tower_service::Service;

use super::answer::{TextBody, plain_text};
use crate::Drain;

/// A readiness or liveness probe, as a service to mount at any path.
///
/// It answers GET and HEAD, and forbids caching.
///
/// ```
/// use tower_drain::{Drain, http::Probe};
///
/// let drain = Drain::new();
/// let admin: axum::Router = axum::Router::new()
///     .route_service("/readyz", Probe::readiness(&drain))
///     .route_service("/livez", Probe::liveness());
/// ```
#[derive(Clone, Debug)]
pub struct Probe {
    drain: Option<Drain>,
}

impl Probe {
    /// Answers 200 while [`Drain::readiness`] is good, and otherwise 503 with the reason.
    pub fn readiness(drain: &Drain) -> Self {
        Self { drain: Some(drain.clone()) }
    }

    /// Answers 200 to the very end: a failing liveness probe would get a draining process killed.
    pub fn liveness() -> Self {
        Self { drain: None }
    }
}

impl<B> Service<Request<B>> for Probe {
    type Response = Response<TextBody>;
    type Error = Infallible;
    type Future = Ready<Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let health = self.drain.as_ref().map_or(Ok(()), Drain::readiness);
        ready(Ok(answer(request.method(), health)))
    }
}

pub(super) fn answer(method: &Method, health: Result<(), impl Display>) -> Response<TextBody> {
    answer_reads(
        method,
        match health {
            Ok(()) => plain_text(StatusCode::OK, "ok\n"),
            Err(reason) => {
                plain_text(StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {reason}\n"))
            }
        },
    )
}

/// Serves `response` as a resource that can only be read, and never from a cache.
pub(crate) fn answer_reads(method: &Method, mut response: Response<Bytes>) -> Response<TextBody> {
    if method == Method::HEAD {
        let length = std::mem::take(response.body_mut()).len();
        response.headers_mut().insert(CONTENT_LENGTH, length.into());
    } else if method != Method::GET {
        response = plain_text(StatusCode::METHOD_NOT_ALLOWED, "use GET or HEAD\n");
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    }
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response.map(TextBody)
}
