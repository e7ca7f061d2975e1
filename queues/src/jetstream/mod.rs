//! A durable pull consumer on NATS JetStream. Its `ack_wait` is the lease. The server never says
//! that a lease has ended, so the worker goes by the time since the last renewal.

mod buried;
mod link;
mod message;
mod notes;
mod rights;
mod setup;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_nats::jetstream::consumer::pull::BatchConfig;
use async_nats::jetstream::context::{ConsumerInfoErrorKind, GetStreamError, GetStreamErrorKind};
use async_nats::jetstream::stream::RetentionPolicy;
use async_nats::jetstream::{Context, ErrorCode};
use async_nats::{StatusCode, Subject, Subscriber};
use futures_util::StreamExt;
use futures_util::future::join_all;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};
use tower_drain::BoxError;
use tower_drain::worker::QueueGone;

use self::link::Link;
use self::message::{Received, nanoseconds};
use self::rights::Right;
use crate::broker::{Broker, Deliveries, Reply, describe, within};
use crate::settings::{FETCH_WAIT, Settings};

pub(crate) struct JetStream {
    link: Arc<Link>,
    /// Where the server answers. It is kept only after a request that ended, so that no late answer
    /// is taken for a new one.
    inbox: Mutex<Option<(Subject, Subscriber)>>,
}

impl JetStream {
    pub(crate) async fn connect(context: Context, settings: Settings) -> Result<Self, BoxError> {
        let link = Link::new(context, settings).await.map_err(with_hint)?;
        Box::pin(rights::check(&link)).await?;
        Ok(Self { link: Arc::new(link), inbox: Mutex::new(None) })
    }

    /// Asks for up to `room` messages, and adds them to `jobs` as they come. The client's own
    /// `fetch` would wait five seconds for a broken connection.
    async fn pull(&self, room: usize, jobs: &mut Vec<Received>) -> Result<(), BoxError> {
        let Link { client, consumer, settings, .. } = &*self.link;
        self.link.check_is_connected()?;
        let epoch = self.link.epoch();
        let limit = usize::try_from(consumer.cached_info().config.max_batch).ok();
        let batch = limit.filter(|&limit| limit > 0).map_or(room, |limit| room.min(limit));
        // Together, `no_wait` and `expires` wait for the first message but not for a full batch.
        let request =
            BatchConfig { batch, no_wait: true, expires: Some(FETCH_WAIT), ..Default::default() };
        let mut kept = self.inbox.lock().await;
        let (subject, mut replies) = match kept.take() {
            Some(inbox) => inbox,
            None => {
                let subject = Subject::from(client.new_inbox());
                (subject.clone(), client.subscribe(subject).await?)
            }
        };
        consumer.request_batch(request, subject.clone()).await?;

        // If the end of a batch is lost, its jobs must still start with most of their lease left.
        let mut rest_is_late =
            std::pin::pin!(sleep_until(Instant::now() + settings.call_timeout()));
        while jobs.len() < batch {
            let message = tokio::select! {
                biased;
                message = replies.next() => message.ok_or("the NATS client is closed")?,
                () = &mut rest_is_late, if !jobs.is_empty() => return Ok(()),
            };
            match message.status {
                None | Some(StatusCode::OK) => {
                    jobs.push(Received::new(&self.link, epoch, message)?)
                }
                Some(StatusCode::NOT_FOUND | StatusCode::TIMEOUT) => break,
                Some(StatusCode::NO_RESPONDERS) => Err("the consumer is gone, or has no leader")?,
                Some(status) => {
                    Err(format!("{status} {}", message.description.unwrap_or_default()))?
                }
            }
        }
        *kept = Some((subject, replies));
        Ok(())
    }

    async fn receive(&self, room: usize) -> Result<Vec<Received>, BoxError> {
        let doubt = self.link.doubt().clone();
        if let Some(right) = doubt {
            let began = Instant::now();
            Box::pin(right.check_is_kept(&self.link)).await?;
            *self.link.doubt() = None;
            // The lease counts from the start of the fetch.
            if began.elapsed() > self.link.settings.call_timeout() {
                return Err("NATS was slow to answer after a call that failed".into());
            }
        }
        let mut pulled = Vec::new();
        let timeout = self.link.settings.fetch_timeout();
        if let Err(error) = within(timeout, self.pull(room, &mut pulled)).await
            && pulled.is_empty()
        {
            self.link.note_failure();
            // The box keeps this rare, large future out of every fetch's own.
            return Err(match Box::pin(within(timeout, self.mend())).await {
                Err(gone) if gone.is::<QueueGone>() => gone,
                Err(_) => error,
                Ok(()) => {
                    Box::pin(Right::Pull.check_is_kept(&self.link)).await.err().unwrap_or(error)
                }
            });
        }
        Ok(pulled)
    }

    /// Makes the consumer again if it is gone. Only a work queue allows that, since any other stream
    /// still has the jobs that are done.
    async fn mend(&self) -> Result<(), BoxError> {
        let Link { context, settings, .. } = &*self.link;
        self.link.check_is_connected()?;
        let stream = context.get_stream(&settings.queue).await.map_err(gone_if_not_found)?;
        let Err(error) = stream.consumer_info(&settings.group).await else { return Ok(()) };
        if error.kind() != ConsumerInfoErrorKind::NotFound {
            return Ok(());
        }
        if stream.cached_info().config.retention != RetentionPolicy::WorkQueue {
            let why = "its consumer was deleted, and a new one would repeat finished jobs";
            return Err(QueueGone::new(why).into());
        }
        setup::consumer(context, &stream, settings).await.map_err(QueueGone::new)?;
        tracing::warn!(queue = settings.queue, "the consumer was gone, and has been made again");
        Ok(())
    }
}

impl Broker for JetStream {
    /// The server has one line for all jobs, so no fetch has to be quick to give others their turn.
    fn take_new(&self, room: usize, _: Duration) -> Reply<'_, Deliveries> {
        Box::pin(async move {
            let began = Instant::now();
            loop {
                let mut jobs = self.receive(room).await?;
                let doubtful: Vec<_> = jobs.extract_if(.., |job| job.needs_screening()).collect();
                let is_all = doubtful.is_empty() || began.elapsed() >= FETCH_WAIT;
                let screened = join_all(doubtful.into_iter().map(Received::screen)).await;
                jobs.extend(screened.into_iter().flatten());
                // The worker pauses after an empty fetch, so copies that only wait must not end it.
                if is_all || !jobs.is_empty() {
                    return Ok(deliver(jobs));
                }
            }
        })
    }

    fn retry_buried(&self) -> Reply<'_, u64> {
        Box::pin(async { buried::retry(&self.link).await.map_err(with_hint) })
    }
}

fn deliver(jobs: Vec<Received>) -> Deliveries {
    let (now, mut old) = (nanoseconds(SystemTime::now()), Vec::new());
    let share = |job: Received| {
        let job = Arc::new(job);
        if job.is_old(now) {
            old.push(Arc::downgrade(&job));
        }
        job as _
    };
    let jobs = jobs.into_iter().map(share).collect();
    if !old.is_empty() {
        tokio::spawn(Received::renew_early(old));
    }
    jobs
}

/// The server tells only the client's event callback of a request that it does not permit.
fn with_hint(error: BoxError) -> BoxError {
    let text = describe(&*error);
    if !text.contains("timed out") {
        return error;
    }
    let needs = "publish to its subject under $JS.API, and to subscribe to its inbox";
    format!("{text}; if NATS is up, the user needs permission to {needs}").into()
}

fn gone_if_not_found(error: GetStreamError) -> BoxError {
    match error.kind() {
        GetStreamErrorKind::JetStream(answer)
            if answer.error_code() == ErrorCode::STREAM_NOT_FOUND =>
        {
            QueueGone::new(error).into()
        }
        _ => error.into(),
    }
}
