//! The sources against real brokers, which the tests start. `.ci/queues` installs those, and runs this.
#![cfg(unix)]

/// Runs each of these functions of the module as a test on every broker.
macro_rules! on_every_broker {
    ($($test:ident,)*) => {
        on_every_broker!(redis Redis $($test)*);
        on_every_broker!(nats Nats $($test)*);
        on_every_broker!(rabbitmq RabbitMq $($test)*);
        on_every_broker!(postgres Postgres $($test)*);
    };
    ($module:ident $kind:ident $($test:ident)*) => {
        mod $module {$(
            #[tokio::test]
            #[ignore = "needs the broker"]
            async fn $test() {
                super::$test(super::Fixture::new(crate::support::server::Kind::$kind).await).await;
            }
        )*}
    };
}

mod dead_queue;
mod every_broker;
mod nats;
mod outages;
mod postgres;
mod postgres_dead;
mod postgres_outages;
mod postgres_rights;
mod rabbitmq;
mod redis;
mod rights;
mod search;
mod setbacks;
#[path = "../support/mod.rs"]
mod support;

use tower_drain::worker::Source;
use tower_drain_queues::{Message, Queue, Settings};

use self::support::fixture::{Fixture, connect};

/// Fetches until a job comes.
async fn next(queue: &Queue) -> Message {
    support::soon(async {
        let mut was_silent = false;
        loop {
            let mut jobs = match queue.fetch(1).await {
                // NATS 2.9 can leave a request unanswered that expires just as a job becomes due.
                Err(error) if !was_silent && error.to_string().contains("did not answer") => {
                    was_silent = true;
                    continue;
                }
                jobs => jobs.unwrap(),
            };
            if let Some(job) = jobs.pop() {
                return job;
            }
        }
    })
    .await
}

/// Jobs for `drill_queue`, each of so many steps that take so long.
fn jobs(count: usize, steps: u32, ms: u32) -> impl Iterator<Item = String> {
    (0..count).map(move |id| format!("j{id}:0:{steps}:{ms}"))
}

async fn refusal(fixture: &Fixture, settings: Settings) -> String {
    fixture.connect(settings).await.unwrap_err().to_string()
}

async fn refusal_of_a_wrong_password(fixture: &Fixture) -> String {
    let (kind, port) = (fixture.server.kind, fixture.server.port);
    let error = connect(kind, &kind.url(port, "hunter2"), fixture.settings()).await.unwrap_err();
    assert!(!format!("{error:?}").contains("hunter2"));
    error.to_string()
}
