//! What the layer keeps for one request, from its call to the end of its body.

use std::cell::RefCell;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderValue, Method, Response, StatusCode, Uri, header};

use super::answer::{self, BoxBody};
use super::debts::{Debt, Flag, Offer, Owed, Token, Upgrade};
use super::endless::{self, Ending, Expiry, IsEndless, Polled};
use super::grpc::Grpc;
use super::notice::Notice;
use super::request::{Kind, RequestGuard, RequestInfo};
use crate::drain::{Event, Link, LinkKind, State, Status, Until, error_chain};
use crate::{BoxError, Cut, Phase, Wait};

/// A shorter HTTP/2 body is taken to fit the client's window, unless a stop is under way. This is a
/// quarter of the default window, and spares small responses an allocation.
pub(crate) const FITS_A_WINDOW: u32 = 16 * 1024;
/// A shorter HTTP/1 body is taken to fit the socket's buffers.
const FITS_A_SOCKET: u32 = 64 * 1024;

#[derive(Default)]
pub(super) struct Exchange {
    pub(super) request: RequestGuard,
    pub(super) info: RequestInfo,
    /// Only this crate's server gives a request debts.
    owed: Option<Owed>,
    /// How much more of the body can pass before it may have to wait for its client.
    unfollowed: usize,
    pub(super) extras: Option<Box<Extras>>,
}

/// What few exchanges need.
#[derive(Default)]
pub(super) struct Extras {
    pub(super) source: Source,
    /// The layer's test for an endless response, and the request to give it.
    pub(super) marking: Option<(IsEndless, Method, Uri)>,
    pub(super) ending: Option<Ending>,
    pub(super) exempt: Option<ExemptGuard>,
    /// What a stock connection has yet to be told.
    pub(super) notice: Option<Notice>,
    course: Course,
    unsent: Option<Unsent>,
    tunnel: Option<Offer>,
}

/// Where the frames come from.
#[derive(Default)]
pub(super) enum Source {
    #[default]
    Inner,
    Other(BoxBody),
    Cut,
}

/// How a response comes to its end.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Course {
    #[default]
    Finite,
    /// It is an event stream with no mark, and is ended at the last call.
    Subscription,
    /// It is marked, and is ended when it is dismissed.
    Endless,
}

/// hyper drops a body once it has queued the last chunk. On HTTP/2 that chunk can then wait on flow
/// control, unseen. So the chunks share this, and the body leaves its guard and its debt in it.
type Unsent = Arc<OnceLock<(RequestGuard, Option<Token>)>>;

/// The request.
impl Exchange {
    #[inline]
    pub(super) fn begin<B>(&mut self, request: &http::Request<B>) {
        self.info.set(request);
        self.unfollowed = if self.info.is_http1 { FITS_A_SOCKET } else { FITS_A_WINDOW } as usize;
    }

    #[inline]
    fn owe(&mut self, owed: Owed) {
        self.unfollowed = if self.info.is_http1 { usize::MAX } else { 0 };
        self.owed.get_or_insert(owed);
    }

    /// As `owe`, for a request that was not admitted.
    pub(super) fn owe_unadmitted(&mut self, mut owed: Owed) {
        // An HTTP/2 client can go on being refused for ever, so that must not keep its connection.
        let is_refused = !self.info.is_http1 && self.request.guard().is_none();
        if is_refused || self.extras().exempt.is_some() {
            owed.excuse(Debt::Exempt);
        }
        self.owe(owed);
    }

    pub(super) fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }
}

/// The response's head.
impl Exchange {
    /// Whether [`inspect`](Self::inspect) would leave this response as it is, as it does nearly all.
    #[inline]
    pub(super) fn is_ordinary_head<B>(&self, response: &Response<B>) -> bool {
        self.request.guard().is_some_and(|guard| guard.status().is_in_service())
            && self.extras.is_none()
            && matches!(self.info.kind, Kind::Plain | Kind::Head)
            && !self.is_retiring()
            && response.extensions().is_empty()
            && response.status() != StatusCode::SWITCHING_PROTOCOLS
            && !answer::is_refusal(response.headers())
    }

    #[inline]
    fn is_retiring(&self) -> bool {
        self.owed.as_ref().is_some_and(|owed| owed.response.debts.is(Flag::Retiring))
    }

    /// Adjusts the head of a response, and notes what its body will need.
    pub(super) fn inspect(&mut self, head: &mut Parts, state: &Arc<State>) {
        let marking = self.extras.as_mut().and_then(|extras| extras.marking.take());
        let is_marked = endless::is_marked(head, marking);
        // A layer or a handler further in knows more than this one does.
        let inner = head.extensions.remove::<Notice>();
        let own = self.extras.as_ref().and_then(|extras| extras.notice.clone());
        if !matches!((&own, &inner), (Some(Notice::Refused), _) | (_, Some(Notice::Refused))) {
            answer::disown_refusal(head);
        }
        let is_upgrade = head.status == StatusCode::SWITCHING_PROTOCOLS
            || (self.info.kind == Kind::Connect && head.status.is_success());
        let is_leaving = !state.status().is_in_service() || self.is_retiring();
        // curl and Node give up on an upload at a response that closes, and report success.
        let is_uploading = self.owed.as_ref().is_some_and(Owed::is_uploading);
        answer::send_away(head, &self.info, is_leaving && !is_upgrade && !is_uploading);

        let notice = if is_upgrade {
            Some(self.upgrade(head, inner, is_marked))
        } else if is_marked || matches!(inner, Some(Notice::Endless)) {
            // An inner notice means that the stream is being ended further in.
            if !matches!(inner, Some(Notice::Endless)) {
                self.extras().ending = Some(Ending::when_dismissed(state, head));
            }
            let expires_at = self.owed.as_ref().and_then(|owed| owed.response.debts.expires_at);
            if let (Some(at), Some(Expiry(expiry))) = (expires_at, head.extensions.get()) {
                expiry.get_or_init(|| at);
            }
            self.set_course(Course::Endless, Debt::Endless);
            Some(Notice::Endless)
        } else if own.is_none() && self.info.kind == Kind::Subscribe && endless::is_events(head) {
            self.extras().ending = Some(Ending::at_last_call(state, &head.headers));
            self.set_course(Course::Subscription, Debt::Subscription);
            None
        } else {
            own
        };
        if let Some(notice) = notice.filter(|_| self.owed.is_none()) {
            head.extensions.insert(notice.clone());
            self.extras().notice = Some(notice);
        }
    }

    fn set_course(&mut self, course: Course, debt: Debt) {
        self.extras().course = course;
        if let Some(owed) = &mut self.owed {
            owed.excuse(debt);
        }
    }

    /// Passes the request's guard to the connection, which carries on with another protocol.
    fn upgrade(&mut self, head: &Parts, inner: Option<Notice>, is_endless: bool) -> Notice {
        let own = self.request.take_for_upgrade().map(Arc::new);
        let guard = match inner {
            Some(Notice::Upgraded(Some(inner))) => Some(inner),
            _ => own,
        };
        match self.owed.as_ref().map(|owed| &owed.response.debts) {
            Some(debts) if self.info.is_http1 => {
                let is_websocket =
                    |to: &HeaderValue| to.as_bytes().eq_ignore_ascii_case(b"websocket");
                *debts.upgrade.lock() = Some(Box::new(Upgrade {
                    guard: guard.clone(),
                    name: self.request.name(),
                    is_websocket: head.headers.get(header::UPGRADE).is_some_and(is_websocket),
                    is_endless,
                }));
                debts.set(Flag::Upgrading);
            }
            Some(debts) => {
                let offer = Offer::new(debts, guard.clone(), is_endless);
                self.extras().tunnel = Some(offer);
            }
            None => {}
        }
        Notice::Upgraded(guard)
    }

    /// Gives up on a request whose handler had begun, and returns the head of its answer.
    pub(super) fn cut_request(&mut self) -> Parts {
        let mut response = answer::cut(&self.info);
        answer::strip_body_for_head(&mut response, &self.info);
        let (mut head, text) = response.into_parts();
        answer::send_away(&mut head, &self.info, true);
        // On HTTP/2 a body that fails resets the stream, which is how that protocol gives up.
        let is_reset = !self.info.is_http1 && !text.is_empty();
        let source = if is_reset { Source::Cut } else { Source::Other(BoxBody::text(text)) };
        self.extras = Some(Box::new(Extras { source, ..Extras::default() }));
        self.request.release();
        head
    }
}

/// The response's body.
impl Exchange {
    #[inline]
    pub(super) fn is_ordinary_body(&self) -> bool {
        self.extras.is_none() && !self.request.is_stopping()
    }

    /// Polls the body, whose frames `inner` gives unless they come from elsewhere. Returns `None` if
    /// the body has to be dropped, and [cut](Self::cut_body).
    pub(super) fn poll_body(
        &mut self,
        cx: &mut Context<'_>,
        inner: &mut dyn FnMut(&mut Context<'_>) -> Polled,
    ) -> Option<Polled> {
        self.post_notice();
        let is_cut = self.request.is_cut();
        let Extras { source, ending, exempt, .. } = self.extras();
        // A stream that is between two messages can still end properly.
        if is_cut && !ending.as_ref().is_some_and(Ending::is_between_messages) {
            return None;
        }
        let mut poll = |cx: &mut Context<'_>| match source {
            Source::Inner if is_cut => Poll::Pending,
            Source::Inner => inner(cx),
            Source::Other(body) => body.poll_frame(cx),
            Source::Cut => Poll::Ready(Some(Err(Cut::new().into()))),
        };
        let mut polled = match ending {
            Some(ending) => ending.poll(cx, &mut poll),
            None => poll(cx),
        };
        match &mut polled {
            Poll::Pending
                if is_cut || exempt.as_mut().is_some_and(|it| it.poll_evicted(cx).is_ready()) =>
            {
                return None;
            }
            Poll::Pending => self.request.wait(cx),
            Poll::Ready(Some(Ok(frame))) => {
                if self.request.is_stopping() {
                    self.unfollowed = 0;
                }
                if let Some(chunk) = frame.data_mut() {
                    self.pass(chunk);
                }
            }
            Poll::Ready(None | Some(Err(_))) => {}
        }
        Some(polled)
    }

    /// Counts a chunk on its way to the server.
    #[inline]
    pub(super) fn pass(&mut self, chunk: &mut Bytes) {
        if chunk.len() < self.unfollowed {
            self.unfollowed -= chunk.len();
        } else {
            self.follow(chunk);
        }
    }

    #[inline(never)]
    fn follow(&mut self, chunk: &mut Bytes) {
        self.unfollowed = 0;
        let course = self.extras.as_ref().map_or(Course::Finite, |extras| extras.course);
        match &self.owed {
            // A body with extras tells a stock connection when it has ended.
            _ if self.info.is_http1 => _ = self.extras(),
            // What a subscription's chunks are owed is known only at its end.
            Some(owed) if course != Course::Subscription => {
                attach(chunk, owed.response.for_chunk())
            }
            _ if self.info.is_detached => {}
            _ => attach(chunk, self.extras().unsent.get_or_insert_default().clone()),
        }
    }

    /// Call this once the inner body has ended and has been dropped.
    #[cold]
    pub(super) fn end_body(&mut self, error: Option<&BoxError>) {
        // After an error it must not say that it has ended, or a server would take it for whole.
        self.extras().source = if error.is_some() { Source::Cut } else { Source::Inner };
        // A layer further in may have cut it.
        if error.is_some_and(|error| error_chain(&**error).take(8).any(|error| error.is::<Cut>())) {
            self.break_connection();
        }
        self.release();
    }

    pub(super) fn cut_body(&mut self) -> Polled {
        let extras = self.extras();
        extras.source = Source::Cut;
        extras.ending = None;
        extras.notice = Some(Notice::Cut);
        self.break_connection();
        let is_unmarked = self.extras().course == Course::Finite;
        if is_unmarked && self.info.grpc.is_some() {
            self.request.record_unmarked();
        }
        self.release();
        if self.info.grpc != Some(Grpc::Native) {
            return Poll::Ready(Some(Err(Cut::new().into())));
        }
        self.extras = None;
        Poll::Ready(Some(Ok(Grpc::cut_trailers())))
    }

    fn break_connection(&self) {
        if let Some(owed) = self.owed.as_ref().filter(|_| self.info.is_http1) {
            owed.response.debts.set(Flag::Broken);
        }
    }

    /// Only a stock HTTP/1 connection has an inbox that the layer can find.
    pub(super) fn post(&self, notice: &Notice) {
        if self.info.is_http1 && self.owed.is_none() && !self.info.is_detached {
            super::notice::post(notice);
        }
    }

    fn post_notice(&mut self) {
        if let Some(notice) = self.extras.as_mut().and_then(|extras| extras.notice.take()) {
            self.post(&notice);
        }
    }

    /// Records what became of the request, and stops counting it unless chunks have yet to be sent.
    fn release(&mut self) {
        self.post_notice();
        let status = self.request.guard().map(|guard| guard.status());
        match std::mem::take(&mut self.extras().course) {
            Course::Finite => {}
            Course::Endless if status.is_some_and(|status| status.reached(Phase::Closing)) => {
                self.request.mark(Event::Dismissed);
            }
            Course::Endless => self.request.mark(Event::Finished),
            Course::Subscription if status.is_some_and(Status::has_last_call) => {
                self.post(&Notice::Endless);
                self.request.record_unmarked();
                self.request.mark(Event::Dismissed);
            }
            // It has ended by itself, so its client is owed all of it.
            Course::Subscription => {
                if let Some(owed) = &mut self.owed {
                    owed.response.change_to(Debt::Request);
                }
            }
        }
        self.post(&Notice::Ended);
        self.info.is_detached = true;
        if let Some(unsent) = self.extras().unsent.take() {
            let token = self.owed.as_ref().map(|owed| owed.response.for_chunk());
            let request = if token.is_some() {
                RequestGuard::default()
            } else {
                std::mem::take(&mut self.request)
            };
            unsent.get_or_init(|| (request, token));
        }
        self.request.release();
    }

    /// Ends the exchange, and leaves it ready for another request. The debt lasts until now, because
    /// hyper queues the end of an HTTP/2 stream after the body has ended.
    #[inline]
    fn reset(&mut self) {
        if self.extras.is_some() {
            self.reset_extras();
        }
        self.request.release();
        self.owed = None;
    }

    #[cold]
    fn reset_extras(&mut self) {
        self.release();
        self.extras = None;
    }
}

/// Makes `owner` live for as long as any part of `chunk` does.
fn attach<T: Send + 'static>(chunk: &mut Bytes, owner: T) {
    struct Owned<T> {
        chunk: Bytes,
        _owner: T,
    }

    impl<T> AsRef<[u8]> for Owned<T> {
        fn as_ref(&self) -> &[u8] {
            &self.chunk
        }
    }

    *chunk = Bytes::from_owner(Owned { chunk: std::mem::take(chunk), _owner: owner });
}

/// Stands for an exempt request. Nothing waits for it, so a stock connection can have it dropped
/// once all work has ended.
pub(super) struct ExemptGuard {
    _link: Link,
    evicted: Wait,
}

impl ExemptGuard {
    pub(super) fn new(state: &Arc<State>) -> Self {
        let evicted = Wait::new(state, Until::Status(|status| status.has(Status::EVICTING)));
        Self { _link: Link::new(state, LinkKind::Exempt), evicted }
    }

    pub(super) fn poll_evicted(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        std::pin::Pin::new(&mut self.evicted).poll(cx)
    }
}

/// A thread keeps this many boxes, which is about 32 KiB. A burst past it allocates.
const KEPT: usize = 256;

thread_local! {
    #[expect(clippy::vec_box, reason = "the boxes are what is reused")]
    static FREE: RefCell<Vec<Box<Exchange>>> = const { RefCell::new(Vec::new()) };
}

/// An exchange, or none. It lies out of line, so that futures and bodies are cheap to move, and its
/// box is reused, so that a request allocates nothing. It ends when this is dropped.
#[derive(Default)]
pub(crate) struct Pooled(Option<Box<Exchange>>);

impl Pooled {
    /// Gets an exchange, and has `begin` fill it in where it lies.
    #[inline]
    pub(super) fn new(begin: impl FnOnce(&mut Exchange)) -> Self {
        let reused = FREE.try_with(|free| free.borrow_mut().pop()).ok().flatten();
        let mut exchange = reused.unwrap_or_else(allocate);
        begin(&mut exchange);
        Self(Some(exchange))
    }

    /// An exchange that counts for nothing, and tells no connection anything.
    pub(crate) fn detached() -> Self {
        Self::new(|exchange| {
            exchange.info = RequestInfo { is_detached: true, ..RequestInfo::default() };
        })
    }

    /// Has the exchange answer to a connection of this crate's server.
    #[inline]
    pub(crate) fn owe(&mut self, owed: Owed) {
        if let Some(exchange) = &mut self.0 {
            exchange.owe(owed);
        }
    }

    #[inline]
    pub(super) fn get(&self) -> Option<&Exchange> {
        self.0.as_deref()
    }

    #[inline]
    pub(super) fn get_mut(&mut self) -> Option<&mut Exchange> {
        self.0.as_deref_mut()
    }
}

#[cold]
fn allocate() -> Box<Exchange> {
    Box::default()
}

fn recycle(mut exchange: Box<Exchange>) {
    exchange.reset();
    let _ = FREE.try_with(|free| {
        let mut free = free.borrow_mut();
        if free.len() < KEPT {
            free.push(exchange);
        }
    });
}

impl Drop for Pooled {
    #[inline]
    fn drop(&mut self) {
        if let Some(exchange) = self.0.take() {
            recycle(exchange);
        }
    }
}
