//! A primary that dies, and its standby.

use std::sync::Arc;

use tokio::task::spawn_blocking;

use crate::deploys::{Deploys, jobs};
use crate::support::fixture::Fixture;
use crate::support::server::{Kind, Server};

#[tokio::test]
#[ignore = "needs the broker"]
async fn the_death_of_the_primary_loses_no_job() {
    let fixture = Fixture::on(Arc::new(Server::start(Kind::Postgres, &[]))).await;
    fixture.push(jobs()).await;
    let standby = Arc::new(fixture.server.standby(true));
    let url = fixture.url().replace("/postgres", &format!(",127.0.0.1:{}/postgres", standby.port));
    let settings = [("URL", &*url), ("QUEUE", &fixture.queue), ("DEAD", &fixture.dead)];
    let deploys = Deploys::start(Kind::Postgres, &settings).await;

    let (dead, heir) = (fixture.dead.clone(), standby.clone());
    let failover = move || {
        drop(fixture);
        std::thread::sleep(std::time::Duration::from_secs(3));
        heir.promote();
    };
    let repeated = deploys.through(async { spawn_blocking(failover).await.unwrap() }).await;
    println!("{repeated} steps ran twice");
    assert_eq!(standby.psql(&format!("SELECT count(*) FROM {dead}"), &[]), "0");
}
