//! Keeps the queues in which jobs wait from being deleted as unused. A policy with `expires` that is
//! meant for the user's queues matches these too, and only a read counts as use.
//!
//! A client cannot list queues, so each has a ticket in the index. The broker sends all the tickets
//! to one worker, the keeper, and to another when that has gone.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::try_join;
use futures_util::{FutureExt, StreamExt};
use lapin::message::Delivery;
use lapin::options::BasicNackOptions;
use lapin::types::FieldTable;
use lapin::{BasicProperties, Channel, Connection};
use tokio::time::{Instant, sleep};
use tower_drain::BoxError;

use super::message::Received;
use super::properties::PERSISTENT;
use super::session::Session;
use super::setup::{Place, is_missing, longest_wait};
use crate::broker::{describe, within};
use crate::settings::REPLY_TIMEOUT;

const TICK: Duration = Duration::from_secs(1);
/// Each read adds to a queue's log until its first job has left, so long waits are read seldom.
const READS_PER_WAIT: u32 = 64;
const MOST_OFTEN: Duration = Duration::from_secs(2);
const LEAST_OFTEN: Duration = Duration::from_secs(30);
/// Nothing on the broker tells a queue that was deleted from one that was never made.
const NO_INDEX: &str = "found no index of waiting jobs: unless this is the queue's first worker of \
    version 0.3 or later, it was deleted, by hand or by a policy with `expires`, and they may be too";

/// The longest pause of a `Wait` queue in milliseconds, or 0 for `Back`.
pub(super) type Key = u64;

pub(super) fn key(place: Place) -> Option<Key> {
    if let Place::Wait(pause) = place { Some(longest_wait(pause)) } else { None }
}

/// Adds a ticket to the index. It takes the place of any that is there for the same queue.
pub(super) async fn announce(session: &Session, key: Key) -> Result<(), BoxError> {
    let properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
    session.store(Place::Index, properties, key.to_string().as_bytes()).await.map(drop)
}

/// Stands by, and does the keeper's work whenever the broker chooses this session.
pub(super) async fn keep(session: Arc<Session>) {
    while session.is_open() {
        if let Err(error) = Keeper::run(&session).await
            && session.is_open()
        {
            let (queue, error) = (&session.settings.queue, describe(&*error));
            tracing::warn!(queue, error, "cannot keep the queues of waiting jobs in use");
        }
        sleep(MOST_OFTEN).await;
    }
}

struct Keeper<'a> {
    session: &'a Arc<Session>,
    /// The channel on which the tickets are held, unacknowledged.
    channel: Channel,
    tickets: HashMap<Key, Ticket>,
    /// A read of a queue that has no leader, or is being deleted, closes its whole connection. That
    /// must not be the one that holds the jobs.
    reader: Option<Arc<Connection>>,
}

struct Ticket {
    tag: u64,
    renew_at: Instant,
    read_at: Instant,
    had_jobs: bool,
}

impl<'a> Keeper<'a> {
    async fn run(session: &'a Arc<Session>) -> Result<(), BoxError> {
        let Session { connection, settings, .. } = &**session;
        let found = Place::Index.declare(connection, settings).await?;
        // An index that has been used has a ticket at least for `Back`.
        if found.message_count() == 0 && found.consumer_count() == 0 {
            tracing::warn!(queue = settings.queue, "{NO_INDEX}");
        }
        let channel = connection.create_channel().await?;
        let (index, none) = (Place::Index.name(settings)?, FieldTable::default());
        let mut sent = channel.basic_consume(index, "".into(), Default::default(), none).await?;
        let mut keeper = Self { session, channel, tickets: HashMap::new(), reader: None };
        let work = async {
            loop {
                sleep(TICK).await;
                while let Some(next) = sent.next().now_or_never() {
                    keeper.receive(next.ok_or("the broker cancelled the consumer")??).await?;
                }
                keeper.tend().await?;
            }
        };
        try_join(announce(session, 0), work).await.map(|((), ())| ())
    }

    async fn receive(&mut self, sent: Delivery) -> lapin::Result<()> {
        let key = str::from_utf8(&sent.data).ok().and_then(|text| text.parse::<Key>().ok());
        let Some(key) = key.filter(|key| *key <= 1 << u32::BITS) else {
            return self.channel.basic_ack(sent.delivery_tag, Default::default()).await;
        };
        let (tag, now) = (sent.delivery_tag, Instant::now());
        // A ticket is replaced before a `delivery-limit` or the `consumer_timeout` can end it.
        let renew_at = if sent.redelivered { now } else { now + self.session.settings.lease };
        // A new ticket follows a job into its queue.
        let had_jobs = key != 0 && !sent.redelivered;
        let new = Ticket { tag, renew_at, read_at: now + TICK, had_jobs };
        let ticket = self.tickets.entry(key).or_insert(new);
        ticket.renew_at = renew_at;
        match std::mem::replace(&mut ticket.tag, tag) {
            old if old == tag => Ok(()),
            old => self.channel.basic_ack(old, Default::default()).await,
        }
    }

    async fn tend(&mut self) -> Result<(), BoxError> {
        let (session, now) = (self.session, Instant::now());
        let mut gone = Vec::new();
        for (&key, ticket) in &mut self.tickets {
            if ticket.read_at <= now {
                let pause = Duration::from_millis(key);
                ticket.read_at = now + (pause / READS_PER_WAIT).clamp(MOST_OFTEN, LEAST_OFTEN);
                let place = if key == 0 { Place::Back } else { Place::Wait(pause) };
                let reader = match &self.reader {
                    Some(reader) => reader.clone(),
                    None => {
                        let builder = session.builder.get().await?;
                        let reader = within(REPLY_TIMEOUT, builder.connect()).await?;
                        self.reader.insert(Arc::new(reader)).clone()
                    }
                };
                match session.errand(read(session.clone(), reader, place)).await? {
                    Ok(has_jobs) => ticket.had_jobs = has_jobs,
                    Err(error) if is_missing(&*error) => {
                        report_deletion(session, place, ticket.had_jobs)?;
                        self.channel.basic_ack(ticket.tag, Default::default()).await?;
                        gone.push(key);
                        continue;
                    }
                    Err(error) => return Err(error),
                }
            }
            if ticket.renew_at <= now && !session.is_blocked() {
                ticket.renew_at = now + session.settings.lease;
                // If this takes long, the reads matter more.
                let _ = within(REPLY_TIMEOUT, announce(session, key)).await;
            }
        }
        self.tickets.retain(|key, _| !gone.contains(key));
        Ok(())
    }
}

/// Reads a queue's first job, and puts it back. Returns whether there was one.
async fn read(
    session: Arc<Session>,
    reader: Arc<Connection>,
    place: Place,
) -> Result<bool, BoxError> {
    let channel = reader.create_channel().await?;
    let ready = Session::count(&channel, place.name(&session.settings)?).await?;
    if place != Place::Back {
        let name = place.name(&session.settings)?;
        let Some(first) = channel.basic_get(name, Default::default()).await? else {
            return Ok(false);
        };
        let requeue = BasicNackOptions { requeue: true, multiple: false };
        channel.basic_nack(first.delivery_tag, requeue).await?;
    } else if !session.has_read_back.swap(false, Relaxed) && (ready == 0 || !session.is_blocked()) {
        // Here a requeue would count as a death, so the job goes back as a copy when it is dropped.
        drop(session.get(place).await?.map(|first| Received::new(&session, first)));
    }
    Ok(ready > 0)
}

/// A queue that is known to have held jobs also makes the exit unclean.
fn report_deletion(session: &Session, place: Place, had_jobs: bool) -> Result<(), BoxError> {
    let queue = place.name(&session.settings)?;
    let what = format!("the queue '{queue}' was deleted, by hand or by a policy with `expires`");
    tracing::error!(queue = session.settings.queue, "{what}; any jobs that waited in it are lost");
    if had_jobs {
        let _ = session.worker.loss.set(format!("{what}, while jobs waited in it"));
    }
    Ok(())
}
