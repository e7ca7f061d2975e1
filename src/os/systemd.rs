//! Tells systemd how the service is doing. Outside systemd it does nothing.

/// Sends `message`, which is lines such as `READY=1`.
#[cfg(unix)]
pub(crate) fn notify(message: &str) {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else {
        return;
    };
    if let Err(error) = send(&socket, message) {
        log!(warn, %error, "cannot notify systemd");
    }
}

#[cfg(not(unix))]
pub(crate) fn notify(_: &str) {}

/// A name that starts with `@` is that of an abstract socket.
#[cfg(unix)]
fn send(socket: &std::ffi::OsStr, message: &str) -> std::io::Result<usize> {
    #[cfg(target_os = "linux")]
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixDatagram};

    let address = match socket.as_encoded_bytes() {
        #[cfg(target_os = "linux")]
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name)?,
        _ => SocketAddr::from_pathname(socket)?,
    };
    UnixDatagram::unbound()?.send_to_addr(message.as_bytes(), &address)
}
