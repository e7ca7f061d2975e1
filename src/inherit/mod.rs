//! Passes listening sockets between processes, by systemd's protocol.
//!
//! `LISTEN_FDS` counts the descriptors from 3 on, `LISTEN_FDNAMES` names them, and `LISTEN_PID` says
//! which process they are for. A predecessor adds `DRAIN_HELD_FDS`, which has a `1` for each socket
//! that systemd holds and a `0` for each other, and passes its channel after the last socket.

#[cfg(feature = "restart")]
pub(crate) mod successor;
pub(crate) mod takeover;

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use filedescriptor::FileDescriptor;
use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};
use socket2::{SockAddr, SockRef, Socket, Type};

use crate::drain::printable;
use crate::os::environment::{Environment, Process};
use crate::sync::Mutex;

const FIRST: RawFd = 3;
const HELD_VARIABLE: &str = "DRAIN_HELD_FDS";

/// A listening socket on its way from one process to another.
pub(crate) struct Passed {
    pub(crate) name: String,
    pub(crate) socket: Socket,
    /// systemd keeps the socket open when no process of the service does.
    pub(crate) is_held: bool,
}

/// Takes the listening sockets that were passed in, and the channel to a predecessor. Only the
/// first call gets any.
///
/// The variables stay set, because changing the environment is unsound once there are threads.
/// `LISTEN_PID` tells child processes that they are not meant.
pub(crate) fn receive() -> Result<(Vec<Passed>, Option<UnixStream>), String> {
    static RECEIVED: AtomicBool = AtomicBool::new(false);
    let text = Process.text("LISTEN_FDS");
    if text.is_empty() || !Process.is_named_in("LISTEN_PID") || RECEIVED.swap(true, Relaxed) {
        return Ok((Vec::new(), None));
    }
    let refuse = |problem: &str| format!("LISTEN_FDS=\"{}\": {problem}", printable(&text, 40));
    let count: u16 = text.parse().map_err(|_| refuse("not a number of descriptors"))?;
    let is_successor = Process.is_successor();

    // All are checked before any is duplicated, because a duplicate could fill a gap.
    let mut originals = Vec::new();
    for number in (FIRST..).take(usize::from(count) + usize::from(is_successor)) {
        let original = ManuallyDrop::new(FileDescriptor::new(number));
        let flags = fcntl_getfd(&*original)
            .and_then(|flags| fcntl_setfd(&*original, FdFlags::CLOEXEC).map(|()| flags))
            .map_err(|_| refuse(&format!("descriptor {number} is not open")))?;
        // Nothing with this flag survives an exec, so the descriptor is someone else's to close.
        if is_successor && flags.contains(FdFlags::CLOEXEC) {
            return Err(refuse(&format!("descriptor {number} was not passed in")));
        }
        originals.push(original);
    }
    let take = |original: ManuallyDrop<FileDescriptor>| {
        let duplicate = original.as_fd().try_clone_to_owned();
        // A predecessor's socket has to close with its server. One from systemd never closes, and
        // the program may have its own use for the descriptor.
        if is_successor {
            drop(ManuallyDrop::into_inner(original));
        }
        duplicate.map_err(|error| refuse(&error.to_string()))
    };

    let channel = originals.pop_if(|_| is_successor).map(take).transpose()?;
    let (names, held) = (Process.text("LISTEN_FDNAMES"), Process.text(HELD_VARIABLE));
    let (mut names, mut held) = (names.split(':'), held.chars());
    let mut sockets = Vec::new();
    for original in originals {
        let name = names.next().unwrap_or_default().to_owned();
        let is_held = held.next() == Some('1') || !is_successor;
        if is_listening(&SockRef::from(&*original)) {
            sockets.push(Passed { name, socket: take(original)?.into(), is_held });
        }
    }
    Ok((sockets, channel.map(Into::into)))
}

/// Not every Unix can be asked for `SO_ACCEPTCONN`.
fn is_listening(socket: &Socket) -> bool {
    socket.r#type().is_ok_and(|kind| kind == Type::STREAM) && socket.peer_addr().is_err()
}

/// Has `command` pass `sockets` and `channel` to the process that it starts, and to no other.
#[cfg(feature = "restart")]
fn send(
    command: &mut std::process::Command,
    sockets: Vec<Passed>,
    channel: UnixStream,
) -> std::io::Result<()> {
    use command_fds::{CommandFdExt, FdMapping};

    use crate::os::environment::PREDECESSOR_VARIABLE;

    let names: Vec<&str> = sockets.iter().map(|passed| passed.name.as_str()).collect();
    let held: String =
        sockets.iter().map(|passed| if passed.is_held { '1' } else { '0' }).collect();
    command.envs([
        (PREDECESSOR_VARIABLE, Process.id().to_string()),
        ("LISTEN_PID", Process.id().to_string()),
        ("LISTEN_FDS", sockets.len().to_string()),
        ("LISTEN_FDNAMES", names.join(":")),
        (HELD_VARIABLE, held),
    ]);
    let descriptors =
        sockets.into_iter().map(|passed| passed.socket.into()).chain([channel.into()]);
    let mappings =
        descriptors.zip(FIRST..).map(|(parent_fd, child_fd)| FdMapping { parent_fd, child_fd });
    command.fd_mappings(mappings.collect()).map(drop).map_err(std::io::Error::other)
}

#[derive(Default)]
pub(crate) struct Sockets(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// These were passed in, and no server has taken them.
    spare: Vec<Passed>,
    /// Why the sockets that were passed in could not be taken.
    problem: Option<String>,
    /// Each server owns its entry, so nothing here keeps a port open.
    open: Vec<Weak<Passed>>,
    servers: usize,
    /// The first server took a socket only because it was the only one.
    has_guessed: bool,
}

impl Sockets {
    pub(crate) fn offer(&self, passed: Result<Vec<Passed>, String>) {
        let mut table = self.0.lock();
        match passed {
            Ok(sockets) => table.spare = sockets,
            Err(problem) => table.problem = Some(problem),
        }
    }

    /// Takes the socket that was passed in for the server `name`, which would bind one of `wanted`.
    pub(crate) fn take(&self, name: &str, wanted: &[SockAddr]) -> Result<Option<Passed>, String> {
        let table = &mut *self.0.lock();
        table.problem.clone().map_or(Ok(()), Err)?;
        if table.has_guessed {
            return Err("systemd passed one socket, and it is not clear for which server; \
                        set FileDescriptorName= to that server's name"
                .to_owned());
        }
        table.servers += 1;
        let name = to_socket_name(name);
        let ranked = table.spare.iter().map(|passed| Match::of(passed, &name, wanted));
        let best = ranked.zip(0..).filter_map(|(rank, index)| Some((rank?, index))).min();
        table.has_guessed = best.is_none()
            && table.servers == 1
            && matches!(&table.spare[..], [only] if only.is_held && is_unnamed(only));
        let index = best.map(|(_, index)| index).or(table.has_guessed.then_some(0));
        Ok(index.map(|index| table.spare.remove(index)))
    }

    /// Counts `socket` as open, and keeps it for a successor, until the result is dropped.
    pub(crate) fn keep(&self, name: &str, socket: Socket, is_held: bool) -> Arc<Passed> {
        let kept = Arc::new(Passed { name: to_socket_name(name), socket, is_held });
        let open = &mut self.0.lock().open;
        open.retain(|entry| entry.strong_count() > 0);
        open.push(Arc::downgrade(&kept));
        kept
    }

    /// Whether systemd holds the socket of each of the process's `listeners`.
    pub(crate) fn outlive_process(&self, listeners: usize) -> bool {
        let table = self.0.lock();
        listeners > 0 && table.open().filter(|open| open.is_held).count() == listeners
    }

    /// Fails if a predecessor's socket has no server here, because its clients would be lost.
    pub(crate) fn check_all_taken(&self) -> Result<(), String> {
        let table = self.0.lock();
        let list = |is_held| {
            let spare = table.spare.iter().filter(|passed| passed.is_held == is_held);
            let names: Vec<String> = spare.map(describe).collect();
            (!names.is_empty()).then(|| printable(&names.join(", "), 200))
        };
        // A program that never calls `serve` takes systemd's sockets in its own way.
        let (held, others) = (list(true).filter(|_| table.servers > 0), list(false));
        drop(table);
        if let Some(held) = held {
            crate::log::warn(&format!("systemd passed {held}, but no server has taken that"));
        }
        others.map_or(Ok(()), |others| {
            Err(format!("has no server for {others}; to give up a socket, stop and start"))
        })
    }

    /// Duplicates every socket, or fails if one of the process's `listeners` is not among them.
    #[cfg(feature = "restart")]
    pub(crate) fn for_successor(&self, listeners: usize) -> Result<Vec<Passed>, String> {
        let table = self.0.lock();
        let open: Vec<Arc<Passed>> = table.open().collect();
        if open.len() != listeners {
            return Err("a listener cannot be passed on; give Shutdown::serve its address, \
                        and let that open it"
                .to_owned());
        }
        let duplicate = |passed: &Passed| {
            let socket = passed.socket.try_clone().map_err(|error| {
                format!("cannot duplicate the socket {}: {error}", describe(passed))
            })?;
            Ok(Passed { name: passed.name.clone(), socket, is_held: passed.is_held })
        };
        open.iter().map(Arc::as_ref).chain(&table.spare).map(duplicate).collect()
    }
}

impl Table {
    fn open(&self) -> impl Iterator<Item = Arc<Passed>> {
        self.open.iter().filter_map(Weak::upgrade)
    }
}

/// Why a socket suits a server. The best reason comes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Match {
    Name,
    Address,
    Port,
}

impl Match {
    /// A unit file overrules the program's address. A predecessor does not: the new version may
    /// have moved a server to a more private address.
    fn of(passed: &Passed, name: &str, wanted: &[SockAddr]) -> Option<Self> {
        let local = passed.socket.local_addr().ok()?;
        let any_tcp = |suits: fn(std::net::SocketAddr, std::net::SocketAddr) -> bool| {
            let wanted = wanted.iter().filter_map(SockAddr::as_socket);
            wanted.zip(local.as_socket().into_iter().cycle()).any(|(a, b)| suits(a, b))
        };
        let is_same_path = |wanted: &SockAddr| {
            local.as_pathname().is_some() && wanted.as_pathname() == local.as_pathname()
        };
        let takes_any_port =
            any_tcp(|wanted, local| wanted.port() == 0 && wanted.ip() == local.ip());
        if passed.name == name && (passed.is_held || takes_any_port) {
            Some(Self::Name)
        } else if any_tcp(|wanted, local| wanted == local) || wanted.iter().any(is_same_path) {
            Some(Self::Address)
        } else {
            // `ListenStream=8080` listens on `[::]:8080`, where a program would say `0.0.0.0:8080`.
            let shares_port = any_tcp(|wanted, local| {
                wanted.port() == local.port()
                    && (wanted.ip().is_unspecified() || local.ip().is_unspecified())
            });
            (passed.is_held && shares_port).then_some(Self::Port)
        }
    }
}

/// Colons separate the names in `LISTEN_FDNAMES`.
fn to_socket_name(server: &str) -> String {
    printable(server, 120).replace(':', "_")
}

/// With no `FileDescriptorName=`, systemd names a socket after its unit.
fn is_unnamed(passed: &Passed) -> bool {
    matches!(passed.name.as_str(), "" | "unknown") || passed.name.ends_with(".socket")
}

fn describe(passed: &Passed) -> String {
    let address = passed.socket.local_addr().ok().and_then(|address| address.as_socket());
    let place = address.map(|address| format!(" on {address}")).unwrap_or_default();
    format!("\"{}\"{place}", printable(&passed.name, 120))
}
