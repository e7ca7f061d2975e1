use std::fmt;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::stock::Lifecycle;
use crate::Drain;
use crate::socket::side::Side;

/// A counted connection, over any IO. Put it directly on the socket, beneath TLS.
///
/// While serving it only passes bytes through. In a stop:
///
/// - It holds up the hooks while a request is running on it, and the exit while it owes bytes.
/// - Once it owes nothing it ends within a few seconds, whatever its client does.
/// - When dropped it lingers: it lets the kernel send what is queued, sends FIN, and discards input
///   for a while, so that no reset destroys the end of a response.
/// - At the cut every operation fails, which drops the requests on it, and TCP closes with a reset.
///
/// After an HTTP/1 upgrade it counts as work until it is dropped.
pub struct Connection<IO: AsyncRead + AsyncWrite + Send + Unpin + 'static> {
    /// This is `None` only while being dropped.
    io: Option<IO>,
    tracker: Tracker,
}

enum Tracker {
    /// The server hides its connections, so the IO has to work out what it owes.
    Stock(Box<Lifecycle>),
}

const TAKEN: &str = "only drop takes the IO";

impl<IO: AsyncRead + AsyncWrite + Send + Unpin + 'static> Connection<IO> {
    /// Counts `io` as a connection of `drain`. A [`Listener`](super::Listener) does this for you.
    pub fn new(drain: &Drain, io: IO) -> Self {
        Self::stock(Lifecycle::new(drain.state()), io)
    }

    pub(super) fn stock(lifecycle: Lifecycle, io: IO) -> Self {
        Self { io: Some(io), tracker: Tracker::Stock(Box::new(lifecycle)) }
    }

    /// The IO beneath.
    #[inline]
    pub fn get_ref(&self) -> &IO {
        self.io.as_ref().expect(TAKEN)
    }

    /// Comes before every operation, and fails if the connection has been ended.
    #[inline]
    fn begin(&mut self, side: Side, cx: &mut Context<'_>) -> io::Result<(&mut IO, &mut Tracker)> {
        let io = self.io.as_mut().expect(TAKEN);
        match &mut self.tracker {
            Tracker::Stock(lifecycle) => lifecycle.before(side, cx)?,
        }
        Ok((io, &mut self.tracker))
    }

    #[inline]
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
        write: impl FnOnce(Pin<&mut IO>, &mut Context<'_>) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let (io, tracker) = self.begin(Side::Write, cx)?;
        let result = write(Pin::new(io), cx);
        match tracker {
            Tracker::Stock(lifecycle) => lifecycle.after_write(bufs, &result, cx, io)?,
        }
        result
    }
}

impl<IO: AsyncRead + AsyncWrite + Send + Unpin + 'static> AsyncRead for Connection<IO> {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let ((io, tracker), before) = (self.begin(Side::Read, cx)?, buf.filled().len());
        let result = Pin::new(&mut *io).poll_read(cx, buf);
        let input = &buf.filled()[before..];
        match tracker {
            Tracker::Stock(lifecycle) => {
                lifecycle.after_read(input, result.is_pending(), cx, io)?
            }
        }
        result
    }
}

impl<IO: AsyncRead + AsyncWrite + Send + Unpin + 'static> AsyncWrite for Connection<IO> {
    #[inline]
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_send(cx, &[IoSlice::new(buf)], |io, cx| io.poll_write(cx, buf))
    }

    #[inline]
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_send(cx, bufs, |io, cx| io.poll_write_vectored(cx, bufs))
    }

    #[inline]
    fn is_write_vectored(&self) -> bool {
        self.get_ref().is_write_vectored()
    }

    /// hyper may do nothing but flush while a handler runs, so a stop has to show here too.
    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let (io, tracker) = self.begin(Side::Write, cx)?;
        ready!(Pin::new(&mut *io).poll_flush(cx))?;
        Poll::Ready(match tracker {
            Tracker::Stock(lifecycle) => lifecycle.after_flush(cx, io),
        })
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let (io, tracker) = self.begin(Side::Write, cx)?;
        match tracker {
            Tracker::Stock(lifecycle) => lifecycle.before_shutdown(io),
        }
        Pin::new(io).poll_shutdown(cx)
    }
}

impl<IO: AsyncRead + AsyncWrite + Send + Unpin + 'static> Drop for Connection<IO> {
    fn drop(&mut self) {
        match (&mut self.tracker, self.io.take()) {
            (Tracker::Stock(lifecycle), Some(io)) => lifecycle.close(io),
            (_, None) => {}
        }
    }
}

impl<IO: AsyncRead + AsyncWrite + Send + Unpin + fmt::Debug + 'static> fmt::Debug
    for Connection<IO>
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("io", self.get_ref()).finish_non_exhaustive()
    }
}
