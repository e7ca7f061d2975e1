//! What happens when a stock server closes a connection. It has `waits` only in a stop.

use std::any::Any;
use std::io::Read;

use super::http2::Http2;
use super::traffic::{Claim, Response, Traffic, Wire};
use super::waits::{UNCOUNTED, Waits};
use crate::Phase;
use crate::drain::{Event, State, WorkKind};
use crate::socket::linger::{After, Linger, UNDELIVERED};
use crate::socket::{kernel, starts_a_request};

const REFUSAL: &[u8] =
    b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\ndrain-refused: 1\r\n\
    connection: close\r\ncontent-length: 0\r\n\r\n";

/// hyper closes an idle HTTP/1 connection without reading it first, so a request may be waiting.
pub(super) fn refuse_unread_request(
    traffic: &mut Traffic,
    waits: &Waits,
    state: &State,
    io: &dyn Any,
) {
    let is_idle = waits.written_before == traffic.written
        && matches!(
            (&traffic.wire, &traffic.response),
            (Wire::Preface(0) | Wire::Http1, Response::Unknown)
        )
        && !(traffic.is_shut_down || traffic.is_blocked || traffic.has_read_since_writing);
    let Some(socket) = kernel::socket_of(io).filter(|_| is_idle) else { return };
    let mut input = [0; 24];
    let Ok(count @ 1..) = (&*socket).read(&mut input) else { return };
    let is_http1 = starts_a_request(&input[..count]) && !input.starts_with(b"PRI ");
    let is_refused = is_http1 && socket.send(REFUSAL).is_ok_and(|count| count == REFUSAL.len());
    traffic.written += if is_refused { REFUSAL.len() as u64 } else { 0 };
    traffic.was_refused = true;
    state.record(if is_refused { Event::Refused } else { Event::TooLate });
}

/// Reports what the close has lost, in case no guard does.
pub(super) fn record_losses(traffic: &Traffic, waits: Option<&Waits>, state: &State, io: &dyn Any) {
    // hyper stops reading when it is told to shut down, if it has nothing more to write.
    if traffic.is_shut_down
        && state.status().reached(Phase::Closing)
        && waits.is_some_and(|waits| waits.is_in_an_upload(traffic))
        && (traffic.wants_input || kernel::unread(io) > 0)
    {
        state.record_cut(Some((WorkKind::Connection, "upload not read".into())));
    }
    for _ in 0..traffic.http2().map_or(0, Http2::unanswered_excused) {
        state.record(Event::TooLate);
    }
    match (traffic.claim(), &traffic.wire) {
        _ if !state.status().is_cut() || traffic.is_shut_down => {}
        (Claim::Running, _) => state.record_suspected(&UNCOUNTED),
        (Claim::Output, _) if !traffic.is_upgraded() => state.record_suspected(&UNDELIVERED),
        // Without a layer, any connection that cannot be read may have had a request on it.
        (_, Wire::Opaque) if !state.status().is_gated() => state.record_suspected(&UNCOUNTED),
        _ => {}
    }
}

/// How the socket has to linger, if at all.
pub(super) fn linger(
    traffic: &Traffic,
    waits: Option<&Waits>,
    state: &State,
    io: &dyn Any,
) -> Option<Linger> {
    let status = state.status();
    let is_broken =
        matches!(traffic.response, Response::Broken) || (status.is_cut() && !traffic.is_shut_down);
    let (after, expects_input) = match traffic.wire {
        _ if traffic.was_refused => (After::Refusal, true),
        // The response came before the end of the upload, and a reset could overtake it.
        Wire::Http1 if !status.is_stopping() => (After::Refusal, kernel::unread(io) > 0),
        _ if !status.is_stopping() => (After::Frames, false),
        _ if traffic.is_upgraded() => (After::Upgrade, true),
        Wire::Http2(_) => (After::Frames, traffic.owed > 0),
        Wire::Opaque => (After::Frames, true),
        _ if waits.is_some_and(|it| traffic.owed > it.written_before) => (After::Response, true),
        _ => (After::Idling, true),
    };
    // A broken response is in the report already, and nothing makes it whole.
    let owed = if is_broken && status.is_cut() { 0 } else { traffic.owed_at_close() };
    Some(Linger { written: traffic.written, owed, after, expects_input, is_broken })
        .filter(|linger| linger.is_needed(status))
}
