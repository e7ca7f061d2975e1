use std::fmt::Debug;
use std::io;
use std::task::{Context, Poll};

use socket2::{SockRef, Socket};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

/// A kind of socket that a [`Listener`](super::Listener) can wrap: tokio's `TcpListener` or
/// `UnixListener`, or any listener for axum. For any other, wrap what it accepts in a
/// [`Connection`](super::Connection).
///
/// This trait is sealed.
pub trait Accept: Sealed<Self::Io, Self::Addr> + Debug + Send + Unpin + 'static {
    /// An accepted stream.
    type Io: AsyncRead + AsyncWrite + Send + Unpin + 'static;
    /// A peer's address.
    type Addr: Debug + Send + 'static;
}

/// Its module is private.
pub trait Sealed<Io, Addr>: Sized {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<(Io, Addr)>>;

    /// Asks the kernel, if there is a socket. tokio's `accept` trusts cached readiness, and can miss
    /// a full queue.
    fn accept_now(&self) -> Option<io::Result<(Io, Addr)>>;

    fn address(&self) -> io::Result<Addr>;

    fn socket(&self) -> Option<SockRef<'_>>;

    fn from_socket(socket: Socket) -> io::Result<Self>;
}

impl Accept for TcpListener {
    type Io = TcpStream;
    type Addr = std::net::SocketAddr;
}

/// tonic sets this only on listeners that it binds itself. A socket that refuses still works.
fn without_nagle<A>((stream, peer): (TcpStream, A)) -> (TcpStream, A) {
    let _ = stream.set_nodelay(true);
    (stream, peer)
}

impl Sealed<TcpStream, std::net::SocketAddr> for TcpListener {
    fn poll_next(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<(TcpStream, std::net::SocketAddr)>> {
        self.poll_accept(cx).map_ok(without_nagle)
    }

    fn accept_now(&self) -> Option<io::Result<(TcpStream, std::net::SocketAddr)>> {
        Some(SockRef::from(self).accept().and_then(|(socket, peer)| {
            socket.set_nonblocking(true)?;
            let peer = peer.as_socket().ok_or(io::ErrorKind::ConnectionAborted)?;
            Ok(without_nagle((TcpStream::from_std(socket.into())?, peer)))
        }))
    }

    fn address(&self) -> io::Result<std::net::SocketAddr> {
        self.local_addr()
    }

    fn socket(&self) -> Option<SockRef<'_>> {
        Some(self.into())
    }

    fn from_socket(socket: Socket) -> io::Result<Self> {
        Self::from_std(socket.into())
    }
}

#[cfg(unix)]
mod unix {
    use tokio::net::unix::SocketAddr;
    use tokio::net::{UnixListener, UnixStream};

    use super::{Accept, Context, Poll, Sealed, SockRef, Socket, io};

    impl Accept for UnixListener {
        type Io = UnixStream;
        type Addr = SocketAddr;
    }

    impl Sealed<UnixStream, SocketAddr> for UnixListener {
        fn poll_next(
            &mut self,
            cx: &mut Context<'_>,
        ) -> Poll<io::Result<(UnixStream, SocketAddr)>> {
            self.poll_accept(cx)
        }

        fn accept_now(&self) -> Option<io::Result<(UnixStream, SocketAddr)>> {
            Some(SockRef::from(self).accept().and_then(|(socket, _)| {
                socket.set_nonblocking(true)?;
                let stream = UnixStream::from_std(socket.into())?;
                stream.peer_addr().map(|peer| (stream, peer))
            }))
        }

        fn address(&self) -> io::Result<SocketAddr> {
            self.local_addr()
        }

        fn socket(&self) -> Option<SockRef<'_>> {
            Some(self.into())
        }

        fn from_socket(socket: Socket) -> io::Result<Self> {
            Self::from_std(socket.into())
        }
    }
}
