use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tonic::Code;
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus::{
    self, NotServing, ServiceUnknown, Serving,
};
use tonic_health::pb::health_client::HealthClient;
use tower_drain::http::{DrainLayer, grpc_health};
use tower_drain::{Budget, Drain, Phase, Shutdown};

use crate::common::examples::pacer::{DOWNLOAD, EVENTS, Pace, Pacer, call, call_slow};
use crate::common::soon;
use crate::rig::{Rig, bind, usual};

async fn start(budget: Budget, gate: fn(&Drain) -> Drain) -> (Rig, Channel, Drain) {
    let shutdown = Shutdown::new(budget).unwrap();
    let (drain, gate) = (shutdown.drain(), gate(&shutdown.drain()));
    let (listener, address) = bind(&drain).await;
    let closed = listener.closed();
    let mut builder = tonic::transport::Server::builder().layer(DrainLayer::new(&gate));
    let router = builder.add_service(grpc_health(&drain, &["drill.Drill"])).add_service(Pacer);
    shutdown.server("grpc", router.serve_with_incoming_shutdown(listener, closed));
    let channel = Channel::from_shared(format!("http://{address}")).unwrap().connect_lazy();
    (Rig::running(shutdown, address), channel, gate)
}

fn ask(service: &str) -> HealthCheckRequest {
    HealthCheckRequest { service: service.to_owned() }
}

/// The number of messages, and the status.
async fn read_all<T>(mut stream: tonic::Streaming<T>) -> (usize, Code) {
    let mut count = 0;
    loop {
        match soon(stream.message()).await {
            Ok(Some(_)) => count += 1,
            Ok(None) => return (count, Code::Ok),
            Err(status) => {
                assert!(status.message().contains("shut"), "the client made this up: {status}");
                return (count, status.code());
            }
        }
    }
}

#[tokio::test]
async fn finite_streams_finish_and_endless_ones_end_as_unavailable() {
    let (server, channel, _) = start(usual(60), Drain::clone).await;
    let finite = call(channel.clone(), DOWNLOAD, Pace { ms: 100, count: 15 }).await.unwrap();
    let endless = call(channel, EVENTS, Pace { ms: 10, count: 0 }).await.unwrap();
    let ((), finite, endless) =
        tokio::join!(server.expect_clean(), read_all(finite), read_all(endless));
    assert_eq!((finite, endless.1), ((15, Code::Ok), Code::Unavailable));
}

#[tokio::test]
async fn a_tonic_client_reads_a_refusal_as_unavailable() {
    let (_server, channel, gate) = start(usual(60), Drain::child).await;
    gate.start();
    let refusal = call_slow(channel, 0).await.unwrap_err();
    assert_eq!((refusal.code(), refusal.message()), (Code::Unavailable, "shutting down"));
}

#[tokio::test]
async fn a_tonic_client_reads_a_cut_as_internal_before_or_after_the_first_message() {
    let (server, channel, gate) = start(usual(60), Drain::child).await;
    let stream = call(channel.clone(), DOWNLOAD, Pace { ms: 10, count: 99_999 }).await.unwrap();
    let unary = tokio::spawn(call_slow(channel, 999_000));
    server.in_flight(2).await;
    gate.cut();
    let status = soon(unary).await.unwrap().unwrap_err();
    assert_eq!((status.code(), read_all(stream).await.1), (Code::Internal, Code::Internal));
    assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), "-1");
}

#[tokio::test]
async fn health_checks_follow_readiness() {
    let (server, channel, _) = start(usual(60).delay(Duration::from_secs(30)), Drain::clone).await;
    let check = async |service| -> Result<ServingStatus, Code> {
        let reply = HealthClient::new(channel.clone()).check(ask(service)).await;
        reply.map(|reply| reply.get_ref().status()).map_err(|status| status.code())
    };
    assert_eq!(
        [check("").await, check("drill.Drill").await, check("x").await],
        [Ok(Serving), Ok(Serving), Err(Code::NotFound)]
    );
    server.stop_until(Phase::LameDuck).await;
    assert_eq!(
        [check("").await, check("drill.Drill").await, check("liveness").await],
        [NotServing, NotServing, Serving].map(Ok)
    );
}

#[tokio::test]
async fn a_health_watcher_hears_each_change_and_does_not_hold_the_exit() {
    let (server, channel, _) = start(usual(60), Drain::clone).await;
    let watch = async |service| {
        HealthClient::new(channel.clone()).watch(ask(service)).await.unwrap().into_inner()
    };
    let (mut whole, mut unknown) = (watch("").await, watch("x").await);
    assert_eq!(unknown.message().await.unwrap().unwrap().status(), ServiceUnknown);
    let mut next = async || soon(whole.message()).await.unwrap().unwrap().status();
    assert_eq!((next().await, server.drain.in_flight()), (Serving, 0));
    let hold = server.drain.hold_readiness("maintenance");
    assert_eq!(next().await, NotServing);
    drop(hold);
    assert_eq!(next().await, Serving);
    server.shutdown.stop("test");
    assert_eq!(next().await, NotServing);
    server.expect_clean().await;
    assert_eq!([read_all(whole).await, read_all(unknown).await], [(0, Code::Unavailable); 2]);
}

#[tokio::test]
async fn silent_clients_and_half_a_preface_do_not_hang_tonic() {
    let (server, channel, _) = start(usual(60), Drain::clone).await;
    let (_silent, mut halting) = (server.tcp().await, server.tcp().await);
    halting.write_all(b"PRI * HTTP").await.unwrap();
    call_slow(channel, 0).await.unwrap();
    server.expect_clean().await;
}
