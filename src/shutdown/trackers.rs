//! Has a stop wait for the tasks in tokio-util's `TaskTracker`s.

use tokio::time::sleep;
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
