//! The system calls that no safe wrapper offers. This is the only file with `unsafe`.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::c_int;

/// The bytes of a TCP socket's output that have not been sent.
#[cfg(target_os = "linux")]
pub(crate) fn unsent(socket: BorrowedFd<'_>) -> io::Result<u64> {
    count(socket, libc::SIOCOUTQNSD as libc::Ioctl)
}

/// The bytes of a TCP socket's output that have not been acknowledged.
#[cfg(target_os = "linux")]
pub(crate) fn unacknowledged(socket: BorrowedFd<'_>) -> io::Result<u64> {
    count(socket, libc::TIOCOUTQ)
}

/// The bytes of a TCP socket's output that have not been acknowledged.
#[cfg(target_vendor = "apple")]
pub(crate) fn unacknowledged(socket: BorrowedFd<'_>) -> io::Result<u64> {
    let count = option(socket, libc::SOL_SOCKET, libc::SO_NWRITE)?;
    u64::try_from(count).map_err(|_| io::ErrorKind::Unsupported.into())
}

/// A TCP socket's state, as this kernel numbers it.
#[cfg(any(target_os = "linux", target_vendor = "apple"))]
pub(crate) fn tcp_state(socket: BorrowedFd<'_>) -> io::Result<u8> {
    #[cfg(target_vendor = "apple")]
    use libc::TCP_CONNECTION_INFO as TCP_INFO;
    #[cfg(target_os = "linux")]
    use libc::TCP_INFO;

    // It is the first byte of either structure.
    option(socket, libc::IPPROTO_TCP, TCP_INFO).map(|info| info.to_ne_bytes()[0])
}

#[cfg(target_os = "linux")]
fn count(socket: BorrowedFd<'_>, request: libc::Ioctl) -> io::Result<u64> {
    let mut count: c_int = -1;
    // SAFETY: the descriptor is open while it is borrowed, and both requests write one `int`.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw mut count) })?;
    u64::try_from(count).map_err(|_| io::ErrorKind::Unsupported.into())
}

/// Whether `listen` has been called on a socket. Not every Unix can tell.
pub(crate) fn is_listening(socket: BorrowedFd<'_>) -> io::Result<bool> {
    option(socket, libc::SOL_SOCKET, libc::SO_ACCEPTCONN).map(|flag| flag != 0)
}

fn option(socket: BorrowedFd<'_>, level: c_int, name: c_int) -> io::Result<c_int> {
    let mut value: c_int = 0;
    let mut length = size_of_val(&value) as libc::socklen_t;
    // SAFETY: the descriptor is open while it is borrowed, and at most `length` bytes are written.
    checked(unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, name, (&raw mut value).cast(), &raw mut length)
    })?;
    Ok(value)
}

/// Whom a descriptor was passed in for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Addressee {
    /// No other code knows of it, so this crate owns it.
    Crate,
    /// Other code may own it, so this crate gets a copy.
    Program,
}

/// Returns the descriptors that were passed to the process, and keeps them from its children. Only
/// the first call gets any.
pub(crate) fn passed(numbers: Range<RawFd>, addressee: Addressee) -> Result<Vec<OwnedFd>, String> {
    static RECEIVED: AtomicBool = AtomicBool::new(false);
    if RECEIVED.swap(true, Relaxed) {
        return Ok(Vec::new());
    }
    let control = |number, command, argument: c_int| {
        // SAFETY: the commands below take an integer, close nothing, and fail on a closed number.
        checked(unsafe { libc::fcntl(number, command, argument) })
    };
    // All are checked before any is copied, because a copy could fill a gap.
    for number in numbers.clone() {
        let is_closed = |_| format!("descriptor {number} is not open");
        let flags = control(number, libc::F_GETFD, 0).map_err(is_closed)?;
        // Nothing with this flag survives an exec, so code in this process has opened or taken it.
        if addressee == Addressee::Crate && flags & libc::FD_CLOEXEC != 0 {
            return Err(format!("descriptor {number} was not passed in"));
        }
        control(number, libc::F_SETFD, flags | libc::FD_CLOEXEC).map_err(is_closed)?;
    }
    let own = |number| {
        let ours = match addressee {
            Addressee::Crate => number,
            Addressee::Program => control(number, libc::F_DUPFD_CLOEXEC, numbers.start)
                .map_err(|error| format!("cannot copy descriptor {number}: {error}"))?,
        };
        // SAFETY: it is open, and it is either a new copy or was passed in for this one call.
        Ok(unsafe { OwnedFd::from_raw_fd(ours) })
    };
    numbers.clone().map(own).collect()
}

fn checked(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
