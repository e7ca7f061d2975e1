//! All that comes between accepting a connection and speaking HTTP on it.

use std::pin::Pin;

use http::Extensions;

use super::io::{Accepted, Wire};
use crate::BoxError;
use crate::socket::kernel::Io;

pub(super) type OnAccept = Box<
    dyn Fn(Accepted) -> Pin<Box<dyn Future<Output = Result<Box<dyn Io>, BoxError>> + Send>>
        + Send
        + Sync,
>;

#[derive(Default)]
pub(super) struct Handshake {
    pub(super) on_accept: Option<OnAccept>,
    #[cfg(feature = "tls")]
    pub(super) tls: Option<super::tls::Tls>,
    /// Adds what every request is to know of its client's address.
    pub(super) connect_info: Option<fn(std::net::SocketAddr, &mut Extensions)>,
}

impl Handshake {
    pub(super) fn is_needed(&self) -> bool {
        #[cfg(feature = "tls")]
        if self.tls.is_some() {
            return true;
        }
        self.on_accept.is_some()
    }

    /// A configuration that lists no protocols gets those that the server speaks.
    pub(super) fn offer(&mut self, protocols: &[&str]) {
        #[cfg(feature = "tls")]
        if let Some((config, _)) = self.tls.as_mut().filter(|tls| tls.0.alpn_protocols.is_empty()) {
            let names = protocols.iter().map(|name| name.as_bytes().to_vec());
            std::sync::Arc::make_mut(config).alpn_protocols = names.collect();
        }
        let _ = protocols;
    }

    pub(super) async fn run(
        &self,
        mut io: Accepted,
        peer: &mut Peer,
    ) -> Result<Accepted, BoxError> {
        let wire = io.wire.clone();
        if let Some(on_accept) = &self.on_accept {
            io = Accepted::new(&wire, Some(on_accept(io).await?));
        }
        #[cfg(feature = "tls")]
        if let Some((config, renewing)) = &self.tls {
            if let Some(renewing) = renewing {
                renewing.look().await;
            }
            let stream = tokio_rustls::TlsAcceptor::from(config.clone()).accept(io).await?;
            #[cfg(feature = "tonic")]
            peer.for_grpc.insert(tonic::transport::server::Connected::connect_info(&stream));
            io = Accepted::new(&wire, Some(Box::new(stream)));
        }
        let _ = peer;
        Ok(io)
    }

    pub(super) fn describe_peer(&self, wire: &Wire, peer: &mut Peer) {
        if let (Some(insert), Some(address)) = (self.connect_info, *wire.peer.lock()) {
            insert(address, &mut peer.for_all);
        }
    }
}

/// What a connection's requests are told of their client.
#[derive(Default)]
pub(super) struct Peer {
    pub(super) for_all: Extensions,
    pub(super) for_grpc: Extensions,
}
