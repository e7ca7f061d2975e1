//! A client's way to the server: near or far, plain or TLS.

use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::FutureExt;
use socket2::{SockFilter, SockRef, Socket};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpSocket;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};

use crate::plan::Client;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub struct Link {
    pub io: Box<dyn Io>,
    /// The socket itself, for a client that is near.
    socket: Option<Socket>,
}

impl Link {
    pub async fn connect(
        address: SocketAddr,
        client: &Client,
        is_tls: bool,
    ) -> std::io::Result<Self> {
        let (socket, distance) = (TcpSocket::new_v4()?, client.distance);
        SockRef::from(&socket).set_tcp_quickack(!client.holds_handshake)?;
        // A narrow buffer leaves a response waiting on the server's side.
        socket.set_recv_buffer_size(32 * 1024)?;
        let stream = socket.connect(address).await?;
        stream.set_nodelay(true)?;
        let (socket, mut io): (_, Box<dyn Io>) = if distance == 0 {
            (Some(SockRef::from(&stream).try_clone()?), Box::new(stream))
        } else {
            let (near, far) = tokio::io::duplex(64 * 1024);
            let ((from_client, to_client), (from_server, to_server)) =
                (tokio::io::split(far), stream.into_split());
            tokio::spawn(carry(from_client, to_server, distance));
            tokio::spawn(carry(from_server, to_client, distance));
            (None, Box::new(near))
        };
        if is_tls {
            io = Box::new(TRUSTING.connect("localhost".try_into().unwrap(), io).await?);
        }
        Ok(Self { io: Box::new(BufReader::new(io)), socket })
    }

    /// Looks for a close, as a pool does before it uses a connection.
    pub fn has_closed(&mut self) -> bool {
        let mut has_closed = || self.io.read(&mut [0]).now_or_never().is_some();
        let is_quiet = |socket: &Socket| {
            socket
                .peek(&mut [MaybeUninit::uninit()])
                .is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
        };
        has_closed() || self.socket.as_ref().is_some_and(|socket| !is_quiet(socket))
    }

    /// Drops off the network: every packet is discarded from now on.
    pub fn vanish(&self) {
        self.socket.as_ref().unwrap().attach_filter(&[SockFilter::new(0x06, 0, 0, 0)]).unwrap();
    }
}

/// Delivers bytes, and then their end, `distance` milliseconds after they were sent.
async fn carry(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin, distance: u64) {
    let (send, mut on_the_way) = mpsc::channel(64);
    let take = async move {
        loop {
            let mut bytes = Vec::with_capacity(16 * 1024);
            let has_ended = !matches!(from.read_buf(&mut bytes).await, Ok(1..));
            if send.send((Instant::now() + Duration::from_millis(distance), bytes)).await.is_err()
                || has_ended
            {
                return;
            }
        }
    };
    let deliver = async move {
        while let Some((arrives_at, bytes)) = on_the_way.recv().await {
            sleep_until(arrives_at).await;
            // What is sent to a server that has gone is lost quietly, as it is on a real network.
            let _ = to.write_all(&bytes).await;
        }
        let _ = to.shutdown().await;
    };
    tokio::join!(take, deliver);
}

/// The server signs its own certificate when it starts.
#[derive(Debug)]
struct Trusting;

#[allow(deprecated, reason = "ring builds quickly")]
static TRUSTING: LazyLock<TlsConnector> = LazyLock::new(|| {
    let builder =
        ClientConfig::builder().dangerous().with_custom_certificate_verifier(Arc::new(Trusting));
    Arc::new(builder.with_no_client_auth()).into()
});

impl ServerCertVerifier for Trusting {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ECDSA_NISTP256_SHA256]
    }
}
