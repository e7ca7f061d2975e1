//! The listening sockets of the process: which server gets one that was passed in, and which are
//! open.

use std::sync::{Arc, Weak};

use socket2::{SockAddr, Socket};

use crate::drain::printable;
use crate::inherit::passed::Passed;
use crate::sync::Mutex;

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
