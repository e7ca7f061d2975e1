//! Readiness and liveness over HTTP.

use std::convert::Infallible;
use std::fmt::Display;
use std::future::{Ready, ready};
use std::hash::{BuildHasher, Hash, Hasher};
use std::task::{Context, Poll};

use bytes::Bytes;
use http::header::{ALLOW, AUTHORIZATION, CACHE_CONTROL, CONTENT_LENGTH, HOST, USER_AGENT};
use http::{HeaderValue, Method, Request, Response, StatusCode};
use tower_service::Service;

use super::answer::{TextBody, plain_text};
use super::request::accepts;
use crate::Drain;
use crate::drain::State;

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

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Which {
    Readiness,
    Liveness,
}

/// What the app has shown to one prober.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Seen {
    Nothing,
    /// It has answered without failing.
    Answer,
    /// A route of its own has passed.
    Route,
}

/// A drain knows the first so many probers. Any other is always taken for a new one.
const MAX_PROBERS: usize = 256;

/// All who send one layer the same URI and headers, and so get the same answers from its app.
pub(super) struct Prober {
    key: u64,
    pub(super) which: Which,
    pub(super) seen: Seen,
}

impl Prober {
    pub(super) fn of<B>(request: &Request<B>, which: Which, layer: u32, state: &State) -> Self {
        let mut hasher = state.probers.lock().hasher().build_hasher();
        (layer, request.uri()).hash(&mut hasher);
        // The other values may differ each time, as a request's id does.
        for (name, value) in request.headers() {
            (name, [HOST, USER_AGENT, AUTHORIZATION].contains(name).then_some(value))
                .hash(&mut hasher);
        }
        let key = hasher.finish();
        let seen = match state.probers.lock().get(&key) {
            Some(true) => Seen::Route,
            Some(false) => Seen::Answer,
            None => Seen::Nothing,
        };
        Self { key, which, seen }
    }

    pub(super) fn note(&self, seen: Seen, state: &State) {
        let mut probers = state.probers.lock();
        if probers.len() < MAX_PROBERS || probers.contains_key(&self.key) {
            probers.insert(self.key, seen == Seen::Route);
        }
    }
}

/// Whether a router outside the layer has matched the request to a route of that very path, if it
/// has matched it to any.
pub(super) fn is_routed_by_name<B>(request: &Request<B>) -> Option<bool> {
    #[cfg(feature = "axum")]
    if let Some(route) = request.extensions().get::<axum::extract::MatchedPath>() {
        return Some(route.as_str().ends_with(request.uri().path()));
    }
    let _ = request;
    None
}

/// An empty body, if `B` is axum's.
pub(super) fn empty_body<B: 'static>() -> Option<B> {
    let mut body = None;
    #[cfg(feature = "hyper")]
    if let Some(body) = (&mut body as &mut dyn std::any::Any).downcast_mut() {
        *body = Some(axum_core::body::Body::empty());
    }
    body.take()
}

/// Whether this is a check of a path that load balancers commonly use. To a browser, or to a client
/// with a query or credentials, the same path may be a part of the app's business.
pub(super) fn is_usual_check<B>(request: &Request<B>) -> bool {
    const OF_CUSTOMERS: [&str; 7] =
        ["auth", "cookie", "key", "token", "session", "signature", "sec-fetch-site"];
    let (uri, headers) = (request.uri(), request.headers());
    matches!(uri.path(), "/healthz" | "/health" | "/healthcheck" | "/ready")
        && uri.query().is_none()
        && !accepts(headers, "text/html")
        && !headers.keys().any(|name| OF_CUSTOMERS.iter().any(|word| name.as_str().contains(word)))
}

/// Whether this is a collector of metrics, which asks each instance whatever its readiness.
#[cold]
pub(super) fn is_scrape<B>(request: &Request<B>) -> bool {
    request.method() == Method::GET
        && (request.uri().path() == "/metrics"
            || request.headers().contains_key("x-prometheus-scrape-timeout-seconds"))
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
