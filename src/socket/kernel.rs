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
    /// It is `None` if the kernel cannot say, as under gVisor. A FIN that is queued counts as a byte.
    pub(crate) fn ask(io: &dyn Any) -> Option<Self> {
        let Some(stream) = io.downcast_ref::<TcpStream>() else { return Some(Self::default()) };
        let backlog = Self::of_tcp(stream);
        // A socket that was reset keeps its counts, but has no peer. Its client wants nothing more.
        if backlog != Some(Self::default()) && stream.peer_addr().is_err() {
            return Some(Self::default());
        }
        backlog
    }

    pub(crate) fn of(io: &dyn Any) -> Self {
        Self::ask(io).unwrap_or_default()
    }

    #[cfg(target_os = "linux")]
    fn of_tcp(stream: &TcpStream) -> Option<Self> {
        let socket = std::os::fd::AsFd::as_fd(stream);
        // gVisor refuses the first question, and always answers the second with zero.
        let unsent = crate::sys::unsent(socket).ok()?;
        let unacknowledged = crate::sys::unacknowledged(socket).ok()?;
        Some(Self { unsent, unacknowledged })
    }

    #[cfg(not(target_os = "linux"))]
    fn of_tcp(_: &TcpStream) -> Option<Self> {
        None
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
