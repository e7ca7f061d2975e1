//! Asks the app a probe, and works out whether the answer comes from a route of its own.
//!
//! Most apps have no such route, and what their fallback, their auth layer or their load shedder
//! says of it must not fail the probe. So a failure is believed only if a path that no app has does
//! not fail too.

use std::any::Any;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{Method, Request, Response, Uri};
use tower_service::Service;

use super::grpc::starts_with;
use super::probes;
use crate::drain::{State, Timer};
use crate::route::Oneshot;

const NO_SUCH_PATH: &str = "/tower-drain/no-such-path";
/// Each of the two requests gets this long, so that a busy app with no route of its own does not
/// run into the prober's timeout. Kubernetes allows one second.
const PATIENCE: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Which {
    Readiness,
    Liveness,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    Unknown,
    Present,
    Absent,
}

/// What is known of one service's routes for the probes.
///
/// A service is cloned for each request, and sharing an `Arc` would make threads contend. So it has
/// only a number, and the knowledge lies in a small cache. What is pushed out is learned again.
#[derive(Clone, Copy)]
pub(super) struct AppRoutes(u32);

static CACHE: [AtomicU64; 128] = [const { AtomicU64::new(0) }; 128];

impl AppRoutes {
    pub(super) fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }

    pub(super) fn lacks(self, which: Which) -> bool {
        self.get(which) == Route::Absent
    }

    /// The entry for a probe, and the value that it has if `route` is true of this service.
    fn entry(self, which: Which, route: Route) -> (&'static AtomicU64, u64) {
        let key = u64::from(self.0) * 2 + which as u64;
        (&CACHE[key as usize % CACHE.len()], key << 2 | route as u64)
    }

    fn get(self, which: Which) -> Route {
        let is_known = |&route: &Route| {
            let (entry, value) = self.entry(which, route);
            entry.load(Relaxed) == value
        };
        [Route::Present, Route::Absent].into_iter().find(is_known).unwrap_or(Route::Unknown)
    }

    fn set(self, which: Which, route: Route) {
        let (entry, value) = self.entry(which, route);
        entry.store(value, Relaxed);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reply {
    Passes,
    /// It is a page, such as a single-page app serves for any path.
    Page,
    /// It is a redirect or a 4xx, as no probe's own route answers.
    Stranger,
    Throttled,
    Fails,
}

impl Reply {
    fn of<B, E>(result: &Result<Response<B>, E>) -> Self {
        let Ok(response) = result else { return Self::Fails };
        let kind = response.headers().get(CONTENT_TYPE);
        match response.status().as_u16() {
            408 | 429 => Self::Throttled,
            200..300 if kind.is_some_and(|kind| starts_with(kind.as_bytes(), "text/html")) => {
                Self::Page
            }
            200..300 => Self::Passes,
            500.. => Self::Fails,
            _ => Self::Stranger,
        }
    }
}

/// One request to the app.
enum Ask<S: Service<Request<B>>, B> {
    Waiting(Pin<Box<Oneshot<S, Request<B>>>>),
    /// There is no response if the app gave an error.
    Answered(Reply, Option<S::Response>),
    /// It could not be made, or has had its time.
    Unanswered,
}

impl<S: Service<Request<B>, Response = Response<ResBody>>, B, ResBody> Ask<S, B> {
    fn poll(&mut self, cx: &mut Context<'_>) {
        if let Self::Waiting(call) = self
            && let Poll::Ready(result) = call.as_mut().poll(cx)
        {
            *self = Self::Answered(Reply::of(&result), result.ok());
        }
    }

    fn reply(&self) -> Option<Reply> {
        if let Self::Answered(reply, _) = self { Some(*reply) } else { None }
    }
}

pub(crate) struct Question<S: Service<Request<B>>, B> {
    routes: AppRoutes,
    which: Which,
    known: Route,
    probe: Ask<S, B>,
    /// The same request for a path that no app has. It is made only if it is needed.
    control: Ask<S, B>,
    is_comparing: bool,
    patience: Timer,
}

impl<S: Service<Request<B>> + Clone, B: 'static> Question<S, B> {
    pub(super) fn new(
        routes: AppRoutes,
        which: Which,
        app: S,
        mut request: Request<B>,
        state: &State,
    ) -> Self {
        *request.method_mut() = Method::GET;
        let known = if is_routed(&request) { Route::Present } else { routes.get(which) };
        let ask = |app, request| Ask::Waiting(Box::pin(Oneshot::new(app, request)));
        let control = empty_body().filter(|_| known == Route::Unknown).map(|body| {
            let mut control = Request::new(body);
            *control.uri_mut() = Uri::from_static(NO_SUCH_PATH);
            *control.headers_mut() = request.headers().clone();
            *control.extensions_mut() = request.extensions().clone();
            ask(app.clone(), control)
        });
        Self {
            routes,
            which,
            known,
            probe: ask(app, request),
            control: control.unwrap_or(Ask::Unanswered),
            is_comparing: false,
            patience: Timer::after(state, PATIENCE),
        }
    }
}

impl<S: Service<Request<B>, Response = Response<ResBody>>, B, ResBody> Question<S, B> {
    /// Resolves to the app's own response, or else to the layer's.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Response<ResBody>, Response<Bytes>>> {
        self.probe.poll(cx);
        if self.known == Route::Unknown && self.probe.reply() != Some(Reply::Stranger) {
            std::task::ready!(self.poll_control(cx));
        }
        let control = self.control.reply();
        let is_app_responsive =
            matches!(control, Some(Reply::Passes | Reply::Page | Reply::Stranger));
        let (route, is_own) = match (self.known, self.probe.reply()) {
            // Any client can provoke a 4xx, and that must not hide the route from the prober.
            (Route::Present, Some(Reply::Stranger)) => (Route::Present, false),
            (_, Some(Reply::Stranger)) => (Route::Absent, false),
            (Route::Present, Some(_)) => (Route::Present, true),
            // Only the probe is slow, so it is the app's own, and the prober can time it out.
            (known, None) if known == Route::Present || is_app_responsive => return Poll::Pending,
            (_, None | Some(Reply::Throttled)) => (Route::Unknown, false),
            (_, Some(Reply::Page)) if control.is_none_or(|it| it == Reply::Page) => {
                (Route::Absent, false)
            }
            (_, Some(Reply::Passes)) if control == Some(Reply::Passes) => (Route::Unknown, true),
            (_, Some(Reply::Passes | Reply::Page)) => (Route::Present, true),
            // With nothing to compare, a false "not ready" does less harm than a false "dead".
            (_, Some(Reply::Fails)) => {
                let is_unproven = control.is_none() && self.which == Which::Readiness;
                (Route::Unknown, is_app_responsive || is_unproven)
            }
        };
        self.routes.set(self.which, route);
        Poll::Ready(match std::mem::replace(&mut self.probe, Ask::Unanswered) {
            Ask::Answered(_, Some(response)) if is_own => Ok(response),
            _ => Err(probes::respond(if is_own { Err("the app failed") } else { Ok(()) })),
        })
    }

    /// Makes the second request once the first has been answered or has had its time, and resolves
    /// when the same is true of the second.
    fn poll_control(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.is_comparing {
            if self.probe.reply().is_none() {
                std::task::ready!(self.patience.poll(cx));
            }
            self.is_comparing = true;
            self.patience.restart(PATIENCE);
        }
        self.control.poll(cx);
        if let Ask::Waiting(_) = self.control {
            std::task::ready!(self.patience.poll(cx));
            self.control = Ask::Unanswered;
        }
        Poll::Ready(())
    }
}

/// A service can be given a second request only if its type of body is known to have an empty one.
fn empty_body<B: Any>() -> Option<B> {
    let mut body = None;
    #[cfg(feature = "hyper")]
    if let Some(body) = (&mut body as &mut dyn Any).downcast_mut() {
        *body = Some(axum_core::body::Body::empty());
    }
    body.take()
}

/// Whether a router outside the layer has matched the probe to a route. That route would get a
/// second request too, whatever its path.
fn is_routed<B>(request: &Request<B>) -> bool {
    #[cfg(feature = "axum")]
    if let Some(route) = request.extensions().get::<axum::extract::MatchedPath>() {
        return route.as_str() == request.uri().path();
    }
    let _ = request;
    false
}
