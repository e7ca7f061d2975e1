//! Listening sockets that pass between processes, and which server gets each.
//!
//! The protocol is systemd's. `LISTEN_FDS` counts the descriptors from 3 on, `LISTEN_FDNAMES` names
//! them, and `LISTEN_PID` says which process they are for. A predecessor adds `DRAIN_HELD_FDS`, which
//! has a `1` for each socket that systemd holds and a `0` for each other, and passes its channel
//! after the last socket.

#[cfg(feature = "restart")]
pub(crate) mod successor;
pub(crate) mod takeover;

use std::net::SocketAddr;
use std::os::fd::{AsFd, RawFd};
use std::sync::{Arc, Weak};

use socket2::{SockAddr, Socket, Type};

use self::takeover::Predecessor;
use crate::drain::printable;
use crate::os::environment::{Environment, Process};
use crate::sync::Mutex;
use crate::sys::{self, Addressee};

const FIRST: RawFd = 3;
const HELD_VARIABLE: &str = "DRAIN_HELD_FDS";

/// A listening socket on its way from one process to another.
pub(crate) struct Passed {
    name: String,
    pub(crate) socket: Socket,
    /// systemd keeps the socket open when no process of the service does.
    pub(crate) is_held: bool,
}

/// A descriptor that was passed in, and that no server could accept on.
struct Unfit {
    name: String,
    is_stream: bool,
}

#[derive(Default)]
pub(crate) struct Sockets(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// These were passed in, and no server has taken them.
    spare: Vec<Passed>,
    unfit: Vec<Unfit>,
    /// Why no further server can be given a socket.
    problem: Option<String>,
    /// Each server owns its entries, so nothing here keeps a port open.
    open: Vec<Weak<Passed>>,
    servers: usize,
}

impl Sockets {
    /// Takes what was passed to the process, and gives `predecessor` its channel.
    ///
    /// The variables stay set, because changing the environment is unsound once there are threads.
    /// `LISTEN_PID` tells child processes that they are not meant.
    pub(crate) fn receive(&self, predecessor: &Predecessor) {
        let count = Process.text("LISTEN_FDS");
        if count.is_empty() || !Process.is_named_in("LISTEN_PID") {
            return;
        }
        let table = &mut *self.0.lock();
        if let Err(problem) = table.receive(&count, predecessor) {
            table.problem = Some(format!("LISTEN_FDS=\"{}\": {problem}", printable(&count, 40)));
        }
    }

    /// Takes the sockets that were passed in for the server `name`, which would bind one of `wanted`.
    pub(crate) fn take(&self, name: &str, wanted: &[SockAddr]) -> Result<Vec<Passed>, String> {
        let table = &mut *self.0.lock();
        table.problem.clone().map_or(Ok(()), Err)?;
        table.servers += 1;
        let name = to_socket_name(name);

        // A unit file overrules the program's address. A predecessor does not: the new version may
        // have moved a server to a more private address.
        let mut taken = table.remove(|passed| passed.is_held && passed.name == name);
        if taken.is_empty() {
            taken = table.remove(|passed| passed.is_at(wanted));
        }
        if taken.is_empty() {
            // Several servers can ask for any free port, and each of them had one socket.
            let found = table.spare.iter().position(|passed| passed.was_chosen_for(&name, wanted));
            taken.extend(found.map(|index| table.spare.remove(index)));
        }
        let is_guess = taken.is_empty() && table.servers == 1 && table.has_one_unnamed_unit();
        if is_guess {
            taken = std::mem::take(&mut table.spare);
        }

        // One unit can also have a UDP socket, for which the program has its own use.
        let was_meant = |unfit: &&Unfit| match taken.first() {
            Some(passed) => unfit.is_stream && (unfit.name == name || unfit.name == passed.name),
            None => unfit.name == name || (unfit.is_stream && is_unnamed(&unfit.name)),
        };
        if let Some(unfit) = table.unfit.iter().find(was_meant) {
            return Err(format!(
                "systemd passed \"{}\", which is not a listening stream socket; \
                 use ListenStream=, and leave Accept= off",
                printable(&unfit.name, 120)
            ));
        }
        table.problem = is_guess.then(|| {
            "systemd passed sockets with no name, and it is not clear for which server; \
             set FileDescriptorName= to that server's name"
                .to_owned()
        });
        Ok(taken)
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
            let names: Vec<String> = spare.map(Passed::describe).collect();
            (!names.is_empty()).then(|| printable(&names.join(", "), 200))
        };
        // A program that never calls `serve` takes systemd's sockets in its own way.
        let held = list(true).filter(|_| table.servers > 0);
        let others = list(false);
        drop(table);
        if let Some(held) = held {
            crate::log::warn(&format!("systemd passed {held}, but no server has taken that"));
        }
        others.map_or(Ok(()), |others| {
            Err(format!("has no server for {others}; to give up a socket, stop and start"))
        })
    }

    /// Duplicates every socket, or fails if one of the process's `listeners` is not among them.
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
                format!("cannot duplicate the socket {}: {error}", passed.describe())
            })?;
            Ok(Passed { name: passed.name.clone(), socket, is_held: passed.is_held })
        };
        open.iter().map(Arc::as_ref).chain(&table.spare).map(duplicate).collect()
    }
}

impl Table {
    fn receive(&mut self, count: &str, predecessor: &Predecessor) -> Result<(), String> {
        let count: u16 = count.parse().map_err(|_| "not a number of descriptors")?;
        let end = FIRST + RawFd::from(count);
        let is_successor = Process.is_successor();
        let mut descriptors = match is_successor {
            true => sys::passed(FIRST..end + 1, Addressee::Crate)?,
            false => sys::passed(FIRST..end, Addressee::Program)?,
        };
        if let Some(channel) = descriptors.pop_if(|_| is_successor) {
            predecessor.expect(channel.into());
        }

        let names = Process.text("LISTEN_FDNAMES");
        let held = Process.text(HELD_VARIABLE);
        let (mut names, mut held) = (names.split(':'), held.chars());
        for socket in descriptors.into_iter().map(Socket::from) {
            let name = names.next().unwrap_or_default().to_owned();
            let is_held = held.next() == Some('1') || !is_successor;
            let is_stream = socket.r#type().is_ok_and(|kind| kind == Type::STREAM);
            let is_listening =
                sys::is_listening(socket.as_fd()).unwrap_or_else(|_| socket.peer_addr().is_err());
            if is_stream && is_listening {
                self.spare.push(Passed { name, socket, is_held });
            } else {
                self.unfit.push(Unfit { name, is_stream });
            }
        }
        Ok(())
    }

    fn remove(&mut self, suits: impl Fn(&Passed) -> bool) -> Vec<Passed> {
        self.spare.extract_if(.., |passed| suits(passed)).collect()
    }

    /// All the sockets of one unit have the same name.
    fn has_one_unnamed_unit(&self) -> bool {
        self.spare.first().is_some_and(|first| {
            let is_of_unit = |passed: &Passed| passed.is_held && passed.name == first.name;
            is_unnamed(&first.name) && self.spare.iter().all(is_of_unit)
        })
    }

    fn open(&self) -> impl Iterator<Item = Arc<Passed>> {
        self.open.iter().filter_map(Weak::upgrade)
    }
}

impl Passed {
    /// Whether this is the socket that binding one of `wanted` would give.
    fn is_at(&self, wanted: &[SockAddr]) -> bool {
        let Ok(local) = self.socket.local_addr() else { return false };
        wanted.iter().any(|wanted| match (wanted.as_socket(), local.as_socket()) {
            (Some(wanted), Some(local)) => {
                // `ListenStream=8080` listens on `[::]:8080`, where a program says `0.0.0.0:8080`.
                let overlaps = wanted.ip().is_unspecified() || local.ip().is_unspecified();
                wanted == local || (self.is_held && overlaps && wanted.port() == local.port())
            }
            _ => local.as_pathname().is_some() && wanted.as_pathname() == local.as_pathname(),
        })
    }

    /// Whether the kernel chose this socket's port for the server `name`, which asks for port 0.
    fn was_chosen_for(&self, name: &str, wanted: &[SockAddr]) -> bool {
        let any_port = self.tcp_address().map(|local| SocketAddr::new(local.ip(), 0));
        let mut wanted = wanted.iter().filter_map(SockAddr::as_socket);
        self.name == name && wanted.any(|wanted| Some(wanted) == any_port)
    }

    fn tcp_address(&self) -> Option<SocketAddr> {
        self.socket.local_addr().ok()?.as_socket()
    }

    fn describe(&self) -> String {
        let place = self.tcp_address().map(|address| format!(" on {address}"));
        format!("\"{}\"{}", printable(&self.name, 120), place.unwrap_or_default())
    }
}

/// Colons separate the names in `LISTEN_FDNAMES`.
fn to_socket_name(server: &str) -> String {
    printable(server, 120).replace(':', "_")
}

/// These are the names that systemd gives when the unit has no `FileDescriptorName=`.
fn is_unnamed(name: &str) -> bool {
    matches!(name, "" | "unknown" | "connection") || name.ends_with(".socket")
}
