//! Plays the load balancer: keeps requests to one URL arriving, and records what became of each.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::client::{Client, Connection, Failure, Outcome};

/// The shortest time between two requests to one URL.
const PACE: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub struct Exchange {
    pub path: String,
    pub began: Instant,
    pub ended: Instant,
    pub outcome: Outcome,
}

pub fn answered(exchanges: &[Exchange]) -> usize {
    exchanges.iter().filter(|exchange| exchange.outcome.is_ok()).count()
}

/// The traffic to one URL.
pub struct Lane {
    client: Client,
    concurrency: u32,
    /// How long the traffic is meant to last. The requests to a slower URL are spread over that time.
    span: Duration,
    /// These stay open until the run is over, as they do in a balancer's pool.
    idle: Vec<Connection>,
    in_flight: JoinSet<(Exchange, Option<Connection>)>,
    latency: Duration,
    log: Vec<Exchange>,
}

/// What the run tells its lanes.
#[derive(Clone, Default)]
pub struct Orders {
    /// When to stop sending, as soon as that is known.
    pub last_send: Arc<OnceLock<Instant>>,
    pub give_up: CancellationToken,
}

impl Lane {
    /// Starts from the URL's first good answer.
    pub fn new(
        client: Client,
        concurrency: u32,
        span: Duration,
        first: (Exchange, Option<Connection>),
    ) -> Self {
        let mut lane = Self {
            client,
            concurrency,
            span,
            idle: Vec::new(),
            in_flight: JoinSet::new(),
            latency: Duration::ZERO,
            log: Vec::new(),
        };
        lane.record(first);
        lane
    }

    /// Returns the log once every request has ended, and the connections that are still open.
    pub async fn run(mut self, orders: Orders) -> (Vec<Exchange>, Vec<Connection>) {
        let mut last = Instant::now();
        let mut reuse = true;
        // The clock is read before each request, so none is sent late after a pause of this process.
        while orders.last_send.get().is_none_or(|&end| Instant::now() < end) {
            while let Some(Ok(ended)) = self.in_flight.try_join_next() {
                self.record(ended);
            }
            let gap = self.latency.min(self.span) / self.concurrency;
            if self.in_flight.len() < self.concurrency as usize && last.elapsed() >= gap {
                last = Instant::now();
                self.send(reuse, orders.give_up.clone());
                reuse = !reuse;
            }
            sleep(PACE).await;
        }
        while let Some(Ok(ended)) = self.in_flight.join_next().await {
            self.record(ended);
        }
        (self.log, self.idle)
    }

    fn send(&mut self, reuse: bool, give_up: CancellationToken) {
        let kept = if reuse { self.idle.pop() } else { None };
        let client = self.client.clone();
        self.in_flight.spawn(async move {
            let (exchange, connection) = timed(&client, kept, &give_up).await;
            (exchange, connection.filter(|_| reuse))
        });
    }

    fn record(&mut self, (exchange, connection): (Exchange, Option<Connection>)) {
        self.latency = exchange.ended - exchange.began;
        self.idle.extend(connection);
        self.log.push(exchange);
    }
}

pub async fn timed(
    client: &Client,
    kept: Option<Connection>,
    give_up: &CancellationToken,
) -> (Exchange, Option<Connection>) {
    let began = Instant::now();
    let answer = give_up.run_until_cancelled(client.exchange(kept)).await;
    let unanswered = || Failure::NoAnswer("still waiting after the exit".to_owned());
    let (outcome, connection) = answer.unwrap_or_else(|| (Err(unanswered()), None));
    (Exchange { path: client.target.path(), began, ended: Instant::now(), outcome }, connection)
}
