//! The accept loop. It knows nothing of HTTP.

use std::future::poll_fn;
use std::net::SocketAddr;

use tokio::net::TcpStream;
#[cfg(unix)]
use tokio::net::UnixStream;
use tokio::sync::watch;

use crate::drain::Until;
use crate::net::{Accept, Listener};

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

/// A connection's place in its server. Drop it once the socket has closed.
pub(super) struct Slot {
    _open: watch::Receiver<()>,
}

/// Starts a task for a client.
pub(super) type Serve = Box<dyn FnMut(Client) + Send>;

/// Serves until the listener and its connections have closed.
pub(super) async fn run<L: Accept>(
    mut listener: Listener<L>,
    convert: fn(L::Io, L::Addr) -> (Stream, Option<SocketAddr>),
    mut serve: Serve,
) {
    let open = watch::Sender::new(());
    let mut cut = listener.drain().until(Until::CUT);
    for number in (0..=u32::MAX).cycle() {
        let accepted = tokio::select! {
            biased;
            accepted = poll_fn(|cx| listener.poll_socket(cx)) => accepted,
            () = &mut cut => None,
        };
        let Some((io, peer)) = accepted else { break };
        let (stream, peer) = convert(io, peer);
        serve(Client { stream, peer, number, slot: Slot { _open: open.subscribe() } });
    }
    drop(listener);
    open.closed().await;
}
