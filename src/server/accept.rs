//! The accept loop. It knows nothing of HTTP.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use socket2::{SockRef, Socket};
use tokio::net::{TcpListener, TcpStream};
#[cfg(unix)]
use tokio::net::{UnixListener, UnixStream};
use tokio::time::Instant;

use super::room::{Slot, Slots};
use crate::drain::Until;
use crate::socket::accept::{Accepted, Source};
use crate::socket::queue::Queue;
use crate::sync::Mutex;
use crate::{Drain, Phase};

/// A server that stays at its limit says so this often.
const WARNING_PERIOD: Duration = Duration::from_secs(60);

pub(super) enum Stream {
    Tcp(TcpStream),
    #[cfg(unix)]
    Unix(UnixStream),
}

/// A connection that has just been accepted.
pub(super) struct Client {
    pub(super) stream: Stream,
    pub(super) peer: Option<SocketAddr>,
    /// It differs between the connections of a server.
    pub(super) number: u32,
    pub(super) slot: Slot,
}

/// Starts a task for a client.
pub(super) type Serve = Box<dyn FnMut(Client) + Send>;

/// What the accept loops of one server's sockets share.
pub(super) struct Acceptor {
    drain: Drain,
    slots: Arc<Slots>,
    /// A stop has to take the whole queue, so only the descriptors limit it.
    closing_limit: usize,
    /// A loop holds this from its look at the count until it has taken its slot.
    turn: Mutex<Turn>,
}

struct Turn {
    serve: Serve,
    number: u32,
    warned_at: Option<Instant>,
}

impl Acceptor {
    pub(super) fn new(drain: &Drain, limit: Option<usize>, serve: Serve) -> Arc<Self> {
        let by_descriptors = limit_by_descriptors();
        let limit = limit.unwrap_or(by_descriptors);
        Arc::new(Self {
            drain: drain.clone(),
            slots: Arc::new(Slots::new(limit)),
            closing_limit: limit.max(by_descriptors),
            turn: Mutex::new(Turn { serve, number: 0, warned_at: None }),
        })
    }

    /// Serves until the socket and all the server's connections have closed.
    pub(super) async fn run(self: Arc<Self>, mut queue: Queue<Listening>) {
        let slots = &*self.slots;
        let mut cut = self.drain.until(Until::CUT);
        // It is made before the count is read, so no slot is freed unseen in between.
        let mut freed = pin!(slots.freed.notified());
        poll_fn(|cx| {
            loop {
                match self.poll_client(&mut queue, cx) {
                    Step::Served => {}
                    Step::Closed => return Poll::Ready(()),
                    Step::Full if freed.as_mut().poll(cx).is_ready() => {
                        freed.set(slots.freed.notified());
                    }
                    Step::Full | Step::Waiting => return Pin::new(&mut cut).poll(cx),
                }
            }
        })
        .await;
        drop(queue);
        while slots.taken() > 0 {
            freed.as_mut().await;
            freed.set(slots.freed.notified());
        }
    }

    fn poll_client(&self, queue: &mut Queue<Listening>, cx: &mut Context<'_>) -> Step {
        let turn = &mut *self.turn.lock();
        let is_closing = self.drain.state().status().reached(Phase::Closing);
        let limit = if is_closing { self.closing_limit } else { self.slots.limit };
        let has_room = self.slots.taken() < limit;
        let polled = queue.poll_accept(cx, has_room);
        // The app may have taken more descriptors than the limit leaves it.
        let is_stuck = polled.is_pending() && (!has_room || queue.is_failing());
        if is_stuck && queue.has_waiting() == Some(true) {
            self.slots.make_room();
        }
        match polled {
            Poll::Ready(Some((stream, peer))) => {
                let slot = self.slots.take();
                (turn.serve)(Client { stream, peer, number: turn.number, slot });
                turn.number = turn.number.wrapping_add(1);
                Step::Served
            }
            Poll::Ready(None) => Step::Closed,
            Poll::Pending if has_room => Step::Waiting,
            Poll::Pending => {
                if turn.warned_at.is_none_or(|at| at.elapsed() >= WARNING_PERIOD) {
                    turn.warned_at = Some(Instant::now());
                    crate::log::warn(&format!(
                        "new clients have to wait, because {limit} connections are open; idle ones \
                         are closed to make room, and the limit comes from max_connections, or else from ulimit -n"
                    ));
                }
                Step::Full
            }
        }
    }
}

enum Step {
    Served,
    Waiting,
    Full,
    Closed,
}

/// Leaves some descriptors for the handlers' own files and connections.
fn limit_by_descriptors() -> usize {
    #[cfg(unix)]
    if let Some(limit) = rustix::process::getrlimit(rustix::process::Resource::Nofile).current {
        let limit = usize::try_from(limit).unwrap_or(usize::MAX);
        return limit.saturating_sub((limit / 16).clamp(24, 1024)).max(1);
    }
    usize::MAX
}

/// One type for both kinds of socket, so that a program has one copy of the loop.
pub(super) enum Listening {
    Tcp(TcpListener),
    #[cfg(unix)]
    Unix(UnixListener),
}

/// A socket of both families gives an IPv4 client an IPv6 address, which no allow-list expects.
fn tcp_client((stream, mut peer): (TcpStream, SocketAddr)) -> Accepted<Listening> {
    peer.set_ip(peer.ip().to_canonical());
    (Stream::Tcp(stream), Some(peer))
}

impl Source for Listening {
    type Stream = Stream;
    type Peer = Option<SocketAddr>;

    fn from_socket(socket: Socket) -> io::Result<Self> {
        #[cfg(unix)]
        if socket.local_addr()?.is_unix() {
            return UnixListener::from_socket(socket).map(Self::Unix);
        }
        TcpListener::from_socket(socket).map(Self::Tcp)
    }

    fn socket(&self) -> Option<SockRef<'_>> {
        match self {
            Self::Tcp(listener) => listener.socket(),
            #[cfg(unix)]
            Self::Unix(listener) => listener.socket(),
        }
    }

    fn address(&self) -> io::Result<Option<SocketAddr>> {
        Ok(self.socket().ok_or(io::ErrorKind::Unsupported)?.local_addr()?.as_socket())
    }

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Accepted<Self>>> {
        match self {
            Self::Tcp(listener) => listener.poll_next(cx).map_ok(tcp_client),
            #[cfg(unix)]
            Self::Unix(listener) => {
                listener.poll_next(cx).map_ok(|(io, _)| (Stream::Unix(io), None))
            }
        }
    }

    fn accept_now(&self) -> io::Result<Accepted<Self>> {
        match self {
            Self::Tcp(listener) => listener.accept_now().map(tcp_client),
            #[cfg(unix)]
            Self::Unix(listener) => listener.accept_now().map(|(io, _)| (Stream::Unix(io), None)),
        }
    }

    fn as_tcp(stream: &Stream) -> Option<&TcpStream> {
        match stream {
            Stream::Tcp(stream) => Some(stream),
            #[cfg(unix)]
            Stream::Unix(_) => None,
        }
    }
}
