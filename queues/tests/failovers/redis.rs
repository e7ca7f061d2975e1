//! A primary that dies, its replica, and a Sentinel that promotes that.

use std::sync::Arc;

use ::redis::cmd;
use rustix::process::Signal;

use crate::deploys::{Deploys, jobs};
use crate::support::fixture::{Client, Fixture};
use crate::support::server::{Kind, PASSWORD, Server};
use crate::support::until;

#[tokio::test]
#[ignore = "needs the broker"]
async fn the_death_of_the_primary_loses_no_job() {
    let primary = Arc::new(Server::start(Kind::Redis, &["--repl-diskless-sync-delay", "0"]));
    let follow = ["--replicaof", "127.0.0.1", &primary.port.to_string(), "--masterauth", PASSWORD];
    let replica = Server::start(Kind::Redis, &follow);
    let fixture = Fixture::on(primary.clone()).await;
    fixture.push(jobs()).await;
    let Client::Redis(mut redis) = fixture.client else { unreachable!() };
    until(async || cmd("WAIT").arg(1).arg(1000).query_async::<u32>(&mut redis).await.unwrap() == 1)
        .await;
    let sentinel = primary.sentinel();
    let url = Kind::Redis.url(primary.port, PASSWORD);
    let sentinel_url = format!("redis://127.0.0.1:{}", sentinel.port);
    let settings = [
        ("URL", &*url),
        ("SENTINEL", &sentinel_url),
        ("QUEUE", &fixture.queue),
        ("DEAD", &fixture.dead),
    ];
    let deploys = Deploys::start(Kind::Redis, &settings).await;

    let heir = Client::connect(Kind::Redis, &Kind::Redis.url(replica.port, PASSWORD)).await;
    let Ok(Client::Redis(mut heir)) = heir else { panic!("no replica") };
    let failover = async {
        primary.signal_group(Signal::KILL);
        let mut info = async || cmd("INFO").query_async::<String>(&mut heir).await;
        // Sentinel closes the replica's connections when it promotes it.
        until(async || info().await.map_or(true, |info| info.contains("role:master"))).await;
    };
    println!("{} steps ran twice", deploys.through(failover).await);
}
