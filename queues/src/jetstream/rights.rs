//! Tries what a worker needs to be allowed. NATS gives no answer to a message that it does not permit,
//! so each right is shown by a request that does nothing, and that the server answers.

use std::time::Duration;

use async_nats::header::NATS_EXPECTED_STREAM;
use async_nats::jetstream::AckKind;
use async_nats::jetstream::consumer::pull::BatchConfig;
use async_nats::jetstream::stream::RawMessageErrorKind;
use async_nats::{HeaderMap, Request, RequestErrorKind};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use tokio::time::timeout;
use tower_drain::BoxError;
use tower_drain::worker::QueueGone;

use super::link::Link;
use crate::broker::within;
use crate::settings::REPLY_TIMEOUT;

/// A request can also be lost in a change of leader, so it is sent again this often.
const RESEND: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) enum Right {
    Pull,
    Acknowledge,
    /// To read a message by its sequence number.
    Read,
    Publish(String),
}

impl Right {
    fn subject(&self, Link { settings, .. }: &Link) -> String {
        let (queue, group) = (&settings.queue, &settings.group);
        match self {
            Self::Pull => format!("$JS.API.CONSUMER.MSG.NEXT.{queue}.{group}"),
            Self::Acknowledge => format!("$JS.ACK.{queue}.{group}.>"),
            Self::Read => format!("$JS.API.STREAM.MSG.GET.{queue}"),
            Self::Publish(subject) => subject.clone(),
        }
    }

    /// Ends when the server has answered.
    async fn ask(&self, link: &Link) -> Result<(), BoxError> {
        let Link { client, consumer, stream, .. } = link;
        let (subject, request) = match self {
            Self::Pull => {
                let inbox = client.new_inbox();
                let mut answers = client.subscribe(inbox.clone()).await?;
                // The server refuses a heartbeat that is longer than the request lasts.
                let invalid = BatchConfig {
                    batch: 1,
                    expires: Some(RESEND),
                    idle_heartbeat: RESEND * 2,
                    ..Default::default()
                };
                consumer.request_batch(invalid, inbox.into()).await?;
                answers.next().await;
                return Ok(());
            }
            Self::Read => {
                return match stream.get_raw_message(i64::MAX.unsigned_abs()).await {
                    Err(error) if error.kind() != RawMessageErrorKind::NoMessageFound => {
                        Err(error.into())
                    }
                    _ => Ok(()),
                };
            }
            Self::Acknowledge => {
                let nothing = self.subject(link).replace('>', &format!("1.{0}.{0}.0.0", i64::MAX));
                (nothing, Request::new().payload(AckKind::Progress.into()))
            }
            Self::Publish(subject) => {
                // No stream can have this name, so none stores the message.
                let mut headers = HeaderMap::new();
                headers.insert(NATS_EXPECTED_STREAM, "tower-drain-v1.check");
                (subject.clone(), Request::new().headers(headers))
            }
        };
        match client.send_request(subject, request).await {
            // This answer comes only after the right has been checked.
            Err(error) if error.kind() != RequestErrorKind::NoResponders => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Returns `None` if the server stays silent.
    async fn answer(&self, link: &Link) -> Option<Result<(), BoxError>> {
        let began = tokio::time::Instant::now();
        let mut patience = RESEND;
        while began.elapsed() < REPLY_TIMEOUT {
            if let Ok(answer) = timeout(patience, self.ask(link)).await {
                return Some(answer);
            }
            patience *= 2;
        }
        None
    }

    fn refusal(&self, link: &Link) -> BoxError {
        let subject = self.subject(link);
        format!("no answer on '{subject}': the user needs permission to publish to it").into()
    }

    async fn check(&self, link: &Link) -> Result<(), BoxError> {
        self.answer(link).await.ok_or_else(|| self.refusal(link))?
    }

    /// Whether the consumer or the stream that would answer is up.
    async fn has_leader(&self, link: &Link) -> Result<bool, BoxError> {
        let Link { context, stream, settings, .. } = link;
        link.check_is_connected()?;
        let cluster = match self {
            Self::Pull | Self::Acknowledge => stream.consumer_info(&settings.group).await?.cluster,
            Self::Read => stream.get_info().await?.cluster,
            Self::Publish(subject) => {
                let name = context.stream_by_subject(subject).await?;
                context.get_stream(name).await?.cached_info().cluster.clone()
            }
        };
        Ok(cluster.is_none_or(|cluster| cluster.leader.is_some()))
    }

    /// Tells a right that was taken away from an outage, for a call that had no answer.
    pub(super) async fn check_is_kept(&self, link: &Link) -> Result<(), BoxError> {
        let is_up = async || within(RESEND, self.has_leader(link)).await.unwrap_or(false);
        if is_up().await && self.answer(link).await.is_none() && is_up().await {
            return Err(QueueGone::new(self.refusal(link)).into());
        }
        Ok(())
    }
}

/// Finds now what would otherwise fail at the first job, deploy, crash or burial.
pub(super) async fn check(link: &Link) -> Result<(), BoxError> {
    Right::Read.check(link).await?;
    let filter = &link.consumer.cached_info().config;
    let mut patterns = filter.filter_subjects.clone();
    patterns.extend(Some(filter.filter_subject.clone()).filter(|subject| !subject.is_empty()));
    if patterns.is_empty() {
        patterns.clone_from(&link.stream.cached_info().config.subjects);
    }
    let mut subjects = vec![link.settings.dead.clone()];
    for pattern in patterns {
        if !has_wildcard(&pattern) {
            subjects.push(pattern);
        } else if let Ok(job) = link.stream.get_last_raw_message_by_subject(&pattern).await {
            // The right may be narrower than the pattern, so only a real job's subject is a fair test.
            subjects.push(job.subject.to_string());
        }
    }
    let mut rights = vec![Right::Pull, Right::Acknowledge];
    rights.extend(subjects.into_iter().map(Right::Publish));
    let checks: Vec<_> = rights.iter().map(|right| right.check(link)).collect();
    try_join_all(checks).await?;
    link.notes.check().await
}

pub(super) fn has_wildcard(subject: &str) -> bool {
    subject.split('.').any(|token| token == "*" || token == ">")
}
