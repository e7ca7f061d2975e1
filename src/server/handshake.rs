//! All that comes between accepting a connection and speaking HTTP on it.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
#[cfg(feature = "tonic")]
use tonic::transport::server::Connected;

use super::accept::Stream;
use super::accepted::Accepted;
use super::service::Peer;
use crate::BoxError;
use crate::socket::kernel::Io;

pub(super) type OnAccept = Box<
    dyn Fn(Accepted) -> Pin<Box<dyn Future<Output = Result<Accepted, BoxError>> + Send>>
        + Send
        + Sync,
>;

pub(super) struct Handshake {
    pub(super) on_accept: Option<OnAccept>,
    #[cfg(feature = "tls")]
    pub(super) tls: Option<Arc<tokio_rustls::rustls::ServerConfig>>,
    pub(super) timeout: Duration,
    #[cfg(feature = "axum")]
    pub(super) connect_info: bool,
}

impl Handshake {
    pub(super) fn run(
        self: Arc<Self>,
        meter: Arc<super::meter::Meter>,
        stream: Stream,
        address: Option<SocketAddr>,
    ) -> impl Future<Output = Result<(Box<dyn Io>, Peer), BoxError>> + Send + use<> {
        let peer = Peer::default();
        let (io, local, peer): (Box<dyn Io>, _, _) = match stream {
            Stream::Tcp(stream) => {
                let local = stream.local_addr().ok();
                (Box::new(stream), local, peer)
            }
            #[cfg(unix)]
            Stream::Unix(stream) => {
                #[cfg(feature = "tonic")]
                let peer = peer.tell_grpc(stream.connect_info());
                (Box::new(stream), None, peer)
            }
        };
        let io = Box::new(super::meter::Metered::new(meter, io));
        let accepted = Accepted { io, peer: address, local };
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
            let stream =
                Box::pin(tokio_rustls::TlsAcceptor::from(tls.clone()).accept(accepted)).await?;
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
