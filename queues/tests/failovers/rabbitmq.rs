//! Three nodes, and the loss of the one that has the queues.

use std::sync::Arc;

use rustix::process::Signal;
use tokio::net::{TcpListener, TcpStream};

use crate::deploys::{Deploys, jobs};
use crate::support::fixture::{Client, Fixture};
use crate::support::server::{Kind, PASSWORD, Server};
use crate::support::worker::WorkerProcess;

/// Gives each connection to the first node that takes it.
async fn balance(listener: TcpListener, ports: [u16; 3]) {
    while let Ok((mut worker, _)) = listener.accept().await {
        tokio::spawn(async move {
            let nodes = ports.map(|port| std::net::SocketAddr::from(([127, 0, 0, 1], port)));
            let mut node = TcpStream::connect(&nodes[..]).await?;
            worker.set_nodelay(true).and(node.set_nodelay(true))?;
            tokio::io::copy_bidirectional(&mut worker, &mut node).await
        });
    }
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn the_death_of_the_leader_loses_no_job() {
    let [first, second, third, _names] = Server::rabbitmq_cluster();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = Kind::RabbitMq.url(listener.local_addr().unwrap().port(), PASSWORD);
    tokio::spawn(balance(listener, [first.port, second.port, third.port]));
    let mut fixture = Fixture::on(Arc::new(first)).await;
    fixture.push(jobs()).await;
    // The fixture's own dead queue is a classic one, which would be away with its node.
    fixture.dead = Fixture::on(fixture.server.clone()).await.queue;
    let settings = [("URL", &*url), ("QUEUE", &fixture.queue), ("DEAD", &fixture.dead)];
    let deploys = Deploys::start(Kind::RabbitMq, &settings).await;
    let failover = async { fixture.server.signal_group(Signal::KILL) };
    println!("{} steps ran twice", deploys.through(failover).await);
}

#[tokio::test]
#[ignore = "needs the broker"]
async fn a_worker_waits_for_the_node_of_a_classic_queue() {
    let [first, home, _third, _names] = Server::rabbitmq_cluster();
    let mut fixture = Fixture::on(Arc::new(home)).await;
    // The fixture's dead queue is the classic one.
    std::mem::swap(&mut fixture.queue, &mut fixture.dead);
    let url = Kind::RabbitMq.url(first.port, PASSWORD);
    let mut worker = WorkerProcess::start(&fixture, None, &[("URL", &url)]).await;

    fixture.server.control(&["stop_app"]);
    // The pauses between this many tries add up to more than a worker bears a lasting refusal.
    worker.prints("cannot fetch jobs", 10).await;
    assert!(worker.output().contains("is down or inaccessible"), "{}", worker.output());
    fixture.server.control(&["start_app"]);
    fixture.client = Client::connect(Kind::RabbitMq, &url).await.unwrap();
    fixture.push(["after:0:1:1"]).await;
    worker.prints("end after", 1).await;
    worker.stops_with(0).await;
}
