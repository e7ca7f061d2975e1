//! Publishes the state of a stop to the `metrics` facade.

use std::time::Duration;

use metrics::{Unit, counter, describe_counter, describe_gauge, gauge};

use super::snapshot::Snapshot;

const IN_FLIGHT: &str = "tower_drain_in_flight";
const CONNECTIONS: &str = "tower_drain_connections";
const PHASE: &str = "tower_drain_phase";
const REFUSED: &str = "tower_drain_refused_total";
const CUT: &str = "tower_drain_cut_total";
const DURATION: &str = "tower_drain_duration_seconds";

pub(crate) fn describe() {
    describe_gauge!(IN_FLIGHT, "Requests, tasks and jobs in flight");
    describe_gauge!(CONNECTIONS, "Open connections");
    describe_gauge!(
        PHASE,
        "0 serving, 1 lame duck, 2 closing, 3 draining, 4 cancelling, 5 drained"
    );
    describe_counter!(REFUSED, "Work rejected or routed during the stop");
    describe_counter!(CUT, "Work dropped at the deadline");
    describe_gauge!(DURATION, Unit::Seconds, "Time since the stop began");
}

/// `elapsed` is the time since the stop began.
pub(crate) fn publish(snapshot: &Snapshot, child: Option<&str>, elapsed: Duration) {
    let labels: Vec<(&str, String)> =
        child.map(|name| ("child", name.to_owned())).into_iter().collect();
    gauge!(IN_FLIGHT, &labels).set(snapshot.in_flight as f64);
    gauge!(CONNECTIONS, &labels).set(snapshot.connections as f64);
    gauge!(PHASE, &labels).set(snapshot.phase as u8);
    counter!(REFUSED, &labels).absolute(snapshot.refused as u64);
    counter!(CUT, &labels).absolute(snapshot.cut as u64);
    gauge!(DURATION, &labels).set(elapsed.as_secs_f64());
}
