//! How one session gets its jobs: a consumer on the user's queue, and single reads from our own.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use lapin::Consumer;
use lapin::types::ShortString;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tower_drain::BoxError;

use super::message::Received;
use super::session::Session;
use super::setup::Place;
use super::{held, keeper};
use crate::broker::within;
use crate::settings::{FETCH_WAIT, REPLY_TIMEOUT};

/// A job that the worker has had no room for in this time goes back, so that a peer can run it.
const LONGEST_IN_BUFFER: Duration = Duration::from_secs(1);

pub(super) struct Intake {
    pub(super) session: Arc<Session>,
    consumer: Option<Consumer>,
    /// When the consumer started, and the prefetch that the worker has room for.
    started: (Instant, u16),
    /// Whether the consumer has a prefetch of one only to spare the link.
    is_single: bool,
    has_delivered: bool,
    /// The errands that were under way when the consumer started.
    errands_before: usize,
    buffer: VecDeque<Received>,
    /// The jobs that went back unread. The consumer waits until as many have been taken from our own
    /// queue, or a slow worker would move the user's whole backlog there.
    debt: usize,
    /// What the session does besides, until the worker stops.
    pub(super) chores: JoinSet<()>,
}

impl Intake {
    pub(super) fn new(session: Arc<Session>) -> Self {
        let buffer = VecDeque::new();
        Self {
            session,
            consumer: None,
            started: (Instant::now(), 1),
            is_single: false,
            has_delivered: false,
            errands_before: 0,
            buffer,
            debt: 0,
            chores: JoinSet::new(),
        }
    }

    /// Starts the chores once.
    pub(super) fn begin(&mut self) {
        if self.chores.is_empty() {
            self.chores.spawn(held::recover(self.session.clone()));
            self.chores.spawn(keeper::keep(self.session.clone()));
        }
    }

    pub(super) async fn take_new(
        &mut self,
        room: usize,
        wait: Duration,
        prefetch: u16,
    ) -> Result<Vec<Received>, BoxError> {
        // A prefetch counts the jobs that are running, so each single job needs a new consumer.
        let is_single = self.session.worker.pace.is_single();
        if (is_single || self.is_single) && self.has_delivered && self.buffer.is_empty() {
            self.cancel().await?;
            // A lease counts from the start of its fetch, and this may have taken long.
            if !self.buffer.is_empty() {
                return Ok(Vec::new());
            }
        }
        if self.consumer.is_none() && self.buffer.is_empty() && self.debt == 0 {
            let queue = ShortString::try_new(&self.session.settings.queue)?;
            self.started = (Instant::now(), prefetch);
            (self.is_single, self.has_delivered) = (is_single, false);
            let consumer = self.session.consume(queue, if is_single { 1 } else { prefetch });
            let consumer = within(REPLY_TIMEOUT, consumer).await;
            // A consumer that the broker confirms too late would hold jobs that nobody reads.
            self.consumer = Some(consumer.inspect_err(|_| self.session.abandon())?);
            self.errands_before = self.session.errands();
        }
        self.collect()?;
        if self.buffer.is_empty() && !wait.is_zero() {
            match &mut self.consumer {
                Some(consumer) => {
                    if let Ok(next) = timeout(wait, consumer.next()).await {
                        self.add(next)?;
                        self.collect()?;
                    }
                }
                None => sleep(wait).await,
            }
        }
        Ok(self.buffer.drain(..room.min(self.buffer.len())).collect())
    }

    /// A consumer would be sent these jobs even while the worker is full, so they are read one by one.
    pub(super) async fn take_returned(&mut self, room: usize) -> Result<Vec<Received>, BoxError> {
        let session = self.session.clone();
        // If the worker stops waiting, the task still ends, and drops the jobs back into the queue.
        let read = tokio::spawn(async move {
            let back = Place::Back.name(&session.settings)?;
            let ready = Session::count(&session.channel, back).await?;
            session.has_read_back.fetch_or(ready > 0, Relaxed);
            let (mut jobs, began) = (Vec::new(), Instant::now());
            // Large jobs on a slow link must not outlast the fetch together.
            while jobs.len() < room.min(ready as usize)
                && began.elapsed() < FETCH_WAIT
                && let Some(delivery) = session.get(Place::Back).await?
            {
                jobs.push(Received::new(&session, delivery));
            }
            Ok::<_, BoxError>((ready as usize, jobs))
        });
        let began = Instant::now();
        let read = within(self.session.settings.fetch_timeout(), read).await;
        self.collect()?;
        self.session.worker.pace.answered(began.elapsed());
        let (ready, jobs) = read??;
        self.debt = if ready < room { 0 } else { self.debt.saturating_sub(jobs.len()) };
        Ok(jobs)
    }

    /// Does what cannot wait for the worker's next fetch.
    pub(super) async fn tend(&mut self) -> Result<(), BoxError> {
        self.collect()?;
        if self.session.is_blocked() {
            // Jobs whose copies cannot be stored use up the consumer's prefetch. A new one has its own.
            if self.session.errands() > self.errands_before {
                self.cancel().await?;
            }
        } else if self.buffer.front().is_some_and(|job| job.age() >= LONGEST_IN_BUFFER) {
            self.debt += self.stop().await?.len();
        }
        Ok(())
    }

    /// Stops the consumer, and returns the jobs that were sent to it but not fetched.
    pub(super) async fn stop(&mut self) -> Result<Vec<Received>, BoxError> {
        self.cancel().await?;
        Ok(self.buffer.drain(..).collect())
    }

    /// Waits until the queues themselves have the channel's acknowledgements.
    ///
    /// A channel holds acknowledgements back while a quorum queue is busy, and forgets them when it
    /// closes. Starting and cancelling a consumer both wait for the queue: the first releases what was
    /// held back, and the second comes after it.
    pub(super) async fn flush(&mut self) -> Result<(), BoxError> {
        let session = self.session.clone();
        session.errands_done().await;
        if !session.has_acked.load(Relaxed) {
            return Ok(());
        }
        let mut queues = vec![ShortString::try_new(&session.settings.queue)?];
        let back = session.has_taken_back.load(Relaxed).then_some(Place::Back);
        let held = session.held.lock().await.in_use();
        for place in back.into_iter().chain(held) {
            // A policy may have deleted it since it was last used.
            place.declare(&session.connection, &session.settings).await?;
            queues.push(place.name(&session.settings)?);
        }
        for queue in queues {
            self.consumer = Some(session.consume(queue, 1).await?);
            self.stop().await?;
            session.errands_done().await;
        }
        Ok(())
    }

    async fn cancel(&mut self) -> Result<(), BoxError> {
        let Some(mut consumer) = self.consumer.take() else { return Ok(()) };
        let session = self.session.clone();
        let rest = async {
            session.channel.basic_cancel(consumer.tag(), Default::default()).await?;
            while let Some(delivery) = consumer.next().await {
                self.buffer.push_back(Received::new(&session, delivery?));
            }
            Ok::<_, lapin::Error>(())
        };
        // The answer comes behind the jobs that are on their way.
        let Session { worker, settings, .. } = &*session;
        let patience = if worker.pace.is_single() { settings.lease } else { Duration::ZERO };
        within(patience.max(REPLY_TIMEOUT), rest).await.inspect_err(|_| session.abandon())
    }

    /// Moves what the consumer has been sent to the buffer.
    fn collect(&mut self) -> Result<(), BoxError> {
        while let Some(next) = self.consumer.as_mut().and_then(|it| it.next().now_or_never()) {
            self.add(next)?;
        }
        Ok(())
    }

    fn add(
        &mut self,
        next: Option<lapin::Result<lapin::message::Delivery>>,
    ) -> Result<(), BoxError> {
        let error = match next {
            Some(Ok(delivery)) => {
                let (started, prefetch) = self.started;
                let in_full = || started.elapsed() * prefetch.into();
                self.session.worker.pace.received(delivery.data.len(), in_full);
                self.has_delivered = true;
                self.buffer.push_back(Received::new(&self.session, delivery));
                return Ok(());
            }
            Some(Err(error)) => error.into(),
            None => "the broker cancelled the consumer".into(),
        };
        // From version 4.3 a broker that cancels a consumer may have given its jobs to others.
        self.consumer = None;
        self.session.abandon();
        Err(error)
    }
}
