//! What the layer keeps for one request, from its call to the end of its body.

use std::cell::RefCell;
use std::sync::OnceLock;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::response::Parts;

use super::answer;
use super::answer::BoxBody;
use super::endless::{Ending, Polled};
use super::grpc::Grpc;
use super::layer::ExemptGuard;
use super::notice::Notice;
use super::request::{IsEndless, RequestGuard, RequestInfo, Transport};
use crate::Cut;
use crate::drain::State;
use crate::sync::Arc;

/// A shorter HTTP/2 body is taken to fit the client's window, unless a stop is under way. This is a
/// quarter of the default window, and spares small responses an allocation.
pub(crate) const FITS_A_WINDOW: u32 = 16 * 1024;
/// A shorter HTTP/1 body is taken to fit the socket's buffers.
const FITS_A_SOCKET: u32 = 64 * 1024;

#[derive(Default)]
pub(super) struct Exchange {
    pub(super) request: RequestGuard,
    pub(super) info: RequestInfo,
    pub(super) is_endless: Option<IsEndless>,
    pub(super) extras: Option<Box<Extras>>,
    /// The length of the body so far.
    length: usize,
}

/// What few bodies need.
#[derive(Default)]
pub(super) struct Extras {
    pub(super) source: Source,
    pub(super) ending: Option<Ending>,
    pub(super) exempt: Option<ExemptGuard>,
    /// What a stock connection has yet to be told.
    pub(super) notice: Option<Notice>,
    is_endless: bool,
    chunk_guard: Option<ChunkGuard>,
}

/// Where the frames come from.
#[derive(Default)]
pub(super) enum Source {
    #[default]
    Inner,
    Other(BoxBody),
    Cut,
}

/// The response's head.
impl Exchange {
    pub(super) fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    /// Adjusts the head of a response, and notes what its body will need.
    pub(super) fn inspect(&mut self, parts: &mut Parts, state: &Arc<State>) {
        answer::send_away(parts, &self.info, state.status());
        if answer::is_upgrade(parts, &self.info) {
            let guard = self.request.take_for_upgrade().map(std::sync::Arc::new);
            self.extras().notice = Some(Notice::Upgraded(guard));
        } else if answer::is_marked_endless(parts, self.is_endless) {
            let extras = self.extras();
            (extras.ending, extras.notice) =
                (Some(Ending::new(state, &parts.headers)), Some(Notice::Endless));
        }
        // The notice of a layer or a handler further in is the more exact one.
        if let Some(inner @ (Notice::Endless | Notice::Upgraded(Some(_)))) = parts.extensions.get()
        {
            self.extras().notice = Some(inner.clone());
        }
        if let Some(extras) = &mut self.extras
            && let Some(notice) = &extras.notice
        {
            extras.is_endless = matches!(notice, Notice::Endless);
            parts.extensions.insert(notice.clone());
        }
    }

    /// Gives up on a request whose handler had begun, and returns the head of its answer.
    pub(super) fn cut_request(&mut self, state: &State) -> Parts {
        let mut response = answer::cut(&self.info);
        answer::strip_body_for_head(&mut response, &self.info);
        let (mut parts, text) = response.into_parts();
        answer::send_away(&mut parts, &self.info, state.status());
        // On HTTP/2 a body that fails resets the stream, which is how that protocol gives up.
        let is_reset = !self.info.is_http1 && !text.is_empty();
        let source = if is_reset { Source::Cut } else { Source::Other(BoxBody::text(text)) };
        self.extras = Some(Box::new(Extras { source, ..Extras::default() }));
        self.request.release();
        parts
    }
}

/// The response's body.
impl Exchange {
    #[inline]
    pub(super) fn is_ordinary(&self) -> bool {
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
        if self.request.is_cut() {
            return None;
        }
        let Extras { source, ending, exempt, .. } = self.extras();
        let mut poll = |cx: &mut Context<'_>| match source {
            Source::Inner => inner(cx),
            Source::Other(body) => body.poll_frame(cx),
            Source::Cut => Poll::Ready(Some(Err(Cut::new().into()))),
        };
        let mut polled = match ending {
            Some(ending) => ending.poll(cx, &mut poll),
            None => poll(cx),
        };
        match &mut polled {
            Poll::Pending if exempt.as_mut().is_some_and(|exempt| exempt.is_evicted(cx)) => {
                return None;
            }
            Poll::Pending => self.request.wait(cx),
            Poll::Ready(Some(Ok(frame))) => {
                if let Some(chunk) = frame.data_mut()
                    && (self.is_long_with(chunk.len()) || self.request.is_stopping())
                {
                    self.follow(chunk);
                }
            }
            Poll::Ready(None | Some(Err(_))) => {}
        }
        Some(polled)
    }

    /// Call this once the inner body has ended and has been dropped.
    #[cold]
    pub(super) fn end_body(&mut self, has_failed: bool) {
        // After an error it must not say that it has ended, or a server would take it for whole.
        self.extras().source = if has_failed { Source::Cut } else { Source::Inner };
        self.release();
    }

    pub(super) fn cut_body(&mut self) -> Polled {
        let extras = self.extras();
        (extras.source, extras.ending, extras.notice) = (Source::Cut, None, Some(Notice::Cut));
        self.release();
        if self.info.grpc != Some(Grpc::Native) {
            return Poll::Ready(Some(Err(Cut::new().into())));
        }
        self.extras = None;
        Poll::Ready(Some(Ok(Grpc::Native.last_frame())))
    }

    /// Counts a chunk, and returns whether the body may now have to wait for its client.
    #[inline]
    pub(super) fn is_long_with(&mut self, chunk: usize) -> bool {
        self.length = self.length.saturating_add(chunk);
        self.length >= FITS_A_WINDOW as usize
            && (!self.info.is_http1 || self.length >= FITS_A_SOCKET as usize)
    }

    #[cold]
    pub(super) fn follow(&mut self, chunk: &mut Bytes) {
        match self.info.transport {
            Transport::Followed => {}
            // A body with extras tells its connection when it has ended.
            Transport::Http1 => _ = self.extras(),
            Transport::Http2 => self.extras().chunk_guard.get_or_insert_default().attach(chunk),
        }
    }

    /// Only a stock HTTP/1 connection has an inbox that the layer can find.
    pub(super) fn post(&self, notice: &Notice) {
        if self.info.transport == Transport::Http1 {
            #[cfg(feature = "net")]
            super::inbox::post(notice);
        }
        #[cfg(not(feature = "net"))]
        let _ = notice;
    }

    fn post_notice(&mut self) {
        if let Some(notice) = self.extras.as_mut().and_then(|extras| extras.notice.take()) {
            self.post(&notice);
        }
    }

    /// Stops counting the request, unless its chunks have yet to be sent.
    fn release(&mut self) {
        self.post_notice();
        self.post(&Notice::Ended);
        self.info.transport = Transport::Followed;
        let extras = self.extras.get_or_insert_default();
        // The client of an endless stream is owed nothing, so its end is never a loss.
        if extras.is_endless {
            self.request.mark_complete();
        }
        if let Some(chunk_guard) = extras.chunk_guard.take() {
            chunk_guard.take_over(std::mem::take(&mut self.request));
        }
        self.request.release();
    }

    /// Ends the exchange, and leaves it ready for another request.
    #[inline]
    pub(super) fn reset(&mut self) {
        if self.extras.is_some() {
            self.reset_extras();
        }
        self.request.release();
        self.length = 0;
    }

    #[cold]
    fn reset_extras(&mut self) {
        self.end_body(false);
        self.extras = None;
    }
}

/// A thread keeps this many boxes, which is about 32 KiB. A burst past it allocates.
const KEPT: usize = 256;

thread_local! {
    #[expect(clippy::vec_box, reason = "the boxes are what is reused")]
    static FREE: RefCell<Vec<Box<Exchange>>> = const { RefCell::new(Vec::new()) };
}

/// An exchange, or none. It ends when this is dropped.
#[derive(Default)]
pub(super) struct Pooled(Option<Box<Exchange>>);

impl Pooled {
    /// Gets an exchange, and has `begin` fill it in where it lies.
    #[inline]
    pub(super) fn new(begin: impl FnOnce(&mut Exchange)) -> Self {
        let mut exchange =
            FREE.try_with(|free| free.borrow_mut().pop()).ok().flatten().unwrap_or_else(allocate);
        begin(&mut exchange);
        Self(Some(exchange))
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

/// Keeps a request counted until its chunks have been sent.
///
/// hyper drops a body once it has queued the last chunk. On HTTP/2 that chunk can then wait on flow
/// control, and from beneath TLS the connection looks idle. So the body and its chunks share the
/// request's guard, and the last of them drops it.
#[derive(Clone, Default)]
pub(super) struct ChunkGuard(Arc<OnceLock<RequestGuard>>);

struct GuardedChunk {
    chunk: Bytes,
    _guard: ChunkGuard,
}

impl AsRef<[u8]> for GuardedChunk {
    fn as_ref(&self) -> &[u8] {
        &self.chunk
    }
}

impl ChunkGuard {
    pub(super) fn attach(&self, chunk: &mut Bytes) {
        let guarded = GuardedChunk { chunk: std::mem::take(chunk), _guard: self.clone() };
        *chunk = Bytes::from_owner(guarded);
    }

    /// Leaves the request's guard with the chunks that have not been sent yet.
    pub(super) fn take_over(self, request: RequestGuard) {
        self.0.get_or_init(|| request);
    }
}
