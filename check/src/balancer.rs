//! Plays the load balancer: keeps requests to one URL arriving, and records what became of each.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::answer::{Failure, SlowReader};
use crate::client::Client;
use crate::dial::Connection;
use crate::record::{Exchange, Idle};

/// The shortest time between two requests to one URL.
const PACE: Duration = Duration::from_millis(10);

/// How long a URL has to go without getting much quicker. It also parts the ages of the two parked connections.
const WARM_UP: Duration = Duration::from_millis(1250);

/// A quick URL is warm only after this many answers too, for which a busy machine gets this much more time.
const WARM_ANSWERS: usize = 50;
const LONGER_WARM_UP: Duration = Duration::from_secs(5);
const QUICK: Duration = Duration::from_millis(100);

/// The warm-up waits for no more answers from a URL that is this slow, or has been silent for this long.
const SLOW: Duration = Duration::from_millis(500);
const SILENT: Duration = Duration::from_secs(2);

/// Each URL gets one more request this close to the end, since the latest is the likeliest to be lost.
pub const LAST_CALL: Duration = Duration::from_millis(150);

/// What the run tells its lanes.
#[derive(Clone, Default)]
pub struct Orders {
    /// When to stop sending, as soon as that is known.
    pub last_send: Arc<OnceLock<Instant>>,
    pub give_up: CancellationToken,
}

/// What a lane tells the run.
#[derive(Clone, Debug, PartialEq)]
pub enum Stage {
    Warming,
    /// A request failed in the warm-up.
    Failed(String, Failure),
    Flowing,
    /// All is sent and answered, but for a body that is left unread.
    Answered,
}

/// A connection between two requests.
pub struct Kept {
    connection: Connection,
    since: Instant,
}

impl From<Kept> for Idle {
    fn from(kept: Kept) -> Self {
        Self { since: kept.since, end: kept.connection.end() }
    }
}

/// The traffic to one URL.
pub struct Lane {
    client: Client,
    concurrency: u32,
    reader: Option<Arc<SlowReader>>,
    stage: watch::Sender<Stage>,
    in_flight: JoinSet<Ended>,
    pool: Vec<Kept>,
    /// These are not used again, and stay open as those at the bottom of a balancer's pool do.
    /// One is from the first answer and one from the end of the warm-up. The service has closed the others.
    parked: Vec<Kept>,
    quickest: Duration,
    last_answer: Instant,
    warm_at: Instant,
    log: Vec<Exchange>,
}

struct Ended {
    exchange: Exchange,
    /// Every other request is on a connection that is meant to be kept.
    is_pooled: bool,
    connection: Option<Connection>,
}

impl Lane {
    /// Starts from the URL's first good answer.
    pub fn new(
        client: Client,
        concurrency: u32,
        reader: Option<SlowReader>,
        (first, connection): (Exchange, Option<Connection>),
    ) -> Self {
        let (since, latency) = (first.ended, first.ended - first.began);
        Self {
            client,
            concurrency,
            reader: reader.map(Arc::new),
            stage: watch::Sender::new(Stage::Warming),
            in_flight: JoinSet::new(),
            pool: Vec::new(),
            parked: connection.map(|connection| Kept { connection, since }).into_iter().collect(),
            quickest: latency,
            last_answer: since,
            warm_at: Instant::now() + WARM_UP,
            log: vec![first],
        }
    }

    pub fn stage(&self) -> watch::Receiver<Stage> {
        self.stage.subscribe()
    }

    /// Returns the log once every request has ended, and the connections that were kept.
    pub async fn run(mut self, orders: Orders) -> (Vec<Exchange>, Vec<Kept>) {
        let (mut last, mut is_pooled, mut has_sent_last) = (None, false, false);
        loop {
            while let Some(Ok(ended)) = self.in_flight.try_join_next() {
                self.record(ended);
            }
            // The clock is read before each request, so none is sent late after a pause of this process.
            let now = Instant::now();
            let left = orders.last_send.get().map_or(Duration::MAX, |&end| end - now);
            if left.is_zero() && self.unanswered() == 0 {
                break;
            }
            // The service's own latency sets the pace, so a slow one is not swamped.
            let gap = self.quickest / self.concurrency;
            let is_due = self.unanswered() < self.concurrency as usize
                && last.is_none_or(|last| now >= last + gap);
            if !left.is_zero() && (is_due || (left <= LAST_CALL && !has_sent_last)) {
                self.send(is_pooled, orders.give_up.clone());
                (last, is_pooled, has_sent_last) = (Some(now), !is_pooled, left <= LAST_CALL);
            }
            let is_slow = self.quickest >= SLOW || now >= self.last_answer + SILENT;
            if is_slow && now >= self.warm_at && self.unanswered() > 0 {
                self.end_warm_up(Stage::Flowing);
            }
            sleep(PACE).await;
        }
        self.stage.send_replace(Stage::Answered);
        while let Some(Ok(ended)) = self.in_flight.join_next().await {
            self.record(ended);
        }
        self.parked.append(&mut self.pool);
        (self.log, self.parked)
    }

    fn unanswered(&self) -> usize {
        let is_paused = self.reader.as_ref().is_some_and(|reader| reader.is_paused());
        self.in_flight.len() - usize::from(is_paused)
    }

    fn send(&mut self, is_pooled: bool, give_up: CancellationToken) {
        self.parked.extend(self.pool.extract_if(.., |kept| kept.connection.end().is_some()));
        let kept = if is_pooled { self.pool.pop().map(|kept| kept.connection) } else { None };
        // The kernel has given a used connection so large a buffer that a pause would hold up little.
        let reader = self.reader.clone().filter(|_| kept.is_none());
        let client = self.client.clone();
        self.in_flight.spawn(async move {
            let (exchange, connection) = timed(&client, kept, reader.as_deref(), &give_up).await;
            Ended { exchange, is_pooled, connection }
        });
    }

    fn record(&mut self, Ended { exchange, is_pooled, connection }: Ended) {
        match &exchange.outcome {
            Ok(answer) if answer.was_paused => {}
            Ok(_) => self.learn_latency(&exchange),
            Err(failure) => _ = self.end_warm_up(Stage::Failed(exchange.path(), failure.clone())),
        }
        if is_pooled {
            let ends_warm_up = self.is_warm(exchange.ended) && self.end_warm_up(Stage::Flowing);
            let place = if ends_warm_up { &mut self.parked } else { &mut self.pool };
            place.extend(connection.map(|connection| Kept { connection, since: exchange.ended }));
        }
        self.log.push(exchange);
    }

    fn learn_latency(&mut self, exchange: &Exchange) {
        let latency = exchange.ended - exchange.began;
        self.last_answer = exchange.ended;
        // A cold service gets quicker, as it compiles its code and fills its caches.
        if latency * 2 + QUICK < self.quickest {
            self.warm_at = exchange.ended + WARM_UP;
        }
        self.quickest = self.quickest.min(latency);
    }

    fn is_warm(&self, now: Instant) -> bool {
        let needs_answers = self.quickest < QUICK && self.log.len() < WARM_ANSWERS;
        now >= self.warm_at + if needs_answers { LONGER_WARM_UP } else { Duration::ZERO }
    }

    /// Returns whether the warm-up had lasted until now.
    fn end_warm_up(&self, next: Stage) -> bool {
        let was_warming = *self.stage.borrow() == Stage::Warming;
        if was_warming {
            self.stage.send_replace(next);
        }
        was_warming
    }
}

pub async fn timed(
    client: &Client,
    kept: Option<Connection>,
    reader: Option<&SlowReader>,
    give_up: &CancellationToken,
) -> (Exchange, Option<Connection>) {
    let began = Instant::now();
    let answer = give_up.run_until_cancelled(client.exchange(kept, reader)).await;
    let unanswered = || Failure::NoAnswer("still waiting at the end of the run".to_owned());
    let (outcome, connection) = answer.unwrap_or_else(|| (Err(unanswered()), None));
    let request = client.request.clone();
    (Exchange { request, began, ended: Instant::now(), outcome }, connection)
}
