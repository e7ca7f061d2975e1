//! Streams that never end by themselves, and how they are ended between two messages.

use std::pin::Pin;
use std::sync::OnceLock;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::response::Parts;
use http::{HeaderMap, Method, StatusCode, Uri};
use http_body::Frame;

use super::framing::Framing;
use super::grpc::{Grpc, starts_with};
use super::request::EVENT_STREAM;
use crate::drain::{Instant, State};
use crate::sync::Arc;
use crate::{BoxError, Cut, Dismissed};

/// Marks a response as a stream that never ends by itself. Put it in the response's extensions.
///
/// When the stream is [dismissed](crate::Drain::dismissed), the layer ends it between two messages:
/// server-sent events after an event or a comment, gRPC and gRPC-Web after a message and with
/// UNAVAILABLE, NDJSON after a line, and anything else after a chunk. On a WebSocket's response, it
/// has this crate's server close the socket with code 1001. It drops any other upgrade, and one over
/// HTTP/2.
///
/// Mark only what a client reopens by itself. A result that is under way is lost, and the exit is
/// still clean. Without the mark, a stream gets all the time that the stop has.
///
/// The layer cannot end a stream that was compressed inside it, so it breaks that off with an
/// error. Use [`Endless::wrap`] for those.
///
/// ```
/// use axum::response::{IntoResponse, sse::{Event, Sse}};
/// use tower_drain::http::Endless;
///
/// async fn events() -> impl IntoResponse {
///     # let updates = futures_util::stream::pending::<Result<Event, std::convert::Infallible>>();
///     (axum::Extension(Endless::new()), Sse::new(updates))
/// }
///
/// fn watch<S>(updates: S) -> tonic::Response<S> {
///     let mut response = tonic::Response::new(updates);
///     response.extensions_mut().insert(Endless::new());
///     response
/// }
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Endless;

impl Endless {
    /// The mark.
    pub const fn new() -> Self {
        Self
    }
}

pub(super) type IsEndless = fn(&Method, &str, &Parts) -> bool;
/// The layer's test for an endless response, and the request to give it.
pub(super) type Marking = (IsEndless, Method, Uri);

pub(super) fn is_marked(head: &Parts, marking: Option<&Marking>) -> bool {
    // An error is no stream, whatever its request asked for.
    let has_begun = head.status.is_success() || head.status == StatusCode::SWITCHING_PROTOCOLS;
    head.extensions.get::<Endless>().is_some()
        || marking.is_some_and(|(test, method, uri)| has_begun && test(method, uri.path(), head))
}

/// Whether the response is an event stream of no stated length.
pub(super) fn is_events(head: &Parts) -> bool {
    let kind = head.headers.get(CONTENT_TYPE);
    head.status == StatusCode::OK
        && kind.is_some_and(|kind| starts_with(kind.as_bytes(), EVENT_STREAM))
        && !head.headers.contains_key(CONTENT_LENGTH)
}

/// How a response comes to its end.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Course {
    #[default]
    Finite,
    /// It is an event stream with no mark, and is ended at the last call.
    Subscription,
    /// It is marked, and is ended when it is dismissed.
    Endless,
}

pub(super) type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

/// Brings a body to an end.
pub(super) struct Ending {
    step: Step,
    framing: Framing,
    /// This is set while the stream still needs a gRPC status.
    grpc: Option<Grpc>,
    /// This is set until the first poll.
    expiry: Option<Expiry>,
}

/// When a stream's connection reaches its maximum age. A handler that wraps the stream cannot know.
#[derive(Clone, Default)]
pub(super) struct Expiry(pub(super) Arc<OnceLock<Instant>>);

enum Step {
    Streaming(Dismissed),
    /// The stream ends at its next boundary.
    Dismissed,
    Over,
}

impl Ending {
    /// It leaves an [`Expiry`] in the response's extensions, for this crate's server to fill in.
    pub(super) fn when_dismissed(state: &Arc<State>, head: &mut Parts) -> Box<Self> {
        let expiry = Expiry::default();
        head.extensions.insert(expiry.clone());
        Self::new(Dismissed::new(state), &head.headers, Some(expiry))
    }

    pub(super) fn at_last_call(state: &Arc<State>, headers: &HeaderMap) -> Box<Self> {
        Self::new(Dismissed::at_last_call(state), headers, None)
    }

    fn new(dismissed: Dismissed, headers: &HeaderMap, expiry: Option<Expiry>) -> Box<Self> {
        let step = Step::Streaming(dismissed);
        Box::new(Self { step, framing: Framing::of(headers), grpc: Grpc::of(headers), expiry })
    }

    pub(super) fn is_between_messages(&self) -> bool {
        matches!(self.step, Step::Over) || self.framing.is_at_boundary()
    }

    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        body: &mut dyn FnMut(&mut Context<'_>) -> Polled,
    ) -> Polled {
        match &mut self.step {
            Step::Streaming(dismissed) => {
                dismissed.leave_by(self.expiry.take().and_then(|at| at.0.get().copied()));
                if Pin::new(dismissed).poll(cx).is_ready() {
                    self.step = Step::Dismissed;
                }
            }
            Step::Dismissed => {}
            Step::Over => return self.finish(),
        }
        let dismissed = matches!(self.step, Step::Dismissed);
        // The body is polled even when dismissed, because what it has ready may be news of the stop.
        let mut polled = body(cx);
        match &mut polled {
            Poll::Pending if dismissed && self.framing.is_at_boundary() => return self.finish(),
            Poll::Ready(Some(Ok(frame))) => match frame.data_mut() {
                Some(chunk) => {
                    if let (Some(end), true) = (self.framing.last_boundary_in(chunk), dismissed) {
                        chunk.truncate(end);
                        self.step = Step::Over;
                    }
                    self.grpc.take_if(|_| self.framing.has_seen_trailers());
                }
                None => self.grpc = None,
            },
            _ => {}
        }
        polled
    }

    fn finish(&mut self) -> Polled {
        self.step = Step::Over;
        Poll::Ready(match self.framing {
            Framing::Encoded => Some(Err(Cut::new().into())),
            _ => self.grpc.take().map(|grpc| Ok(grpc.last_frame())),
        })
    }
}
