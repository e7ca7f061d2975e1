//! A small stream that says which messages are running alone. A message cannot be changed, and a
//! copy of it would go to any worker.

use std::time::Duration;

use async_nats::jetstream::Context;
use async_nats::jetstream::stream::{Config, Stream};
use tower_drain::BoxError;

use crate::broker::describe;

/// A note matters only until its job is delivered again. If it is gone, the job gets another run.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// Some accounts allow no stream without a limit.
const MAX_BYTES: i64 = 1 << 20;
const ALONE: &[u8] = b"alone";

pub(super) struct Notes {
    context: Context,
    config: Config,
    prefix: String,
}

impl Notes {
    pub(super) async fn beside(context: &Context, jobs: &Config) -> Result<Self, BoxError> {
        let prefix = format!("tower-drain-v1.{}", jobs.name);
        let config = Config {
            name: format!("{}_tower-drain-v1", jobs.name),
            subjects: vec![format!("{prefix}.*")],
            max_messages_per_subject: 1,
            max_age: KEPT_FOR,
            max_bytes: MAX_BYTES,
            storage: jobs.storage,
            num_replicas: jobs.num_replicas,
            ..Config::default()
        };
        let notes = Self { context: context.clone(), config, prefix };
        let found = notes.stream().await?.cached_info().config.clone();
        // The jobs' stream may have been scaled since. Jobs run without notes, so this only warns.
        if found.num_replicas != jobs.num_replicas
            && let Err(error) =
                context.update_stream(Config { num_replicas: jobs.num_replicas, ..found }).await
        {
            let (stream, error) = (&notes.config.name, describe(&error));
            tracing::warn!(stream, error, "cannot give the notes as many replicas as the jobs");
        }
        Ok(notes)
    }

    /// Writes and reads one note, about no job.
    pub(super) async fn check(&self) -> Result<(), BoxError> {
        let Self { prefix, config: Config { name, .. }, .. } = self;
        let lacks = |subject: String| {
            move |error| format!("{error}: the user needs permission to publish to '{subject}'")
        };
        self.write("check", false).await.map_err(lacks(format!("{prefix}.*")))?;
        self.read("check").await.map_err(lacks(format!("$JS.API.STREAM.MSG.GET.{name}")))?;
        Ok(())
    }

    /// Notes are rare, so each use can afford to make the stream again if it is gone.
    async fn stream(&self) -> Result<Stream, BoxError> {
        let stream = self.context.get_or_create_stream(self.config.clone()).await;
        Ok(stream.map_err(|error| format!("cannot create '{}': {error}", self.config.name))?)
    }

    pub(super) async fn write(&self, message: &str, is_alone: bool) -> Result<(), BoxError> {
        self.stream().await?;
        let note = if is_alone { ALONE } else { b"" };
        self.context.publish(format!("{}.{message}", self.prefix), note.into()).await?.await?;
        Ok(())
    }

    /// Fails if there is no note.
    pub(super) async fn read(&self, message: &str) -> Result<bool, BoxError> {
        let subject = format!("{}.{message}", self.prefix);
        Ok(self.stream().await?.get_last_raw_message_by_subject(&subject).await?.payload == ALONE)
    }
}
