//! The events of a run, in their order.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use tokio::time::Instant;

use crate::options::Options;
use crate::record::{Change, Readiness, Record, Stop};
use crate::text::count;

/// Like losses that follow one another this closely share a line.
const BURST: Duration = Duration::from_secs(1);

#[derive(Debug, Serialize)]
pub struct Event {
    /// The time since the signal, or since the start of the deploy.
    pub seconds: f64,
    pub what: String,
}

pub fn of(record: &Record, options: &Options) -> Vec<Event> {
    let mut events = match &record.change {
        Change::Stop(stop) => of_stop(record, stop, options),
        Change::Deploy { ended } => of_deploy(record, *ended, options),
    };
    events.extend(record.log.streams.iter().cloned());
    events.sort_by_key(|(at, _)| *at);
    events.into_iter().map(|(at, what)| Event { seconds: record.seconds(at), what }).collect()
}

fn of_stop(record: &Record, stop: &Stop, options: &Options) -> Vec<(Instant, String)> {
    let exit = match stop.exit.status {
        None => "SIGKILL".to_owned(),
        Some(status) => {
            status.code().map_or(format!("ended by {status}"), |code| format!("exit {code}"))
        }
    };
    let Some(port) = &stop.port else {
        return vec![(record.began, options.signal.name.clone()), (stop.exit.at, exit)];
    };
    let with_requests = |what: &str, at: Instant| {
        (at, format!("{what}, with {} in flight", count(record.log.in_flight(at), "request")))
    };
    let mut events = vec![with_requests(&options.signal.name, record.began)];
    if let Readiness::Failed(at, failure) = &port.readiness {
        events.push((*at, format!("readiness fails, with {failure}")));
    }
    events.push((record.last_send, "the balancer stops sending".to_owned()));
    if !port.was_left_open {
        events.push(with_requests("the port closes", port.last_open));
    }
    events.push((stop.exit.at, exit));
    events
}

fn of_deploy(record: &Record, ended: Instant, options: &Options) -> Vec<(Instant, String)> {
    let clock = humantime::format_rfc3339_millis(record.clock);
    let mut events = vec![
        (record.began, format!("the command starts, at {clock}")),
        (ended, "the command ends".to_owned()),
        (record.last_send, "the requests end".to_owned()),
    ];
    for request in &options.requests {
        let mut losses = record.log.losses();
        losses.retain(|(exchange, _)| Arc::ptr_eq(&exchange.request, request));
        for burst in losses.chunk_by(|a, b| a.1 == b.1 && b.0.ended < a.0.ended + BURST) {
            let ((first, failure), (last, _)) = (burst[0], burst[burst.len() - 1]);
            let requests = count(burst.len(), "request");
            let mut what = format!("{requests} to {} got {failure}", first.path());
            if burst.len() > 1 {
                what += &format!(", until {:.2}s", record.seconds(last.ended));
            }
            events.push((first.ended, what));
        }
    }
    events
}
