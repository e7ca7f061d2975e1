//! Moves buried jobs back from the dead queue.

use std::sync::Arc;

use lapin::Channel;
use tower_drain::BoxError;

use super::properties::Properties;
use super::session::{Session, round_trip};
use super::setup::Place;
use crate::broker::{Record, within};
use crate::settings::REPLY_TIMEOUT;

pub(super) async fn retry(session: Arc<Session>) -> Result<u64, BoxError> {
    let Session { connection, settings, .. } = &*session;
    let channel = within(REPLY_TIMEOUT, connection.create_channel()).await?;
    let count = Session::count(&channel, Place::Dead.name(settings)?);
    let mut moved = 0;
    // What is buried from now on comes behind these.
    for _ in 0..within(REPLY_TIMEOUT, count).await? {
        let step = session.errand(move_one(session.clone(), channel.clone()));
        match within(REPLY_TIMEOUT * 2, step).await?? {
            Some(is_ours) => moved += u64::from(is_ours),
            None => break,
        }
    }
    Ok(moved)
}

/// Returns whether the first message was a job of this queue, or `None` if there was none. Any other
/// goes to the end as a copy, because a requeue would count against the dead queue's delivery limit.
async fn move_one(session: Arc<Session>, channel: Channel) -> Result<Option<bool>, BoxError> {
    let dead = Place::Dead.name(&session.settings)?;
    let Some(first) = channel.basic_get(dead, Default::default()).await? else { return Ok(None) };
    let lapin::message::Delivery { properties, data, delivery_tag, .. } = first.delivery;
    let properties = Properties(properties);
    let id = properties.id().filter(|_| properties.is_buried_from(&session.settings.queue));
    let (to, copy) = match &id {
        Some(id) => {
            (Place::Back, properties.for_copy(&session, Place::Back, id, Record::default(), None))
        }
        None => (Place::Dead, properties.unchanged()),
    };
    session.store(to, copy, &data).await?;
    channel.basic_ack(delivery_tag, Default::default()).await?;
    round_trip(&channel).await?;
    Ok(Some(id.is_some()))
}
