//! The kinds of listening socket, and the options that their connections get.

use std::fmt::Debug;
use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::{SockRef, Socket, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

use super::timeouts::KEEPALIVE;

/// A kind of socket that a [`Listener`](crate::net::Listener) can wrap: tokio's `TcpListener` or
/// `UnixListener`, or any listener for axum. For any other, wrap what it accepts in a
/// [`Connection`](crate::net::Connection).
///
/// This trait is sealed.
pub trait Accept:
    Source<Stream = Self::Io, Peer = Self::Addr> + Debug + Send + Unpin + 'static
{
    /// An accepted stream.
    type Io: AsyncRead + AsyncWrite + Send + Unpin + 'static;
    /// A peer's address.
    type Addr: Debug + Send + 'static;
}

/// Its module is private, which seals [`Accept`].
pub trait Source: Sized {
    type Stream;
    type Peer;

    fn from_socket(socket: Socket) -> io::Result<Self>;

    fn socket(&self) -> Option<SockRef<'_>>;

    fn address(&self) -> io::Result<Self::Peer>;

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Accepted<Self>>>;

    /// Asks the kernel. tokio's `accept` trusts cached readiness, and can miss a full queue.
    fn accept_now(&self) -> io::Result<Accepted<Self>>;

    fn as_tcp(_: &Self::Stream) -> Option<&TcpStream> {
        None
    }
}

pub(crate) type Accepted<L> = (<L as Source>::Stream, <L as Source>::Peer);

impl Accept for TcpListener {
    type Io = TcpStream;
    type Addr = SocketAddr;
}

impl Source for TcpListener {
    type Stream = TcpStream;
    type Peer = SocketAddr;

    fn from_socket(socket: Socket) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Self::from_std(socket.into())
    }

    fn socket(&self) -> Option<SockRef<'_>> {
        Some(self.into())
    }

    fn address(&self) -> io::Result<SocketAddr> {
        self.local_addr()
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Accepted<Self>>> {
        self.poll_accept(cx)
    }

    fn accept_now(&self) -> io::Result<Accepted<Self>> {
        let (socket, peer) = SockRef::from(self).accept()?;
        socket.set_nonblocking(true)?;
        let peer = peer.as_socket().ok_or(io::ErrorKind::ConnectionAborted)?;
        Ok((TcpStream::from_std(socket.into())?, peer))
    }

    fn as_tcp(stream: &TcpStream) -> Option<&TcpStream> {
        Some(stream)
    }
}

#[cfg(unix)]
mod unix {
    use tokio::net::unix::SocketAddr;
    use tokio::net::{UnixListener, UnixStream};

    use super::{Accept, Accepted, Context, Poll, SockRef, Socket, Source, io};

    impl Accept for UnixListener {
        type Io = UnixStream;
        type Addr = SocketAddr;
    }

    impl Source for UnixListener {
        type Stream = UnixStream;
        type Peer = SocketAddr;

        fn from_socket(socket: Socket) -> io::Result<Self> {
            socket.set_nonblocking(true)?;
            Self::from_std(socket.into())
        }

        fn socket(&self) -> Option<SockRef<'_>> {
            Some(self.into())
        }

        fn address(&self) -> io::Result<SocketAddr> {
            self.local_addr()
        }

        fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Accepted<Self>>> {
            self.poll_accept(cx)
        }

        fn accept_now(&self) -> io::Result<Accepted<Self>> {
            let (socket, _) = SockRef::from(self).accept()?;
            socket.set_nonblocking(true)?;
            let stream = UnixStream::from_std(socket.into())?;
            stream.peer_addr().map(|peer| (stream, peer))
        }
    }
}

/// `TCP_NODELAY` and keep-alive. They are set on the listener, for its connections to inherit.
///
/// A socket that refuses an option still works, so errors are ignored.
pub(super) struct Options {
    keepalive: Option<Duration>,
    are_inherited: bool,
}

impl Options {
    /// A listener that has keep-alive already keeps its own times.
    pub(super) fn new(listener: Option<&Socket>) -> Self {
        let options = Self { keepalive: Some(KEEPALIVE), are_inherited: false };
        if let Some(listener) = listener {
            options.add_missing(listener);
        }
        options
    }

    pub(super) fn set_keepalive(&mut self, listener: &Socket, idle: Option<Duration>) {
        self.keepalive = idle;
        let _ = listener.set_keepalive(false);
        self.add_missing(listener);
    }

    /// Connections that were queued before the options were set lack them, as all do under gVisor.
    /// So each is checked, until one comes that has them.
    pub(super) fn apply(&mut self, stream: &TcpStream) {
        if !self.are_inherited {
            self.are_inherited = !self.add_missing(&SockRef::from(stream));
        }
    }

    /// Returns whether any was missing.
    fn add_missing(&self, socket: &Socket) -> bool {
        let lacks_nodelay = !socket.tcp_nodelay().unwrap_or(false);
        if lacks_nodelay {
            let _ = socket.set_tcp_nodelay(true);
        }
        let lacks_keepalive = self.keepalive.filter(|_| !socket.keepalive().unwrap_or(false));
        if let Some(idle) = lacks_keepalive {
            let probes = TcpKeepalive::new().with_time(idle);
            #[cfg(any(target_os = "linux", target_os = "macos", target_os = "freebsd", windows))]
            let probes =
                probes.with_interval((idle / 4).max(Duration::from_secs(1))).with_retries(4);
            let _ = socket.set_tcp_keepalive(&probes);
        }
        lacks_nodelay || lacks_keepalive.is_some()
    }
}
