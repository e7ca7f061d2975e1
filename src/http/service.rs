use std::fmt;
use std::mem::take;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Extensions, HeaderValue, Method, Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use super::answer::BoxBody;
use super::body::ResponseBody;
use super::exchange::{Exchange, Pooled, Source};
use super::grpc::HEALTH_SERVICE;
use super::layer::{DrainLayer, Exempt, ExemptGuard, Forwarded, NoExemptions};
use super::notice::Notice;
use super::refusal::{REFUSED, Refusal, Refuse, Routed, Unavailable};
use super::{answer, probes};
use crate::drain::State;
use crate::route::Oneshot;
use crate::sync::Arc;
use crate::{Guard, Phase};

/// The service that [`DrainLayer`] makes.
#[derive(Clone)]
pub struct DrainService<S, R = Unavailable, E = NoExemptions> {
    inner: S,
    layer: DrainLayer<R, E>,
}

impl<S, R: Clone, E: Clone> Layer<S> for DrainLayer<R, E> {
    type Service = DrainService<S, R, E>;

    #[inline]
    fn layer(&self, inner: S) -> Self::Service {
        DrainService { inner, layer: self.clone() }
    }
}

impl<S, R, E> DrainService<S, R, E> {
    inner_accessors!();
}

impl<S, R, E, ReqBody, ResBody> Service<Request<ReqBody>> for DrainService<S, R, E>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>> + Clone,
    R: Refuse<ReqBody>,
    E: Exempt<ReqBody>,
    ResBody: Body<Data = Bytes>,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, ReqBody>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.layer.gate.poll_ready(cx, Phase::Draining, |cx| self.inner.poll_ready(cx))
    }

    #[inline]
    fn call(&mut self, mut request: Request<ReqBody>) -> Self::Future {
        if self.layer.settings.shares_drain {
            self.share_drain(request.extensions_mut());
        }
        let path = request.uri().path();
        if self.is_probe(request.method(), path)
            || path.starts_with(HEALTH_SERVICE)
            || self.layer.exempt.exempts(&request)
        {
            return self.call_exempt(request);
        }
        let Ok(guard) = self.layer.gate.admit() else {
            return self.refuse(request);
        };
        let exchange =
            self.begin(&request, |exchange| exchange.request.begin(guard, request.method(), path));
        ResponseFuture::admitted(exchange, &mut self.inner, request)
    }
}

impl<S, R, E> DrainService<S, R, E> {
    #[inline]
    fn is_probe(&self, method: &Method, path: &str) -> bool {
        let settings = &self.layer.settings;
        (path == settings.readiness || path == settings.liveness)
            && (method == Method::GET || method == Method::HEAD)
    }

    #[cold]
    fn share_drain(&self, extensions: &mut Extensions) {
        extensions.insert(self.layer.gate.drain());
    }

    #[inline]
    fn begin<B>(&self, request: &Request<B>, then: impl FnOnce(&mut Exchange)) -> Pooled {
        let (settings, state) = (&self.layer.settings, self.layer.gate.state());
        Pooled::new(|exchange| {
            exchange.info.set(request, settings.is_in_server);
            exchange.is_endless = settings.is_endless;
            if state.status().is_stopping() {
                exchange.info.tells_envoy =
                    state.is_leaving() && answer::is_from_envoy(request.headers());
            }
            then(exchange);
        })
    }

    /// The layer's own answer to a probe, or `None` if that is left to the inner service.
    fn answer_probe(&self, method: &Method, path: &str) -> Option<Response<Bytes>> {
        let settings = &self.layer.settings;
        if settings.forwarded == Forwarded::Both || !self.is_probe(method, path) {
            return None;
        }
        let is_readiness = path == settings.readiness;
        let health = if is_readiness { self.layer.gate.state().readiness() } else { Ok(()) };
        if is_readiness && health.is_ok() && settings.forwarded == Forwarded::ReadinessWhileReady {
            return None;
        }
        let shown = |reason: crate::NotReady| {
            if settings.shows_reasons { reason.to_string() } else { "see the log".to_owned() }
        };
        Some(probes::answer(method, health.map_err(shown)).map(|body| body.0))
    }

    #[cold]
    fn call_exempt<B>(&mut self, request: Request<B>) -> ResponseFuture<S, B>
    where
        S: Service<Request<B>> + Clone,
    {
        let (state, path) = (self.layer.gate.state().clone(), request.uri().path());
        if let Some(response) = self.answer_probe(request.method(), path) {
            return ResponseFuture::other(
                self.begin(&request, |_| ()),
                Other { answer: Answer::Ready(response), state },
            );
        }
        let exchange = self.begin(&request, |exchange| {
            // A health watch never ends by itself, whoever implements it.
            if path.strip_prefix(HEALTH_SERVICE) == Some("Watch") {
                exchange.is_endless = Some(|_| true);
            }
            let extras = exchange.extras();
            (extras.notice, extras.exempt) = (Some(Notice::Exempt), Some(ExemptGuard::new(&state)));
        });
        let answer = if state.status().reached(Phase::Draining) {
            let unpolled = self.inner.clone();
            let service = std::mem::replace(&mut self.inner, unpolled);
            Answer::Unready(Box::pin(Oneshot::new(service, request)))
        } else {
            Answer::Called(Box::pin(self.inner.call(request)))
        };
        ResponseFuture::other(exchange, Other { answer, state })
    }

    #[cold]
    fn refuse<B>(&self, request: Request<B>) -> ResponseFuture<S, B>
    where
        S: Service<Request<B>>,
        R: Refuse<B>,
    {
        let gate = &self.layer.gate;
        let mut exchange =
            self.begin(&request, |exchange| exchange.extras().notice = Some(Notice::Refused));
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let answer = match self.layer.refusal.refuse(request) {
            Refusal::Answer(mut response) => {
                let _ = response.headers_mut().try_insert(REFUSED, HeaderValue::from_static("1"));
                Answer::Ready(response)
            }
            Refusal::Route(future) => {
                if let Some(exchange) = exchange.get_mut() {
                    exchange.request.begin(gate.route(), &method, uri.path());
                }
                Answer::Routed(future)
            }
        };
        ResponseFuture::other(exchange, Other { answer, state: gate.state().clone() })
    }
}

impl<S: fmt::Debug, R, E> fmt::Debug for DrainService<S, R, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DrainService")
            .field("inner", &self.inner)
            .field("layer", &self.layer)
            .finish()
    }
}

pin_project! {
    /// The future of [`DrainService`](super::DrainService).
    #[must_use = "futures do nothing unless awaited"]
    pub struct ResponseFuture<S: Service<Request<B>>, B> {
        // Fields drop in order: the handler is gone before it stops counting.
        #[pin]
        call: Call<S::Future, Box<Other<S, B>>>,
        exchange: Pooled,
    }
}

pin_project! {
    #[project = CallProjection]
    enum Call<F, O> {
        Admitted { #[pin] future: F },
        Other { other: O },
        Done,
    }
}

/// Any request that was not admitted. It is boxed, so that the others do not pay for its size.
pub(super) struct Other<S: Service<Request<B>>, B> {
    pub(super) answer: Answer<S, B>,
    pub(super) state: Arc<State>,
}

pub(super) enum Answer<S: Service<Request<B>>, B> {
    Called(Pin<Box<S::Future>>),
    /// `poll_ready` may not have asked the inner service.
    Unready(Pin<Box<Oneshot<S, Request<B>>>>),
    Routed(Routed),
    Ready(Response<Bytes>),
}

impl<S: Service<Request<B>>, B> ResponseFuture<S, B> {
    /// The inner future is made where it will lie, because it can be large.
    #[inline(always)]
    pub(super) fn admitted(exchange: Pooled, inner: &mut S, request: Request<B>) -> Self {
        Self { call: Call::Admitted { future: inner.call(request) }, exchange }
    }

    pub(super) fn other(exchange: Pooled, other: Other<S, B>) -> Self {
        Self { call: Call::Other { other: Box::new(other) }, exchange }
    }
}

impl<S, B, ResBody> Future for ResponseFuture<S, B>
where
    S: Service<Request<B>, Response = Response<ResBody>>,
{
    type Output = Result<Response<ResponseBody<ResBody>>, S::Error>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.as_mut().project();
        let (CallProjection::Admitted { future }, Some(exchange)) = (
            this.call.project(),
            this.exchange.get_mut().filter(|exchange| !exchange.request.is_cut()),
        ) else {
            return self.poll_other(cx);
        };
        match future.poll(cx) {
            Poll::Ready(Ok(response)) => {
                let is_ordinary =
                    |guard: &Guard| answer::is_ordinary(&response, &exchange.info, guard.status());
                if exchange.is_endless.is_some()
                    || !exchange.request.guard().is_some_and(is_ordinary)
                {
                    return Poll::Ready(Ok(finish(response, take(this.exchange))));
                }
                Poll::Ready(Ok(
                    response.map(|body| ResponseBody::new(Some(body), take(this.exchange)))
                ))
            }
            Poll::Ready(Err(error)) => {
                exchange.request.release();
                Poll::Ready(Err(error))
            }
            Poll::Pending => {
                exchange.request.wait(cx);
                Poll::Pending
            }
        }
    }
}

/// Finishes the response to an admitted request, if it is not an ordinary one.
#[cold]
fn finish<B>(response: Response<B>, mut pooled: Pooled) -> Response<ResponseBody<B>> {
    let (mut parts, body) = response.into_parts();
    answer::disown_foreign_refusal(&mut parts);
    if let Some(exchange) = pooled.get_mut()
        && let Some(state) = exchange.request.guard().map(|guard| guard.state().clone())
    {
        exchange.inspect(&mut parts, &state);
    }
    Response::from_parts(parts, ResponseBody::new(Some(body), pooled))
}

impl<S, B, ResBody> ResponseFuture<S, B>
where
    S: Service<Request<B>, Response = Response<ResBody>>,
{
    #[cold]
    fn poll_other(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<<Self as Future>::Output> {
        let this = self.as_mut().project();
        let Some(exchange) = this.exchange.get_mut() else { return Poll::Pending };
        if let Some(guard) = exchange.request.guard().filter(|guard| guard.is_cut()) {
            let state = guard.state().clone();
            return self.cut(&state).map(Ok);
        }
        let CallProjection::Other { other } = this.call.project() else { return Poll::Pending };
        let own = |response: Response<ResBody>| response.map(|body| (Some(body), Source::Inner));
        let foreign =
            |response: Response<BoxBody>| response.map(|body| (None, Source::Other(body)));
        let polled = match &mut other.answer {
            Answer::Called(future) => future.as_mut().poll(cx)?.map(own),
            Answer::Unready(future) => future.as_mut().poll(cx)?.map(own),
            Answer::Routed(future) => future.as_mut().poll(cx).map(foreign),
            Answer::Ready(response) => {
                answer::strip_body_for_head(response, &exchange.info);
                Poll::Ready(foreign(take(response).map(BoxBody::text)))
            }
        };
        let Poll::Ready(response) = polled else {
            if exchange.extras().exempt.as_mut().is_some_and(|exempt| exempt.is_evicted(cx)) {
                let state = other.state.clone();
                return self.cut(&state).map(Ok);
            }
            exchange.extras().notice.clone().inspect(|notice| exchange.post(notice));
            exchange.request.wait(cx);
            return Poll::Pending;
        };
        let (mut parts, (inner, source)) = response.into_parts();
        if exchange.extras().exempt.is_some() {
            answer::disown_foreign_refusal(&mut parts);
        }
        if !exchange.info.is_head() {
            exchange.extras().source = source;
        }
        exchange.inspect(&mut parts, &other.state);
        Poll::Ready(Ok(Response::from_parts(parts, ResponseBody::new(inner, take(this.exchange)))))
    }

    fn cut(self: Pin<&mut Self>, state: &State) -> Poll<Response<ResponseBody<ResBody>>> {
        let mut this = self.project();
        this.call.set(Call::Done);
        let Some(parts) = this.exchange.get_mut().map(|exchange| exchange.cut_request(state))
        else {
            return Poll::Pending;
        };
        Poll::Ready(Response::from_parts(parts, ResponseBody::new(None, take(this.exchange))))
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
