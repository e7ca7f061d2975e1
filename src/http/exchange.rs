//! What the layer keeps for one request, from its call to the end of its body, under any server.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderValue, Response, StatusCode, header};

use super::answer::{self, BoxBody};
use super::debts::{Owed, Upgrade};
use super::endless::{self, Course, Ending, Marking, Polled};
use super::grpc::Grpc;
use super::inbox::{Notice, Sender};
use super::request::{Kind, RequestGuard, RequestInfo};
use super::served::Served;
use super::stock::{FITS_A_SOCKET, FITS_A_WINDOW, Stock};
use crate::drain::{Event, Link, LinkKind, Move, State, Until, error_chain};
use crate::{BoxError, Cut, Phase, Wait};

#[derive(Default)]
pub(super) struct Exchange {
    pub(super) request: RequestGuard,
    pub(super) info: RequestInfo,
    /// There is none in a handler, or once a stock connection has been told of the end.
    carrier: Option<Carrier>,
    /// How much more of the body can pass before it may have to wait for its client.
    unfollowed: usize,
    /// It takes the slow path, and its carrier hears of its end. Only such an exchange has extras.
    is_special: bool,
    pub(super) extras: Extras,
}

/// How an exchange answers to its connection.
enum Carrier {
    Served(Served),
    Stock(Stock),
}

/// What few exchanges need.
#[derive(Default)]
pub(super) struct Extras {
    pub(super) source: Source,
    pub(super) marking: Option<Box<Marking>>,
    pub(super) ending: Option<Box<Ending>>,
    exempt: Option<Box<(Link, Wait)>>,
    /// Why the request was not admitted.
    pub(super) detour: Option<Notice>,
    course: Course,
}

/// Where the frames come from.
#[derive(Default)]
pub(super) enum Source {
    #[default]
    Inner,
    Other(BoxBody),
    Cut,
}

/// The request.
impl Exchange {
    /// Ties the exchange to its connection. Only this crate's server gives a request debts.
    #[inline(always)]
    pub(super) fn attach(&mut self, owed: Option<Owed>) {
        let (carrier, unfollowed) = match (owed, self.info.is_http1) {
            (Some(owed), true) => (Carrier::Served(Served::new(owed)), usize::MAX),
            (Some(owed), false) => (Carrier::Served(Served::new(owed)), 0),
            (None, true) => {
                let stock = Stock::Http1 { sender: Sender::default(), untold: None };
                (Carrier::Stock(stock), FITS_A_SOCKET as usize)
            }
            (None, false) => {
                (Carrier::Stock(Stock::Http2 { unsent: None }), FITS_A_WINDOW as usize)
            }
        };
        self.carrier.get_or_insert(carrier);
        self.unfollowed = unfollowed;
    }

    pub(super) fn make_special(&mut self) -> &mut Extras {
        self.is_special = true;
        &mut self.extras
    }

    /// Nothing waits for an exempt request, so a stock connection can evict it once work has ended.
    pub(super) fn exempt(&mut self, state: &Arc<State>) {
        let evicted = Wait::new(state, Until::Status(|status| status.has_made(Move::Evict)));
        self.make_special().exempt = Some(Box::new((Link::new(state, LinkKind::Exempt), evicted)));
        self.extras.detour = Some(Notice::Exempt);
    }

    /// Call this while a request that took a detour is pending. Ready if it has to be dropped.
    pub(super) fn poll_evicted(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.extras.exempt.as_mut().is_some_and(|it| Pin::new(&mut it.1).poll(cx).is_ready()) {
            return Poll::Ready(());
        }
        if let (Some(Carrier::Stock(stock)), Some(notice)) =
            (&mut self.carrier, &self.extras.detour)
        {
            stock.tell(notice);
        }
        self.request.wait(cx);
        Poll::Pending
    }
}

/// The response's head.
impl Exchange {
    /// Whether [`inspect`](Self::inspect) would leave this response as it is, as it does nearly all.
    #[inline]
    pub(super) fn is_ordinary_head<B>(&self, response: &Response<B>) -> bool {
        self.request.guard().is_some_and(|guard| guard.status().is_in_service())
            && !self.is_special
            && matches!(self.info.kind, Kind::Plain | Kind::Head)
            && !matches!(&self.carrier, Some(Carrier::Served(served)) if served.is_retiring())
            && response.extensions().is_empty()
            && response.status() != StatusCode::SWITCHING_PROTOCOLS
            && !answer::is_refusal(response.headers())
    }

    /// Adjusts the head of a response, and notes what its body will need.
    pub(super) fn inspect(&mut self, head: &mut Parts, state: &Arc<State>) {
        let is_marked = endless::is_marked(head, self.extras.marking.take().as_deref());
        // A layer or a handler further in knows more than this one does.
        let (own, inner) = (self.extras.detour.take(), head.extensions.remove::<Notice>());
        if !matches!((&own, &inner), (Some(Notice::Refused), _) | (_, Some(Notice::Refused))) {
            // A handler that passes on another service's refusal has run, so a retry is not safe.
            head.headers.remove(answer::REFUSED);
        }
        let is_upgrade = head.status == StatusCode::SWITCHING_PROTOCOLS
            || (self.info.kind == Kind::Connect && head.status.is_success());
        let notice = if is_upgrade {
            Some(self.upgrade(head, inner, is_marked))
        } else if is_marked || matches!(inner, Some(Notice::Endless)) {
            self.make_special().course = Course::Endless;
            // An inner notice means that the stream is being ended further in.
            if !matches!(inner, Some(Notice::Endless)) {
                self.extras.ending = Some(Ending::when_dismissed(state, head));
            }
            Some(Notice::Endless)
        } else if own.is_none() && self.info.kind == Kind::Subscribe && endless::is_events(head) {
            self.make_special().course = Course::Subscription;
            self.extras.ending = Some(Ending::at_last_call(state, &head.headers));
            None
        } else {
            own
        };
        let mut closes = !state.status().is_in_service();
        match (&mut self.carrier, notice) {
            (Some(Carrier::Served(served)), _) => {
                closes = served.closes(closes);
                served.begin_body(head, self.extras.course);
            }
            (Some(Carrier::Stock(stock)), Some(notice)) => {
                head.extensions.insert(notice.clone());
                stock.tell_later(notice);
                self.is_special = true;
            }
            _ => {}
        }
        answer::send_away(head, &self.info, closes && !is_upgrade);
    }

    /// Passes the request's guard to the connection, which carries on with another protocol.
    fn upgrade(&mut self, head: &Parts, inner: Option<Notice>, is_endless: bool) -> Notice {
        let own = self.request.take_for_upgrade().map(Arc::new);
        let guard = match inner {
            Some(Notice::Upgraded(Some(inner))) => Some(inner),
            _ => own,
        };
        if let Some(Carrier::Served(served)) = &mut self.carrier {
            let is_websocket = |to: &HeaderValue| to.as_bytes().eq_ignore_ascii_case(b"websocket");
            let is_websocket = head.headers.get(header::UPGRADE).is_some_and(is_websocket);
            let (guard, name) = (guard.clone(), self.request.name());
            served.upgrade(Upgrade { guard, name, is_websocket, is_endless }, self.info.is_http1);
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
        *self.make_special() = Extras { source, ..Extras::default() };
        self.request.release();
        head
    }
}

/// The response's body.
impl Exchange {
    #[inline]
    pub(super) fn is_ordinary_body(&self) -> bool {
        !self.is_special && !self.request.is_stopping()
    }

    /// Polls the body, whose frames `inner` gives unless they come from elsewhere. Returns `None` if
    /// the body has to be dropped, and [cut](Self::cut_body).
    pub(super) fn poll_body(
        &mut self,
        cx: &mut Context<'_>,
        inner: &mut dyn FnMut(&mut Context<'_>) -> Polled,
    ) -> Option<Polled> {
        if let Some(Carrier::Stock(stock)) = &mut self.carrier {
            stock.tell_untold();
        }
        let is_cut = self.request.is_cut();
        let Extras { source, ending, exempt, .. } = self.make_special();
        // A stream that is between two messages can still end properly.
        if is_cut && !ending.as_ref().is_some_and(|it| it.is_between_messages()) {
            return None;
        }
        let mut poll = |cx: &mut Context<'_>| match source {
            Source::Inner if is_cut => Poll::Pending,
            Source::Inner => inner(cx),
            Source::Other(body) => body.lock().as_mut().poll_frame(cx),
            Source::Cut => Poll::Ready(Some(Err(Cut::new().into()))),
        };
        let mut polled = match ending {
            Some(ending) => ending.poll(cx, &mut poll),
            None => poll(cx),
        };
        match &mut polled {
            Poll::Pending
                if is_cut
                    || exempt
                        .as_mut()
                        .is_some_and(|it| Pin::new(&mut it.1).poll(cx).is_ready()) =>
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
        match &mut self.carrier {
            Some(Carrier::Served(served)) if !self.info.is_http1 => {
                served.follow(chunk, self.extras.course);
            }
            Some(Carrier::Stock(stock)) => {
                stock.follow(chunk);
                self.is_special = true;
            }
            _ => {}
        }
    }

    /// Call this once the inner body has ended and has been dropped.
    #[cold]
    pub(super) fn end_body(&mut self, error: Option<&BoxError>) {
        // After an error it must not say that it has ended, or a server would take it for whole.
        self.make_special().source = if error.is_some() { Source::Cut } else { Source::Inner };
        // A layer further in may have cut it. That one has told a stock connection itself.
        if let (Some(Carrier::Served(served)), Some(error)) = (&self.carrier, error)
            && self.info.is_http1
            && error_chain(&**error).any(|error| error.is::<Cut>())
        {
            served.break_connection();
        }
        self.release();
    }

    pub(super) fn cut_body(&mut self) -> Polled {
        (self.extras.source, self.extras.ending) = (Source::Cut, None);
        match &mut self.carrier {
            Some(Carrier::Served(served)) if self.info.is_http1 => served.break_connection(),
            Some(Carrier::Stock(stock)) => stock.tell_later(Notice::Cut),
            _ => {}
        }
        if self.extras.course == Course::Finite && self.info.grpc.is_some() {
            self.request.record_unmarked();
        }
        self.release();
        if self.info.grpc != Some(Grpc::Native) {
            return Poll::Ready(Some(Err(Cut::new().into())));
        }
        self.extras = Extras::default();
        Poll::Ready(Some(Ok(Grpc::cut_trailers())))
    }

    /// Records what became of the request, and stops counting it unless chunks have yet to be sent.
    #[cold]
    fn release(&mut self) {
        let course = std::mem::take(&mut self.extras.course);
        let is_dismissed = self.request.guard().is_some_and(|guard| match course {
            Course::Finite => false,
            Course::Subscription => guard.status().has_last_call(),
            Course::Endless => guard.status().reached(Phase::Closing),
        });
        if is_dismissed && course == Course::Subscription {
            self.request.record_unmarked();
        }
        if is_dismissed || course == Course::Endless {
            self.request.mark(if is_dismissed { Event::Dismissed } else { Event::Finished });
        }
        match &mut self.carrier {
            Some(Carrier::Served(served)) => served.end_body(course, is_dismissed),
            Some(Carrier::Stock(stock)) => {
                stock.end_body(course, is_dismissed, &mut self.request);
                self.carrier = None;
            }
            None => {}
        }
        self.request.release();
    }

    /// Ends the exchange, and leaves it ready for another request.
    #[inline]
    pub(super) fn reset(&mut self) {
        if self.is_special {
            self.release();
            (self.is_special, self.extras) = Default::default();
        }
        self.request.release();
        self.carrier = None;
    }
}
