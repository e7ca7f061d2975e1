//! tonic's routes get what tonic's own server would give them.

use std::sync::{Arc, Mutex};

use tonic::service::{InterceptorLayer, Routes};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity};
use tonic::{Code, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;
use tower::Layer;
use tower_drain::http::grpc_health;
use tower_drain::{Drain, Phase, Server};

use crate::common::examples::pacer::{DOWNLOAD, EVENTS, Pace, Pacer, SLOW, call, call_slow};
use crate::common::{Log, soon};
use crate::rig::{
    IDENTITY, Rig, Setup, brisk, cut_names, everywhere, hasty, ms, on_both_runtimes, tls_config,
};

async fn channel(rig: &Rig, setup: Setup) -> Channel {
    let scheme = if setup.is_tls { "https" } else { "http" };
    let mut endpoint = Channel::from_shared(format!("{scheme}://{}", rig.address)).unwrap();
    if setup.is_tls {
        let pem = IDENTITY.cert.pem();
        let tls = ClientTlsConfig::new()
            .domain_name("localhost")
            .ca_certificate(Certificate::from_pem(&pem))
            .identity(Identity::from_pem(&pem, IDENTITY.signing_key.serialize_pem()));
        endpoint = endpoint.tls_config(tls).unwrap();
    }
    endpoint.connect().await.unwrap()
}

async fn read_all(mut stream: tonic::Streaming<Pace>) -> (usize, Code) {
    for count in 0.. {
        match soon(stream.message()).await {
            Ok(Some(_)) => {}
            end => return (count, end.map_or_else(|status| status.code(), |_| Code::Ok)),
        }
    }
    unreachable!()
}

#[test]
fn axum_and_tonic_share_a_port_and_stop_together() {
    everywhere(async |setup| {
        let rig = Rig::new(setup, brisk().closing(ms(600)));
        let routes = Routes::from(rig.app()).add_service(Pacer);
        let routes = routes.add_service(grpc_health(&rig.drain, &[]));
        let rig = rig.serve(routes, |server| server).await;
        let channel = channel(&rig, setup).await;
        assert_eq!(rig.get("/").await.1, "hello\n");
        let health = HealthClient::new(channel.clone()).watch(HealthCheckRequest::default()).await;
        let mut health = health.unwrap().into_inner();
        let mut next = async || soon(health.message()).await.unwrap().unwrap().status();
        assert_eq!(next().await, ServingStatus::Serving);
        let finite = call(channel.clone(), DOWNLOAD, Pace { ms: 100, count: 12 }).await.unwrap();
        let endless = call(channel, EVENTS, Pace { ms: 10, count: 0 }).await.unwrap();
        rig.stop_until(Phase::Closing).await;
        assert_eq!(next().await, ServingStatus::NotServing);
        let (finite, endless) = tokio::join!(read_all(finite), read_all(endless));
        assert_eq!((finite, endless.1), ((12, Code::Ok), Code::Unavailable));
        rig.expect_clean().await;
    });
}

#[test]
fn handlers_see_the_addresses_the_certificates_and_a_shared_drain() {
    everywhere(async |setup| {
        let seen = Arc::new(Mutex::new(None));
        let note = {
            let seen = seen.clone();
            move |request: tonic::Request<()>| {
                let has_drain = request.extensions().get::<Drain>().is_some();
                let addresses = (request.remote_addr(), request.local_addr());
                *seen.lock().unwrap() = Some((addresses, request.peer_certs(), has_drain));
                Ok(request)
            }
        };
        let routes = Routes::new(InterceptorLayer::new(note).layer(Pacer));
        let configure = |server: Server<_>| {
            let server = server.layer(|layer| layer.share_drain());
            if setup.is_tls { server.tls_config(tls_config(true)) } else { server }
        };
        let rig = Rig::new(setup, brisk()).serve(routes, configure).await;
        call_slow(channel(&rig, setup).await, 0).await.unwrap();
        let ((remote, local), chain, has_drain) = seen.lock().unwrap().take().unwrap();
        assert!(remote.is_some() && remote != local && local == Some(rig.address) && has_drain);
        let expected = setup.is_tls.then(|| IDENTITY.cert.der().clone());
        assert_eq!(chain.map(|chain| chain[0].clone()), expected);
    });
}

/// tonic's client would enforce the timeout itself, so this one is plain HTTP/2.
#[test]
fn the_server_enforces_a_grpc_timeout_and_ignores_a_malformed_one() {
    on_both_runtimes(async |setup| {
        let rig = Rig::start(setup, brisk()).await;
        let client = rig.http2().await;
        let status = async |path, timeout| {
            let request = http::Request::post(format!("http://test{path}"))
                .header("content-type", "application/grpc")
                .header("grpc-timeout", timeout);
            let mut client = client.clone().ready().await.unwrap();
            let response = client.send_request(request.body(()).unwrap(), true).unwrap().0;
            Status::from_header_map(soon(response).await.unwrap().headers()).map(|it| it.code())
        };
        for timeout in ["20m", "20000u", "1n", "0S"] {
            assert_eq!(status("/held", timeout).await, Some(Code::Cancelled), "{timeout}");
        }
        rig.in_flight(0).await;
        for timeout in ["99999999H", "1M", "000000001n", "1x", "-1m", "m", ""] {
            assert_eq!(status("/slow?ms=20", timeout).await, None, "{timeout}");
        }
    });
}

#[test]
fn an_error_from_a_layer_reaches_the_client_as_its_status() {
    on_both_runtimes(async |setup| {
        let app = tower::service_fn(async |_: http::Request<axum::body::Body>| {
            Err::<http::Response<axum::body::Body>, _>(Status::permission_denied("no"))
        });
        let rig = Rig::new(setup, brisk()).serve(app, |server| server).await;
        let status = call_slow(channel(&rig, setup).await, 0).await.unwrap_err();
        assert_eq!(status.code(), Code::PermissionDenied);
    });
}

#[test]
fn a_cut_call_gets_a_status_that_no_mesh_repeats() {
    everywhere(async |setup| {
        let rig = Rig::new(setup, hasty()).serve(Routes::new(Pacer), |server| server).await;
        let unary = tokio::spawn(call_slow(channel(&rig, setup).await, 999_000));
        rig.in_flight(1).await;
        assert_eq!(cut_names(&rig.report().await), [format!("POST {SLOW}")]);
        let status = soon(unary).await.unwrap().unwrap_err();
        assert_eq!((status.code(), status.message()), (Code::Internal, "cut short by a shutdown"));
        assert!(!tower_drain::http::is_refusal(status.metadata().as_ref()));
    });
}

#[tokio::test]
async fn a_stream_with_no_mark_is_cut_and_gets_the_advice_to_mark_it() {
    let (log, setup) = (Log::capture(), Setup { is_threaded: false, is_tls: false });
    let rig = Rig::new(setup, hasty()).serve(Routes::new(Pacer), |server| server).await;
    let stream = call(channel(&rig, setup).await, DOWNLOAD, Pace { ms: 20, count: 99_999 }).await;
    let (report, (_, code)) = tokio::join!(rig.report(), read_all(stream.unwrap()));
    assert_eq!((cut_names(&report), code), (vec![&*format!("POST {DOWNLOAD}")], Code::Internal));
    assert!(log.lines("Endless").iter().any(|line| line.contains(DOWNLOAD)), "{:?}", log.lines(""));
    assert!(!report.to_string().contains("raise"), "{report}");
}

#[tokio::test]
async fn only_tonics_routes_have_no_limit_on_streams_whatever_the_features() {
    async fn limit(app: impl tower_drain::server::App) -> usize {
        let setup = Setup { is_threaded: false, is_tls: false };
        let rig = Rig::new(setup, brisk()).serve(app, |server| server).await;
        let mut client = rig.http2().await;
        let request = http::Request::get("http://test/livez").body(()).unwrap();
        soon(client.send_request(request, true).unwrap().0).await.unwrap();
        client.current_max_send_streams()
    }
    assert_eq!(limit(axum::Router::new()).await, 200);
    assert_eq!(limit(Routes::new(Pacer)).await, usize::MAX);
    let traced = tower_http::trace::TraceLayer::new_for_grpc().layer(Routes::new(Pacer));
    assert_eq!(limit(traced).await, usize::MAX);
}
