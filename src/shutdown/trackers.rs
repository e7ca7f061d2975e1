//! Has a stop wait for the tasks in tokio-util's `TaskTracker`s.

use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::budget::MIN_POLL;
use crate::drain::{Drain, Phase, Tally, WorkKind};
use crate::sync::Mutex;

#[derive(Default)]
pub(crate) struct Trackers(Mutex<Vec<(String, TaskTracker)>>);

impl Trackers {
    /// Returns a future that keeps `drain` from becoming drained while `tracker` has tasks. They
    /// can then take guards and call later stages, and are not told to checkpoint too soon.
    pub(crate) fn add(
        &self,
        name: String,
        tracker: TaskTracker,
        drain: Drain,
    ) -> impl Future<Output = ()> + Send + use<> {
        self.0.lock().push((name, tracker.clone()));
        let hold = drain.state().hold();
        async move {
            drain.reached(Phase::Draining).await;
            tracker.close();
            // A request in flight can still spawn a task, so the guards are counted first. The hold
            // keeps the last of them from raising an event.
            while drain.in_flight() > 0 || !tracker.is_empty() {
                sleep(MIN_POLL).await;
            }
            drop(hold);
        }
    }

    /// Waits until every tracker is empty. A task in one may spawn into another.
    pub(crate) async fn emptied(&self) {
        let busy = || self.0.lock().iter().find(|(_, tracker)| !tracker.is_empty()).cloned();
        while let Some((_, tracker)) = busy() {
            tracker.close();
            tracker.wait().await;
        }
    }

    /// Adds their tasks to the work in flight.
    pub(crate) fn tally(&self, tally: &mut Tally) {
        for (name, tracker) in self.0.lock().iter() {
            if let count @ 1.. = tracker.len() {
                *tally.running.entry((WorkKind::Task, name.clone().into())).or_default() += count;
            }
        }
    }
}

impl Drain {
    /// Returns a token that is cancelled when this drain has [reached](Self::reached) `phase`.
    ///
    /// Use [`Phase::LameDuck`] for loops that should take no new work, and [`Phase::Cancelling`]
    /// for work that should go on until the deadline is near. Cancelling the token yourself does
    /// not affect the drain. Each call spawns a small task, so make one token and clone it.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() {
    /// let drain = tower_drain::Drain::new();
    /// let token = drain.cancellation_token(tower_drain::Phase::LameDuck);
    /// drain.start();
    /// token.cancelled().await;
    /// # }
    /// ```
    ///
    /// # Panics
    ///
    /// Panics outside a tokio runtime, as `tokio::spawn` does.
    pub fn cancellation_token(&self, phase: Phase) -> CancellationToken {
        let token = CancellationToken::new();
        if self.state().status().reached(phase) {
            token.cancel();
        }
        let (reached, own) = (self.reached(phase), token.clone());
        tokio::spawn(async move {
            own.run_until_cancelled(reached).await;
            own.cancel();
        });
        token
    }
}
