//! All that comes between accepting a connection and speaking HTTP on it.

use std::any::Any;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::timeout;
#[cfg(feature = "tonic")]
use tonic::transport::server::Connected;

use super::accepted::Accepted;
use super::service::Peer;
use crate::BoxError;
use crate::net::Connection;
use crate::socket::kernel::Io;

pub(super) type OnAccept = Box<
    dyn Fn(Accepted) -> Pin<Box<dyn Future<Output = Result<Accepted, BoxError>> + Send>>
        + Send
        + Sync,
>;

pub(super) struct Handshake {
    pub(super) on_accept: Option<OnAccept>,
    #[cfg(feature = "tls")]
    pub(super) tls: Option<tokio_rustls::TlsAcceptor>,
    pub(super) timeout: Duration,
    #[cfg(feature = "axum")]
    pub(super) connect_info: bool,
}

impl Handshake {
    pub(super) fn run<IO: Io, A: Any>(
        self: Arc<Self>,
        connection: Connection<IO>,
        address: A,
    ) -> impl Future<Output = Result<(Box<dyn Io>, Peer), BoxError>> + Send + use<IO, A> {
        let socket: &dyn Any = connection.get_ref();
        // Only tonic's handlers can ask for the local address, and it costs a system call.
        let tcp = socket.downcast_ref::<TcpStream>().filter(|_| cfg!(feature = "tonic"));
        let local = tcp.and_then(|stream| stream.local_addr().ok());
        let peer = Peer::default();
        #[cfg(all(unix, feature = "tonic"))]
        let peer = socket
            .downcast_ref::<tokio::net::UnixStream>()
            .into_iter()
            .fold(peer, |peer, stream| peer.tell_grpc(stream.connect_info()));
        let address = (&address as &dyn Any).downcast_ref::<SocketAddr>().copied();
        let accepted = Accepted { io: Box::new(connection), peer: address, local };
        async move { timeout(self.timeout, self.shake_hands(accepted, peer)).await? }
    }

    async fn shake_hands(
        &self,
        mut accepted: Accepted,
        peer: Peer,
    ) -> Result<(Box<dyn Io>, Peer), BoxError> {
        if let Some(on_accept) = &self.on_accept {
            accepted = on_accept(accepted).await?;
        }
        #[cfg(feature = "axum")]
        let peer = accepted.peer.filter(|_| self.connect_info).into_iter().fold(
            peer,
            |mut peer, address| {
                peer.for_all.insert(axum::extract::ConnectInfo(address));
                peer
            },
        );
        #[cfg(feature = "tonic")]
        let peer = peer.tell_grpc(accepted.connect_info());
        #[cfg(feature = "tls")]
        if let Some(tls) = &self.tls {
            let stream = Box::pin(tls.accept(accepted)).await?;
            #[cfg(feature = "tonic")]
            let peer = peer.tell_grpc(stream.connect_info());
            return Ok((Box::new(stream), peer));
        }
        Ok((accepted.io, peer))
    }
}

#[cfg(feature = "tonic")]
impl Peer {
    fn tell_grpc(mut self, info: impl Clone + Send + Sync + 'static) -> Self {
        self.for_grpc.get_or_insert_default().insert(info);
        self
    }
}
