//! What went wrong in a run, with its likely cause.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use serde::Serialize;

use crate::answer::Failure;
use crate::options::Options;
use crate::record::{Exchange, Idle, MOMENT, Ran, Readiness, Record, Stop};
use crate::text::count;

#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: &'static str,
    pub what: String,
    /// The likely cause, a colon, and the remedy.
    pub advice: &'static str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub output: Vec<String>,
}

/// Some servers look for connections that have been idle for too long only this often.
const SWEEP: Duration = Duration::from_secs(1);

const WRAPPER: &str = "The command is likely a wrapper, which ends at the signal and leaves the service to be killed: \
                       give the service itself, or start it with exec.";
const REFUSED: &str = "The service likely stops taking requests at the signal, before a balancer can know: \
                       fail the readiness probe, and serve on for longer than the lag. \
                       If a preStop sleep does that, pass --lag 0.";
const REFUSED_IN_DEPLOY: &str = "Requests likely went to an instance that had stopped, or was not ready yet: \
                                 fail the readiness probe, and serve on until the balancer has noticed.";
const DROPPED_AT_EXIT: &str = "The process likely ends with requests in flight: \
                               close the port, wait for every answer to be sent, and only then exit.";
const DROPPED_EARLY: &str = "The service likely closes connections that have requests on them: \
                             serve on for longer than the lag, and answer before you close any.";
const DROPPED_BY_TIMEOUT: &str = "The service likely gives up on work that it had accepted: \
                                  let it finish, and close what it needs only afterwards.";
const DROPPED_IN_DEPLOY: &str = "An instance or a proxy likely ended, or closed a connection, with a request on it: \
                                 have each send every answer first, and give it the time for that.";
const CLOSED: &str = "A request that is sent just then is lost: \
                      answer with Connection close, and leave idle connections open for longer than the lag.";
const KILLED_DEAF: &str = "The signal is likely ignored, or a wrapper keeps it from the service: \
                           catch it, and start the service with exec.";
const KILLED_BY_STREAM: &str = "The stop likely waits for a stream that never ends: \
                                end those, and give the stop a deadline within the grace.";
const KILLED_BY_IDLE: &str = "The stop likely waits for idle kept-alive connections, which a balancer keeps open too: \
                              close them once the port is closed.";
const KILLED: &str = "The stop likely waits for work or a task that takes too long: \
                      give it a deadline within the grace.";
const UNCLEAN_BY_SIGNAL: &str = "The signal likely has no handler, or its handler does not wait: \
                                 catch it, and let the work end before the exit.";
const UNCLEAN: &str =
    "The stop likely failed or cut work short: the service's last output should say why.";
const EFFECTS: &str = "Work that had been accepted was likely cut off: \
                       wait for it before the exit, or store it so that another process does it.";

type Loss<'a> = (&'a Exchange, &'a Failure);

/// A cause comes before what follows from it.
pub fn all(record: &Record, then: Option<&Ran>, options: &Options) -> Vec<Finding> {
    let (refused, dropped): (Vec<_>, Vec<_>) =
        record.log.losses().into_iter().partition(|loss| is_refusal(loss, record));
    let mut findings = match record.stop() {
        None => vec![
            lost("dropped", &dropped, DROPPED_IN_DEPLOY),
            lost("refused", &refused, REFUSED_IN_DEPLOY),
        ],
        Some(stop) => {
            let wrapper = wrapper(stop, options);
            let has_lost = !refused.is_empty() || !dropped.is_empty();
            let unclean = unclean(stop, has_lost, options).filter(|_| wrapper.is_none());
            vec![
                wrapper,
                killed(record, stop, options),
                lost("dropped", &dropped, why_dropped(&dropped, stop)),
                lost("refused", &refused, REFUSED),
                // A service that refuses requests has stopped too early, and that says it all.
                closed(record).filter(|_| refused.is_empty()),
                unclean,
            ]
        }
    };
    findings.push(then.and_then(|then| effects(record, then, options)));
    findings.into_iter().flatten().collect()
}

/// Shells and some runtimes, such as the JVM, turn a fatal signal into 128 plus its number.
pub fn ended_by_our_signal(stop: &Stop, options: &Options) -> bool {
    let status = stop.exit.status;
    let signal = status.and_then(|status| status.signal().or(status.code().map(|code| code - 128)));
    signal == Some(options.signal.signal.as_raw())
}

fn finding(kind: &'static str, what: String, advice: &'static str) -> Option<Finding> {
    Some(Finding { kind, what, advice, output: Vec::new() })
}

/// An error that comes long after its request is work that was given up, and no delay would cure that.
fn is_refusal((exchange, failure): &Loss<'_>, record: &Record) -> bool {
    let was_prompt = exchange.ended < record.last_send + MOMENT;
    matches!(failure, Failure::NoConnection(_) | Failure::BadCertificate(_))
        || (failure.is_answer() && was_prompt)
}

fn lost(kind: &'static str, losses: &[Loss<'_>], advice: &'static str) -> Option<Finding> {
    let (first, failure) = losses.first()?;
    let requests = count(losses.len(), "request");
    finding(kind, format!("{requests}. The first, to {}, got {failure}", first.path()), advice)
}

fn why_dropped(dropped: &[Loss<'_>], stop: &Stop) -> &'static str {
    if dropped.iter().all(|(_, failure)| failure.is_answer()) {
        DROPPED_BY_TIMEOUT
    } else if dropped.iter().all(|(exchange, _)| exchange.ended + MOMENT < stop.exit.at) {
        DROPPED_EARLY
    } else {
        DROPPED_AT_EXIT
    }
}

/// Whether a request meets such a close is luck, so the close itself is the finding.
fn closed(record: &Record) -> Option<Finding> {
    let idle = &record.log.idle;
    let lasted = |idle: &Idle| idle.end.map_or(record.last_send, |end| end.at) - idle.since;
    let longest = idle.iter().map(lasted).max()?;
    let closes = idle.iter().filter_map(|idle| Some((idle.end?, lasted(idle))));
    let closes = closes.filter(|(end, _)| !end.was_announced);
    let closes: Vec<_> =
        closes.filter(|(end, _)| (record.began..record.last_send).contains(&end.at)).collect();
    // A timeout for idle connections would have given each about as long as the longest had.
    let (end, _) =
        closes.iter().find(|(_, lasted)| *lasted + (*lasted).clamp(MOMENT, SWEEP) < longest)?;
    let what = format!(
        "{}, with no warning, at {:.2}s, while the balancer was still sending",
        count(closes.len(), "idle connection"),
        record.seconds(end.at)
    );
    finding("closed", what, CLOSED)
}

fn wrapper(stop: &Stop, options: &Options) -> Option<Finding> {
    let status = stop.exit.status.filter(|_| stop.exit.left_behind > 0)?;
    // A worker has no port to show that it lives on.
    let lives_on = match &stop.port {
        Some(port) => port.was_left_open,
        None => ended_by_our_signal(stop, options),
    };
    let what = format!("The command ended with {status}, and what it had started ran on");
    finding("wrapper", what, WRAPPER).filter(|_| lives_on)
}

fn killed(record: &Record, stop: &Stop, options: &Options) -> Option<Finding> {
    let (log, at) = (&record.log, stop.exit.at);
    let is_deaf = stop
        .port
        .as_ref()
        .is_some_and(|port| port.was_left_open && !matches!(port.readiness, Readiness::Failed(..)));
    let advice = if stop.exit.status.is_some() {
        return None;
    } else if is_deaf {
        KILLED_DEAF
    } else if log.streams.iter().any(|(ended, _)| *ended >= at) {
        KILLED_BY_STREAM
    } else if log.in_flight(at) == 0
        && log.idle.iter().any(|idle| idle.end.is_none_or(|end| end.at >= at))
    {
        KILLED_BY_IDLE
    } else {
        KILLED
    };
    finding("killed", format!("It still ran {:?} after the signal", options.grace), advice)
}

fn unclean(stop: &Stop, has_lost: bool, options: &Options) -> Option<Finding> {
    let status = stop.exit.status.filter(|status| !status.success())?;
    let advice = match ended_by_our_signal(stop, options) {
        true if !has_lost => return None,
        true => UNCLEAN_BY_SIGNAL,
        false => UNCLEAN,
    };
    finding("unclean", format!("It ended with {status}"), advice)
}

fn effects(record: &Record, then: &Ran, options: &Options) -> Option<Finding> {
    let how = match then.status {
        Some(status) if status.success() => return None,
        Some(status) => format!("ended with {status}"),
        None => format!("did not end within {:?}", options.timeout),
    };
    let what = if options.requests.is_empty() {
        format!("The --then command {how}")
    } else {
        format!("With ANSWERED={}, the --then command {how}", record.log.answered())
    };
    Some(Finding { kind: "effects", what, advice: EFFECTS, output: then.output.clone() })
}
