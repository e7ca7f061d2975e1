//! Finds or creates the consumer, and refuses a set-up in which a job could be lost or repeated.

use std::time::Duration;

use async_nats::jetstream::Context;
use async_nats::jetstream::consumer::{self, AckPolicy, PullConsumer, pull};
use async_nats::jetstream::stream::{Config, DiscardPolicy, RetentionPolicy, Stream};
use futures_util::TryStreamExt;
use tower_drain::BoxError;

use super::rights::has_wildcard;
use crate::settings::{FETCH_WAIT, Settings};

pub(super) async fn consumer(
    context: &Context,
    stream: &Stream,
    settings: &Settings,
) -> Result<PullConsumer, BoxError> {
    let Settings { queue, dead, group, lease, .. } = settings;
    let config = &stream.cached_info().config;
    if let Some(problem) = stream_problem(config) {
        return Err(format!("the stream must have {problem}").into());
    }
    // In a work queue, the server sees to it that each subject has one consumer.
    if config.retention != RetentionPolicy::WorkQueue {
        let names: Vec<String> = stream.consumer_names().try_collect().await?;
        if let Some(other) = names.iter().find(|&name| name != group) {
            Err(format!("its consumer '{other}' would get each job that is handed back again"))?;
        }
    }

    let name = context.stream_by_subject(dead).await;
    let name = name
        .map_err(|error| format!("cannot find a stream for the dead subject '{dead}': {error}"))?;
    if name == *queue || has_wildcard(dead) {
        return Err(format!("'{dead}' must be one subject of another stream").into());
    }
    let dead_stream = context.get_stream(&name).await?;
    if let Some(problem) = dead_stream_problem(&dead_stream.cached_info().config, config) {
        return Err(format!("the dead stream '{name}' must have {problem}").into());
    }

    let config = pull::Config {
        durable_name: Some(group.clone()),
        ack_policy: AckPolicy::Explicit,
        ack_wait: *lease,
        max_ack_pending: -1,
        ..Default::default()
    };
    let consumer = stream.get_or_create_consumer(group, config).await?;
    match consumer_problem(&consumer.cached_info().config, *lease) {
        Some(problem) => Err(format!("the consumer '{group}' must have {problem}").into()),
        None => Ok(consumer),
    }
}

/// What keeps either stream from storing a copy of a job.
fn storage_problem(stream: &Config) -> Option<&'static str> {
    if stream.max_messages_per_subject > 0 || stream.discard_new_per_subject {
        Some("no max_msgs_per_subject or discard_new_per_subject, since copies share a subject")
    } else if stream.no_ack || stream.sealed {
        Some("no_ack and sealed off, so that it confirms a job's copy")
    } else {
        None
    }
}

fn stream_problem(stream: &Config) -> Option<&'static str> {
    let has_size_limit = stream.max_messages > 0 || stream.max_bytes > 0;
    if stream.mirror.is_some() || stream.sources.as_ref().is_some_and(|all| !all.is_empty()) {
        Some("no mirror and no sources, or a job could not be handed back")
    } else if stream.subject_transform.is_some() {
        Some("no subject_transform, or a job could not be handed back under its subject")
    } else if let Some(problem) = storage_problem(stream) {
        Some(problem)
    } else if has_size_limit && stream.discard == DiscardPolicy::Old {
        Some("a discard policy of new, or a job that is handed back pushes another out")
    } else {
        None
    }
}

fn dead_stream_problem(dead: &Config, jobs: &Config) -> Option<&'static str> {
    let largest = |stream: &Config| match stream.max_message_size {
        ..=0 => i32::MAX,
        size => size,
    };
    if dead.retention == RetentionPolicy::Interest {
        Some("another retention than interest, which keeps nothing without a consumer")
    } else if largest(dead) < largest(jobs) {
        Some("a max_msg_size no smaller than that of the jobs' stream")
    } else {
        storage_problem(dead)
    }
}

fn consumer_problem(found: &consumer::Config, lease: Duration) -> Option<String> {
    Some(if found.ack_policy != AckPolicy::Explicit {
        "an ack_policy of explicit".to_owned()
    } else if found.ack_wait < lease {
        format!("an ack_wait of at least the lease, {lease:?}, and not {:?}", found.ack_wait)
    } else if found.max_deliver > 0 || !found.backoff.is_empty() {
        "no max_deliver and no backoff, because the worker counts the attempts".to_owned()
    } else if !found.inactive_threshold.is_zero() {
        "no inactive_threshold, or it is deleted with what it knows of finished jobs".to_owned()
    } else if found.max_ack_pending > 0 {
        "a max_ack_pending of -1, or jobs that wait for a retry hold up all others".to_owned()
    } else if found.headers_only {
        "headers_only off".to_owned()
    } else if !found.max_expires.is_zero() && found.max_expires < FETCH_WAIT {
        format!("a max_expires of at least {FETCH_WAIT:?}")
    } else {
        return None;
    })
}

#[cfg(test)]
mod tests {
    use async_nats::jetstream::stream::{Config, SubjectTransform};

    /// The server that the other tests run on is too old to have transforms.
    #[test]
    fn a_subject_transform_is_refused() {
        let transform = SubjectTransform { source: "a".to_owned(), destination: "b".to_owned() };
        let stream = Config { subject_transform: Some(transform), ..Config::default() };
        assert!(super::stream_problem(&stream).unwrap().contains("subject_transform"));
        assert_eq!(super::stream_problem(&Config::default()), None);
    }
}
