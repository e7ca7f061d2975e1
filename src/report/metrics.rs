//! Publishes the state of a stop to the `metrics` facade.

use std::time::Duration;

use metrics::{Unit, counter, describe_counter, describe_gauge, gauge};

use super::Snapshot;

/// A name, a description, and where the value is found.
type Metric = (&'static str, &'static str, fn(&Snapshot) -> usize);

const DURATION: &str = "tower_drain_duration_seconds";
const PHASES: &str = "0 serving, 1 lame duck, 2 closing, 3 draining, 4 cancelling, 5 drained";
const GAUGES: [Metric; 3] = [
    ("tower_drain_in_flight", "Requests, tasks and jobs in flight", |now| now.in_flight),
    ("tower_drain_connections", "Open connections", |now| now.connections),
    ("tower_drain_phase", PHASES, |now| now.phase as usize),
];
const COUNTERS: [Metric; 7] = [
    ("tower_drain_finished_total", "Work that ended in the stop", |now| now.in_stop.finished),
    ("tower_drain_refused_total", "Work rejected or routed", |now| now.in_stop.refused),
    ("tower_drain_cut_total", "Work dropped at the deadline", |now| now.cut),
    ("tower_drain_dismissed_total", "Streams that were ended", |now| now.ever.dismissed),
    ("tower_drain_handed_back_total", "Jobs handed back", |now| now.ever.handed_back),
    ("tower_drain_failed_total", "Runs of a job that failed", |now| now.ever.failed),
    ("tower_drain_buried_total", "Jobs that were given up on", |now| now.ever.buried),
];

/// Call this once, when the program has had the time to install a recorder.
pub(crate) fn warn_if_unheard() {
    // The facade does not say whether it has a recorder, but its stand-in for one has no size.
    if metrics::with_recorder(|recorder| size_of_val(recorder)) == 0 {
        crate::log::warn(
            "with_metrics has found no recorder; install one in start-up, and see that \
             `cargo tree --duplicates` shows only one version of metrics",
        );
    }
}

pub(crate) fn describe() {
    GAUGES.iter().for_each(|&(name, description, _)| describe_gauge!(name, description));
    COUNTERS.iter().for_each(|&(name, description, _)| describe_counter!(name, description));
    describe_gauge!(DURATION, Unit::Seconds, "Time since the stop began");
}

/// `elapsed` is the time since the stop began.
pub(crate) fn publish(snapshot: &Snapshot, child: Option<&str>, elapsed: Duration) {
    let labels: Vec<(&str, String)> =
        child.map(|name| ("child", name.to_owned())).into_iter().collect();
    for (name, _, value) in GAUGES {
        gauge!(name, &labels).set(value(snapshot) as f64);
    }
    for (name, _, value) in COUNTERS {
        counter!(name, &labels).absolute(value(snapshot) as u64);
    }
    gauge!(DURATION, &labels).set(elapsed.as_secs_f64());
}
