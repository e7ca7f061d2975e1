//! The queues in which running jobs are held. Workers share a few numbered ones, each locked by one
//! session at a time, so that no number of deaths leaves more of them behind.
//!
//! The jobs of a session that has ended stay there for a lease or two. If their worker is alive it
//! comes back for them, and they are not blamed for its death.

use std::collections::HashMap;
use std::sync::{Arc, Mutex as SyncMutex, MutexGuard, PoisonError};
use std::time::Duration;

use lapin::Consumer;
use lapin::options::BasicConsumeOptions;
use lapin::protocol::AMQPSoftError;
use lapin::types::{FieldTable, ShortString};
use tokio::time::{Instant, sleep};
use tower_drain::BoxError;

use super::message::Received;
use super::session::Session;
use super::setup::{Place, answer, declare_private};
use crate::broker::describe;
use crate::settings::{FETCH_WAIT, REPLY_TIMEOUT, Settings};

/// This many tries find a free number among ten thousand.
const TRIES: u32 = 100;

/// A copy is made anew once in each lease, so at any time it has a lease left.
pub(super) fn lifetime(settings: &Settings) -> Duration {
    (settings.lease * 2).max(REPLY_TIMEOUT)
}

/// For each queue that a worker has held jobs in: the session, and when its last copy expires.
#[derive(Default)]
pub(super) struct Trail(SyncMutex<HashMap<u32, (u64, Instant)>>);

impl Trail {
    fn entries(&self) -> MutexGuard<'_, HashMap<u32, (u64, Instant)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The queues in which other sessions than this may have left jobs.
    fn before(&self, session: u64) -> Vec<u32> {
        let mut entries = self.entries();
        entries.retain(|_, (_, expiry)| *expiry > Instant::now());
        entries.iter().filter(|(_, (id, _))| *id != session).map(|(number, _)| *number).collect()
    }
}

/// The numbers that a session has locked, until its channel closes.
#[derive(Default)]
pub(super) struct Locks {
    all: HashMap<u32, Consumer>,
    in_use: Option<u32>,
}

impl Locks {
    pub(super) fn in_use(&self) -> Option<Place> {
        self.in_use.map(Place::Held)
    }

    /// Where the session is to store its next copy.
    pub(super) async fn place(&mut self, session: &Session) -> Result<Place, BoxError> {
        let number = match self.in_use {
            Some(number) => number,
            None => self.find_free(session).await?,
        };
        self.in_use = Some(number);
        let expiry = Instant::now() + lifetime(&session.settings);
        session.worker.trail.entries().insert(number, (session.id, expiry));
        Ok(Place::Held(number))
    }

    /// Low numbers are tried first, but not one by one, which would be slow among many workers.
    async fn find_free(&mut self, session: &Session) -> Result<u32, BoxError> {
        for tries in 0..TRIES {
            let number = fastrand::u32(..=tries * tries);
            // Jobs that are there already wait for their own worker, which needs the lock.
            let found = Place::Held(number).declare(&session.connection, &session.settings).await?;
            if found.message_count() == 0 && self.lock(session, number).await? {
                return Ok(number);
            }
        }
        Err("every queue for running jobs is in use".into())
    }

    /// Returns whether the session has the lock: an exclusive queue, which its consumer keeps alive.
    async fn lock(&mut self, session: &Session, number: u32) -> Result<bool, BoxError> {
        if self.all.contains_key(&number) {
            return Ok(true);
        }
        let name = format!("{}.lock", Place::Held(number).name(&session.settings)?);
        let (name, none) = (ShortString::try_new(name)?, FieldTable::default);
        // A refused declaration is an error in the logs, so that is left for a race.
        if session.exists(&name).await? {
            return Ok(false);
        }
        if let Err(error) = declare_private(&session.connection, name.clone(), none()).await {
            return match answer(&error) {
                // The second is the answer for a queue whose node is down.
                Some(AMQPSoftError::RESOURCELOCKED | AMQPSoftError::NOTFOUND) => Ok(false),
                _ => Err(error.into()),
            };
        }
        let options = BasicConsumeOptions { no_ack: true, ..Default::default() };
        let consumer = session.channel.basic_consume(name, "".into(), options, none());
        self.all.insert(number, consumer.await?);
        Ok(true)
    }
}

/// Sends back the jobs that the worker's earlier sessions held. It looks more than once, because the
/// broker may be slow to see that a connection has ended.
pub(super) async fn recover(session: Arc<Session>) {
    let mut pause = FETCH_WAIT;
    while let numbers @ [_, ..] = &*session.worker.trail.before(session.id) {
        for &number in numbers {
            if let Ok(Err(error)) = session.errand(empty(session.clone(), number)).await {
                let (queue, error) = (&session.settings.queue, describe(&*error));
                tracing::warn!(queue, error, "cannot take back the jobs of a broken connection");
            }
        }
        sleep(pause).await;
        pause = (pause * 2).min(session.settings.lease / 4);
    }
}

async fn empty(session: Arc<Session>, number: u32) -> Result<(), BoxError> {
    let (mut locks, place) = (session.held.lock().await, Place::Held(number));
    if place.declare(&session.connection, &session.settings).await?.message_count() > 0
        && locks.lock(&session, number).await?
    {
        locks.in_use.get_or_insert(number);
        while let Some(copy) = session.get(place).await? {
            Received::send_back(&session, copy);
        }
    }
    Ok(())
}
