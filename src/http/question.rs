//! Asks the app a probe, whether or not it has a route for it.
//!
//! 1. Once a route has passed, the prober gets whatever the app answers. Until then a 404 passes,
//! 2. and another answer counts only if a made-up path does not get it too.
//! 3. But readiness fails with the app until the app has once answered without failing.
//! 4. And only a 5xx or a hang fails liveness, and not if the app has answered it as any other path.
//! 5. All this is learned for each prober apart, so that a stranger's request teaches nothing.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Request, Response, Uri};
use tower_service::Service;

use super::probes::{self, Prober, Seen, Which};
use crate::drain::{State, Timer};
use crate::route::Oneshot;

/// Each of the two requests usually gets this long, so that a busy app with no route of its own does not
/// run into the prober's timeout. Kubernetes allows one second.
const PATIENCE: Duration = Duration::from_millis(250);

/// What tells one answer from another. An error is a 500.
#[derive(PartialEq, Eq)]
struct Reply {
    status: u16,
    kind: Option<HeaderValue>,
}

impl Reply {
    fn of<B>(response: Option<&Response<B>>) -> Self {
        Self {
            status: response.map_or(500, |it| it.status().as_u16()),
            kind: response.and_then(|it| it.headers().get(CONTENT_TYPE).cloned()),
        }
    }

    fn fails(&self) -> bool {
        matches!(self.status, 408 | 429 | 500..)
    }
}

/// One request to the app.
enum Ask<S: Service<Request<B>>, B> {
    Waiting(Pin<Box<Oneshot<S, Request<B>>>>),
    /// There is no response if the app gave an error.
    Answered(Option<S::Response>),
    Unasked,
}

impl<S: Service<Request<B>, Response = Response<ResBody>>, B, ResBody> Ask<S, B> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Option<Reply> {
        if let Self::Waiting(call) = self
            && let Poll::Ready(result) = call.as_mut().poll(cx)
        {
            *self = Self::Answered(result.ok());
        }
        if let Self::Answered(response) = self { Some(Reply::of(response.as_ref())) } else { None }
    }
}

pub(crate) struct Question<S: Service<Request<B>>, B> {
    prober: Prober,
    probe: Ask<S, B>,
    /// The same request for a made-up path. It is made only if it is needed.
    control: Ask<S, B>,
    is_comparing: bool,
    patience: Timer,
}

impl<S: Service<Request<B>> + Clone, B> Question<S, B> {
    /// There can be a second request only if there is an `empty` body for it.
    pub(super) fn new(
        prober: Prober,
        app: S,
        mut request: Request<B>,
        empty: Option<B>,
        state: &State,
    ) -> Self {
        *request.method_mut() = Method::GET;
        let ask = |app, request| Ask::Waiting(Box::pin(Oneshot::new(app, request)));
        let (head, body) = request.into_parts();
        let control = empty.zip(made_up(&head.uri)).map_or(Ask::Unasked, |(empty, uri)| {
            let mut control = Request::from_parts(head.clone(), empty);
            *control.uri_mut() = uri;
            ask(app.clone(), control)
        });
        let probe = ask(app, Request::from_parts(head, body));
        Self {
            prober,
            probe,
            control,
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
        state: &State,
    ) -> Poll<Result<Response<ResBody>, Response<Bytes>>> {
        let reply = self.probe.poll(cx);
        let is_own = ready!(self.poll_is_own(cx, reply.as_ref(), state));
        match reply {
            None if is_own => return Poll::Pending,
            Some(Reply { status: ..300, .. }) if is_own => self.prober.note(Seen::Route, state),
            Some(reply) if !is_own && !reply.fails() => self.prober.note(Seen::Answer, state),
            _ => {}
        }
        Poll::Ready(match std::mem::replace(&mut self.probe, Ask::Unasked) {
            Ask::Answered(Some(response)) if is_own => Ok(response),
            _ => Err(probes::respond(if is_own { Err("the app failed") } else { Ok(()) })),
        })
    }

    /// Whether the prober is to get `reply`, or to go on waiting for one.
    fn poll_is_own(
        &mut self,
        cx: &mut Context<'_>,
        reply: Option<&Reply>,
        state: &State,
    ) -> Poll<bool> {
        let (status, fails) = (reply.map(|it| it.status), reply.is_none_or(Reply::fails));
        let can_compare = !matches!(self.control, Ask::Unasked);
        Poll::Ready(match (self.prober.which, self.prober.seen, status) {
            (_, Seen::Route, _) | (Which::Readiness, _, Some(..300)) => true,
            (_, _, Some(404)) => false,
            (Which::Readiness, seen, _) if fails && (seen == Seen::Nothing || !can_compare) => true,
            _ if !can_compare => false,
            // A load shedder can fail one request and let the next through.
            (Which::Liveness, Seen::Answer, Some(500..)) => false,
            (Which::Liveness, Seen::Answer, None) => {
                self.patience.is_running() && self.patience.poll(cx).is_pending()
            }
            (Which::Liveness, _, Some(300..500)) => false,
            _ => {
                if !self.is_comparing {
                    if reply.is_none() {
                        ready!(self.patience.poll(cx));
                    }
                    (self.is_comparing, self.patience) = (true, Timer::after(state, PATIENCE));
                }
                // Two failures of different kinds may be one outage, but a 403 beside one is the
                // route's. Stock axum would fail the prober, so it loses nothing by a longer wait.
                let is_refusal = self.prober.which == Which::Readiness && !fails;
                let control = self.control.poll(cx);
                match self.control {
                    Ask::Waiting(_) if is_refusal => return Poll::Pending,
                    Ask::Waiting(_) => ready!(self.patience.poll(cx)),
                    _ => {}
                }
                control.is_some_and(|it| Some(&it) != reply && (is_refusal || !it.fails()))
            }
        })
    }
}

/// Only the last segment differs, so a route with a parameter takes both paths or neither.
fn made_up(uri: &Uri) -> Option<Uri> {
    let (parent, _) = uri.path().rsplit_once('/')?;
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    let mut parts = uri.clone().into_parts();
    parts.path_and_query = Some(format!("{parent}/nosuchpath{query}").parse().ok()?);
    Uri::from_parts(parts).ok()
}
