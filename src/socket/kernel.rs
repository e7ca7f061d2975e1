//! What the kernel can say about an IO that turns out to be a socket. Any other IO has nothing
//! queued, as far as anyone can tell.

use std::any::Any;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

pub(crate) trait Io: AsyncRead + AsyncWrite + Any + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Any + Send + Unpin> Io for T {}

pub(crate) fn socket_of(io: &dyn Any) -> Option<SockRef<'_>> {
    #[cfg(unix)]
    if let Some(stream) = io.downcast_ref::<tokio::net::UnixStream>() {
        return Some(stream.into());
    }
    io.downcast_ref::<TcpStream>().map(SockRef::from)
}

/// The input that has arrived but has not been read. tokio's readiness is only a cache of this.
pub(crate) fn unread(io: &dyn Any) -> u64 {
    socket_of(io).and_then(|socket| rustix::io::ioctl_fionread(&*socket).ok()).unwrap_or(0)
}

/// Asks the kernel whether the socket is ready, without waiting.
pub(crate) fn is_ready(socket: &socket2::Socket, interest: PollFlags) -> bool {
    poll(&mut [PollFd::new(socket, interest)], Some(&Timespec::default())) != Ok(0)
}

/// Makes the close a reset, so that a body delimited by the end of the connection looks broken.
pub(crate) fn reset_on_close(io: &dyn Any) {
    if let Some(stream) = io.downcast_ref::<TcpStream>() {
        let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
    }
}

/// The output that the kernel still holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Backlog {
    pub(crate) unsent: u64,
    pub(crate) unacknowledged: u64,
}

impl Backlog {
    /// Something is unsent, but the kernel would not say how much. A FIN would hide even that.
    pub(crate) const UNKNOWN: Self = Self { unsent: u64::MAX, unacknowledged: u64::MAX };

    #[cfg(target_os = "linux")]
    pub(crate) fn of(io: &dyn Any) -> Self {
        let Some(stream) = io.downcast_ref::<TcpStream>() else { return Self::default() };
        // A socket that was reset has no peer, and its client wants nothing more.
        let (Ok(local), Ok(peer)) = (stream.local_addr(), stream.peer_addr()) else {
            return Self::default();
        };
        if let Some((unsent, unacknowledged)) = super::diag::queued(local, peer) {
            return Self { unsent, unacknowledged };
        }
        // With a low-water mark of one byte, a socket is writable only when nothing is unsent.
        let socket = SockRef::from(stream);
        let has_unsent =
            socket.set_tcp_notsent_lowat(1).is_ok() && !is_ready(&socket, PollFlags::OUT);
        let _ = socket.set_tcp_notsent_lowat(0);
        if has_unsent { Self::UNKNOWN } else { Self::default() }
    }

    #[cfg(not(target_os = "linux"))]
    pub(crate) fn of(_: &dyn Any) -> Self {
        Self::default()
    }
}

/// Has the kernel ignore new connections, while those that are shaking hands still complete. Their
/// clients try again, and are refused once the port has closed.
#[cfg(target_os = "linux")]
pub(crate) fn ignore_new_connections(listener: &socket2::Socket) {
    use socket2::SockFilter;

    // Classic BPF: load the TCP flags, and keep the packet unless SYN is set.
    let (load_byte, jump_if_set, keep) = (0x30, 0x45, 0x06);
    let _ = listener.attach_filter(&[
        SockFilter::new(load_byte, 0, 0, 13),
        SockFilter::new(jump_if_set, 0, 1, 0x02),
        SockFilter::new(keep, 0, 0, 0),
        SockFilter::new(keep, 0, 0, u32::MAX),
    ]);
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn ignore_new_connections(_: &socket2::Socket) {}
