//! A connection's IO: the socket, and whatever wraps it.
//!
//! ```text
//! hyper ─▶ Transport ─▶ Accepted ─▶ TLS, or a tunnel ─▶ Accepted ─▶ Wire ◀─ the connection's task
//! ```
//!
//! A plain connection has only the first `Accepted`.

use std::fmt;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::accept::Stream;
use crate::http::debts::Debts;
use crate::socket::cut_error;
use crate::socket::kernel::{self, Backlog, Io};
use crate::sync::Mutex;

/// The socket, shared with the connection's task so that it can ask the kernel about it.
///
/// One task at a time writes the counts.
pub(super) struct Wire {
    pub(super) debts: Arc<Debts>,
    stream: Mutex<Option<Stream>>,
    read: AtomicU64,
    written: AtomicU64,
    is_blocked: AtomicBool,
    /// Something other than line ends has been read since the last request's input.
    pub(super) has_heard: AtomicBool,
    /// The FIN is to be sent, and requests from now on are too late.
    is_closed: AtomicBool,
    /// The offset past which an HTTP/2 client wants nothing, plus one. Zero is no such offset.
    cancelled_from: AtomicU64,
    pub(super) peer: Mutex<Option<SocketAddr>>,
}

/// What the kernel said of a socket, as offsets in its input and output.
#[derive(Clone, Copy, Debug)]
pub(super) struct Peek {
    pub(super) arrived: u64,
    pub(super) sent: u64,
    pub(super) acknowledged: u64,
}

/// Runs `$operation` on the socket, whichever kind it is.
macro_rules! on_stream {
    ($wire:expr, |$io:ident| $operation:expr) => {
        match &mut *$wire.stream.lock() {
            Some(Stream::Tcp($io)) => $operation,
            #[cfg(unix)]
            Some(Stream::Unix($io)) => $operation,
            None => Poll::Ready(Err(cut_error())),
        }
    };
}

impl Wire {
    pub(super) fn new(debts: Debts, stream: Stream, peer: Option<SocketAddr>) -> Self {
        Self {
            debts: Arc::new(debts),
            stream: Mutex::new(Some(stream)),
            read: AtomicU64::new(0),
            written: AtomicU64::new(0),
            is_blocked: AtomicBool::new(false),
            has_heard: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            cancelled_from: AtomicU64::new(0),
            peer: Mutex::new(peer),
        }
    }

    pub(super) fn read(&self) -> u64 {
        self.read.load(Relaxed)
    }

    #[inline]
    pub(super) fn written(&self) -> u64 {
        self.written.load(Relaxed)
    }

    /// Whether the last write found no room.
    #[inline]
    pub(super) fn is_blocked(&self) -> bool {
        self.is_blocked.load(Relaxed)
    }

    #[inline]
    pub(super) fn has_heard(&self) -> bool {
        self.has_heard.load(Relaxed)
    }

    /// Notes that all the input so far belongs to requests that have begun.
    #[inline]
    pub(super) fn claim_input(&self) {
        self.has_heard.store(false, Relaxed);
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    /// Has the next read send the FIN.
    pub(super) fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    /// The offset from which all output, written or not, belongs to streams that were cancelled.
    pub(super) fn cancelled_from(&self) -> Option<u64> {
        self.cancelled_from.load(Relaxed).checked_sub(1)
    }

    pub(super) fn set_cancelled_from(&self, offset: Option<u64>) {
        self.cancelled_from.store(offset.map_or(0, |offset| offset + 1), Relaxed);
    }

    /// If the kernel cannot say what it has sent, all counts as sent here, and the linger waits.
    pub(super) fn peek(&self) -> Peek {
        // The input comes last, so that the least time passes between it and a FIN.
        let ask = |io: &dyn Io| (Backlog::ask(io).unwrap_or_default(), kernel::unread(io));
        let (backlog, unread) = self.with_stream(|stream| ask(as_io(stream))).unwrap_or_default();
        Peek {
            arrived: self.read() + unread,
            sent: self.written().saturating_sub(backlog.unsent),
            acknowledged: self.written().saturating_sub(backlog.unacknowledged),
        }
    }

    pub(super) fn with_stream<T>(&self, look: impl FnOnce(&mut Stream) -> T) -> Option<T> {
        self.stream.lock().as_mut().map(look)
    }

    /// Every operation fails from now on.
    pub(super) fn take_stream(&self) -> Option<Stream> {
        self.stream.lock().take()
    }

    #[inline(always)]
    fn poll_read(&self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(on_stream!(self, |io| Pin::new(io).poll_read(cx, buf)))?;
        self.read.store(self.read() + (buf.filled().len() - before) as u64, Relaxed);
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn poll_write(&self, cx: &mut Context<'_>, bufs: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let result = on_stream!(self, |io| Pin::new(io).poll_write_vectored(cx, bufs));
        self.is_blocked.store(result.is_pending(), Relaxed);
        if let Poll::Ready(Ok(count)) = result {
            self.written.store(self.written() + count as u64, Relaxed);
        }
        result
    }
}

pub(super) fn as_io(stream: &mut Stream) -> &mut dyn Io {
    match stream {
        Stream::Tcp(stream) => stream,
        #[cfg(unix)]
        Stream::Unix(stream) => stream,
    }
}

/// A connection before HTTP. [`Server::on_accept`](super::Server::on_accept) gets one.
pub struct Accepted {
    pub(super) wire: Arc<Wire>,
    /// What lies between this and the wire, if anything does.
    pub(super) wrapper: Option<Box<dyn Io>>,
}

impl Accepted {
    pub(super) fn new(wire: &Arc<Wire>, wrapper: Option<Box<dyn Io>>) -> Self {
        Self { wire: wire.clone(), wrapper }
    }

    /// The client's address. A Unix socket has none.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        *self.wire.peer.lock()
    }

    /// Sets the address that handlers see, as axum's `ConnectInfo` and as tonic's `remote_addr`.
    pub fn set_peer_addr(&mut self, address: SocketAddr) {
        *self.wire.peer.lock() = Some(address);
    }
}

impl AsyncRead for Accepted {
    #[inline(always)]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        match &mut self.wrapper {
            Some(wrapper) => Pin::new(wrapper).poll_read(cx, buf),
            None => self.wire.poll_read(cx, buf),
        }
    }
}

impl AsyncWrite for Accepted {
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
        match &mut self.wrapper {
            Some(wrapper) => Pin::new(wrapper).poll_write_vectored(cx, bufs),
            None => self.wire.poll_write(cx, bufs),
        }
    }

    fn is_write_vectored(&self) -> bool {
        self.wrapper.as_ref().is_none_or(|wrapper| wrapper.is_write_vectored())
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &mut self.wrapper {
            Some(wrapper) => Pin::new(wrapper).poll_flush(cx),
            None => Poll::Ready(Ok(())),
        }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match &mut self.wrapper {
            Some(wrapper) => Pin::new(wrapper).poll_shutdown(cx),
            None => on_stream!(self.wire, |io| Pin::new(io).poll_shutdown(cx)),
        }
    }
}

impl fmt::Debug for Accepted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Accepted").field("peer", &self.peer_addr()).finish_non_exhaustive()
    }
}
