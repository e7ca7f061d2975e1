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

/// Asks the kernel, without waiting.
pub(super) fn is_readable(socket: &socket2::Socket) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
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
        // A socket that was reset keeps its counts, but its client wants nothing more.
        if backlog != Some(Self::default()) && was_reset(stream) {
            return Some(Self::default());
        }
        backlog
    }

    #[cfg(target_os = "linux")]
    fn of_tcp(stream: &TcpStream) -> Option<Self> {
        use crate::sys::{tcp_state, unacknowledged, unsent};

        let socket = std::os::fd::AsFd::as_fd(stream);
        if let (Ok(unsent), Ok(unacknowledged)) = (unsent(socket), unacknowledged(socket)) {
            return Some(Self { unsent, unacknowledged });
        }
        // gVisor has no counts. But a FIN comes after all output, and the state tells of the FIN.
        match tcp_state(socket).ok()? {
            // FIN_WAIT2, TIME_WAIT and CLOSE: it has been acknowledged.
            5..=7 => Some(Self::default()),
            // FIN_WAIT1, CLOSE_WAIT, LAST_ACK and CLOSING: it has not, so all may still be unsent.
            4 | 8 | 9 | 11 => Some(Self { unsent: u64::MAX, unacknowledged: u64::MAX }),
            _ => None,
        }
    }

    #[cfg(target_vendor = "apple")]
    fn of_tcp(stream: &TcpStream) -> Option<Self> {
        let unacknowledged = crate::sys::unacknowledged(std::os::fd::AsFd::as_fd(stream)).ok()?;
        Some(Self { unsent: unacknowledged, unacknowledged })
    }

    #[cfg(not(any(target_os = "linux", target_vendor = "apple")))]
    fn of_tcp(_: &TcpStream) -> Option<Self> {
        None
    }
}

#[cfg(not(target_vendor = "apple"))]
fn was_reset(stream: &TcpStream) -> bool {
    stream.peer_addr().is_err()
}

/// Darwin names no peer once both sides have sent a FIN, though output may still be on its way.
#[cfg(target_vendor = "apple")]
fn was_reset(stream: &TcpStream) -> bool {
    const CLOSED: u8 = 0;

    match crate::sys::tcp_state(std::os::fd::AsFd::as_fd(stream)) {
        Ok(state) => state == CLOSED,
        Err(error) => error.kind() == std::io::ErrorKind::ConnectionReset,
    }
}

/// The TCP handshakes of a listening socket.
#[cfg(target_os = "linux")]
pub(super) mod handshakes {
    use std::fs::File;
    use std::io::{BufRead, BufReader};
    use std::net::SocketAddr;

    use socket2::{SockFilter, Socket};

    /// Has the kernel ignore new clients, while those that are shaking hands still finish. The new
    /// ones try again, and are refused once the port has closed. Returns whether it could.
    pub(crate) fn refuse_new(listener: &Socket) -> bool {
        // Classic BPF: load the TCP flags, and keep the packet unless SYN is set.
        let (load_byte, jump_if_set, keep) = (0x30, 0x45, 0x06);
        let filter = [
            SockFilter::new(load_byte, 0, 0, 13),
            SockFilter::new(jump_if_set, 0, 1, 0x02),
            SockFilter::new(keep, 0, 0, 0),
            SockFilter::new(keep, 0, 0, u32::MAX),
        ];
        listener.local_addr().is_ok_and(|address| !address.is_unix())
            && listener.attach_filter(&filter).is_ok()
    }

    pub(crate) fn allow_new(listener: &Socket) {
        let _ = listener.detach_filter();
    }

    /// How many have begun on this port, and have not finished.
    pub(crate) fn count(address: SocketAddr) -> Option<usize> {
        const SYN_RECV: &str = "03";

        let port = format!(":{:04X}", address.port());
        // The IPv4 clients of an IPv6 socket are in the first table.
        let tables = ["/proc/thread-self/net/tcp", "/proc/thread-self/net/tcp6"];
        let mut count = 0;
        for table in &tables[..if address.is_ipv6() { 2 } else { 1 }] {
            for row in BufReader::new(File::open(table).ok()?).lines() {
                let row = row.ok()?;
                let mut columns = row.split_ascii_whitespace();
                let local = columns.nth(1)?;
                count += usize::from(local.ends_with(&port) && columns.nth(1)? == SYN_RECV);
            }
        }
        Some(count)
    }
}

/// Other systems cannot turn new clients away without closing the port.
#[cfg(not(target_os = "linux"))]
pub(super) mod handshakes {
    pub(crate) fn refuse_new(_: &socket2::Socket) -> bool {
        false
    }

    pub(crate) fn allow_new(_: &socket2::Socket) {}

    pub(crate) fn count(_: std::net::SocketAddr) -> Option<usize> {
        None
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use socket2::SockFilter;

    use super::*;

    #[test]
    fn an_unfinished_handshake_is_counted() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        // It loads TCP's flags and passes only a SYN, so the handshake's last packet is lost.
        let only_syn = [(0x30, 0, 0, 13), (0x15, 0, 1, 2), (0x06, 0, 0, u32::MAX), (0x06, 0, 0, 0)];
        let only_syn = only_syn.map(|(code, yes, no, value)| SockFilter::new(code, yes, no, value));
        SockRef::from(&listener).attach_filter(&only_syn).unwrap();
        assert_eq!(handshakes::count(address), Some(0));
        let _client = std::net::TcpStream::connect(address).unwrap();
        // The table is read in parts, so a row can be missed while other sockets come and go.
        assert!((0..10).any(|_| handshakes::count(address) == Some(1)));
    }
}
