//! The layer's service and its future: the path of a request up to its response's head.

use std::fmt;
use std::mem::{replace, take};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use super::answer::{self, BoxBody, REFUSED};
use super::body::ResponseBody;
use super::debts::{Debt, Owed};
use super::endless::IsEndless;
use super::exchange::{Exchange, Source};
use super::grpc;
use super::inbox::Notice;
use super::layer::{DrainLayer, Exempt, NoExemptions};
use super::pool::Pooled;
use super::probes::{self, Prober, Seen, Which};
use super::question::Question;
use super::refusal::{Refusal, Refuse, Routed, Unavailable};
use crate::Phase;
use crate::drain::State;
use crate::route::Oneshot;
use crate::sync::Arc;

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

impl<S, R, E, ReqBody, ResBody> Service<Request<ReqBody>> for DrainService<S, R, E>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>> + Clone,
    R: Refuse<ReqBody>,
    E: Exempt<ReqBody>,
    ReqBody: 'static,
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
        match self.admit(&mut request) {
            Ok(exchange) => ResponseFuture::admitted(exchange.on(None), &mut self.inner, request),
            Err(detour) => self.divert(detour, request, None),
        }
    }
}

/// Why a request was not admitted.
#[derive(Clone, Copy)]
pub(crate) enum Detour {
    Probe(Which),
    Exempt,
    Refused,
}

impl<S, R, E> DrainService<S, R, E> {
    inner_accessors!();

    /// Counts the request as work. It only borrows it, because each move would copy it.
    #[inline(always)]
    pub(crate) fn admit<B>(&self, request: &mut Request<B>) -> Result<Pooled, Detour>
    where
        E: Exempt<B>,
    {
        let (gate, settings) = (&self.layer.gate, &self.layer.settings);
        if settings.shares_drain {
            self.share_drain(request.extensions_mut());
        }
        let path = request.uri().path();
        let is_followed = gate.state().status().follows_traffic();
        let may_be_probe = is_followed
            || path == settings.readiness
            || path == settings.liveness
            || path.starts_with(grpc::HEALTH_SERVICE);
        if may_be_probe && let Some(detour) = self.as_probe(request) {
            return Err(detour);
        }
        if self.layer.exempt.exempts(request) {
            return Err(Detour::Exempt);
        }
        let is_scrape = is_followed && probes::is_scrape(request);
        let guard = if is_scrape { gate.admit_aside() } else { gate.admit() };
        let guard = guard.map_err(|_| Detour::Refused)?;
        Ok(Pooled::new(|exchange| {
            exchange.info.set(request);
            exchange.request.begin(guard, request.method(), path);
            if is_followed || settings.is_endless.is_some() {
                self.prepare(exchange, request);
            }
        }))
    }

    #[cold]
    fn share_drain(&self, extensions: &mut http::Extensions) {
        extensions.insert(self.layer.gate.drain());
    }

    #[cold]
    fn as_probe<B>(&self, request: &Request<B>) -> Option<Detour> {
        let (settings, path) = (&self.layer.settings, request.uri().path());
        if grpc::is_health_call(request) {
            return Some(Detour::Exempt);
        }
        if ![Method::GET, Method::HEAD, Method::OPTIONS].contains(request.method()) {
            return None;
        }
        if path == settings.readiness || path == settings.liveness {
            let which = if path == settings.readiness { Which::Readiness } else { Which::Liveness };
            return Some(if settings.forwards_probes {
                Detour::Exempt
            } else {
                Detour::Probe(which)
            });
        }
        let fails = settings.fails_usual_paths
            && self.layer.gate.state().is_leaving()
            && probes::is_usual_check(request);
        fails.then_some(Detour::Probe(Which::Readiness))
    }

    /// Notes what the response will need to know of the request, in the rare cases that it does.
    #[cold]
    fn prepare<B>(&self, exchange: &mut Exchange, request: &Request<B>) {
        exchange.info.tells_envoy =
            self.layer.gate.state().is_leaving() && answer::is_from_envoy(request.headers());
        // A health watch never ends by itself, whoever implements it.
        let is_watch = request.uri().path().strip_prefix(grpc::HEALTH_SERVICE) == Some("Watch");
        let always: IsEndless = |_, _, _| true;
        let is_endless = if is_watch { Some(always) } else { self.layer.settings.is_endless };
        if let Some(test) = is_endless {
            exchange.make_special().marking =
                Some(Box::new((test, request.method().clone(), request.uri().clone())));
        }
    }

    /// Answers a request that was not admitted. The inner service need not be ready.
    #[cold]
    pub(crate) fn divert<B: 'static>(
        &mut self,
        detour: Detour,
        request: Request<B>,
        mut owed: Option<Owed>,
    ) -> ResponseFuture<S, B>
    where
        S: Service<Request<B>> + Clone,
        R: Refuse<B>,
    {
        let state = self.layer.gate.state().clone();
        let mut pooled = Pooled::new(|exchange| {
            exchange.info.set(&request);
            self.prepare(exchange, &request);
        });
        let exchange = pooled.get_mut().expect("it is new");
        let answer = match detour {
            Detour::Probe(which) => self.probe(which, request),
            Detour::Exempt => Answer::Called(Box::pin(Oneshot::new(self.take_inner(), request))),
            Detour::Refused => self.refuse(request, exchange),
        };
        let is_exempt = matches!(answer, Answer::Called(_) | Answer::Asked(_));
        if is_exempt {
            exchange.exempt(&state);
        }
        // An HTTP/2 client can go on being refused for ever, so that must not keep its connection.
        let is_refused = !exchange.info.is_http1 && exchange.request.guard().is_none();
        if let Some(owed) = owed.as_mut().filter(|_| is_exempt || is_refused) {
            owed.excuse(Debt::Exempt);
        }
        ResponseFuture::other(pooled.on(owed), answer, &state)
    }

    /// Takes the inner service and leaves a clone, because the one that was polled may have a place
    /// in a queue.
    pub(crate) fn take_inner(&mut self) -> S
    where
        S: Clone,
    {
        let unpolled = self.inner.clone();
        replace(&mut self.inner, unpolled)
    }

    pub(crate) fn state(&self) -> &Arc<State> {
        self.layer.gate.state()
    }

    fn probe<B: 'static>(&mut self, which: Which, request: Request<B>) -> Answer<S, B>
    where
        S: Service<Request<B>> + Clone,
    {
        let drain = self.layer.gate.drain();
        if which == Which::Readiness
            && let Err(cause) = drain.readiness()
        {
            return Answer::Ready(probes::respond(Err(cause.kind())));
        }
        // In a stop the app's resources may be closed, and a failing liveness probe would get it killed.
        let is_routed = probes::is_routed_by_name(&request);
        let (state, settings) = (drain.state(), &self.layer.settings);
        if state.status().is_stopping() || (which == Which::Liveness && is_routed == Some(false)) {
            return Answer::Ready(probes::respond(Ok::<_, &str>(())));
        }
        let mut prober = Prober::of(&request, which, settings.number, state);
        if is_routed == Some(true) {
            prober.seen = Seen::Route;
        }
        let empty = settings.compares_probes.then(probes::empty_body).flatten();
        Answer::Asked(Question::new(prober, self.take_inner(), request, empty, state))
    }

    /// Lets the layer send the app a request of its own. That needs a feature, so only servers that
    /// need the same one call this: any dependency can turn it on for all the others.
    pub(crate) fn comparing_probes(mut self) -> Self {
        self.layer.settings.compares_probes = true;
        self
    }

    fn refuse<B>(&self, request: Request<B>, exchange: &mut Exchange) -> Answer<S, B>
    where
        S: Service<Request<B>>,
        R: Refuse<B>,
    {
        exchange.make_special().detour = Some(Notice::Refused);
        let (method, uri) = (request.method().clone(), request.uri().clone());
        match self.layer.refusal.refuse(request) {
            Refusal::Answer(mut response) => {
                exchange.make_special().marking = None;
                let _ = response.headers_mut().try_insert(REFUSED, HeaderValue::from_static("1"));
                Answer::Ready(response)
            }
            Refusal::Route(future) => {
                exchange.request.begin(self.layer.gate.route(), &method, uri.path());
                Answer::Foreign(future)
            }
        }
    }
}

impl<S: fmt::Debug, R, E> fmt::Debug for DrainService<S, R, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DrainService")
            .field("inner", &self.inner)
            .field("layer", &self.layer)
            .finish_non_exhaustive()
    }
}

pin_project! {
    /// The future of [`DrainService`].
    #[must_use = "futures do nothing unless awaited"]
    pub struct ResponseFuture<S: Service<Request<B>>, B> {
        // Fields drop in order: the handler is gone before it stops counting.
        #[pin]
        call: Call<S::Future, Box<(Answer<S, B>, Arc<State>)>>,
        exchange: Pooled,
    }
}

pin_project! {
    #[project = CallProjection]
    enum Call<F, O> {
        Admitted { #[pin] future: F },
        // It is boxed, so that ordinary requests do not pay for its size.
        Other { other: O },
        Cut,
    }
}

/// Where a response comes from, if not from a plain call of the inner service.
pub(crate) enum Answer<S: Service<Request<B>>, B> {
    /// The inner service, once it is ready.
    Called(Pin<Box<Oneshot<S, Request<B>>>>),
    /// The inner service, if the probe turns out to be its own.
    Asked(Question<S, B>),
    /// A service with another type of body.
    Foreign(Routed),
    Ready(Response<Bytes>),
}

const FINISHED: &str = "a ResponseFuture was polled after it had finished";

impl<S: Service<Request<B>>, B> ResponseFuture<S, B> {
    /// The inner future is made where it will lie, because it can be large.
    #[inline(always)]
    pub(crate) fn admitted(exchange: Pooled, inner: &mut S, request: Request<B>) -> Self {
        Self { call: Call::Admitted { future: inner.call(request) }, exchange }
    }

    #[cold]
    pub(crate) fn other(exchange: Pooled, answer: Answer<S, B>, state: &Arc<State>) -> Self {
        Self { call: Call::Other { other: Box::new((answer, state.clone())) }, exchange }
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
                if !exchange.is_ordinary_head(&response) {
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
    let (mut head, body) = response.into_parts();
    let exchange = pooled.get_mut().expect(FINISHED);
    let state = exchange.request.guard().expect(FINISHED).state().clone();
    exchange.inspect(&mut head, &state);
    Response::from_parts(head, ResponseBody::new(Some(body), pooled))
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
        let exchange = this.exchange.get_mut().expect(FINISHED);
        let (CallProjection::Other { other }, false) =
            (this.call.project(), exchange.request.is_cut())
        else {
            return Poll::Ready(Ok(self.cut()));
        };
        let (answer, state) = &mut **other;
        let Poll::Ready(response) = answer.poll(cx, exchange, state)? else {
            return exchange.poll_evicted(cx).map(|()| Ok(self.cut()));
        };
        let (mut head, inner) = response.into_parts();
        exchange.inspect(&mut head, state);
        Poll::Ready(Ok(Response::from_parts(head, ResponseBody::new(inner, take(this.exchange)))))
    }

    fn cut(self: Pin<&mut Self>) -> Response<ResponseBody<ResBody>> {
        let mut this = self.project();
        this.call.set(Call::Cut);
        let head = this.exchange.get_mut().expect(FINISHED).cut_request();
        Response::from_parts(head, ResponseBody::new(None, take(this.exchange)))
    }
}

impl<S, B, ResBody> Answer<S, B>
where
    S: Service<Request<B>, Response = Response<ResBody>>,
{
    /// A body that is not the inner service's goes into the exchange.
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        exchange: &mut Exchange,
        state: &State,
    ) -> Poll<Result<Response<Option<ResBody>>, S::Error>> {
        let wants_body = exchange.info.kind != super::request::Kind::Head;
        let text = |mut response| {
            answer::strip_body_for_head(&mut response, &exchange.info);
            response.map(BoxBody::text)
        };
        let foreign = match self {
            Self::Called(future) => return future.as_mut().poll(cx).map_ok(|it| it.map(Some)),
            Self::Asked(question) => match ready!(question.poll(cx, state)) {
                Ok(own) => return Poll::Ready(Ok(own.map(|body| wants_body.then_some(body)))),
                Err(ours) => text(ours),
            },
            Self::Foreign(future) => ready!(future.as_mut().poll(cx)),
            Self::Ready(response) => text(take(response)),
        };
        Poll::Ready(Ok(foreign.map(|body| {
            if wants_body {
                exchange.make_special().source = Source::Other(body);
            }
            None
        })))
    }
}

impl<S: Service<Request<B>>, B> fmt::Debug for ResponseFuture<S, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
