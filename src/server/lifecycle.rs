//! Decides when a connection is told to go, when it has admitted all that it will, and when it closes.
//!
//! The connection's task calls [`Lifecycle::step`] after each poll of hyper. Three things move, each
//! one way, and all are driven by the connection's [`Activity`] and the drain's status:
//!
//! ```text
//! Stage       Open ◀──▶ Waiting ──▶ Closed ──▶ the end         any ──▶ Cut ──▶ the end
//!               the client's  the time is up,  the client has     the drain   its last writes
//!               move, with a  and the socket   closed, or has     is cut      have had their
//!               time limit    is empty: FIN    had its time                   time
//!
//! Retirement  Unplanned ──▶ Planned ──▶ Due ──▶ Queued ──▶ Told
//!               an age limit, a stop   the      no stream is   hyper has written the GOAWAY. HTTP/1
//!               or maintenance         moment   open, or Closing   says `Connection: close` from now on
//!
//! Admission   Open ──▶ CatchingUp ──▶ Over
//!               the client has had     what had arrived by then has been read. HTTP/1 is over
//!               time to hear a GOAWAY  as soon as it has a request, or is closed
//! ```
//!
//! A deadline never closes a connection by itself, because the process may not have run while it
//! passed. It only leads to a peek at the socket, and that decides.

use std::sync::Arc;
use std::task::Context;
use std::time::Duration;

use tokio::time::Instant;

use super::io::{Peek, Wire};
use super::room::Slot;
use crate::Phase;
use crate::drain::{Hold, Link, LinkKind, Name, State, Status, Watcher, WorkKind, scatter};
use crate::http::debts::{Debt, Debts, Flag};
use crate::socket::linger::UNDELIVERED;
use crate::socket::timeouts::{
    Alarm, KERNEL_CHECK, LAST_WRITE, LingerTimeouts, MAINTENANCE_DELAY, peer_wait,
};

/// The most that h2 and rustls buffer between them. Output past that is no part of a response that
/// had been queued before it, but answers to PINGs.
const HTTP2_BUFFERS: u64 = 256 * 1024;

const UNREAD: Name = (WorkKind::Connection, std::borrow::Cow::Borrowed("request not read"));

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) max_age: Option<Duration>,
    pub(super) handshake: Duration,
    pub(super) head: Duration,
}

/// How far a connection has come in saying what it speaks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Protocol {
    Handshake,
    Unknown,
    Http1,
    Http2,
}

/// What the task does next.
pub(super) enum Step {
    Wait,
    PollAgain,
    GoAway,
    /// Drop hyper's connection.
    End,
}

/// What a connection is doing, as its debts and its input show. The first that is true counts.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Activity {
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

enum Stage {
    Open,
    Waiting(Waiting),
    /// The FIN has been sent. hyper reads on until then, to count the requests that crossed it.
    Closed {
        until: Instant,
    },
    /// The responses that tell of the cut can be written until then.
    Cut {
        until: Instant,
    },
}

struct Waiting {
    /// The wait starts again when this changes.
    reason: (Activity, Duration, u64),
    until: Instant,
    /// The input that had arrived when the time ran out.
    arrived: Option<u64>,
}

#[derive(Clone, Copy)]
enum Retirement {
    Unplanned,
    /// An HTTP/2 client is told at a quiet moment between these two, or else at the second.
    Planned(Instant, Instant),
    Due(Instant),
    Queued,
    Told(Instant),
}

/// The link keeps the drain from `Draining`.
enum Admission {
    Open(Link),
    CatchingUp { _link: Link, through: u64 },
    Over,
}

/// How far the output that has to arrive goes.
#[derive(Default)]
struct Output {
    owed: u64,
    /// Where the output stood before the latest poll.
    before_poll: u64,
    /// Some of it is still in hyper's buffers. This is where the output stood when that began.
    unflushed: Option<u64>,
    /// The last look at the kernel.
    peek: Option<Peek>,
}

pub(super) struct Lifecycle {
    pub(super) wire: Arc<Wire>,
    debts: Arc<Debts>,
    pub(super) protocol: Protocol,
    limits: Limits,
    number: u32,
    stage: Stage,
    retirement: Retirement,
    admission: Admission,
    output: Output,
    /// Nothing is timed or planned, so a poll while serving has nothing to decide.
    is_quiet: bool,
    /// The drain was in service at the last step. If it was not when the connection was made, the
    /// client has probably been sent away once, and the load balancer has sent it back. Sending it
    /// away again would only make it spin, so it stays until `Closing`.
    was_in_service: bool,
    /// hyper is about to discard the rest of an upload that the app has dropped.
    is_discarding: bool,
    /// The client may still be sending something that nobody reads.
    pub(super) may_be_sending: bool,
    /// An upload can outlive its request's guard, so this keeps the hooks waiting for it.
    uploads: Option<Hold>,
    watcher: Watcher,
    alarm: Alarm,
    /// hyper has been told to close an HTTP/1 connection at the end of its upload.
    ends_with_upload: bool,
    pub(super) slot: Slot,
    /// The exit waits for this. It is not in what handlers share, because they may keep that.
    _open: Link,
}

impl Limits {
    /// It is within a tenth either way, so that connections made together do not retire together.
    pub(super) fn expiry(&self, number: u32) -> Option<Instant> {
        self.max_age.map(|age| Instant::now() + age * 9 / 10 + scatter(age / 5, number))
    }
}

/// What runs around every poll.
impl Lifecycle {
    pub(super) fn new(wire: Arc<Wire>, limits: Limits, number: u32, slot: Slot) -> Self {
        let debts = wire.debts.clone();
        let state = debts.state();
        Self {
            protocol: Protocol::Unknown,
            limits,
            number,
            stage: Stage::Open,
            retirement: debts
                .expires_at
                .zip(limits.max_age)
                .map_or(Retirement::Unplanned, |(at, age)| Retirement::Planned(at, at + age / 10)),
            admission: Admission::Open(Link::new(state, LinkKind::Admitting)),
            output: Output::default(),
            is_quiet: false,
            was_in_service: state.status().is_in_service(),
            is_discarding: false,
            may_be_sending: false,
            uploads: None,
            watcher: Watcher::new(state),
            alarm: Alarm::default(),
            ends_with_upload: false,
            slot,
            _open: Link::new(state, LinkKind::Connection),
            wire,
            debts,
        }
    }

    /// Another task may have queued an HTTP/2 response, or dropped an upload. Only a poll that begins
    /// after that writes the one, or discards the other.
    #[inline]
    pub(super) fn before_poll(&mut self) {
        self.output.before_poll = self.wire.written();
        if self.debts.take(Flag::Queued) {
            self.output.unflushed = Some(self.wire.written());
        }
        if self.debts.take(Flag::Abandoned) {
            self.is_discarding = true;
            self.may_be_sending = true;
            self.is_quiet = false;
        }
    }

    /// A settled debt is only queued. Once a poll ends with no write blocked, it has been written.
    #[inline]
    fn note_output(&mut self) {
        let written = self.wire.written();
        let is_http2 = self.protocol == Protocol::Http2;
        if self.debts.take(if is_http2 { Flag::Encoded } else { Flag::Queued }) {
            self.output.unflushed = Some(written);
        }
        if let Some(from) = self.output.unflushed {
            self.output.owed = written;
            if !self.wire.is_blocked() || (is_http2 && written > from + HTTP2_BUFFERS) {
                self.output.unflushed = None;
            }
        }
    }

    #[inline(always)]
    pub(super) fn step(&mut self, cx: &mut Context<'_>) -> Step {
        self.note_output();
        let status = self.watcher.status(cx);
        let has_news = (self.protocol == Protocol::Http1 && self.wire.has_heard())
            || (self.uploads.is_none() && self.debts.owes(Debt::Upload));
        if self.is_quiet && status.is_in_service() && !has_news && !self.slot.is_crowded() {
            return Step::Wait;
        }
        self.decide(status, cx)
    }

    /// Call this once hyper is done. Returns the offset up to which the output has to arrive.
    pub(super) fn finish(&mut self) -> u64 {
        self.before_poll();
        self.note_output();
        self.admission = Admission::Over;
        self.uploads = None;
        self.alarm = Alarm::default();
        self.owed()
    }
}

/// Questions.
impl Lifecycle {
    fn state(&self) -> &State {
        self.debts.state()
    }

    /// The offset up to which the output has to arrive.
    fn owed(&self) -> u64 {
        self.output.owed.min(self.wire.cancelled_from().unwrap_or(u64::MAX))
    }

    /// Whether hyper still holds some of a response that is owed.
    fn has_output(&self) -> bool {
        (self.debts.owes(Debt::Chunk) || self.output.unflushed.is_some())
            && self.wire.cancelled_from().is_none()
    }

    fn activity(&self, status: Status) -> Activity {
        let debts = &*self.debts;
        let is_subscribed = debts.owes(Debt::Subscription);
        if debts.owes(Debt::Request)
            || (is_subscribed && !status.has_last_call())
            || self.has_output()
        {
            return Activity::Owing;
        }
        if debts.owes(Debt::Upload) {
            let may_trail = debts.is(Flag::Chunked) && !self.ends_with_upload;
            return if may_trail { Activity::Trailing } else { Activity::Owing };
        }
        if is_subscribed || debts.owes(Debt::Endless) {
            return Activity::Endless;
        }
        match self.protocol {
            // Refusals are exempt too. A client that provokes one after another must not restart
            // its wait each time.
            Protocol::Http2 if status.reached(Phase::Drained) => Activity::Idle,
            _ if debts.owes(Debt::Exempt) => Activity::Exempt,
            Protocol::Handshake | Protocol::Unknown => Activity::Greeting,
            Protocol::Http1 if self.wire.has_heard() => Activity::Greeting,
            Protocol::Http1 if self.wire.written() == 0 => Activity::Greeting,
            Protocol::Http1 | Protocol::Http2 => Activity::Idle,
        }
    }

    /// How long the client may stay as it is, or `None` if there is no limit.
    fn time_allowed(&self, status: Status, activity: Activity) -> Option<Duration> {
        let is_closing =
            status.reached(Phase::Closing) || (activity == Activity::Idle && self.slot.is_picked());
        let peer_wait = || peer_wait(&self.state().schedule());
        match (activity, self.protocol, self.retirement) {
            (Activity::Owing, ..) => None,
            (Activity::Exempt, ..) => status.reached(Phase::Drained).then(peer_wait),
            (Activity::Idle, Protocol::Http1, _) => {
                is_closing.then(|| self.state().schedule().idle_wait())
            }
            _ if is_closing => Some(peer_wait()),
            (Activity::Trailing, ..) => None,
            (Activity::Greeting, Protocol::Handshake, _) => Some(self.limits.handshake),
            (Activity::Greeting, ..) => Some(self.limits.head),
            // hyper does not poll a stalled stream, so it would never see that it was dismissed.
            (Activity::Endless, ..) => (status.is_paused() || self.has_expired()).then(peer_wait),
            // A client that never acknowledges its GOAWAY would keep the connection for ever.
            (Activity::Idle, _, Retirement::Told(_)) => Some(self.limits.head),
            (Activity::Idle, ..) => None,
        }
    }

    /// Some HTTP/2 clients fail their calls in flight at a GOAWAY, so it waits for a moment with none.
    /// A stream with no end leaves no such moment.
    fn is_worth_waiting(&self, activity: Activity) -> bool {
        self.protocol == Protocol::Http2
            && activity != Activity::Idle
            && !self.debts.owes(Debt::Endless)
            && !self.debts.owes(Debt::Subscription)
    }

    fn has_expired(&self) -> bool {
        self.debts.expires_at.is_some_and(|at| Instant::now() >= at)
    }

    /// When a wait that starts now ends.
    fn deadline(&self, activity: Activity, allowed: Duration) -> Instant {
        let (state, now) = (self.state(), Instant::now());
        if activity != Activity::Endless {
            return now + allowed;
        }
        // A stream has to hear that it is dismissed, and has to be gone before the cut.
        let dismissed_at = match state.last_departure() {
            _ if state.status().has_last_call() => now,
            Some(last) => last.max(now),
            None => now + state.departure_time(),
        };
        let left = state.schedule().cut_at.map(|cut| cut.saturating_duration_since(dismissed_at));
        dismissed_at + left.map_or(allowed, |left| allowed.min(left / 2))
    }
}

/// Moves.
impl Lifecycle {
    #[inline(never)]
    fn decide(&mut self, status: Status, cx: &mut Context<'_>) -> Step {
        if !status.is_in_service() || self.debts.is(Flag::Retiring) {
            self.debts.watch(cx.waker());
        }
        self.follow_uploads(status);
        let activity = self.activity(status);
        if !matches!(self.stage, Stage::Closed { .. }) {
            // An HTTP/2 connection also writes for no request.
            let is_http2 = self.protocol == Protocol::Http2;
            let answered = if is_http2 { self.output.owed } else { self.wire.written() };
            let is_in_use = activity != Activity::Idle || answered > self.output.before_poll;
            self.slot.keep_place(is_in_use, cx.waker());
        }
        // What another task has done since the poll began needs one more poll.
        if self.debts.is(Flag::Queued) || self.debts.is(Flag::Abandoned) {
            return Step::PollAgain;
        }
        let step = if status.is_cut() {
            self.after_cut(activity)
        } else if let Some(step) = self.retire(status, activity) {
            step
        } else {
            if status.reached(Phase::Closing) {
                self.close_admission(activity);
            }
            self.wait_for_client(status, activity, cx)
        };
        self.is_quiet = status.is_in_service()
            && matches!((&self.stage, self.retirement), (Stage::Open, Retirement::Unplanned));
        self.alarm.arm(cx);
        step
    }

    fn follow_uploads(&mut self, status: Status) {
        let is_uploading = self.debts.owes(Debt::Upload);
        if std::mem::take(&mut self.is_discarding) || is_uploading {
            self.wire.claim_input();
        }
        // It is kept between uploads, because the drain may start before this task next runs.
        if is_uploading && self.uploads.is_none() {
            self.uploads = self.state().hold();
        } else if !is_uploading && status.is_stopping() {
            self.uploads = None;
        }
    }

    /// Tells the client to reconnect, once it is time to.
    fn retire(&mut self, status: Status, activity: Activity) -> Option<Step> {
        self.plan_retirement(status);
        let now = Instant::now();
        match self.retirement {
            Retirement::Told(_) => return None,
            Retirement::Queued => {
                self.retirement = Retirement::Told(now);
                return None;
            }
            _ if status.reached(Phase::Closing) => {}
            _ if self.protocol == Protocol::Http2 && self.slot.is_picked() => {}
            Retirement::Planned(at, by) if now >= at => {
                // The flag has the debts watched, so they are read again.
                self.debts.set(Flag::Retiring);
                self.retirement = Retirement::Due(by);
                return Some(Step::PollAgain);
            }
            Retirement::Planned(at, _) => {
                self.alarm.ring_by(at);
                return None;
            }
            Retirement::Due(by) if now < by && self.is_worth_waiting(activity) => {
                self.alarm.ring_by(by);
                return None;
            }
            Retirement::Due(_) => {}
            Retirement::Unplanned => return None,
        }
        self.debts.set(Flag::Retiring);
        match self.protocol {
            // It is told once it has said what it speaks.
            Protocol::Handshake | Protocol::Unknown => None,
            Protocol::Http1 => {
                self.retirement = Retirement::Told(now);
                None
            }
            Protocol::Http2 => {
                self.retirement = Retirement::Queued;
                Some(Step::GoAway)
            }
        }
    }

    /// The first quarter of the delay is left for the load balancer to notice, and clients are sent
    /// away over most of the rest.
    fn plan_retirement(&mut self, status: Status) {
        if status.is_in_service() || !self.was_in_service {
            self.was_in_service = status.is_in_service();
            return;
        }
        let now = Instant::now();
        let delay = match self.state().schedule().closes_at {
            Some(at) if status.reached(Phase::LameDuck) => at.saturating_duration_since(now),
            _ if status.is_paused() => MAINTENANCE_DELAY,
            // A later stage serves on until its turn.
            _ => return,
        };
        self.was_in_service = false;
        let at = now + delay / 4 + scatter(delay / 3, self.number);
        let by = now + delay * 5 / 6 + scatter(delay / 12, self.number);
        self.retirement = match self.retirement {
            Retirement::Unplanned => Retirement::Planned(at, by),
            Retirement::Planned(old_at, old_by) => {
                Retirement::Planned(at.min(old_at), by.min(old_by))
            }
            Retirement::Due(old_by) => Retirement::Due(by.min(old_by)),
            begun => begun,
        };
    }

    /// Ends the admission once every request that the client sent before it heard of the close has
    /// been admitted.
    fn close_admission(&mut self, activity: Activity) {
        self.admission =
            match (std::mem::replace(&mut self.admission, Admission::Over), self.retirement) {
                (Admission::Open(link), Retirement::Told(at))
                    if self.protocol == Protocol::Http2 =>
                {
                    let heard_at = at + peer_wait(&self.state().schedule());
                    if Instant::now() >= heard_at {
                        Admission::CatchingUp { _link: link, through: self.wire.peek().arrived }
                    } else {
                        self.alarm.ring_by(heard_at);
                        Admission::Open(link)
                    }
                }
                (Admission::Open(_), _)
                    if !matches!(activity, Activity::Greeting | Activity::Idle) =>
                {
                    Admission::Over
                }
                (unchanged, _) => unchanged,
            };
        // hyper stops reading from a client that does not read.
        if let Admission::CatchingUp { through, .. } = self.admission
            && (self.wire.read() >= through || self.wire.is_blocked())
        {
            self.admission = Admission::Over;
        }
    }

    fn wait_for_client(&mut self, status: Status, activity: Activity, cx: &Context<'_>) -> Step {
        if let Stage::Closed { until } = self.stage {
            return self.wait_after_fin(until);
        }
        let Some(allowed) = self.time_allowed(status, activity) else {
            self.stage = Stage::Open;
            return Step::Wait;
        };
        // In a handshake the client's time runs from the server's last reply. A stream that has had
        // the notice gets no more than the time to the cut.
        let progress = match activity {
            Activity::Greeting => self.wire.written(),
            Activity::Trailing => self.wire.read(),
            Activity::Endless => status.has_notice_of_cut().into(),
            _ => self.output.owed,
        };
        let reason = (activity, allowed, progress);
        let until = match &self.stage {
            Stage::Waiting(waiting) if waiting.reason == reason => waiting.until,
            _ => return self.start_waiting(reason),
        };
        if Instant::now() < until {
            self.alarm.ring_by(until);
            return Step::Wait;
        }
        let peek = self.wire.peek();
        if activity == Activity::Trailing {
            // hyper closes now if it has had the trailers, and else when the upload ends.
            self.ends_with_upload = peek.arrived == self.wire.read();
            return if self.ends_with_upload { Step::GoAway } else { self.start_waiting(reason) };
        }
        if self.note_reading(status, activity, peek) {
            self.slot.keep_place(true, cx.waker());
            return self.start_waiting(reason);
        }
        self.close(activity, peek)
    }

    fn start_waiting(&mut self, reason: (Activity, Duration, u64)) -> Step {
        let until = self.deadline(reason.0, reason.1);
        self.stage = Stage::Waiting(Waiting { reason, until, arrived: None });
        self.alarm.ring_by(until);
        Step::Wait
    }

    /// Notes how far the client has read. Returns whether it is to get more time, because a response
    /// is still on its way or the end of a stream is really being read.
    fn note_reading(&mut self, status: Status, activity: Activity, peek: Peek) -> bool {
        let is_http2 = self.protocol == Protocol::Http2;
        let last = self.output.peek.replace(peek);
        // After the last of a response has been sent, the client gets one more wait to act on it.
        let owed = self.owed();
        let is_undelivered = |peek: Peek| activity == Activity::Idle && peek.sent < owed;
        if is_undelivered(peek) || last.is_some_and(is_undelivered) {
            // An HTTP/1 client that is still reading has no other request on the way.
            if !is_http2
                && is_undelivered(peek)
                && peek.arrived == self.wire.read()
                && status.reached(Phase::Closing)
            {
                self.admission = Admission::Over;
            }
            return true;
        }
        let is_leaving =
            activity == Activity::Endless || (activity == Activity::Idle && self.wire.is_blocked());
        let has_moved = if is_http2 {
            self.debts.take(Flag::Moved)
        } else {
            last.is_none_or(|last| last.acknowledged != peek.acknowledged)
        };
        is_leaving && has_moved && !status.has_notice_of_cut() && !status.has_last_call()
    }

    fn close(&mut self, activity: Activity, peek: Peek) -> Step {
        let is_http2 = self.protocol == Protocol::Http2;
        if self.wire.is_blocked()
            || (!is_http2 && matches!(activity, Activity::Endless | Activity::Exempt))
        {
            self.debts.set(Flag::Broken);
            return Step::End;
        }
        let Stage::Waiting(waiting) = &mut self.stage else {
            unreachable!("only a wait leads here")
        };
        // HTTP/2 input can go on for ever, so only what had come by the first peek counts.
        let first = *waiting.arrived.get_or_insert(peek.arrived);
        if self.wire.read() < if is_http2 { first } else { peek.arrived } {
            // A step of the user's own may never read, and then it has the handshake's time once more.
            let given_up_at = waiting.until + self.limits.handshake;
            if self.protocol != Protocol::Handshake || Instant::now() < given_up_at {
                self.alarm.ring_by(Instant::now() + KERNEL_CHECK);
                return Step::Wait;
            }
        }
        self.wire.close();
        self.admission = Admission::Over;
        self.stage = Stage::Closed { until: Instant::now() + LingerTimeouts::AFTER_IDLING.limit };
        // A handshake cannot read on after the FIN.
        if self.protocol == Protocol::Handshake { Step::End } else { Step::PollAgain }
    }

    fn wait_after_fin(&mut self, until: Instant) -> Step {
        let now = Instant::now();
        let has_unread =
            || self.protocol != Protocol::Http2 && self.wire.peek().arrived > self.wire.read();
        if now >= until && !has_unread() {
            return Step::End;
        }
        self.alarm.ring_by(until.max(now + KERNEL_CHECK));
        Step::Wait
    }

    fn after_cut(&mut self, activity: Activity) -> Step {
        let until = match self.stage {
            Stage::Cut { until } => until,
            _ => Instant::now() + LAST_WRITE,
        };
        self.stage = Stage::Cut { until };
        if Instant::now() < until {
            self.alarm.ring_by(until);
            return Step::Wait;
        }
        let (debts, state) = (&self.debts, self.state());
        let has_output = self.has_output();
        let has_unread = matches!(activity, Activity::Greeting | Activity::Idle)
            && self.protocol != Protocol::Http2
            && !self.wire.is_closed()
            && self.wire.peek().arrived > self.wire.read();
        // The guard of a request that is still running reports that request.
        if has_output && debts.owes(Debt::Request) {
            state.record_suspected(&UNDELIVERED);
        } else if has_output {
            state.record_cut(Some(UNDELIVERED));
        } else if debts.owes(Debt::Upload) {
            state.record_suspected(&UNREAD);
        } else if has_unread {
            state.record_cut(Some(UNREAD));
        }
        if matches!(activity, Activity::Owing | Activity::Trailing) {
            self.output = Output::default();
        }
        if !matches!(activity, Activity::Greeting | Activity::Idle) {
            debts.set(Flag::Broken);
        }
        Step::End
    }
}
