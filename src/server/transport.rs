use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::debts::{Debts, Flag};
use crate::socket::side::HTTP2_PREFACE;

/// The IO that hyper gets, above TLS.
///
/// It tells HTTP/2 by its preface, and it can close the connection behind hyper's back. hyper then
/// reads on, so a request that crosses the FIN is parsed and counted on either protocol.
pub(super) struct Transport<IO> {
    io: IO,
    debts: Arc<Debts>,
    /// The part of HTTP/2's preface that has yet to come, or nothing once the protocol is known.
    preface: &'static [u8],
    is_shut_down: bool,
}

impl<IO: AsyncWrite + Unpin> Transport<IO> {
    pub(super) fn new(io: IO, debts: Arc<Debts>) -> Self {
        Self { io, debts, preface: HTTP2_PREFACE, is_shut_down: false }
    }

    #[cold]
    fn match_preface(&mut self, input: &[u8]) {
        match self.preface.strip_prefix(&input[..input.len().min(self.preface.len())]) {
            Some([]) => {
                self.debts.set(Flag::Http2);
                self.preface = &[];
            }
            rest => self.preface = rest.unwrap_or_default(),
        }
    }

    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.is_shut_down {
            ready!(Pin::new(&mut self.io).poll_shutdown(cx))?;
            self.is_shut_down = true;
        }
        Poll::Ready(Ok(()))
    }
}

impl<IO: AsyncRead + AsyncWrite + Unpin> AsyncRead for Transport<IO> {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.debts.is(Flag::Closed) {
            ready!(self.poll_close(cx))?;
        }
        if self.preface.is_empty() {
            return Pin::new(&mut self.io).poll_read(cx, buf);
        }
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buf))?;
        self.match_preface(&buf.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl<IO: AsyncWrite + Unpin> AsyncWrite for Transport<IO> {
    #[inline]
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.is_shut_down {
            return Poll::Ready(Ok(buf.len()));
        }
        Pin::new(&mut self.io).poll_write(cx, buf)
    }

    #[inline]
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.is_shut_down {
            return Poll::Ready(Ok(bufs.iter().map(|buf| buf.len()).sum()));
        }
        Pin::new(&mut self.io).poll_write_vectored(cx, bufs)
    }

    #[inline]
    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.is_shut_down { Poll::Ready(Ok(())) } else { Pin::new(&mut self.io).poll_flush(cx) }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.is_shut_down {
            Poll::Ready(Ok(()))
        } else {
            Pin::new(&mut self.io).poll_shutdown(cx)
        }
    }
}
