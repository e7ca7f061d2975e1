//! A request's body. It is a debt until it has been read or dropped, whatever became of the response.
//!
//! If an HTTP/1 response came first, hyper signals no end of the upload until the connection's next
//! request or its close. That matters in two cases. One of a stated length is ended here, at that
//! length. One with trailers is told from one that broke off when its connection closes.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use axum_core::body::Body;
use bytes::Bytes;
use http::Version;
use http_body::{Body as _, Frame, SizeHint};
use hyper::body::Incoming;

use super::io::Wire;
use crate::http::debts::{Debt, Flag, Token};
use crate::sync::Mutex;

type Polled = Poll<Option<Result<Frame<Bytes>, hyper::Error>>>;

pub(super) struct Upload {
    body: Incoming,
    wire: Arc<Wire>,
    /// The exchange can excuse it.
    token: Option<Arc<Mutex<Token>>>,
    is_chunked: bool,
    /// The error of a chunked one, until it is known that no trailers lie behind it.
    error: Option<hyper::Error>,
}

impl Upload {
    pub(super) fn wrap(
        body: Incoming,
        version: Version,
        wire: &Arc<Wire>,
        shared: &mut Option<Weak<Mutex<Token>>>,
    ) -> Body {
        let token = Arc::new(Mutex::new(Token::new(&wire.debts, Debt::Upload)));
        *shared = Some(Arc::downgrade(&token));
        let is_chunked = version == Version::HTTP_11 && body.size_hint().exact().is_none();
        if is_chunked {
            wire.debts.set(Flag::Chunked);
        }
        Body::new(Self { body, wire: wire.clone(), token: Some(token), is_chunked, error: None })
    }

    /// Trailers come only after the last chunk, so they prove that nothing is missing.
    fn poll_past_error(&mut self, cx: &mut Context<'_>) -> Polled {
        loop {
            match ready!(Pin::new(&mut self.body).poll_frame(cx)) {
                Some(Err(error)) if self.error.is_none() => {
                    self.error = Some(error);
                }
                Some(Ok(frame)) if frame.is_trailers() => {
                    self.error = None;
                    return Poll::Ready(Some(Ok(frame)));
                }
                polled => return Poll::Ready(self.error.take().map(Err).or(polled)),
            }
        }
    }
}

impl http_body::Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        if self.token.is_none() && self.body.is_end_stream() {
            return Poll::Ready(None);
        }
        let frame = ready!(match self.is_chunked {
            true => self.poll_past_error(cx),
            false => Pin::new(&mut self.body).poll_frame(cx),
        });
        let has_more =
            matches!(&frame, Some(Ok(frame)) if frame.is_data()) && !self.body.is_end_stream();
        if !has_more && self.token.is_some() {
            self.wire.claim_input();
            self.token = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        if self.token.is_some() {
            self.wire.debts.set(Flag::Abandoned);
        }
    }
}
