//! The path of a response's body.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::Response;
use http_body::{Body, SizeHint};
use pin_project_lite::pin_project;

use super::endless::{Ending, Endless, Polled};
use super::exchange::{Exchange, Source};
use super::inbox::Notice;
use super::pool::Pooled;
use crate::{BoxError, Drain};

pin_project! {
    /// A response body that keeps its request counted until it has ended or is dropped.
    ///
    /// Past the deadline it fails with [`Cut`](crate::Cut), so that a truncated body never looks
    /// whole. A gRPC stream ends with INTERNAL instead.
    pub struct ResponseBody<B> {
        // Fields drop in order: the body is gone before it stops counting.
        #[pin]
        inner: Option<B>,
        exchange: Pooled,
    }
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(super) fn new(inner: Option<B>, exchange: Pooled) -> Self {
        Self { inner, exchange }
    }

    fn source(&self) -> &Source {
        self.exchange.get().map_or(&Source::Inner, |exchange| &exchange.extras.source)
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
    pub fn wrap<B>(drain: &Drain, response: Response<B>) -> Response<ResponseBody<B>> {
        let (mut head, body) = response.into_parts();
        let mut exchange = Pooled::detached();
        let ending = Ending::when_dismissed(drain.state(), &mut head);
        exchange.get_mut().expect("it is new").make_special().ending = Some(ending);
        head.extensions.insert(Notice::Endless);
        Response::from_parts(head, ResponseBody::new(Some(body), exchange))
    }
}

impl<B> Body for ResponseBody<B>
where
    B: Body<Data = Bytes>,
    B::Error: Into<BoxError>,
{
    type Data = Bytes;
    type Error = BoxError;

    #[inline]
    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let mut this = self.project();
        let Some(exchange) = this.exchange.get_mut() else { return Poll::Ready(None) };
        let Some(inner) = this.inner.as_mut().as_pin_mut().filter(|_| exchange.is_ordinary_body())
        else {
            return poll_special(this.inner, exchange, cx);
        };
        // A frame is large. Spelt out like this, it is copied once. A body that has ended is dropped
        // before it stops counting, because its destructor may use what the hooks close.
        match inner.poll_frame(cx) {
            Poll::Ready(Some(Ok(frame))) => Poll::Ready(Some(Ok(frame.map_data(|mut chunk| {
                exchange.pass(&mut chunk);
                chunk
            })))),
            Poll::Ready(Some(Err(error))) => {
                let error = error.into();
                this.inner.set(None);
                exchange.end_body(Some(&error));
                Poll::Ready(Some(Err(error)))
            }
            Poll::Ready(None) => {
                this.inner.set(None);
                exchange.request.release();
                Poll::Ready(None)
            }
            Poll::Pending => {
                exchange.request.wait(cx);
                Poll::Pending
            }
        }
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        match (&self.inner, self.source()) {
            (Some(inner), _) => inner.is_end_stream(),
            (None, Source::Inner) => true,
            (None, Source::Other(body)) => body.lock().is_end_stream(),
            (None, Source::Cut) => false,
        }
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        match (&self.inner, self.source()) {
            (Some(inner), _) => inner.size_hint(),
            (None, Source::Inner) => SizeHint::with_exact(0),
            (None, Source::Other(body)) => body.lock().size_hint(),
            (None, Source::Cut) => SizeHint::default(),
        }
    }
}

#[cold]
fn poll_special<B>(
    mut inner: Pin<&mut Option<B>>,
    exchange: &mut Exchange,
    cx: &mut Context<'_>,
) -> Polled
where
    B: Body<Data = Bytes, Error: Into<BoxError>>,
{
    let mut poll_inner = |cx: &mut Context<'_>| match inner.as_mut().as_pin_mut() {
        Some(inner) => inner.poll_frame(cx).map_err(Into::into),
        None => Poll::Ready(None),
    };
    let polled = exchange.poll_body(cx, &mut poll_inner);
    if !matches!(polled, Some(Poll::Pending | Poll::Ready(Some(Ok(_))))) {
        inner.set(None);
    }
    match &polled {
        Some(Poll::Ready(None)) => exchange.end_body(None),
        Some(Poll::Ready(Some(Err(error)))) => exchange.end_body(Some(error)),
        _ => {}
    }
    polled.unwrap_or_else(|| exchange.cut_body())
}

/// An empty body. Layers such as tower-http's CORS need one for the responses they make.
impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::new(None, Pooled::default())
    }
}

opaque_debug!(ResponseBody<B>);
