//! What the one call takes, and what it can be told.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Router;
use axum::body::Body;
use axum::routing::get;
use http::{Request, Response};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tower::{ServiceBuilder, service_fn};
use tower_drain::net::Listener;
use tower_drain::server::Accepted;
use tower_drain::{BoxError, Drain, Phase, Server};

use crate::common::client::{self, http2_get, http2_read, read_response, send};
use crate::common::{soon, until};
use crate::rig::{ANY_PORT, Rig, brisk, everywhere, on_both_runtimes, patient, tls_config};

#[test]
fn requests_on_both_protocols_finish_before_the_hooks_run() {
    everywhere(async |setup| {
        let rig = Rig::start(setup, brisk()).await;
        let (drain, (seen, in_flight)) = (rig.drain.clone(), tokio::sync::oneshot::channel());
        rig.shutdown.close("database", async move { seen.send(drain.in_flight()).unwrap() });
        let (mut first, client) = (rig.open("/held").await, rig.http2().await);
        let (second, ()) = tokio::join!(http2_get(&client, "/held"), async {
            rig.in_flight(2).await;
            rig.stop_until(Phase::Draining).await;
            rig.release();
        });
        assert_eq!(second.unwrap().status(), 200);
        assert_eq!(read_response(&mut first).await.unwrap().0, 200);
        drop((first, client));
        rig.expect_clean().await;
        assert_eq!((rig.report().await.finished(), in_flight.await), (2, Ok(0)));
    });
}

#[test]
fn requests_that_queue_for_a_service_that_is_not_ready_are_served() {
    on_both_runtimes(async |setup| {
        let rig = Rig::new(setup, brisk());
        let app = ServiceBuilder::new().concurrency_limit(1).service(rig.app());
        let rig = rig.serve(app, |server| server).await;
        let clients = [rig.open("/held").await, rig.open("/held").await, rig.open("/held").await];
        rig.in_flight(3).await;
        assert_eq!(rig.get("/livez").await.0, 200);
        rig.stop_until(Phase::Draining).await;
        rig.release();
        for mut client in clients {
            assert_eq!(read_response(&mut client).await.unwrap().0, 200);
        }
        rig.expect_clean().await;
    });
}

#[test]
fn a_service_that_panics_when_called_fails_only_that_stream() {
    on_both_runtimes(async |setup| {
        let app = service_fn(|request: Request<Body>| {
            assert_eq!(request.uri().path(), "/", "this panic is part of the test");
            std::future::ready(Ok::<_, Infallible>(Response::new(Body::from("ok"))))
        });
        let rig = Rig::new(setup, brisk()).serve(app, |server| server).await;
        let client = rig.http2().await;
        assert!(http2_get(&client, "/panic").await.is_err());
        assert_eq!(
            http2_read(http2_get(&client, "/").await.unwrap().into_body()).await.unwrap(),
            2
        );
    });
}

#[test]
fn a_server_with_only_a_drain_finishes_its_work_and_closes_its_port() {
    on_both_runtimes(async |setup| {
        let (rig, drain) = (Rig::new(setup, brisk()), Drain::new());
        let address = Server::new(&drain, ANY_PORT, rig.app()).await.unwrap().local_addr().unwrap();
        let mut client = client::open(address, "/held").await;
        until(async || drain.in_flight() == 1).await;
        drain.start();
        rig.release();
        assert_eq!(read_response(&mut client).await.unwrap().0, 200);
        drop(client);
        soon(drain.disconnected()).await;
        assert!(drain.phase() == Phase::Drained && TcpStream::connect(address).await.is_err());
    });
}

#[test]
fn handlers_get_connect_info_only_when_it_is_asked_for() {
    everywhere(async |setup| {
        let rig = Rig::start_with(setup, brisk(), Server::connect_info).await;
        let stream = rig.tcp().await;
        let (own, mut client) = (stream.local_addr().unwrap(), rig.secure(stream).await);
        send(&mut client, "/peer").await;
        assert_eq!(read_response(&mut client).await.unwrap(), (200, own.to_string()));
        assert_eq!(Rig::start(setup, brisk()).await.get("/peer").await.0, 500);
    });
}

/// Reads the text form of a PROXY protocol header, and no byte past it.
async fn read_proxy_header(mut accepted: Accepted) -> Result<Accepted, BoxError> {
    let mut line = String::new();
    while !line.ends_with("\r\n") && line.len() < 107 {
        line.push(accepted.read_u8().await?.into());
    }
    let ["PROXY", "TCP4", ip, _, port, _] = line.split(' ').collect::<Vec<_>>()[..] else {
        return Err("this is no PROXY header".into());
    };
    accepted.set_peer_addr(SocketAddr::new(ip.parse()?, port.parse()?));
    Ok(accepted)
}

#[test]
fn a_first_step_can_read_the_proxy_protocol() {
    everywhere(async |setup| {
        let configure = |server: Server<_>| server.on_accept(read_proxy_header).connect_info();
        let rig = Rig::start_with(setup, brisk(), configure).await;
        let (_silent, mut wrong, mut right) = (rig.tcp().await, rig.tcp().await, rig.tcp().await);
        wrong.write_all(b"GET / HTTP/1.1\r\n").await.unwrap();
        assert_eq!(client::read_rest(&mut wrong).await.unwrap(), b"");
        right.write_all(b"PROXY TCP4 192.0.2.7 192.0.2.1 4321 443\r\n").await.unwrap();
        let mut right = rig.secure(right).await;
        send(&mut right, "/peer").await;
        assert_eq!(read_response(&mut right).await.unwrap().1, "192.0.2.7:4321");
        rig.expect_clean().await;
    });
}

#[test]
fn the_layers_probes_exemptions_and_fallback_can_be_set() {
    on_both_runtimes(async |setup| {
        let rig = Rig::start_with(setup, patient(), |server| {
            server.layer(|layer| {
                layer
                    .probe_paths("/ready", "/alive")
                    .exempt(|request: &Request<Body>| request.uri().path() == "/")
                    .fallback(Router::new().fallback("elsewhere"))
            })
        })
        .await;
        let cases = [("/ready", 503, ""), ("/", 200, "hello"), ("/pid", 200, "elsewhere")];
        let clients = [rig.kept_alive().await, rig.kept_alive().await, rig.kept_alive().await];
        rig.stop_until(Phase::Closing).await;
        rig.drain.start();
        for (mut client, (path, status, text)) in clients.into_iter().zip(cases) {
            send(&mut client, path).await;
            let response = read_response(&mut client).await.unwrap();
            assert!(response.0 == status && response.1.contains(text), "{path}: {response:?}");
        }
        rig.expect_clean().await;
    });
}

#[test]
fn hypers_own_settings_reach_the_connections() {
    on_both_runtimes(async |setup| {
        let configure = |server: Server<_>| server.hyper(|hyper| _ = hyper.http1().max_headers(0));
        assert_eq!(Rig::start_with(setup, brisk(), configure).await.get("/").await.0, 431);
    });
}

#[test]
#[cfg(unix)]
fn a_unix_socket_replaces_a_dead_one_and_answers_its_accept_queue() {
    on_both_runtimes(async |setup| {
        let (rig, folder) = (Rig::new(setup, brisk()), tempfile::tempdir().unwrap());
        let path = folder.path().join("web.sock");
        drop(std::os::unix::net::UnixListener::bind(&path).unwrap());
        let serving = rig.shutdown.serve("http", &path, rig.app()).await.unwrap();
        assert_eq!(serving.local_addr(), None);
        let mut client = tokio::net::UnixStream::connect(&path).await.unwrap();
        send(&mut client, "/big?mb=2").await;
        let read = async move { read_response(&mut client).await.unwrap().1.len() };
        assert_eq!(tokio::join!(rig.expect_clean(), read).1, 2 << 20);
    });
}

#[test]
fn a_handover_passes_the_accept_queue_to_the_next_server() {
    on_both_runtimes(async |_| {
        let (old, new) = (Drain::new(), Drain::new());
        let mut listener = Listener::new(&old, TcpListener::bind(ANY_PORT).await.unwrap());
        let (handover, app) = (listener.handover().unwrap(), Router::<()>::new());
        let serving = Server::new(&old, listener, app.clone().route("/", get("old"))).await;
        let address = serving.unwrap().local_addr().unwrap();
        assert_eq!(client::get(address, "/").await.unwrap().1, "old");
        old.start();
        soon(old.disconnected()).await;

        let mut queued = client::open(address, "/").await;
        let listener = handover.listen(&new).unwrap();
        Server::new(&new, listener, app.route("/", get("new"))).await.unwrap();
        assert_eq!(read_response(&mut queued).await.unwrap().1, "new");
    });
}

#[test]
fn a_server_in_a_later_stage_serves_until_the_first_has_drained() {
    on_both_runtimes(async |setup| {
        let rig = Rig::start(setup, brisk()).await;
        let stage = rig.shutdown.stage("internal");
        let internal = rig.shutdown.serve("internal", ANY_PORT, rig.app()).stage(&stage).await;
        let mut held = rig.open("/held").await;
        rig.in_flight(1).await;
        rig.stop_until(Phase::Draining).await;
        let address = internal.unwrap().local_addr().unwrap();
        assert_eq!(client::get(address, "/").await.unwrap().0, 200);
        rig.release();
        assert_eq!(read_response(&mut held).await.unwrap().0, 200);
        drop(held);
        rig.expect_clean().await;
    });
}

#[test]
fn a_first_step_can_wrap_the_stream_in_tls_of_its_own() {
    on_both_runtimes(async |setup| {
        let acceptor = TlsAcceptor::from(Arc::new(tls_config(false)));
        let wrap =
            |server: Server<_>| server.on_accept(move |it| acceptor.accept(it)).connect_info();
        let mut rig = Rig::start_with(setup, brisk(), wrap).await;
        rig.is_tls = true;
        assert!(rig.get("/peer").await.1.starts_with("127.0.0.1:"));
        let mut download = rig.open("/big?mb=2").await;
        rig.stop_until(Phase::Closing).await;
        assert_eq!(read_response(&mut download).await.unwrap().1.len(), 2 << 20);
        drop(download);
        rig.expect_clean().await;
    });
}

#[test]
fn middleware_over_axums_own_request_goes_around_the_router() {
    on_both_runtimes(async |setup| {
        let rig = Rig::new(setup, brisk());
        let rewrite = axum::middleware::map_request(async |mut request: axum::extract::Request| {
            *request.uri_mut() = "/".parse().unwrap();
            request
        });
        let app = ServiceBuilder::new().layer(rewrite).service(rig.app());
        assert_eq!(rig.serve(app, |server| server).await.get("/elsewhere").await.1, "hello\n");
    });
}

#[test]
fn http2_can_be_turned_off_and_its_websockets_are_a_choice() {
    everywhere(async |setup| {
        let rig = Rig::start_with(setup, brisk(), Server::http1_only).await;
        assert!(http2_get(&rig.http2().await, "/").await.is_err());
        assert_eq!(rig.get("/").await.0, 200);
        let client = Rig::start(setup, brisk()).await.http2().await;
        assert_eq!(http2_get(&client, "/").await.unwrap().status(), 200);
        assert!(!client.is_extended_connect_protocol_enabled());
    });
}

#[test]
fn one_connection_carries_as_many_calls_as_tonic_allows() {
    on_both_runtimes(async |setup| {
        let rig = Rig::new(setup, brisk());
        let routes = tonic::service::Routes::from(rig.app());
        let rig = rig.serve(routes, |server| server).await;
        let client = rig.http2().await;
        http2_get(&client, "/").await.unwrap();
        let calls = futures_util::future::join_all((0..500).map(|_| http2_get(&client, "/held")));
        let (answers, ()) = tokio::join!(calls, async {
            rig.in_flight(500).await;
            rig.release();
        });
        assert!(answers.iter().all(Result::is_ok));
    });
}
