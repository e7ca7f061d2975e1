//! What is known of a connection at one moment, and what follows from that alone.

use std::time::Duration;

use tokio::time::Instant;

use super::io::Peek;
use crate::Phase;
use crate::drain::{Name, Schedule, Status, WorkKind};
use crate::http::debts::{Debt, Owes};
use crate::socket::linger::UNDELIVERED;
use crate::socket::timeouts::{MAINTENANCE_DELAY, peer_wait};

const UNREAD: Name = (WorkKind::Connection, std::borrow::Cow::Borrowed("request not read"));

#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    pub(super) max_age: Option<Duration>,
    pub(super) handshake: Duration,
    pub(super) head: Duration,
}

/// How far a connection has come in saying what it speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Protocol {
    Handshake,
    Unknown,
    Http1,
    Http2,
}

/// What a connection is doing, as its debts and its input show. The first that is true counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Activity {
    /// A request is running, its upload is being read, or its response has not been written.
    Owing,
    /// Only a chunked upload is owed, and hyper may be holding back its end.
    Trailing,
    Endless,
    Exempt,
    /// A handshake or an HTTP/1 head is under way, or nothing has come yet.
    Greeting,
    Idle,
}

/// What the cut has lost, and whether a request's guard may report the same.
pub(super) type Loss = (Name, bool);

#[derive(Clone, Copy, Debug)]
pub(super) struct Facts {
    pub(super) now: Instant,
    pub(super) status: Status,
    pub(super) schedule: Schedule,
    /// When the last endless stream will have heard that it is dismissed.
    pub(super) dismissed_at: Instant,
    pub(super) limits: Limits,
    pub(super) number: u32,
    pub(super) protocol: Protocol,
    pub(super) has_expired: bool,
    /// A full server wants its place.
    pub(super) is_picked: bool,
    pub(super) owes: Owes,
    /// hyper still holds some of a response that is owed.
    pub(super) has_output: bool,
    /// An upload may end with trailers, and hyper has not been told to close after it.
    pub(super) may_trail: bool,
    /// The output up to here has to arrive. The rest is what the `Wire` says.
    pub(super) owed: u64,
    pub(super) read: u64,
    pub(super) written: u64,
    pub(super) has_heard: bool,
    pub(super) is_blocked: bool,
    pub(super) is_closed: bool,
    pub(super) peek: Option<Peek>,
}

impl Facts {
    pub(super) fn is_http2(&self) -> bool {
        self.protocol == Protocol::Http2
    }

    pub(super) fn activity(&self) -> Activity {
        let owes = |debt| self.owes[debt as usize];
        match self.protocol {
            _ if owes(Debt::Request) || self.has_output => Activity::Owing,
            _ if owes(Debt::Subscription) && !self.status.has_last_call() => Activity::Owing,
            _ if owes(Debt::Upload) && self.may_trail => Activity::Trailing,
            _ if owes(Debt::Upload) => Activity::Owing,
            _ if owes(Debt::Subscription) || owes(Debt::Endless) => Activity::Endless,
            // Refusals are exempt too. A client that provokes one after another must not restart
            // its wait each time.
            Protocol::Http2 if self.status.reached(Phase::Drained) => Activity::Idle,
            _ if owes(Debt::Exempt) => Activity::Exempt,
            Protocol::Handshake | Protocol::Unknown => Activity::Greeting,
            Protocol::Http1 if self.has_heard || self.written == 0 => Activity::Greeting,
            Protocol::Http1 | Protocol::Http2 => Activity::Idle,
        }
    }

    pub(super) fn has_exchange(&self) -> bool {
        !matches!(self.activity(), Activity::Greeting | Activity::Idle)
    }

    /// Some HTTP/2 clients fail their calls in flight at a GOAWAY, so it waits for a moment with none.
    /// A stream with no end leaves no such moment.
    pub(super) fn may_get_quiet(&self) -> bool {
        let has_no_end =
            self.owes[Debt::Endless as usize] || self.owes[Debt::Subscription as usize];
        self.is_http2() && self.has_exchange() && !has_no_end
    }

    /// The time over which clients are to be sent away. A later stage serves on until its turn.
    pub(super) fn delay(&self) -> Option<Duration> {
        let closes_at = self.schedule.closes_at.filter(|_| self.status.reached(Phase::LameDuck));
        let in_maintenance = self.status.is_paused().then_some(MAINTENANCE_DELAY);
        closes_at.map(|at| at.saturating_duration_since(self.now)).or(in_maintenance)
    }

    /// The second round of sending clients away, if it has yet to begin.
    pub(super) fn second_round(&self) -> Option<(Instant, Instant)> {
        let is_stopping = self.status.reached(Phase::LameDuck);
        self.schedule.second_round.filter(|&(from, _)| is_stopping && self.now < from)
    }

    /// How long the client may stay as it is, or `None` if there is no limit.
    pub(super) fn time_allowed(&self, was_told_to_go: bool) -> Option<Duration> {
        let (status, activity, wait) = (self.status, self.activity(), peer_wait(&self.schedule));
        let is_closing =
            status.reached(Phase::Closing) || (activity == Activity::Idle && self.is_picked);
        match (activity, self.protocol) {
            (Activity::Owing, _) => None,
            (Activity::Exempt, _) => status.reached(Phase::Drained).then_some(wait),
            (Activity::Idle, Protocol::Http1) => is_closing.then(|| self.schedule.idle_wait()),
            _ if is_closing => Some(wait),
            (Activity::Trailing, _) => None,
            (Activity::Greeting, Protocol::Handshake) => Some(self.limits.handshake),
            (Activity::Greeting, _) => Some(self.limits.head),
            // hyper does not poll a stalled stream, so it would never see that it was dismissed.
            (Activity::Endless, _) => (status.is_paused() || self.has_expired).then_some(wait),
            // A client that never acknowledges its GOAWAY would keep the connection for ever.
            (Activity::Idle, _) => was_told_to_go.then_some(self.limits.head),
        }
    }

    /// When a wait that starts now ends. A stream has to hear that it is dismissed, and has to be
    /// gone before the cut.
    pub(super) fn deadline(&self, allowed: Duration) -> Instant {
        let start = if self.status.has_last_call() { self.now } else { self.dismissed_at };
        match self.activity() {
            Activity::Endless => start + self.schedule.fit(allowed, start),
            _ => self.now + allowed,
        }
    }

    /// A wait starts again when this changes. In a handshake the client's time runs from the
    /// server's last reply. A stream that has had the notice gets no more than the time to the cut.
    pub(super) fn progress(&self) -> u64 {
        match self.activity() {
            Activity::Greeting => self.written,
            Activity::Trailing => self.read,
            Activity::Endless => self.status.has_notice_of_cut().into(),
            _ => self.owed,
        }
    }

    /// HTTP/2 input need not be a request. This and the next are `None` if it takes a peek to say.
    pub(super) fn has_unread_request(&self) -> Option<bool> {
        Some(!self.is_http2() && self.peek?.arrived > self.read)
    }

    pub(super) fn loss(&self) -> Option<Option<Loss>> {
        Some(match () {
            () if self.has_output => Some((UNDELIVERED, self.owes[Debt::Request as usize])),
            () if self.owes[Debt::Upload as usize] => Some((UNREAD, true)),
            // The guard of a request that is still running reports that request.
            () if self.has_exchange() || self.is_closed => None,
            () => self.has_unread_request()?.then_some((UNREAD, false)),
        })
    }
}
