//! Readiness and liveness over HTTP.

use std::convert::Infallible;
use std::fmt::Display;
use std::future::{Ready, ready};
use std::task::{Context, Poll};

use bytes::Bytes;
use http::header::{ALLOW, CACHE_CONTROL, CONTENT_LENGTH};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use tower_service::Service;

use super::answer::{TextBody, plain_text};
use super::request::accepts;
use crate::Drain;

/// A readiness or liveness probe, as a service to mount at any path.
///
/// It answers GET, HEAD and OPTIONS, and forbids caching. Unlike the layer's answer, it gives the
/// reasons for a failure, so it suits a private port.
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
        ready(Ok(answer_reads(request.method(), respond(health))))
    }
}

pub(super) fn respond(health: Result<(), impl Display>) -> Response<Bytes> {
    let mut response = match health {
        Ok(()) => plain_text(StatusCode::OK, "ok\n"),
        Err(why) => plain_text(StatusCode::SERVICE_UNAVAILABLE, format!("not ready: {why}\n")),
    };
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

/// Whether this is a check of a path that load balancers commonly use. To a browser, the same path
/// may be one of the app's pages.
pub(super) fn is_usual_check<B>(request: &Request<B>) -> bool {
    let headers = request.headers();
    let is_browser = headers.contains_key("sec-fetch-site") || accepts(headers, "text/html");
    matches!(request.uri().path(), "/healthz" | "/health" | "/healthcheck" | "/ready")
        && !is_browser
}

/// Serves `response` as a resource that can only be read, and never from a cache.
pub(crate) fn answer_reads(method: &Method, mut response: Response<Bytes>) -> Response<TextBody> {
    if method == Method::HEAD {
        let length = std::mem::take(response.body_mut()).len();
        response.headers_mut().insert(CONTENT_LENGTH, length.into());
    } else if method != Method::GET && method != Method::OPTIONS {
        response = plain_text(StatusCode::METHOD_NOT_ALLOWED, "use GET, HEAD or OPTIONS\n");
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD, OPTIONS"));
    }
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response.map(TextBody)
}
