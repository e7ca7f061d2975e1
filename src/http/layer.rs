//! The layer and its settings.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::response::Parts;
use http::{Method, Request, Response};

use super::endless::IsEndless;
use super::refusal::{Fallback, RejectWith, Unavailable};
use crate::Drain;
use crate::drain::Gate;

/// Drains an HTTP or gRPC service. See the [module](super).
///
/// The settings are held by value, so the clone of the service that each request makes shares no
/// reference count with other threads.
#[derive(Clone)]
#[must_use = "a layer does nothing until it wraps a service"]
pub struct DrainLayer<R = Unavailable, E = NoExemptions> {
    pub(super) gate: Gate,
    pub(super) settings: Settings,
    pub(super) refusal: R,
    pub(super) exempt: E,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    /// It tells the probers of two layers on one drain apart.
    pub(super) number: u32,
    pub(super) readiness: &'static str,
    pub(super) liveness: &'static str,
    pub(super) forwards_probes: bool,
    pub(super) compares_probes: bool,
    pub(super) fails_usual_paths: bool,
    pub(super) shares_drain: bool,
    pub(super) is_endless: Option<IsEndless>,
}

impl DrainLayer {
    /// Counts requests in `drain`, and refuses them once it is draining.
    pub fn new(drain: &Drain) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        drain.state().mark_gated();
        Self {
            gate: Gate::new(drain),
            settings: Settings {
                number: NEXT.fetch_add(1, Relaxed),
                readiness: "/readyz",
                liveness: "/livez",
                forwards_probes: false,
                compares_probes: false,
                fails_usual_paths: true,
                shares_drain: false,
                is_endless: None,
            },
            refusal: Unavailable::retry_after(Duration::from_secs(1)),
            exempt: NoExemptions,
        }
    }
}

impl<E> DrainLayer<Unavailable, E> {
    /// Sets the `Retry-After` of a refusal, rounded up to seconds. The default is one second.
    pub fn retry_after(self, wait: Duration) -> Self {
        self.refusing(Unavailable::retry_after(wait))
    }

    /// Replaces the response to a refused request, gRPC included.
    ///
    /// ```
    /// # use axum::{extract::Request, http::{HeaderValue, Response, StatusCode}};
    /// # use tower_drain::{Drain, http::DrainLayer};
    /// let layer = DrainLayer::new(&Drain::new()).reject_with(|_: &Request| {
    ///     let mut response = Response::new("");
    ///     *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    ///     response.headers_mut().insert("fly-replay", HeaderValue::from_static("elsewhere=true"));
    ///     response
    /// });
    /// ```
    pub fn reject_with<F, B, T>(self, respond: F) -> DrainLayer<RejectWith<F>, E>
    where
        F: Fn(&Request<B>) -> Response<T>,
        T: Into<Bytes>,
    {
        self.refusing(RejectWith(respond))
    }

    /// Sends refused requests, intact, to `service`: a client for another instance, say.
    ///
    /// Its body and error types need not match the inner service's. An error becomes a 502, or
    /// UNAVAILABLE for gRPC, so log it inside the fallback. As with [`Route`](crate::route), a
    /// routed request holds up the exit, but not [`Drain::drained`].
    pub fn fallback<S>(self, service: S) -> DrainLayer<Fallback<S>, E> {
        self.refusing(Fallback(service))
    }

    fn refusing<R>(self, refusal: R) -> DrainLayer<R, E> {
        DrainLayer { gate: self.gate, settings: self.settings, refusal, exempt: self.exempt }
    }
}

impl<R> DrainLayer<R, NoExemptions> {
    /// Lets the requests that match through at any time, uncounted. Nothing waits for them, and
    /// they may run after resources have closed.
    ///
    /// ```
    /// # use axum::extract::Request;
    /// # use tower_drain::{Drain, http::DrainLayer};
    /// let layer = DrainLayer::new(&Drain::new()).exempt(|request: &Request| request.uri().path() == "/metrics");
    /// ```
    pub fn exempt<F, B>(self, predicate: F) -> DrainLayer<R, F>
    where
        F: Fn(&Request<B>) -> bool,
    {
        DrainLayer {
            gate: self.gate,
            settings: self.settings,
            refusal: self.refusal,
            exempt: predicate,
        }
    }
}

impl<R, E> DrainLayer<R, E> {
    /// Moves the probes from `/readyz` and `/livez`, and leaves `/healthz`, `/health`, `/healthcheck`
    /// and `/ready` to the inner service even in a stop.
    ///
    /// Leak a path that comes from configuration: sharing it would cost every request.
    pub fn probe_paths(mut self, readiness: &'static str, liveness: &'static str) -> Self {
        self.settings = Settings { readiness, liveness, fails_usual_paths: false, ..self.settings };
        self
    }

    /// Leaves both probes to the inner service alone, so they pass during a stop unless it fails
    /// them. They stay [exempt](Self::exempt).
    pub fn forward_probes(mut self) -> Self {
        self.settings.forwards_probes = true;
        self
    }

    /// Treats a response as [`Endless`](super::Endless) if it is a success or an upgrade, and the
    /// predicate holds for its request's method and path and its own head. It is for streams and
    /// WebSockets that another crate makes. It costs each request an allocation.
    ///
    /// ```
    /// # use tower_drain::{Drain, http::DrainLayer};
    /// // The same path answers calls with event streams too, and those have to run to their end.
    /// let layer = DrainLayer::new(&Drain::new()).endless_if(|method, path, _| method == "GET" && path == "/mcp");
    /// ```
    pub fn endless_if(mut self, predicate: fn(&Method, &str, &Parts) -> bool) -> Self {
        self.settings.is_endless = Some(predicate);
        self
    }

    /// Puts the [`Drain`] in each request's extensions, which costs the request an insertion.
    ///
    /// An axum handler can then take a `Drain` or a [`Guard`](crate::Guard) as an argument. A tonic
    /// handler calls `request.extensions().get::<Drain>()`.
    ///
    /// ```
    /// # use axum::extract::WebSocketUpgrade;
    /// # async fn chat(_: axum::extract::ws::WebSocket) {}
    /// # async fn save_transcript() {}
    /// async fn handler(guard: tower_drain::Guard, upgrade: WebSocketUpgrade) -> axum::response::Response {
    ///     upgrade.on_upgrade(async |socket| {
    ///         chat(socket).await;
    ///         save_transcript().await;
    ///         drop(guard);
    ///     })
    /// }
    /// # let _: axum::Router = axum::Router::new().route("/", axum::routing::get(handler));
    /// ```
    pub fn share_drain(mut self) -> Self {
        self.settings.shares_drain = true;
        self
    }

    /// The same layer, for another drain.
    pub(crate) fn for_drain(self, drain: &Drain) -> Self {
        drain.state().mark_gated();
        Self { gate: Gate::new(drain), ..self }
    }
}

opaque_debug!(DrainLayer<R, E>, gate, settings);

/// Picks the requests that [`DrainLayer`](super::DrainLayer) neither counts nor refuses. Closures
/// implement it, and it is public for use in bounds.
pub trait Exempt<B> {
    /// Whether `request` is exempt.
    fn exempts(&self, request: &Request<B>) -> bool;
}

/// The default for [`DrainLayer::exempt`](super::DrainLayer::exempt): only probes are exempt.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct NoExemptions;

impl<B> Exempt<B> for NoExemptions {
    #[inline]
    fn exempts(&self, _: &Request<B>) -> bool {
        false
    }
}

impl<B, F: Fn(&Request<B>) -> bool> Exempt<B> for F {
    #[inline]
    fn exempts(&self, request: &Request<B>) -> bool {
        self(request)
    }
}
