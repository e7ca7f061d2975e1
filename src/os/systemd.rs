//! Tells systemd how the service is doing. Outside systemd it does nothing.

use std::time::Duration;

use super::environment::{Environment, Process};

/// Sends `message`, which is lines such as `READY=1`.
pub(crate) fn notify(message: &str) {
    #[cfg(unix)]
    if let Err(error) = socket::send(message) {
        log!(warn, %error, "cannot notify systemd");
    }
    #[cfg(not(unix))]
    let _ = message;
}

/// The line that gives the process `grace` from now, whatever the unit's `TimeoutStopSec=` says.
pub(crate) fn extend_timeout(grace: Duration) -> String {
    format!("EXTEND_TIMEOUT_USEC={}\n", grace.as_micros())
}

/// How often to send `WATCHDOG=1`, if the unit's `WatchdogSec=` applies to this process.
pub(crate) fn watchdog_period() -> Option<Duration> {
    let limit = Process.text("WATCHDOG_USEC").parse().ok().filter(|&limit| limit > 0)?;
    let is_ours = Process.text("WATCHDOG_PID").is_empty() || Process.is_named_in("WATCHDOG_PID");
    // This leaves a busy runtime most of the limit in which to be late.
    is_ours.then(|| Duration::from_micros(limit) / 4)
}

/// This never waits for a systemd that is behind with its messages. Another feed follows soon.
pub(crate) fn feed_watchdog() {
    #[cfg(unix)]
    if let Ok(Some(socket)) = socket::connect() {
        let _ = socket.set_nonblocking(true).and_then(|()| socket.send(b"WATCHDOG=1\n"));
    }
}

#[cfg(unix)]
pub(crate) mod socket {
    use std::io::{self, IoSlice};
    use std::mem::MaybeUninit;
    use std::os::fd::AsFd;
    #[cfg(target_os = "linux")]
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixDatagram, UnixStream};

    use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

    pub(super) fn send(message: &str) -> io::Result<()> {
        connect()?.map_or(Ok(()), |socket| socket.send(message.as_bytes()).map(drop))
    }

    /// Returns a stream that ends once systemd has acted on every earlier message.
    pub(crate) fn barrier() -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        if let Some(socket) = connect()? {
            let descriptors = [theirs.as_fd()];
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
            sendmsg(socket, &[IoSlice::new(b"BARRIER=1")], &mut control, SendFlags::empty())?;
        }
        Ok(ours)
    }

    pub(super) fn connect() -> io::Result<Option<UnixDatagram>> {
        let name = std::env::var_os("NOTIFY_SOCKET").unwrap_or_default();
        let address = match name.as_encoded_bytes() {
            [] => return Ok(None),
            #[cfg(target_os = "linux")]
            [b'@', name @ ..] => SocketAddr::from_abstract_name(name)?,
            _ => SocketAddr::from_pathname(&name)?,
        };
        let socket = UnixDatagram::unbound()?;
        socket.connect_addr(&address)?;
        Ok(Some(socket))
    }
}
