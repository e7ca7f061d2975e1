//! One JetStream message, from its delivery until it is settled.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use async_nats::header::{NATS_EXPECTED_STREAM, NATS_MESSAGE_ID};
use async_nats::jetstream::context::{PublishError, PublishErrorKind};
use async_nats::jetstream::stream::RawMessageErrorKind;
use async_nats::jetstream::{self, AckKind, ErrorCode};
use async_nats::{HeaderMap, Request, Subject};
use bytes::Bytes;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower_drain::BoxError;

use super::link::Link;
use super::rights::Right;
use crate::broker::{
    ATTEMPTS, Delivery, ERROR, ID, PREFIX, Record, Reply, STRIKES, causes, millis, within,
};

/// The header that holds a buried job's own subject.
pub(super) const SUBJECT: &str = "tower-drain-v1-subject";
/// The header that holds how many milliseconds a copy waits after its first delivery.
const PAUSE: &str = "tower-drain-v1-pause";
/// How the `Nats-Msg-Id` of a copy starts.
pub(super) const COPY: &str = "tower-drain-v1:";
/// A new leader first looks for overdue messages after half a second, so this leaves time for a few
/// tries at a renewal.
const EARLY: Duration = Duration::from_millis(100);

pub(super) struct Received {
    link: Arc<Link>,
    subject: Subject,
    headers: Option<HeaderMap>,
    payload: Bytes,
    reply: Subject,
    sequence: u64,
    /// When the stream stored it. A stream that is made again reuses its sequence numbers.
    stored_at: u64,
    /// The link's epoch when the stream was last known to have this message under that number.
    epoch: AtomicU64,
    deliveries: u32,
    record: Record,
}

impl Received {
    pub(super) fn new(
        link: &Arc<Link>,
        epoch: u64,
        message: async_nats::Message,
    ) -> Result<Self, BoxError> {
        let async_nats::Message { subject, headers, payload, reply, .. } = message;
        let reply = reply.ok_or("a message has no reply subject")?;
        let [deliveries, sequence, _, stored_at] =
            numbers_in(&reply).ok_or("a message's reply subject is not one of JetStream's")?;
        let mut job = Self {
            link: link.clone(),
            subject,
            headers,
            payload,
            reply,
            sequence,
            stored_at,
            epoch: epoch.into(),
            deliveries: u32::try_from(deliveries).unwrap_or(u32::MAX),
            record: Record::default(),
        };
        let count = |name| job.header(name).and_then(|text| text.parse().ok()).unwrap_or(0);
        let stored = Record { attempts: count(ATTEMPTS), strikes: count(STRIKES) };
        let first_run = if job.pause().is_some() { 2 } else { 1 };
        job.record = stored.after_deaths(job.deliveries.saturating_sub(first_run));
        Ok(job)
    }

    /// Whether the broker must be called before the job can run.
    pub(super) fn needs_screening(&self) -> bool {
        self.pause().is_some() || self.record.strikes == Record::SUSPECT
    }

    /// Sends a copy off to wait for its pause, or else looks up whether it killed its last worker.
    pub(super) async fn screen(mut self) -> Option<Self> {
        let Link { client, notes, settings, .. } = &*self.link;
        if let Some(pause) = self.pause().filter(|_| self.deliveries == 1) {
            // If this is lost, the copy comes back after a lease instead.
            let nak = client.publish(self.reply.clone(), AckKind::Nak(Some(pause)).into());
            let _ = within(settings.call_timeout(), nak).await;
            return None;
        }
        if self.record.strikes == Record::SUSPECT
            && let Ok(true) = within(settings.call_timeout(), notes.read(&self.key())).await
        {
            self.record.strikes = Record::GUILTY;
        }
        Some(self)
    }

    /// Whether a new leader, or a server that has restarted, could take the message for overdue before
    /// its first renewal. Until then they count its lease from when it was stored.
    pub(super) fn is_old(&self, now: u64) -> bool {
        Duration::from_nanos(now.saturating_sub(self.stored_at)) > self.link.settings.lease / 3
    }

    /// Renews old messages ahead of time, but for those whose jobs are so short that they have ended.
    pub(super) async fn renew_early(mut jobs: Vec<Weak<Self>>) {
        let began = Instant::now();
        while !jobs.is_empty() {
            sleep(EARLY).await;
            let age = began.elapsed();
            let is_before_renewal = |job: &Arc<Self>| age < job.link.settings.lease / 3;
            let running: Vec<_> =
                jobs.drain(..).filter_map(|job| job.upgrade()).filter(is_before_renewal).collect();
            let renewals: Vec<_> =
                running.iter().map(|job| job.send(AckKind::Progress, age * 2)).collect();
            let answers = running.iter().zip(join_all(renewals).await);
            jobs.extend(
                answers.filter(|(_, sent)| sent.is_err()).map(|(job, _)| Arc::downgrade(job)),
            );
        }
    }

    fn header(&self, name: &str) -> Option<&str> {
        // The map's own `get` copies the name, and this runs several times for every job.
        let mut all = self.headers.as_ref()?.iter();
        let (_, values) = all.find(|(found, _)| AsRef::<str>::as_ref(found) == name)?;
        Some(values.first()?.as_str())
    }

    fn producers_id(&self) -> Option<&str> {
        self.header(NATS_MESSAGE_ID.as_ref()).filter(|id| !id.starts_with(COPY))
    }

    fn pause(&self) -> Option<Duration> {
        // A worker of version 0.1 keeps the header in a copy that it makes, but changes the id.
        self.header(NATS_MESSAGE_ID.as_ref())?.strip_prefix(COPY)?.strip_prefix("wait:")?;
        self.header(PAUSE)?.parse().ok().map(Duration::from_millis)
    }

    /// What tells this message from every other of its stream.
    fn key(&self) -> String {
        format!("{}:{}", self.sequence, self.stored_at)
    }

    /// An acknowledgement names only a sequence number. A stream that has lost its newest messages, or
    /// was made again, gives the number to another job, so after any trouble the stream is asked first.
    async fn confirm(&self, kind: AckKind) -> Result<(), BoxError> {
        let epoch = self.link.epoch();
        if self.epoch.load(Relaxed) != epoch {
            // The box keeps this rare, large future out of every acknowledgement's own.
            if !Box::pin(self.is_stored()).await.inspect_err(|_| self.doubt(Right::Read))? {
                return Ok(());
            }
            self.epoch.store(epoch, Relaxed);
        }
        let sent = self.send(kind, self.link.settings.call_timeout()).await;
        sent.inspect_err(|_| {
            self.link.note_failure();
            self.doubt(Right::Acknowledge);
        })
    }

    fn doubt(&self, right: Right) {
        self.link.doubt().get_or_insert(right);
    }

    async fn is_stored(&self) -> Result<bool, BoxError> {
        self.link.check_is_connected()?;
        let Link { stream, settings, .. } = &*self.link;
        within(settings.call_timeout(), async {
            match stream.get_raw_message(self.sequence).await {
                Ok(found) => Ok(nanoseconds(found.time.into()) == self.stored_at),
                Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(false),
                Err(error) => Err(error),
            }
        })
        .await
    }

    /// Sends an acknowledgement as a request. The client's plain `ack` awaits no reply.
    async fn send(&self, kind: AckKind, limit: Duration) -> Result<(), BoxError> {
        self.link.check_is_connected()?;
        let request = Request::new().payload(kind.into()).timeout(Some(limit));
        self.link.client.send_request(self.reply.clone(), request).await?;
        Ok(())
    }

    /// The id is the same on every try, so the server stores one copy however often it is sent.
    fn own_headers(&self, purpose: &str, attempts: u32) -> HeaderMap {
        let mut copy = HeaderMap::new();
        let queue = &self.link.settings.queue;
        copy.insert(NATS_MESSAGE_ID, format!("{COPY}{purpose}:{queue}:{}", self.key()));
        copy.insert(ID, self.id());
        copy.insert(ATTEMPTS, attempts.to_string());
        copy
    }

    fn with_producers_headers(&self, mut copy: HeaderMap) -> HeaderMap {
        self.headers.iter().for_each(|headers| add_producers_headers(headers, &mut copy));
        copy
    }

    /// Stores a copy. The original is acknowledged only afterwards, so a fault between the two can
    /// repeat the job, but cannot lose it.
    async fn store(&self, to: &str, headers: HeaderMap, payload: Bytes) -> Result<(), BoxError> {
        let Link { context, settings, .. } = &*self.link;
        let publish =
            async { context.publish_with_headers(to.to_owned(), headers, payload).await?.await };
        within(settings.call_timeout(), publish).await.map(drop).inspect_err(|error| {
            if refusal(error).is_none() {
                self.doubt(Right::Publish(to.to_owned()));
            }
        })
    }

    async fn note(&self, is_alone: bool) -> Result<(), BoxError> {
        let Link { notes, settings, .. } = &*self.link;
        within(settings.call_timeout(), notes.write(&self.key(), is_alone)).await
    }
}

impl Delivery for Received {
    fn id(&self) -> String {
        let id = self.header(ID).or_else(|| self.producers_id());
        id.map_or_else(|| self.sequence.to_string(), str::to_owned)
    }

    fn payload(&self) -> Result<Bytes, String> {
        Ok(self.payload.clone())
    }

    fn headers(&self) -> Vec<(String, String)> {
        let all = self.with_producers_headers(HeaderMap::new());
        let pairs = all.iter().flat_map(|(name, values)| values.iter().map(move |one| (name, one)));
        pairs.map(|(name, value)| (name.to_string(), value.to_string())).collect()
    }

    fn record(&self) -> Record {
        self.record
    }

    fn ack(&self) -> Reply<'_> {
        Box::pin(self.confirm(AckKind::Ack))
    }

    fn renew(&self, _: Bytes) -> Reply<'_> {
        Box::pin(self.confirm(AckKind::Progress))
    }

    fn isolate(&self) -> Reply<'_> {
        Box::pin(self.note(true))
    }

    /// A NAK looks like a death and cannot carry the payload, so it serves only if the stream has no
    /// room for a copy.
    fn release(&self, payload: Bytes, record: Record, pause: Duration) -> Reply<'_> {
        let purpose = if pause.is_zero() { "back" } else { "wait" };
        let mut headers = self.with_producers_headers(self.own_headers(purpose, record.attempts));
        headers.insert(NATS_EXPECTED_STREAM, self.link.settings.queue.as_str());
        headers.insert(STRIKES, record.strikes.to_string());
        headers.insert(PAUSE, millis(pause).to_string());
        // Steps may run again after a failure, but not after a clean stop.
        let may_nak = payload == self.payload || record.attempts > self.record.attempts;
        Box::pin(async move {
            match self.store(&self.subject, headers, payload).await {
                Ok(()) => self.confirm(AckKind::Ack).await,
                Err(error) if may_nak && refusal(&error).is_some() => {
                    if (1..Record::GUILTY).contains(&self.record.strikes) {
                        self.note(false).await?;
                    }
                    self.confirm(AckKind::Nak(Some(pause))).await
                }
                Err(error) => Err(error),
            }
        })
    }

    /// Headers count towards the size limit, so a large job leaves out as many as it has to.
    fn bury(&self, payload: Bytes, attempts: u32, error: String) -> Reply<'_> {
        let mut own = self.own_headers("dead", attempts);
        own.insert(ERROR, error);
        own.insert(SUBJECT, self.subject.as_str());
        let dead = &self.link.settings.dead;
        Box::pin(async move {
            for headers in [self.with_producers_headers(own.clone()), own] {
                match self.store(dead, headers, payload.clone()).await {
                    Ok(()) => return self.confirm(AckKind::Ack).await,
                    Err(error) if refusal(&error) == Some(Refusal::TooLarge) => {}
                    Err(error) => return Err(error),
                }
            }
            self.store(dead, HeaderMap::new(), self.payload.clone()).await?;
            self.confirm(AckKind::Ack).await
        })
    }
}

/// Adds the producer's headers, without those that were instructions for storing the original.
pub(super) fn add_producers_headers(original: &HeaderMap, copy: &mut HeaderMap) {
    for (name, values) in original.iter() {
        let text: &str = name.as_ref();
        if !text.starts_with("Nats-") && !text.starts_with(PREFIX) {
            values.iter().for_each(|value| copy.append(name.clone(), value.clone()));
        }
    }
}

/// A time as NATS gives it in a reply subject.
pub(super) fn nanoseconds(time: SystemTime) -> u64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    u64::try_from(since.as_nanos()).unwrap_or(u64::MAX)
}

#[derive(PartialEq, Eq)]
enum Refusal {
    TooLarge,
    Other,
}

/// Returns `None` if the copy may have been stored in spite of the error.
fn refusal(error: &BoxError) -> Option<Refusal> {
    if error.downcast_ref::<PublishError>()?.kind() == PublishErrorKind::MaxPayloadExceeded {
        return Some(Refusal::TooLarge);
    }
    let answer = causes(&**error).find_map(|cause| cause.downcast_ref::<jetstream::Error>())?;
    Some(match answer.error_code() {
        ErrorCode::STREAM_MESSAGE_EXCEEDS_MAXIMUM | ErrorCode::STREAM_HEADER_EXCEEDS_MAXIMUM => {
            Refusal::TooLarge
        }
        _ => Refusal::Other,
    })
}

/// Reads the count of deliveries, the stream's and the consumer's sequence numbers, and the time.
///
/// The subject is `$JS.ACK.stream.consumer` and five numbers. Newer servers may put a domain and an
/// account before the stream. The client's `info` reads the same, but needs a clone of its context.
fn numbers_in(reply: &str) -> Option<[u64; 4]> {
    let names = if reply.bytes().filter(|&byte| byte == b'.').count() == 8 { 4 } else { 6 };
    let mut numbers = reply.split('.').skip(names).map(|token| token.parse().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next()??, numbers.next()??])
}

#[cfg(test)]
mod tests {
    #[test]
    fn both_forms_of_a_reply_subject_are_read() {
        for names in
            ["jobs.workers.2.30.4.500.0", "_.hash.7.8.2.30.4.500.0", "hub.hash.a.b.2.30.4.500.0.x"]
        {
            assert_eq!(super::numbers_in(&format!("$JS.ACK.{names}")), Some([2, 30, 4, 500]));
        }
        assert_eq!(super::numbers_in("_INBOX.a"), None);
    }
}
