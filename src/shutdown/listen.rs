//! What `Shutdown::serve` needs in order to share its sockets with other processes.

use socket2::{SockAddr, Socket};

use super::handle::Shutdown;
use crate::drain::{Drain, Move, Phase};
use crate::socket::queue::Ownership;

impl Shutdown {
    /// Takes the sockets that were passed to the process for the server `name`.
    pub(crate) fn passed_sockets(
        &self,
        name: &str,
        wanted: &[SockAddr],
    ) -> Result<Vec<(Socket, Ownership)>, String> {
        // No process waits behind a predecessor's socket, so it closes as if it were bound here.
        let ownership = |is_held| if is_held { Ownership::Inherited } else { Ownership::Bound };
        let sockets = self.inner.host.sockets.take(name, wanted)?.into_iter();
        Ok(sockets.map(|passed| (passed.socket, ownership(passed.is_held))).collect())
    }

    /// Runs `server`, and keeps `socket` for a successor until `drain` stops.
    pub(crate) fn server_on(
        &self,
        name: &str,
        server: impl Future<Output = ()> + Send + 'static,
        socket: Socket,
        ownership: &Ownership,
        drain: Drain,
    ) {
        let host = &self.inner.host;
        let kept = host.sockets.keep(name, socket, matches!(ownership, Ownership::Inherited));
        let gave_way = host.predecessor.gave_way();
        let stopping = drain.reached(Phase::LameDuck);
        self.server_of(&drain.clone(), name, async move {
            // A successor that is not ready leaves every client to its predecessor.
            if !gave_way.await {
                drain.state().make(Move::Replace);
                return stopping.await;
            }
            let mut server = std::pin::pin!(server);
            tokio::select! {
                biased;
                () = stopping => drop(kept),
                () = &mut server => return,
            }
            server.await;
        });
    }
}
