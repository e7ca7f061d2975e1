//! A client that repeats refusals, in front of two instances that keep restarting.

use std::cell::Cell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::routing::post;
use http::Request;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tonic::transport::Channel;
use tonic::transport::server::TcpIncoming;
use tower::retry::Retry;
use tower::{BoxError, ServiceExt, service_fn};
use tower_drain::http::DrainLayer;
use tower_drain::retry::RetryRefused;
use tower_drain::{Drain, Server};

use crate::common::examples::pacer::{Pacer, call_slow};
use crate::common::{soon, until};
use crate::rig::{ANY_PORT, ms, on_both_runtimes};

type Runs = Arc<Mutex<HashMap<String, usize>>>;

/// An order whose name starts with "stuck" runs until it is cut, the first time.
async fn instance(process: &Drain, runs: Runs) -> (Drain, SocketAddr) {
    let order = async move |name: String| {
        let count = *runs.lock().unwrap().entry(name.clone()).and_modify(|n| *n += 1).or_insert(1);
        if name.starts_with("stuck") && count == 1 {
            std::future::pending::<()>().await;
        }
    };
    let drain = process.child();
    let server = Server::new(&drain, ANY_PORT, Router::<()>::new().route("/", post(order)));
    (drain, server.layer(|layer| layer.retry_after(ms(0))).await.unwrap().local_addr().unwrap())
}

/// The first attempt goes out on `stream`, and any other to `next`, as a balancer would send them.
async fn place(name: String, stream: TcpStream, next: SocketAddr, tries: Arc<AtomicUsize>) -> u16 {
    let stream = Arc::new(Mutex::new(Some(stream)));
    let attempt = service_fn(move |request: Request<String>| {
        tries.fetch_add(1, SeqCst);
        let stream = stream.lock().unwrap().take();
        async move {
            let stream = if let Some(it) = stream { it } else { TcpStream::connect(next).await? };
            let (mut client, connection) =
                hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
            tokio::spawn(connection);
            Ok::<_, BoxError>(client.send_request(request).await?)
        }
    });
    let request = Request::post("/").body(name).unwrap();
    let response = Retry::new(RetryRefused::new(), attempt).oneshot(request).await;
    response.unwrap().status().as_u16()
}

#[test]
fn no_post_runs_twice_through_twenty_restarts() {
    on_both_runtimes(async |_| {
        let (process, runs, tries) = (Drain::new(), Runs::default(), Arc::new(AtomicUsize::new(0)));
        let mut instances =
            [instance(&process, runs.clone()).await, instance(&process, runs.clone()).await];
        for round in 0..20 {
            let ((drain, address), other) =
                (instances[round % 2].clone(), instances[1 - round % 2].1);
            let connect = async || TcpStream::connect(address).await.unwrap();
            let order = |kind, number, stream| {
                place(format!("{kind} {round}.{number}"), stream, other, tries.clone())
            };
            assert_eq!(order("early", 0, connect().await).await, 200);
            let late = [connect().await, connect().await, connect().await];
            let mut stuck = JoinSet::new();
            if round % 3 == 0 {
                stuck.spawn(order("stuck", 0, connect().await));
                until(async || runs.lock().unwrap().contains_key(&format!("stuck {round}.0")))
                    .await;
            }

            drain.start();
            let late = late.into_iter().zip(0..).map(|(stream, n)| order("late", n, stream));
            assert_eq!(soon(futures_util::future::join_all(late)).await, [200; 3]);
            drain.cut();
            assert!(soon(stuck.join_all()).await.iter().all(|&status| status == 500));
            soon(drain.disconnected()).await;
            instances[round % 2] = instance(&process, runs.clone()).await;
        }
        let runs = runs.lock().unwrap();
        assert!(runs.len() == 20 * 4 + 7 && runs.values().all(|&count| count == 1), "{runs:?}");
        assert_eq!(tries.load(SeqCst), runs.len() + 20 * 3, "each late order is refused once");
    });
}

/// This is tonic's own server, which keeps its connections open while the layer refuses calls.
fn grpc_instance(drain: &Drain) -> Channel {
    let incoming = TcpIncoming::bind(ANY_PORT.parse().unwrap()).unwrap();
    let address = format!("http://{}", incoming.local_addr().unwrap());
    let layer = DrainLayer::new(drain).retry_after(ms(0));
    let router = tonic::transport::Server::builder().layer(layer).add_service(Pacer);
    tokio::spawn(router.serve_with_incoming(incoming));
    Channel::from_shared(address).unwrap().connect_lazy()
}

#[test]
fn a_tonic_client_repeats_a_refused_call_but_not_a_cut_one() {
    on_both_runtimes(async |_| {
        let process = Drain::new();
        let (old, new) = (process.child(), process.child());
        let (channels, tries) = ([grpc_instance(&old), grpc_instance(&new)], Cell::new(0));
        let in_turn = service_fn(|request: tonic::Request<u32>| {
            let turn = tries.replace(tries.get() + 1) % 2;
            call_slow(channels[turn].clone(), request.into_inner())
        });
        let client = Retry::new(RetryRefused::new(), in_turn);
        old.start();

        soon(client.clone().oneshot(tonic::Request::new(0))).await.unwrap();
        assert_eq!(tries.get(), 2, "one refusal, and one answer");
        until(async || new.in_flight() == 0).await;

        let cut = async {
            until(async || new.in_flight() == 1).await;
            new.cut();
        };
        let (result, ()) = tokio::join!(soon(client.oneshot(tonic::Request::new(999_000))), cut);
        assert_eq!(result.unwrap_err().code(), tonic::Code::Internal);
        assert_eq!(tries.get(), 4, "one more refusal, and the cut call");
    });
}
