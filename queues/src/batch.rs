//! Lets calls that are made at about the same time share one round trip to the broker.

use tokio::sync::{mpsc, oneshot};
use tower_drain::BoxError;
use tower_drain::worker::QueueGone;

use crate::broker::{describe, lasting_refusal};

/// A larger batch would keep the broker from its other clients.
const MAX_CALLS: usize = 256;

/// Sends one batch at a time. Calls that come meanwhile form the next, so none waits for a timer.
pub(crate) struct Batcher<T, R>(mpsc::UnboundedSender<(T, oneshot::Sender<Result<R, BoxError>>)>);

impl<T: Send + 'static, R: Send + 'static> Batcher<T, R> {
    /// `send` gives one answer for each call, in order. Its task ends when this is dropped.
    pub(crate) fn spawn<F>(send: impl Fn(Vec<T>) -> F + Send + 'static) -> Self
    where
        F: Future<Output = Result<Vec<R>, BoxError>> + Send,
    {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let batcher = Self(sender);
        tokio::spawn(async move {
            while let Some(first) = receiver.recv().await {
                // The first call wakes this task at once. Those that are about to follow can join it.
                tokio::task::yield_now().await;
                let rest = std::iter::from_fn(|| receiver.try_recv().ok());
                let (calls, callers): (Vec<T>, Vec<_>) =
                    std::iter::once(first).chain(rest).take(MAX_CALLS).unzip();
                match send(calls).await {
                    Ok(answers) => (callers.into_iter().zip(answers))
                        .for_each(|(caller, answer)| drop(caller.send(Ok(answer)))),
                    Err(error) => (callers.into_iter())
                        .for_each(|caller| drop(caller.send(Err(copy(&error))))),
                }
            }
        });
        batcher
    }

    pub(crate) async fn call(&self, call: T) -> Result<R, BoxError> {
        let (caller, answer) = oneshot::channel();
        let _ = self.0.send((call, caller));
        answer.await.map_err(|_| "the broker gave no answer for this call")?
    }
}

fn copy(error: &BoxError) -> BoxError {
    match lasting_refusal(&**error) {
        Some(cause) => QueueGone::new(describe(cause)).into(),
        None => describe(&**error).into(),
    }
}
