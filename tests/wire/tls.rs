#![allow(deprecated, reason = "ring builds quickly")]

use std::sync::Arc;

use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::io::AsyncWriteExt;
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tonic::service::InterceptorLayer;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity, ServerTlsConfig};
use tower::Layer;
use tower_drain::http::DrainLayer;
use tower_drain::{Phase, Shutdown};

use crate::common::client::{read_response, read_rest, send, upgrade};
use crate::common::examples::pacer::{Pacer, call_slow};
use crate::common::examples::routes::routes;
use crate::rig::{Rig, bind, connect_narrow, usual};

/// The start of a ClientHello.
const STALLED: &[u8] = b"\x16\x03\x01\x02\x00\x01";

fn identity() -> rcgen::CertifiedKey<rcgen::KeyPair> {
    let _ = ring::default_provider().install_default();
    rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap()
}

#[tokio::test]
async fn under_rustls_work_finishes_and_a_stalled_handshake_holds_nothing_up() {
    let (identity, mut roots) = (identity(), RootCertStore::empty());
    roots.add(identity.cert.der().clone()).unwrap();
    let connector = TlsConnector::from(Arc::new(
        ClientConfig::builder().with_root_certificates(roots).with_no_client_auth(),
    ));
    let config = ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.into()], identity.signing_key.into());
    let (acceptor, shutdown) =
        (TlsAcceptor::from(Arc::new(config.unwrap())), Shutdown::new(usual(60)).unwrap());
    let ((listener, address), drain) = (bind(&shutdown.drain()).await, shutdown.drain());
    let app = DrainLayer::new(&drain).layer(routes(&drain));
    let (mut listener, graceful) = (listener, GracefulShutdown::new());
    let mut closed = listener.closed();
    shutdown.server("https", async move {
        loop {
            let (connection, _) = tokio::select! {
                accepted = listener.accept() => accepted,
                () = &mut closed => break,
            };
            let (handshake, watcher) = (acceptor.accept(connection), graceful.watcher());
            let service = TowerToHyperService::new(app.clone());
            tokio::spawn(async move {
                let Ok(stream) = handshake.await else { return };
                let builder = Builder::new(TokioExecutor::new());
                let served = builder.serve_connection_with_upgrades(TokioIo::new(stream), service);
                let _ = watcher.watch(served).await;
            });
        }
        graceful.shutdown().await;
    });
    let server = Rig::running(shutdown, address);

    let mut stalled = server.tcp().await;
    stalled.write_all(STALLED).await.unwrap();
    let connect = async || {
        connector
            .connect("localhost".try_into().unwrap(), connect_narrow(server.address, 32).await)
            .await
            .unwrap()
    };
    let (mut download, mut socket) = (connect().await, connect().await);
    upgrade(&mut socket, "/ws").await;
    server.in_flight(1).await;
    send(&mut download, "/big?mb=8").await;
    server.stop_until(Phase::Drained).await;
    assert_eq!(read_response(&mut download).await.unwrap().1.len(), 8 << 20);
    assert!(read_rest(&mut download).await.unwrap().is_empty(), "no close_notify");
    drop(download);
    server.expect_clean().await;
}

#[tokio::test]
async fn tonic_keeps_remote_addr_and_peer_certs() {
    let (identity, shutdown) = (identity(), Shutdown::new(usual(60)).unwrap());
    let (pem, expected) = (identity.cert.pem(), identity.cert.der().clone());
    let (own, root) = (
        Identity::from_pem(&pem, identity.signing_key.serialize_pem()),
        Certificate::from_pem(&pem),
    );
    let (listener, address) = bind(&shutdown.drain()).await;
    let check = move |request: tonic::Request<()>| {
        let known = request.remote_addr().is_some()
            && request.peer_certs().is_some_and(|chain| chain[0] == expected);
        if known { Ok(request) } else { Err(tonic::Status::unauthenticated("the peer is unknown")) }
    };
    let builder = tonic::transport::Server::builder()
        .tls_config(ServerTlsConfig::new().identity(own.clone()).client_ca_root(root.clone()));
    let mut builder = builder
        .unwrap()
        .layer(DrainLayer::new(&shutdown.drain()))
        .layer(InterceptorLayer::new(check));
    let closed = listener.closed();
    shutdown
        .server("grpc", builder.add_service(Pacer).serve_with_incoming_shutdown(listener, closed));
    let server = Rig::running(shutdown, address);

    let mut stalled = server.tcp().await;
    stalled.write_all(STALLED).await.unwrap();
    let tls = ClientTlsConfig::new().domain_name("localhost").ca_certificate(root).identity(own);
    let channel =
        Channel::from_shared(format!("https://{address}")).unwrap().tls_config(tls).unwrap();
    call_slow(channel.connect().await.unwrap(), 0).await.unwrap();
    server.expect_clean().await;
}
