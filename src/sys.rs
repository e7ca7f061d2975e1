//! The system calls that no safe wrapper offers. This is the only file with `unsafe`.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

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

#[cfg(target_os = "linux")]
fn count(socket: BorrowedFd<'_>, request: libc::Ioctl) -> io::Result<u64> {
    let mut count: libc::c_int = -1;
    // SAFETY: the descriptor is open while it is borrowed, and both requests write one `int`.
    if unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw mut count) } < 0 {
        return Err(io::Error::last_os_error());
    }
    u64::try_from(count).map_err(|_| io::ErrorKind::Unsupported.into())
}

/// Lends `look` the descriptor `number`, which was passed to the process.
pub(crate) fn with_passed<T>(
    number: RawFd,
    look: impl FnOnce(BorrowedFd<'_>) -> T,
) -> io::Result<T> {
    // SAFETY: this only reads the descriptor's flags, and fails if it is not open.
    if unsafe { libc::fcntl(number, libc::F_GETFD) } < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: it is open, and whoever passed it in gave it to this crate to use.
    Ok(look(unsafe { BorrowedFd::borrow_raw(number) }))
}

/// Takes over the descriptor `number`, which a predecessor passed in for this crate alone. Call it
/// at most once for each number.
pub(crate) fn take_passed(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: it is open, and nothing else in the process was told of it.
    with_passed(number, |_| unsafe { OwnedFd::from_raw_fd(number) })
}
