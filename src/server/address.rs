//! Where a server listens.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::{fmt, io};

use socket2::{SockAddr, Socket, Type};
use tokio::net::{TcpListener, lookup_host};

use crate::Drain;
use crate::budget::SetupError;
use crate::net::{Accept, Listener};
use crate::socket::queue::Ownership;

/// The kernel lowers this to its own limit. A restart in place needs a long queue.
const BACKLOG: i32 = 4096;

/// What a [`Server`](super::Server) can listen on. This trait is sealed.
///
/// | given | listens on |
/// |---|---|
/// | `"0.0.0.0:8080"`, `"localhost:8080"`, a `SocketAddr`, or a host and a port | that TCP address |
/// | `":8080"` | that port on every interface, for IPv4, and for IPv6 if the host has it |
/// | `"unix:/run/web.sock"`, or a `Path` | that Unix socket, in place of a dead one |
/// | a `TcpListener` or a `UnixListener`, of tokio or of std | that socket |
/// | a [`Listener`], such as one from a [`Handover`](crate::net::Handover) | that socket, for the listener's own drain |
pub trait Bind: Sealed {}

/// Its module is private.
pub trait Sealed {
    fn into_target(self) -> Target;
}

#[allow(missing_debug_implementations, private_interfaces, reason = "no user can name it")]
pub enum Target {
    Text(String),
    Address(io::Result<Address>),
    /// A socket that the program opened, and its drain if it has one.
    Socket(io::Result<(Socket, Ownership)>, Option<Drain>),
}

impl Target {
    fn socket(socket: io::Result<impl Into<Socket>>) -> Self {
        Self::Socket(socket.map(|socket| (socket.into(), Ownership::Sole)), None)
    }

    fn listener(listener: Listener<impl Accept>) -> Self {
        let (drain, socket) = listener.into_parts();
        Self::Socket(socket, Some(drain))
    }
}

macro_rules! bind {
    ($($kind:ty => $convert:expr;)*) => {$(
        impl Bind for $kind {}
        impl Sealed for $kind {
            fn into_target(self) -> Target {
                ($convert as fn(Self) -> Target)(self)
            }
        }
    )*};
}

bind! {
    &str => |text| Target::Text(text.to_owned());
    &String => |text| Target::Text(text.clone());
    String => Target::Text;
    SocketAddr => |address| Target::Address(Ok(Address::any_of([address])));
    (IpAddr, u16) => |pair| SocketAddr::from(pair).into_target();
    (Ipv4Addr, u16) => |pair| SocketAddr::from(pair).into_target();
    (Ipv6Addr, u16) => |pair| SocketAddr::from(pair).into_target();
    (&str, u16) => |(host, port)| match host.trim().parse::<IpAddr>() {
        Ok(ip) => (ip, port).into_target(),
        Err(_) => Target::Text(format!("{}:{port}", host.trim())),
    };
    (String, u16) => |(host, port)| (host.as_str(), port).into_target();
    std::net::TcpListener => |socket| Target::socket(Ok(socket));
    TcpListener => |socket| Target::socket(socket.into_std());
    Listener<TcpListener> => Target::listener;
}

#[cfg(unix)]
bind! {
    &Path => |path| Target::Address(Address::unix(path));
    &std::path::PathBuf => |path| path.as_path().into_target();
    std::path::PathBuf => |path| path.as_path().into_target();
    std::os::unix::net::UnixListener => |socket| Target::socket(Ok(socket));
    tokio::net::UnixListener => |socket| Target::socket(socket.into_std());
    Listener<tokio::net::UnixListener> => Target::listener;
}

pub(super) struct Address {
    /// What a name stands for, in the order in which to try them.
    pub(super) choices: Vec<SockAddr>,
    /// An IPv6 socket takes IPv4 clients too, whatever the host's default is.
    has_both_families: bool,
}

impl Address {
    fn any_of(choices: impl IntoIterator<Item = impl Into<SockAddr>>) -> Self {
        Self { choices: choices.into_iter().map(Into::into).collect(), has_both_families: false }
    }

    fn unix(path: &Path) -> io::Result<Self> {
        // Linux would make up an address, which no client could find.
        if path.as_os_str().is_empty() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "the path is empty"));
        }
        Ok(Self::any_of([SockAddr::unix(path)?]))
    }

    pub(super) async fn resolve(typed: &str) -> Result<Self, SetupError> {
        const FORMS: &str = "write it as :8080, 0.0.0.0:8080, [::1]:8080 or unix:/path";

        let refuse = |cause: &dyn fmt::Display| {
            SetupError::system(format_args!("listen on \"{typed}\""), cause)
        };
        let text = crate::drain::unquote(typed);
        match text.split_once(':') {
            Some((scheme, path)) if scheme.eq_ignore_ascii_case("unix") => {
                Self::unix(path.trim().as_ref()).map_err(|error| refuse(&error))
            }
            Some(("", port)) => {
                let port = port.parse().map_err(|_| refuse(&format!("invalid port; {FORMS}")))?;
                let hosts = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
                let choices = hosts.map(|host| SocketAddr::new(host, port));
                Ok(Self { has_both_families: true, ..Self::any_of(choices) })
            }
            _ => {
                let found = lookup_host(text).await;
                found.map(Self::any_of).map_err(|error| refuse(&format!("{error}; {FORMS}")))
            }
        }
    }

    /// Listens on the first of the choices that the host has.
    pub(super) fn listen(&self, unix_mode: Option<u32>) -> Result<Socket, SetupError> {
        let mut failure = SetupError::system("listen", "the name has no address");
        for address in &self.choices {
            let error = match self.listen_on(address, unix_mode) {
                Ok(socket) => return Ok(socket),
                Err(error) => error,
            };
            failure = SetupError::system(format_args!("listen on {}", describe(address)), &error);
            // With the next choice, some of the clients would reach the other program.
            if error.kind() == io::ErrorKind::AddrInUse {
                break;
            }
        }
        Err(failure)
    }

    fn listen_on(&self, address: &SockAddr, unix_mode: Option<u32>) -> io::Result<Socket> {
        let socket = Socket::new(address.domain(), Type::STREAM, None)?;
        if self.has_both_families && address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        bind(&socket, address, unix_mode)?;
        socket.listen(BACKLOG)?;
        Ok(socket)
    }
}

#[cfg(unix)]
fn bind(socket: &Socket, address: &SockAddr, unix_mode: Option<u32>) -> io::Result<()> {
    use std::fs;
    use std::os::unix::fs::{FileTypeExt, PermissionsExt};

    let Some(path) = address.as_pathname() else {
        socket.set_reuse_address(true)?;
        return socket.bind(address);
    };
    // A process that has ended leaves its socket's file behind.
    // On Darwin a live one with a full queue refuses a stream too, but not a datagram socket: that
    // is of the wrong type. gVisor refuses every datagram socket.
    let refuses = |kind| {
        let probe = Socket::new(address.domain(), kind, None)?;
        probe.set_nonblocking(true)?;
        let error = probe.connect(address).err();
        io::Result::Ok(error.is_some_and(|error| error.kind() == io::ErrorKind::ConnectionRefused))
    };
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    if is_socket && refuses(Type::DGRAM)? && refuses(Type::STREAM)? {
        fs::remove_file(path)?;
    }
    socket.bind(address)?;
    // No client can connect before `listen`, so none gets in under the umask's mode.
    if let Some(mode) = unix_mode {
        fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
    }
    Ok(())
}

/// On Windows, `SO_REUSEADDR` would let another program take the port.
#[cfg(not(unix))]
fn bind(socket: &Socket, address: &SockAddr, _: Option<u32>) -> io::Result<()> {
    socket.bind(address)
}

pub(crate) fn describe(address: &SockAddr) -> String {
    #[cfg(unix)]
    if let Some(path) = address.as_pathname() {
        return format!("unix:{}", crate::drain::printable(&path.to_string_lossy(), 200));
    }
    address
        .as_socket()
        .map_or_else(|| "a socket with no address".to_owned(), |address| address.to_string())
}
