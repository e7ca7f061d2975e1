//! Moves buried jobs back from the dead stream.

use async_nats::HeaderMap;
use async_nats::header::{NATS_EXPECTED_STREAM, NATS_MESSAGE_ID};
use async_nats::jetstream::ErrorCode;
use async_nats::jetstream::message::StreamMessage;
use async_nats::jetstream::stream::{DeleteMessageErrorKind, RawMessageErrorKind};
use tower_drain::BoxError;

use super::link::Link;
use super::message::{COPY, SUBJECT, add_producers_headers, nanoseconds};
use super::rights::has_wildcard;
use crate::broker::{ID, within};
use crate::settings::REPLY_TIMEOUT;

pub(super) async fn retry(link: &Link) -> Result<u64, BoxError> {
    let Link { context, settings, .. } = link;
    let name = context.stream_by_subject(&settings.dead).await?;
    let dead = context.get_stream(&name).await?;
    if dead.cached_info().config.deny_delete {
        Err(format!("the dead stream '{name}' has deny_delete, so no job can leave it"))?;
    }
    let (mut next, mut moved) = (1, 0);
    loop {
        let job = match dead.get_first_raw_message_by_subject(&settings.dead, next).await {
            Ok(job) if job.sequence <= dead.cached_info().state.last_sequence => job,
            Err(error) if error.kind() != RawMessageErrorKind::NoMessageFound => Err(error)?,
            _ => return Ok(moved),
        };
        next = job.sequence + 1;
        let Some(subject) = subject_of(link, &job) else { continue };
        moved += u64::from(within(REPLY_TIMEOUT, store(link, &name, subject, &job)).await?);
        if let Err(error) = dead.delete_message(job.sequence).await {
            let gone = [ErrorCode::SEQUENCE_NOT_FOUND, ErrorCode::STREAM_MESSAGE_DELETE_FAILED];
            // Another call may have deleted it first.
            let is_gone = matches!(error.kind(), DeleteMessageErrorKind::JetStream(answer) if gone.contains(&answer.error_code()))
                && dead
                    .get_raw_message(job.sequence)
                    .await
                    .is_err_and(|error| error.kind() == RawMessageErrorKind::NoMessageFound);
            if !is_gone {
                return Err(format!("cannot delete a job from '{name}': {error}").into());
            }
        }
    }
}

/// Where the job was sent, if it is this queue's.
fn subject_of(Link { stream, settings, .. }: &Link, job: &StreamMessage) -> Option<String> {
    let Some(id) = job.headers.get(NATS_MESSAGE_ID) else {
        // A job of the largest size is buried with no headers, so only its stream can say.
        let [subject] = &stream.cached_info().config.subjects[..] else { return None };
        return (job.headers.is_empty() && !has_wildcard(subject)).then(|| subject.clone());
    };
    id.as_str().strip_prefix(&format!("{COPY}dead:{}:", settings.queue))?;
    Some(job.headers.get(SUBJECT)?.to_string())
}

/// Returns whether the copy is new. Its id is the same on every try, so the server stores only one.
async fn store(
    Link { context, settings, .. }: &Link,
    dead: &str,
    subject: String,
    job: &StreamMessage,
) -> Result<bool, BoxError> {
    let mut headers = HeaderMap::new();
    // One with no headers has no room for any.
    if !job.headers.is_empty() {
        let key = format!("{}:{}", job.sequence, nanoseconds(job.time.into()));
        headers.insert(NATS_MESSAGE_ID, format!("{COPY}again:{dead}:{key}"));
        headers.insert(NATS_EXPECTED_STREAM, settings.queue.as_str());
        job.headers.get(ID).into_iter().for_each(|id| headers.insert(ID, id.clone()));
        add_producers_headers(&job.headers, &mut headers);
    }
    let sent = context.publish_with_headers(subject, headers, job.payload.clone()).await?;
    Ok(!sent.await?.duplicate)
}
