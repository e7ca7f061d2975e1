use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body::Frame;

use super::body::ResponseBody;
use super::exchange::Pooled;
use super::framing::Framing;
use super::grpc::Grpc;
use super::notice::Notice;
use super::request::RequestInfo;
use crate::drain::State;
use crate::sync::Arc;
use crate::{BoxError, Cut, Dismissed, Drain};

/// Marks a response as a stream that never ends by itself. Put it in the response's extensions.
///
/// When the stream is [dismissed](crate::Drain::dismissed), the layer ends it between two messages:
/// server-sent events after a blank line, gRPC and gRPC-Web after a message and with UNAVAILABLE,
/// NDJSON after a line, and anything else after a chunk. A stream without the mark runs to its end,
/// or to the deadline.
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

pub(super) type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

/// Brings an endless body to an end.
pub(super) struct Ending {
    step: Step,
    framing: Framing,
    /// This is set while the stream still needs a gRPC status.
    grpc: Option<Grpc>,
}

enum Step {
    Streaming(Dismissed),
    /// The stream ends at its next boundary.
    Dismissed,
    Over,
}

impl Ending {
    pub(super) fn new(state: &Arc<State>, headers: &HeaderMap) -> Self {
        let step = Step::Streaming(Dismissed::new(state));
        Self { step, framing: Framing::of(headers), grpc: Grpc::of(headers) }
    }

    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        body: &mut dyn FnMut(&mut Context<'_>) -> Polled,
    ) -> Polled {
        match &mut self.step {
            Step::Streaming(dismissed) => {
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

impl Endless {
    /// Marks `response` as endless, and ends it here in the handler rather than in the layer. A
    /// compressor between the two then sees an ordinary end, and finishes its output.
    ///
    /// ```
    /// use axum::response::{IntoResponse, sse::{Event, Sse}};
    /// use tower_drain::{Drain, http::Endless};
    ///
    /// async fn events(drain: Drain) -> impl IntoResponse {
    ///     # let updates = futures_util::stream::pending::<Result<Event, std::convert::Infallible>>();
    ///     Endless::wrap(&drain, Sse::new(updates).into_response())
    /// }
    /// ```
    pub fn wrap<B>(drain: &Drain, mut response: Response<B>) -> Response<ResponseBody<B>> {
        let exchange = Pooled::new(|exchange| {
            exchange.info = RequestInfo::default();
            exchange.extras().ending = Some(Ending::new(drain.state(), response.headers()));
        });
        response.extensions_mut().insert(Notice::Endless);
        response.map(|body| ResponseBody::new(Some(body), exchange))
    }
}
