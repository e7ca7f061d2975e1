//! The IO that hyper gets. It can close the connection behind hyper's back. hyper then reads on, so
//! a request that crosses the FIN is parsed and counted on either protocol.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::oneshot;

use super::cancels::Cancels;
use super::io::Accepted;
use super::tunnel::Tunnel;
use crate::http::debts::Flag;

pub(super) struct Transport {
    io: Accepted,
    /// The input that was read in order to tell the protocol.
    pub(super) unread: Option<Bytes>,
    /// Only HTTP/2 has this.
    pub(super) cancels: Option<Box<Cancels>>,
    is_shut_down: bool,
    /// Gives a tunnel to the connection's task.
    opened: Option<oneshot::Sender<Arc<Tunnel>>>,
}

impl Transport {
    pub(super) fn new(io: Accepted, opened: oneshot::Sender<Arc<Tunnel>>) -> Self {
        Self { io, unread: None, cancels: None, is_shut_down: false, opened: Some(opened) }
    }

    #[cold]
    fn poll_read_rarely(
        &mut self,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(mut unread) = self.unread.take().filter(Bytes::has_remaining) {
            buf.put_slice(&unread.split_to(unread.len().min(buf.remaining())));
            self.unread = Some(unread).filter(Bytes::has_remaining);
            return Poll::Ready(Ok(()));
        }
        if self.io.wire.is_closed() && !self.is_shut_down {
            ready!(Pin::new(&mut self.io).poll_shutdown(cx))?;
            self.is_shut_down = true;
        }
        Pin::new(&mut self.io).poll_read(cx, buf)
    }

    /// From here on a handler has the IO, and may never poll it, so the connection's task shares it.
    #[cold]
    fn enter_tunnel(&mut self) {
        let wire = self.io.wire.clone();
        wire.debts.take(Flag::Upgrading);
        let beneath = Accepted::new(&wire, self.io.wrapper.take());
        let (tunnel, handle) = Tunnel::open(beneath);
        self.io.wrapper = Some(Box::new(handle));
        let _ = self.opened.take().map(|opened| opened.send(tunnel));
    }
}

impl AsyncRead for Transport {
    #[inline(always)]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        if self.unread.is_some() || self.io.wire.is_closed() {
            ready!(self.poll_read_rarely(cx, buf))?;
        } else {
            ready!(Pin::new(&mut self.io).poll_read(cx, buf))?;
        }
        let (Self { io, cancels, .. }, input) = (&mut *self, &mut buf.filled_mut()[before..]);
        if let Some(cancels) = cancels {
            cancels.read(input, &io.wire);
        } else if input.iter().any(|byte| !matches!(byte, b'\r' | b'\n')) {
            // Some clients send a line end after a body, and that is not the start of a head.
            io.wire.has_heard.store(true, Relaxed);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Transport {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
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
        let written = Pin::new(&mut self.io).poll_write_vectored(cx, bufs);
        if let (Some(cancels), Poll::Ready(Ok(count))) = (&mut self.cancels, &written) {
            cancels.write(bufs, *count);
        }
        written
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.is_shut_down {
            return Poll::Ready(Ok(()));
        }
        // hyper flushes only once it has written all that it had, so the 101 is behind us.
        if self.io.wire.debts.is(Flag::Upgrading) {
            self.enter_tunnel();
        }
        ready!(Pin::new(&mut self.io).poll_flush(cx))?;
        if let Self { io, cancels: Some(cancels), .. } = &mut *self {
            cancels.flush(&io.wire);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.is_shut_down {
            return Poll::Ready(Ok(()));
        }
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
