//! The drains that a `Shutdown` stops, one after another.

use std::sync::Arc;

use slab::Slab;

use crate::budget::timeline::Timeline;
use crate::drain::{Drain, Event, LinkKind, Move, ReadinessHold, Unready};
use crate::sync::Mutex;

#[derive(Clone)]
pub(crate) struct Stage {
    pub(crate) name: String,
    pub(crate) drain: Drain,
}

/// Clones refer to the same stages.
#[derive(Clone, Default)]
pub(crate) struct Stages(Arc<Mutex<Shared>>);

#[derive(Default)]
struct Shared {
    list: Vec<Stage>,
    /// Each reason for which readiness fails, with its hold on every stage.
    holds: Slab<(Unready, String, Vec<ReadinessHold>)>,
}

/// Fails the readiness of every stage until it is dropped. Stages that are added later fail too.
pub(crate) struct StagesHold {
    stages: Stages,
    key: usize,
}

impl Drop for StagesHold {
    fn drop(&mut self) {
        self.stages.0.lock().holds.remove(self.key);
    }
}

impl Stages {
    pub(crate) fn add(&self, name: String, parent: Option<&Drain>) -> Drain {
        let drain = parent.map_or_else(Drain::new, Drain::child);
        drain.state().make(Move::Supervise);
        let mut shared = self.0.lock();
        for (_, (kind, reason, holds)) in &mut shared.holds {
            holds.push(ReadinessHold::new(drain.state(), reason, *kind));
        }
        shared.list.push(Stage { name, drain: drain.clone() });
        drain
    }

    pub(crate) fn list(&self) -> Vec<Stage> {
        self.0.lock().list.clone()
    }

    pub(crate) fn drains(&self) -> impl Iterator<Item = Drain> + use<> {
        self.list().into_iter().map(|stage| stage.drain)
    }

    pub(crate) fn linked(&self, kind: LinkKind) -> usize {
        self.0.lock().list.iter().map(|stage| stage.drain.state().linked(kind)).sum()
    }

    pub(crate) fn count(&self, event: Event) -> usize {
        self.0.lock().list.iter().map(|stage| stage.drain.state().count(event)).sum()
    }

    pub(crate) fn hold_readiness(&self, kind: Unready, reason: &str) -> StagesHold {
        let mut shared = self.0.lock();
        let hold = |stage: &Stage| ReadinessHold::new(stage.drain.state(), &reason, kind);
        let holds = shared.list.iter().map(hold).collect();
        StagesHold {
            key: shared.holds.insert((kind, reason.to_owned(), holds)),
            stages: self.clone(),
        }
    }

    /// Tells each stage its deadlines.
    pub(crate) fn announce(&self, timeline: &Timeline) {
        for (later, stage) in (0..).zip(self.list().iter().rev()) {
            stage.drain.state().announce(timeline.schedule_of(later));
        }
    }

    /// Fails readiness for good. A stage goes on serving until its turn comes.
    pub(crate) fn mark_stopping(&self) {
        self.drains().for_each(|drain| _ = drain.state().make(Move::Stop));
    }
}
