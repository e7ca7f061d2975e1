//! The layer's own answers, and what it does to any response.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::MutexGuard;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE};
use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::request::{Kind, RequestInfo};
use crate::BoxError;
use crate::sync::Mutex;

/// The short body of a probe's answer.
#[derive(Clone, Debug, Default)]
pub struct TextBody(pub(super) Bytes);

pub(crate) fn plain_text(status: StatusCode, text: impl Into<Bytes>) -> Response<Bytes> {
    let mut response = Response::new(text.into());
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response
}

impl Body for TextBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let text = std::mem::take(&mut self.0);
        Poll::Ready((!text.is_empty()).then(|| Ok(Frame::data(text))))
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0.len() as u64)
    }
}

/// A body that the inner service did not make. The mutex only keeps `ResponseBody` `Sync`.
#[allow(missing_debug_implementations)]
pub struct BoxBody(Mutex<Erased>);
type Erased = Pin<Box<dyn Body<Data = Bytes, Error = BoxError> + Send>>;

impl BoxBody {
    pub(crate) fn new(
        body: impl Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    ) -> Self {
        Self(Mutex::new(Box::pin(BoxErrors { body })))
    }

    pub(crate) fn text(text: Bytes) -> Self {
        Self::new(TextBody(text))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Erased> {
        self.0.lock()
    }
}

pin_project! {
    struct BoxErrors<B> {
        #[pin]
        body: B,
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>>> Body for BoxErrors<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        self.project().body.poll_frame(cx).map_err(Into::into)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// Envoy stops sending to a host as soon as one of its responses carries this.
const ENVOY_FAIL: HeaderName = HeaderName::from_static("x-envoy-immediate-health-check-fail");

pub(super) const REFUSED: HeaderName = HeaderName::from_static("drain-refused");

/// Whether a response with these headers is a refusal. A refused request was never started, so it
/// is safe to send again, whatever its method.
///
/// The layer puts the header `drain-refused` on its refusals, and takes it off a response that a
/// handler has passed on from another service.
#[inline]
pub fn is_refusal(headers: &HeaderMap) -> bool {
    // For a response's few headers, this is quicker than hashing the name.
    headers.keys().any(|name| name == REFUSED)
}

#[cold]
pub(super) fn is_from_envoy(request: &HeaderMap) -> bool {
    request.keys().any(|name| name.as_str().starts_with("x-envoy-"))
}

/// Tells clients and proxies to go elsewhere.
pub(super) fn send_away(head: &mut Parts, info: &RequestInfo, closes: bool) {
    // These fail only on a map that is full, and the server closes the connection soon anyway.
    if info.is_http1 && closes {
        let _ = head.headers.try_insert(CONNECTION, HeaderValue::from_static("close"));
    }
    if info.tells_envoy {
        let _ = head.headers.try_insert(ENVOY_FAIL, HeaderValue::from_static("true"));
    }
}

/// The answer to a request that was dropped after its handler began. It must not invite a retry.
pub(super) fn cut(info: &RequestInfo) -> Response<Bytes> {
    match info.grpc {
        Some(grpc) => grpc.cut(),
        None => plain_text(StatusCode::INTERNAL_SERVER_ERROR, "cut short by a shutdown\n"),
    }
}

/// HTTP/2 servers send whatever body they are given, even to HEAD.
pub(super) fn strip_body_for_head(response: &mut Response<Bytes>, info: &RequestInfo) {
    if info.kind == Kind::Head && !response.body().is_empty() {
        let length = std::mem::take(response.body_mut()).len();
        let _ = response.headers_mut().try_insert(CONTENT_LENGTH, length.into());
    }
}

/// Makes `owner` live for as long as any part of `chunk` does. hyper drops a body once it has queued
/// the last chunk, and on HTTP/2 that chunk can then wait on flow control, unseen.
pub(super) fn attach<T: Send + 'static>(chunk: &mut Bytes, owner: T) {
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
