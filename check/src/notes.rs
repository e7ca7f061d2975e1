//! What limits the worth of a run. A note is no finding.

use std::sync::Arc;
use std::time::Duration;

use crate::answer::Failure;
use crate::findings::{Finding, ended_by_our_signal};
use crate::options::Options;
use crate::record::{Change, Exchange, Port, Readiness, Record, Stop};

/// A request must go on for this long after the close to show that the service waits for it.
const SLOW: Duration = Duration::from_millis(50);

/// A request that takes this much longer than its like has likely waited for a worker.
const QUEUED: Duration = Duration::from_millis(500);

/// A command that ends sooner has likely only asked for the deploy.
const SHORTEST_DEPLOY: Duration = Duration::from_secs(2);

pub fn all(record: &Record, findings: &[Finding], options: &Options) -> Vec<String> {
    let has = |kind: &str| findings.iter().any(|finding| finding.kind == kind);
    let mut notes = Vec::new();
    match &record.change {
        Change::Stop(stop) => {
            if let Some(port) = &stop.port {
                let is_proved = has("dropped") || has("killed");
                notes.push(no_slow_request(record, port).filter(|_| !is_proved));
                notes.push(no_late_request(record));
                notes.push(queue(record, options).filter(|_| has("dropped")));
                notes.push(readiness(port, options));
            }
            if !has("wrapper") {
                notes.push(by_signal(stop, options).filter(|_| !has("unclean")));
                notes.push(left_behind(stop));
            }
        }
        Change::Deploy { ended } => {
            let is_short = *ended < record.began + SHORTEST_DEPLOY && options.lag < SHORTEST_DEPLOY;
            notes.push(is_short.then(|| {
                "The command ended at once. If the deploy goes on after it, have it wait, \
                 as kubectl rollout status does, or raise --lag."
                    .to_owned()
            }));
        }
    }
    notes.push(no_length(record));
    notes.into_iter().flatten().collect()
}

fn no_slow_request(record: &Record, port: &Port) -> Option<String> {
    // A quick request that happens to overlap the close would be answered by any service.
    let outlasts_close = |exchange: &Exchange| {
        exchange.ended > exchange.began.max(port.last_open) + SLOW && !exchange.was_paused()
    };
    (!record.log.exchanges.iter().any(outlasts_close)).then(|| {
        "No slow request was in flight when the port closed, so this run proves little about \
         work in progress. Add a slower URL, or raise --lag."
            .to_owned()
    })
}

fn no_late_request(record: &Record) -> Option<String> {
    record.log.exchanges.iter().all(|exchange| exchange.began < record.began).then(|| {
        "No request was sent after the signal, so this run proves little about \
         late arrivals. Add a quick URL, or raise --lag."
            .to_owned()
    })
}

/// What waits in the queue of a full service is lost at the close, and this program's load may be the cause.
fn queue(record: &Record, options: &Options) -> Option<String> {
    options.requests.iter().find_map(|request| {
        let own = record.log.exchanges.iter().filter(|exchange| Arc::ptr_eq(&exchange.request, request));
        let own = own.filter(|exchange| match &exchange.outcome {
            Ok(answer) => !answer.was_paused,
            Err(failure) => !matches!(failure, Failure::ShortBody(_)),
        });
        let took = |exchange: &Exchange| exchange.ended - exchange.began;
        let shortest = own.clone().filter(|exchange| exchange.outcome.is_ok()).map(took).min()?;
        let longest = own.map(took).max()?;
        (longest > shortest * 2 + QUEUED).then(|| {
            format!(
                "Requests to {} took from {shortest:.0?} to {longest:.0?}. If the service was full, and is not in \
                 production, give it fewer slow URLs or --concurrency 1.",
                request.target.path()
            )
        })
    })
}

fn no_length(record: &Record) -> Option<String> {
    let is_unmarked =
        |exchange: &&Exchange| exchange.outcome.as_ref().is_ok_and(|answer| !answer.has_marked_end);
    let path = record.log.exchanges.iter().find(is_unmarked)?.path();
    Some(format!("Answers to {path} have no length, so one that stops short looks whole."))
}

fn readiness(port: &Port, options: &Options) -> Option<String> {
    let probe = options.probe.as_ref()?.target.path();
    match &port.readiness {
        Readiness::Absent(failure) => {
            Some(format!("Readiness was not watched: {probe} gave {failure} before the signal."))
        }
        Readiness::NeverFailed => Some(format!(
            "{probe} never failed while it could be reached, so a balancer that checks health gets no warning."
        )),
        Readiness::Failed(..) => None,
    }
}

fn by_signal(stop: &Stop, options: &Options) -> Option<String> {
    let status = stop.exit.status.filter(|_| ended_by_our_signal(stop, options))?;
    Some(format!(
        "It ended with {status}. A JVM does so after a clean stop, but so does a service with no handler."
    ))
}

fn left_behind(stop: &Stop) -> Option<String> {
    let left = stop.exit.left_behind;
    (left > 0)
        .then(|| format!("The service left processes running ({left}), and they were killed."))
}
