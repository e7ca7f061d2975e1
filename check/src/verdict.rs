//! Judges the record of a run.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use serde::Serialize;
use tokio::time::Instant;

use crate::balancer::{Exchange, answered};
use crate::client::{Failure, Framing};
use crate::options::Options;
use crate::probe::Readiness;
use crate::run::{Record, Stop};

#[derive(Debug, Serialize)]
pub struct Verdict {
    pub run: u32,
    pub sent: usize,
    pub lost: usize,
    pub findings: Vec<Finding>,
    /// What limits the worth of this run. A note is no finding.
    pub notes: Vec<String>,
    pub timeline: Vec<Event>,
    pub output: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: &'static str,
    pub what: String,
    /// The likely cause, a colon, and the remedy.
    pub advice: &'static str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub output: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Event {
    /// The time since the signal.
    pub seconds: f64,
    pub what: String,
}

/// Two events this close together count as one, since each is seen from outside.
const MOMENT: Duration = Duration::from_millis(250);

/// A request must go on for this long after the close to show that the service waits for it.
const SLOW: Duration = Duration::from_millis(50);

const REFUSED: &str = "The service likely stops taking requests at the signal, before a balancer can know: \
                       fail the readiness probe, and serve on for longer than the lag.";
const DROPPED_AT_EXIT: &str = "The process likely ends with requests in flight: \
                               close the port, wait for every answer to be sent, and only then exit.";
const DROPPED_EARLY: &str = "The service likely closes connections that have requests on them: \
                             serve on for longer than the lag, and answer before you close any.";
const DROPPED_BY_TIMEOUT: &str = "The service likely gives up on work that it had accepted: \
                                  let it finish, and close what it needs only afterwards.";
const KILLED: &str = "The signal is likely ignored, or the stop waits for something endless, such as a stream: \
                      end those, and give the stop a deadline within the grace.";
const UNCLEAN_BY_SIGNAL: &str = "The signal likely has no handler, is raised again after the stop, or ended a wrapper: \
                                 catch it and exit 0, and start the service with exec.";
const UNCLEAN: &str =
    "The stop likely failed or cut work short: the service's last output should say why.";
const EFFECTS: &str = "Work that goes on after its answer was likely cut off: \
                       wait for it before the exit, or store it before you answer.";

impl Verdict {
    pub fn new(run: u32, record: &Record, options: &Options) -> Self {
        let losses: Vec<Loss<'_>> = record.exchanges.iter().filter_map(Loss::of).collect();
        let (refused, dropped): (Vec<_>, Vec<_>) =
            losses.iter().partition(|loss| loss.is_refusal(&record.stop));
        let findings = [
            lost("dropped", &dropped, why_dropped(&dropped, &record.stop)),
            lost("refused", &refused, REFUSED),
            bad_exit(&record.stop, options),
            bad_effects(record, options),
        ];
        Self {
            run,
            sent: record.exchanges.len(),
            lost: losses.len(),
            findings: findings.into_iter().flatten().collect(),
            notes: notes(record, options, !dropped.is_empty()),
            timeline: timeline(record, options),
            output: record.output.clone(),
        }
    }

    pub fn passed(&self) -> bool {
        self.findings.is_empty()
    }
}

struct Loss<'a> {
    exchange: &'a Exchange,
    failure: &'a Failure,
}

impl<'a> Loss<'a> {
    fn of(exchange: &'a Exchange) -> Option<Self> {
        Some(Self { exchange, failure: exchange.outcome.as_ref().err()? })
    }

    fn is_error_answer(&self) -> bool {
        matches!(self.failure, Failure::Status(_) | Failure::GrpcStatus(_))
    }

    /// An error that comes long after its request is work that was given up, and no delay would cure that.
    fn is_refusal(&self, stop: &Stop) -> bool {
        let was_prompt = self.exchange.ended < stop.last_send + MOMENT;
        matches!(self.failure, Failure::NoConnection(_)) || (self.is_error_answer() && was_prompt)
    }
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn lost(kind: &'static str, losses: &[&Loss<'_>], advice: &'static str) -> Option<Finding> {
    let first = losses.iter().min_by_key(|loss| loss.exchange.ended)?;
    let requests = count(losses.len(), "request");
    let what = format!("{requests}. The first, to {}, got {}", first.exchange.path, first.failure);
    Some(Finding { kind, what, advice, output: Vec::new() })
}

fn why_dropped(dropped: &[&Loss<'_>], stop: &Stop) -> &'static str {
    let is_early = |loss: &&Loss<'_>| loss.exchange.ended + MOMENT < stop.exit.at;
    if dropped.iter().all(|loss| loss.is_error_answer()) {
        DROPPED_BY_TIMEOUT
    } else if dropped.iter().all(is_early) {
        DROPPED_EARLY
    } else {
        DROPPED_AT_EXIT
    }
}

fn bad_exit(stop: &Stop, options: &Options) -> Option<Finding> {
    let (kind, what, advice) = match stop.exit.status {
        None => ("killed", format!("It still ran {:?} after the signal", options.grace), KILLED),
        Some(status) if status.success() => return None,
        Some(status) => {
            // Shells and some runtimes turn a fatal signal into 128 plus its number.
            let signal = status.signal().or(status.code().map(|code| code - 128));
            let by_our_signal = signal == Some(options.signal.signal.as_raw());
            let advice = if by_our_signal { UNCLEAN_BY_SIGNAL } else { UNCLEAN };
            ("unclean", format!("It ended with {status}"), advice)
        }
    };
    Some(Finding { kind, what, advice, output: Vec::new() })
}

fn bad_effects(record: &Record, options: &Options) -> Option<Finding> {
    let (exit, output) = record.then.as_ref()?;
    let how = match exit.status {
        Some(status) if status.success() => return None,
        Some(status) => format!("ended with {status}"),
        None => format!("did not end within {:?}", options.timeout),
    };
    let answered = answered(&record.exchanges);
    let what = format!("With ANSWERED={answered}, the --then command {how}");
    Some(Finding { kind: "effects", what, advice: EFFECTS, output: output.clone() })
}

fn in_flight(record: &Record, at: Instant) -> usize {
    let spans = |exchange: &&Exchange| exchange.began < at && at < exchange.ended;
    record.exchanges.iter().filter(spans).count()
}

fn notes(record: &Record, options: &Options, dropped_any: bool) -> Vec<String> {
    let Record { stop, exchanges, .. } = record;
    let mut notes = Vec::new();
    // A quick request that happens to overlap the close would be answered by any service.
    let outlasts_close =
        |exchange: &Exchange| exchange.ended > exchange.began.max(stop.last_open) + SLOW;
    if !dropped_any && stop.exit.status.is_some() && !exchanges.iter().any(outlasts_close) {
        notes.push(
            "No slow request was in flight when the port closed, so this run proves little about \
             work in progress. Add a slower URL, or raise --lag."
                .to_owned(),
        );
    }
    if exchanges.iter().all(|exchange| exchange.began < stop.signalled) {
        notes.push(
            "No request was sent after the signal, so this run proves little about \
             late arrivals. Add a quick URL, or raise --lag."
                .to_owned(),
        );
    }
    if let Some(unmarked) =
        exchanges.iter().find(|exchange| exchange.outcome == Ok(Framing::ByClose))
    {
        let path = &unmarked.path;
        notes.push(format!(
            "Answers to {path} have no length, so one that stops short looks whole."
        ));
    }
    if stop.exit.left_behind > 0 {
        let left = stop.exit.left_behind;
        notes.push(format!("The service left processes running ({left}), and they were killed."));
    }
    let probe = options.probe().map(|probe| probe.path()).unwrap_or_default();
    match &stop.readiness {
        Readiness::Absent(failure) => {
            notes.push(format!("Readiness was not watched: {probe} gave {failure} before the signal."));
        }
        Readiness::NeverFailed => notes.push(format!(
            "{probe} never failed while it could be reached, so a balancer that checks health gets no warning."
        )),
        Readiness::Failed(..) => {}
    }
    notes
}

fn timeline(record: &Record, options: &Options) -> Vec<Event> {
    let stop = &record.stop;
    let with_requests = |what: &str, at: Instant| {
        (at, format!("{what}, with {} in flight", count(in_flight(record, at), "request")))
    };
    let mut events = vec![with_requests(&options.signal.name, stop.signalled)];
    if let Readiness::Failed(at, failure) = &stop.readiness {
        events.push((*at, format!("readiness fails, with {failure}")));
    }
    events.push((stop.last_send, "the balancer stops sending".to_owned()));
    events.push(with_requests("the port closes", stop.last_open));
    events.extend(record.streams.iter().cloned());
    let exit = match stop.exit.status {
        None => "SIGKILL".to_owned(),
        Some(status) => {
            status.code().map_or(format!("ended by {status}"), |code| format!("exit {code}"))
        }
    };
    events.push((stop.exit.at, exit));

    events.sort_by_key(|(at, _)| *at);
    let millis = |from: Instant, to: Instant| (to - from).as_millis() as f64;
    let seconds = |at: Instant| (millis(stop.signalled, at) - millis(at, stop.signalled)) / 1000.0;
    events.into_iter().map(|(at, what)| Event { seconds: seconds(at), what }).collect()
}
