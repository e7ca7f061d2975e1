//! Starts the two servers, and connects to them.
#![allow(deprecated, reason = "ring builds quickly")]

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::Router;
use futures_util::stream;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::server::TlsStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;
use tower_drain::server::App;
use tower_drain::{Budget, Shutdown};

use crate::script::{Script, TIMEOUT};

const ANY_PORT: &str = "127.0.0.1:0";

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}
pub type Io = Box<dyn Duplex>;

static TLS: LazyLock<(Arc<ServerConfig>, Arc<ClientConfig>)> = LazyLock::new(|| {
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(identity.cert.der().clone()).unwrap();
    let server = ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.into()], identity.signing_key.into());
    let client = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    (Arc::new(server.unwrap()), Arc::new(client))
});

/// It gets the same kind of app as the stock server, because some defaults follow that.
pub async fn ours(script: &Script, app: Router) -> SocketAddr {
    if script.is_grpc() { serve(script, Routes::from(app)).await } else { serve(script, app).await }
}

async fn serve(script: &Script, app: impl App) -> SocketAddr {
    let shutdown = Shutdown::new(Budget::new()).unwrap();
    let mut server =
        shutdown.serve("http", ANY_PORT, app).head_timeout(TIMEOUT).handshake_timeout(TIMEOUT);
    if let Some(age) = script.max_age {
        server = server.max_connection_age(Duration::from_millis(age));
    }
    if script.is_tls {
        server = server.tls_config(TLS.0.clone());
    }
    if script.is_full {
        server = server.max_connections(1);
    }
    let address = server.await.unwrap().local_addr().unwrap();
    tokio::spawn(shutdown.run());
    if script.is_full {
        let mut idle = TcpStream::connect(address).await.unwrap();
        idle.write_all(b"GET /livez HTTP/1.1\r\nHost: test\r\n\r\n").await.unwrap();
        tokio::spawn(async move { tokio::io::copy(&mut idle, &mut tokio::io::sink()).await });
    }
    address
}

pub async fn stock(script: &Script, app: Router) -> SocketAddr {
    let listener = TcpListener::bind(ANY_PORT).await.unwrap();
    let address = listener.local_addr().unwrap();
    let tonic = |app: Router| tonic::transport::Server::builder().add_routes(app.into());
    match (script.is_grpc(), script.is_tls) {
        (false, false) => drop(tokio::spawn(axum::serve(listener, app).into_future())),
        (false, true) => drop(tokio::spawn(axum::serve(TlsListener(listener), app).into_future())),
        (true, false) => {
            let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
            tokio::spawn(tonic(app).serve_with_incoming(incoming));
        }
        (true, true) => {
            let incoming = stream::unfold(TlsListener(listener), async |listener| {
                Some((listener.shake_hands().await.map(|(stream, _)| stream), listener))
            });
            tokio::spawn(tonic(app).serve_with_incoming(incoming));
        }
    }
    address
}

pub async fn connect(script: &Script, address: SocketAddr) -> io::Result<Io> {
    let socket = TcpSocket::new_v4()?;
    // A narrow buffer leaves a response waiting on the server's side.
    socket.set_recv_buffer_size(128 * 1024)?;
    let stream = socket.connect(address).await?;
    stream.set_nodelay(true)?;
    if !script.is_tls {
        return Ok(Box::new(stream));
    }
    let connector = TlsConnector::from(TLS.1.clone());
    Ok(Box::new(connector.connect("localhost".try_into().unwrap(), stream).await?))
}

/// A server has one client, so it can shake hands as it accepts.
struct TlsListener(TcpListener);

impl TlsListener {
    async fn shake_hands(&self) -> io::Result<(TlsStream<TcpStream>, SocketAddr)> {
        let (stream, peer) = self.0.accept().await?;
        stream.set_nodelay(true)?;
        Ok((TlsAcceptor::from(TLS.0.clone()).accept(stream).await?, peer))
    }
}

impl axum::serve::Listener for TlsListener {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        self.shake_hands().await.unwrap()
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }
}
