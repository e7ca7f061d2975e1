//! Opens a server's sockets, and runs their accept loops alone or as parts of a `Shutdown`.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::Socket;

use super::accept::{Acceptor, Listening, Serve};
use super::address::{Address, Target, describe};
use crate::budget::SetupError;
use crate::socket::accept::Source;
use crate::socket::queue::{Ownership, Queue};
use crate::{Drain, Shutdown};

/// A server that has started. It runs on if this is dropped.
#[derive(Clone, Debug)]
pub struct Serving {
    address: Option<SocketAddr>,
}

impl Serving {
    /// The TCP address that the server listens on, or the first of them. A Unix socket has none.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.address
    }
}

/// Where a server is to listen, and for whom.
pub(super) struct Endpoint {
    pub(super) drain: Drain,
    target: Target,
    /// The stop that the server is a part of, and its name there.
    pub(super) part_of: Option<(Shutdown, String)>,
    pub(super) max_connections: Option<usize>,
    /// Unless one is chosen, a socket keeps the setting that it came with, or gets the default.
    pub(super) keepalive: Option<Option<Duration>>,
    pub(super) unix_mode: Option<u32>,
}

/// An endpoint that is listening, but not yet accepting.
pub(super) struct Open {
    /// A listener that was given has its own.
    pub(super) drain: Drain,
    queues: Vec<Queue<Listening>>,
    part_of: Option<(Shutdown, String)>,
    /// The program opened the socket itself. Its next version would do the same, and would not take
    /// the socket over.
    was_given: bool,
    max_connections: Option<usize>,
}

impl Endpoint {
    pub(super) fn new(drain: &Drain, target: Target) -> Self {
        Self {
            drain: drain.clone(),
            target,
            part_of: None,
            max_connections: None,
            keepalive: None,
            unix_mode: None,
        }
    }

    pub(super) async fn open(self) -> Result<Open, SetupError> {
        let Self { mut drain, target, part_of, max_connections, keepalive, unix_mode } = self;
        let was_given = matches!(target, Target::Socket(..));
        let find = |address| find_sockets(&address, part_of.as_ref(), unix_mode);
        let sockets = match target {
            Target::Text(text) => find(Address::resolve(&text).await?)?,
            Target::Address(address) => find(address.map_err(unusable)?)?,
            Target::Socket(socket, own_drain) => {
                drain = own_drain.unwrap_or(drain);
                vec![socket.map_err(unusable)?]
            }
        };
        let mut queues = Vec::new();
        for (socket, ownership) in sockets {
            let listening = Listening::from_socket(socket).map_err(unusable)?;
            let mut queue = Queue::new(drain.state(), listening, ownership);
            if let Some(idle) = keepalive {
                queue.set_keepalive(idle);
            }
            queues.push(queue);
        }
        Ok(Open { drain, queues, part_of, was_given, max_connections })
    }
}

/// The sockets that were passed to the process for this server, or else a new one.
fn find_sockets(
    address: &Address,
    part_of: Option<&(Shutdown, String)>,
    unix_mode: Option<u32>,
) -> Result<Vec<(Socket, Ownership)>, SetupError> {
    let passed = match part_of {
        #[cfg(unix)]
        Some((shutdown, name)) => {
            shutdown.passed_sockets(name, &address.choices).map_err(|cause| {
                SetupError::system(format_args!("find the socket for \"{name}\""), cause)
            })?
        }
        _ => Vec::new(),
    };
    if passed.is_empty() {
        Ok(vec![(address.listen(unix_mode)?, Ownership::Bound)])
    } else {
        Ok(passed)
    }
}

impl Open {
    /// Whether every client will have an IP address.
    pub(super) fn is_tcp(&self) -> bool {
        self.queues.iter().all(|queue| matches!(queue.source, Listening::Tcp(_)))
    }

    pub(super) fn start(self, serve: Serve) -> Result<Serving, SetupError> {
        let acceptor = Acceptor::new(&self.drain, self.max_connections, serve);
        let mut first = None;
        for queue in self.queues {
            let socket = queue.duplicate().map_err(unusable)?;
            let address = socket.local_addr().map_err(unusable)?;
            match &self.part_of {
                #[cfg(unix)]
                Some((shutdown, name)) if !self.was_given => {
                    let ownership = queue.ownership.clone();
                    let server = acceptor.clone().run(queue);
                    shutdown.server_on(name, server, socket, &ownership, self.drain.clone());
                }
                Some((shutdown, name)) => {
                    shutdown.server_of(&self.drain, name, acceptor.clone().run(queue))
                }
                None => _ = crate::drain::spawn(self.drain.state(), acceptor.clone().run(queue)),
            }
            log!(info, "listening on {}", describe(&address));
            first = first.or(address.as_socket());
        }
        Ok(Serving { address: first })
    }
}

fn unusable(error: io::Error) -> SetupError {
    SetupError::system("listen on the socket", error)
}
