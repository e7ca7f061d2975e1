//! The same hello-world, served in each way.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use axum::serve::ListenerExt;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::server::TlsStream;
use tonic::service::Routes;
use tonic::transport::server::{Server, TcpIncoming};
use tower::{Layer, Service, service_fn};
use tower_drain::http::DrainLayer;
use tower_drain::net::Listener;
use tower_drain::{Budget, Shutdown};

use crate::support;

pub const AXUM: &str = "axum::serve";
pub const STOCK: &str = "axum::serve, with the layer and a Listener";
pub const SERVE: &str = "Shutdown::serve";
pub const AXUM_TLS: &str = "axum::serve, with a listener that does TLS";
pub const SERVE_TLS: &str = "Shutdown::serve, with TLS";
pub const TONIC: &str = "tonic's server";
pub const SERVE_GRPC: &str = "Shutdown::serve, with tonic's routes";

#[derive(Clone, Copy, PartialEq, prost::Message)]
struct Greeting {}

#[derive(Clone)]
struct Greeter;

impl tonic::server::NamedService for Greeter {
    const NAME: &str = "bench.Greeter";
}

impl Service<Request<tonic::body::Body>> for Greeter {
    type Response = Response<tonic::body::Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<tonic::body::Body>) -> Self::Future {
        let echo = service_fn(async |request: tonic::Request<Greeting>| {
            Ok(tonic::Response::new(request.into_inner()))
        });
        Box::pin(async move {
            Ok(tonic::server::Grpc::new(tonic_prost::ProstCodec::default())
                .unary(echo, request)
                .await)
        })
    }
}

pub fn identity_file(extension: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join("localhost").with_extension(extension)
}

pub fn make_identity() {
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    std::fs::write(identity_file("pem"), identity.cert.pem()).unwrap();
    std::fs::write(identity_file("key"), identity.signing_key.serialize_pem()).unwrap();
}

struct TlsListener(TcpListener, TlsAcceptor);

impl TlsListener {
    #[allow(deprecated, reason = "ring builds quickly")]
    fn new(socket: TcpListener) -> Self {
        let chain = vec![CertificateDer::from_pem_file(identity_file("pem")).unwrap()];
        let key = PrivateKeyDer::from_pem_file(identity_file("key")).unwrap();
        let config = ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key);
        Self(socket, Arc::new(config.unwrap()).into())
    }
}

impl axum::serve::Listener for TlsListener {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        let (stream, peer) = self.0.accept().await.unwrap();
        stream.set_nodelay(true).unwrap();
        (self.1.accept(stream).await.unwrap(), peer)
    }

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        self.0.local_addr()
    }
}

/// Serves until SIGTERM, then prints the verdict of a stop with a grace of 5 s. The stock servers
/// shut down gracefully too, as their documentation shows.
pub async fn serve(way: &str) {
    let (stop, shutdown) =
        (support::sigterm(), Shutdown::new(Budget::new().grace(Duration::from_secs(5))).unwrap());
    let (socket, drain) = (support::bind(0).await, shutdown.drain());
    let router = Router::new().route("/", get(async || "hello"));
    let closing = drain.reached(tower_drain::Phase::Closing);
    match way {
        AXUM => {
            let socket = socket.tap_io(|stream| stream.set_nodelay(true).unwrap());
            shutdown.server(way, axum::serve(socket, router).with_graceful_shutdown(closing));
        }
        AXUM_TLS => {
            let socket = TlsListener::new(socket);
            shutdown.server(way, axum::serve(socket, router).with_graceful_shutdown(closing));
        }
        SERVE_TLS => {
            let server = shutdown.serve(way, socket, router);
            server.tls(identity_file("pem"), identity_file("key")).await.unwrap();
        }
        STOCK => {
            let listener = Listener::new(&drain, socket);
            let (closed, app) = (listener.closed(), DrainLayer::new(&drain).layer(router));
            shutdown.server(way, axum::serve(listener, app).with_graceful_shutdown(closed));
        }
        TONIC => {
            let incoming = TcpIncoming::from(socket).with_nodelay(Some(true));
            shutdown.server(
                way,
                Server::builder()
                    .add_service(Greeter)
                    .serve_with_incoming_shutdown(incoming, closing),
            );
        }
        SERVE => drop(shutdown.serve(way, socket, router).await.unwrap()),
        _ => drop(shutdown.serve(way, socket, Routes::new(Greeter)).await.unwrap()),
    }
    shutdown.close("database", tokio::time::sleep(Duration::from_millis(100)));
    let (report, ()) = tokio::join!(shutdown.run(), async {
        stop.await;
        shutdown.stop("SIGTERM");
    });
    eprintln!("{report}; hooks run: {}", report.hooks().len());
}
