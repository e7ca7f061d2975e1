//! Decides when a connection is told to go, when it has admitted all it will, and when it closes.
//!
//! The connection's task calls [`Lifecycle::step`] after each poll of hyper. A deadline never closes
//! a connection by itself. It only leads to a peek at the socket, and that decides.

use std::sync::Arc;
use std::task::Context;
use std::time::Duration;

use tokio::time::Instant;

use super::debts::{Debt, Debts, Flag};
use super::meter::{Meter, Peek};
use crate::Phase;
use crate::drain::{Link, LinkKind, State, Status, Watcher, WorkKind, scatter};
use crate::net::uncounted::{UNCOUNTED, Uncounted};
use crate::socket::alarm::Alarm;
use crate::socket::linger::UNDELIVERED;
use crate::socket::timeouts::{
    KERNEL_CHECK, LAST_WRITE, LingerTimeouts, MAINTENANCE_DELAY, peer_wait,
};

/// The most that h2 and rustls buffer between them. Output past that is no part of a response that
/// had been queued before it, but answers to PINGs.
const HTTP2_BUFFERS: u64 = 256 * 1024;

#[derive(Clone, Copy, Default)]
pub(super) struct Limits {
    pub(super) max_age: Option<Duration>,
    pub(super) head_timeout: Option<Duration>,
    /// The layer is outermost, so it counts every request.
    pub(super) is_layered: bool,
}

/// What the task does next.
pub(super) enum Step {
    Wait,
    PollAgain,
    GoAway,
    /// Drop hyper's connection.
    End,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Activity {
    /// A handshake or an HTTP/1 head is under way, or nothing has come yet.
    Greeting,
    Idle,
    Owing,
    Endless,
    Exempt,
    /// The FIN has been sent.
    Closed,
}

/// A wait for the client. It starts again whenever its `reason` changes.
struct Waiting {
    reason: (Activity, Duration, u64),
    until: Instant,
    /// The input that had arrived when the time ran out.
    arrived: Option<u64>,
}

#[derive(Clone, Copy)]
enum GoAway {
    NotSent,
    /// hyper has been told, but the frame may not have been written yet.
    Queued,
    Sent(Instant),
}

enum Peeking {
    No,
    Asked,
    Done(Peek),
}

/// How far the output that has to arrive goes.
#[derive(Default)]
pub(super) struct Output {
    pub(super) owed: u64,
    /// Some of it is still in hyper's buffers. This is where the output stood when that began.
    unflushed: Option<u64>,
    acknowledged: Option<u64>,
    was_undelivered: bool,
}

pub(super) struct Lifecycle {
    pub(super) debts: Arc<Debts>,
    pub(super) limits: Limits,
    pub(super) output: Output,
    pub(super) uncounted: Uncounted,
    /// This holds back `Draining`.
    pub(super) admitting: Option<Link>,
    watcher: Watcher,
    number: u32,
    /// Its retirement has been planned, or it was made out of service. The client of such a one has
    /// probably been moved already, and sent back.
    has_heard_of_leaving: bool,
    retire_at: Option<Instant>,
    goaway: GoAway,
    /// The requests started and the input read, when the connection last had no debt.
    last_idle: (usize, u64),
    waiting: Option<Waiting>,
    admit_through: Option<u64>,
    cut_at: Option<Instant>,
    peeking: Peeking,
    alarm: Alarm,
}

impl Lifecycle {
    pub(super) fn new(state: &crate::sync::Arc<State>, limits: Limits, number: u32) -> Self {
        // Within a tenth either way, so that connections made together do not retire together.
        let retire_at =
            limits.max_age.map(|age| Instant::now() + age * 9 / 10 + scatter(age / 5, number));
        Self {
            debts: Arc::new(Debts::new(Arc::new(Meter::new(state)))),
            limits,
            output: Output::default(),
            uncounted: Uncounted::default(),
            admitting: Some(Link::new(state, LinkKind::Admitting)),
            watcher: Watcher::new(state),
            number,
            has_heard_of_leaving: !state.status().is_in_service(),
            retire_at,
            goaway: GoAway::NotSent,
            last_idle: (0, 0),
            waiting: None,
            admit_through: None,
            cut_at: None,
            peeking: Peeking::No,
            alarm: Alarm::default(),
        }
    }

    #[inline]
    fn meter(&self) -> &Meter {
        &self.debts.meter
    }

    /// An HTTP/2 response is queued by another task. Only a poll that begins after that writes it.
    #[inline]
    pub(super) fn before_poll(&mut self) {
        if self.debts.take(Flag::Queued) {
            self.output.unflushed = Some(self.meter().written());
        }
    }

    /// A settled debt is only queued. Once a poll ends with no write blocked, it has been written.
    #[inline]
    pub(super) fn note_output(&mut self) {
        let (is_http2, written) = (self.debts.is(Flag::Http2), self.meter().written());
        if self.debts.take(if is_http2 { Flag::Encoded } else { Flag::Queued }) {
            self.output.unflushed = Some(written);
        }
        if let Some(from) = self.output.unflushed {
            self.output.owed = written;
            if !self.meter().is_blocked() || (is_http2 && written > from + HTTP2_BUFFERS) {
                self.output.unflushed = None;
            }
        }
    }

    /// Whether an HTTP/1 connection has had no request yet, or has read more since its last one.
    #[inline]
    fn is_greeting(&mut self) -> bool {
        let debts = &*self.debts;
        let now = (debts.started(), debts.meter.read());
        if debts.is(Flag::Http2)
            || [Debt::Request, Debt::Endless, Debt::Exempt].iter().any(|&debt| debts.owes(debt))
        {
            return false;
        }
        if now.0 != self.last_idle.0 {
            self.last_idle = now;
        }
        now.0 == 0 || now != self.last_idle
    }

    fn activity(&mut self) -> Activity {
        let is_greeting = self.is_greeting();
        let debts = &*self.debts;
        match () {
            () if debts.owes(Debt::Request)
                || debts.owes(Debt::Chunk)
                || self.output.unflushed.is_some() =>
            {
                Activity::Owing
            }
            () if debts.is(Flag::Closed) => Activity::Closed,
            () if debts.owes(Debt::Endless) => Activity::Endless,
            () if debts.owes(Debt::Exempt) => Activity::Exempt,
            () if is_greeting => Activity::Greeting,
            () => Activity::Idle,
        }
    }

    #[inline]
    pub(super) fn step(&mut self, cx: &mut Context<'_>) -> Step {
        self.note_output();
        let status = self.watcher.status(cx);
        if !self.limits.is_layered && self.debts.owes(Debt::Request) {
            self.uncounted.hold(self.debts.meter.state());
        }
        let has_deadline = self.retire_at.is_some() || self.waiting.is_some() || self.is_greeting();
        if status.is_in_service() && !has_deadline && !self.has_heard_of_leaving {
            Step::Wait
        } else {
            self.decide(status, cx)
        }
    }

    #[inline(never)]
    fn decide(&mut self, status: Status, cx: &mut Context<'_>) -> Step {
        if !status.is_in_service() || self.debts.is(Flag::Retiring) {
            self.debts.watch(cx.waker());
        }
        self.peeking = match self.peeking {
            Peeking::Asked => Peeking::Done(self.meter().take_peek()),
            Peeking::No | Peeking::Done(_) => Peeking::No,
        };
        let activity = self.activity();
        // An HTTP/2 response that was queued during the last poll has yet to be written.
        if self.debts.is(Flag::Queued) {
            return Step::PollAgain;
        }
        let step = if status.is_cut() {
            self.after_cut(activity)
        } else {
            self.wind_down(status, activity, cx)
        };
        self.alarm.set(cx);
        // `None` means that a peek is needed, which takes another poll.
        step.unwrap_or(Step::PollAgain)
    }

    fn peek(&mut self) -> Option<Peek> {
        if let Peeking::Done(peek) = self.peeking {
            return Some(peek);
        }
        self.meter().request_peek();
        self.peeking = Peeking::Asked;
        None
    }

    fn wind_down(
        &mut self,
        status: Status,
        activity: Activity,
        cx: &mut Context<'_>,
    ) -> Option<Step> {
        if self.is_due_to_retire(status) {
            self.debts.set(Flag::Retiring);
            match self.goaway {
                GoAway::NotSent if self.debts.is(Flag::Http2) && activity != Activity::Closed => {
                    self.goaway = GoAway::Queued;
                    return Some(Step::GoAway);
                }
                GoAway::Queued => self.goaway = GoAway::Sent(Instant::now()),
                GoAway::NotSent | GoAway::Sent(_) => {}
            }
        }
        if status.reached(Phase::Closing) {
            if self.debts.owes(Debt::Request) {
                self.uncounted.watch(self.debts.meter.state(), cx);
            } else {
                self.uncounted.release();
            }
            if self.admitting.is_some() && self.has_admitted_all(activity)? {
                self.admitting = None;
            }
        }
        self.wait_for_client(status, activity)
    }

    /// Whether the client is to be told to reconnect: by `Connection: close`, or by a GOAWAY.
    fn is_due_to_retire(&mut self, status: Status) -> bool {
        self.has_heard_of_leaving &= !status.is_in_service();
        if !status.is_in_service() && !self.has_heard_of_leaving {
            // The first quarter of the delay is left for the load balancer to notice, and the GOAWAYs
            // are spread over most of the rest.
            let now = Instant::now();
            let closes_at = self
                .meter()
                .state()
                .schedule()
                .closes_at
                .filter(|_| status.reached(Phase::LameDuck));
            let delay = closes_at.map(|at| at.saturating_duration_since(now));
            if let Some(delay) = delay.or(status.is_paused().then_some(MAINTENANCE_DELAY)) {
                let moment = now + delay / 4 + scatter(delay * 2 / 3, self.number);
                self.retire_at = Some(self.retire_at.map_or(moment, |at| at.min(moment)));
                self.has_heard_of_leaving = true;
            }
        }
        status.reached(Phase::Closing) || self.retire_at.is_some_and(|at| self.alarm.has_passed(at))
    }

    /// Whether every request that the client sent before it heard of the close has been admitted.
    fn has_admitted_all(&mut self, activity: Activity) -> Option<bool> {
        let has_read_all = match self.goaway {
            GoAway::Sent(at) => {
                let heard_at = at + peer_wait(&self.meter().state().schedule());
                self.alarm.has_passed(heard_at) && {
                    let arrived = self.admit_through.or_else(|| Some(self.peek()?.arrived))?;
                    self.meter().read() >= *self.admit_through.insert(arrived)
                        || self.meter().is_blocked()
                }
            }
            _ => !matches!(activity, Activity::Greeting | Activity::Idle),
        };
        Some(has_read_all && !self.debts.owes(Debt::Unpolled))
    }

    /// How long the client may stay as it is, or `None` if there is no limit.
    fn time_allowed(&self, status: Status, activity: Activity) -> Option<Duration> {
        let (is_closing, is_http2) = (status.reached(Phase::Closing), self.debts.is(Flag::Http2));
        let schedule = || self.meter().state().schedule();
        match activity {
            Activity::Owing => None,
            Activity::Closed => Some(LingerTimeouts::AFTER_IDLING.limit),
            Activity::Endless if status.has_notice_of_cut() => Some(Duration::ZERO),
            Activity::Exempt if !status.reached(Phase::Drained) => None,
            Activity::Idle if is_closing && !is_http2 => Some(schedule().idle_wait()),
            _ if is_closing => Some(peer_wait(&schedule())),
            Activity::Greeting => self.limits.head_timeout,
            // hyper does not poll a stalled stream, so it would never see that it was dismissed.
            Activity::Endless if status.is_paused() => Some(peer_wait(&schedule())),
            // A client that never acknowledges its GOAWAY would keep the connection for ever.
            Activity::Idle if matches!(self.goaway, GoAway::Sent(_)) => self.limits.head_timeout,
            Activity::Idle | Activity::Endless | Activity::Exempt => None,
        }
    }

    fn wait_for_client(&mut self, status: Status, activity: Activity) -> Option<Step> {
        let Some(wait) = self.time_allowed(status, activity) else {
            self.waiting = None;
            return Some(Step::Wait);
        };
        // In a handshake, the client's time runs from the server's last reply.
        let progress = if activity == Activity::Greeting {
            self.meter().written()
        } else {
            self.debts.started() as u64
        };
        let reason = (activity, wait, progress);
        self.waiting.take_if(|waiting| waiting.reason != reason);
        let waiting = self.waiting.get_or_insert_with(|| {
            let (now, is_endless) =
                (Instant::now(), activity == Activity::Endless && !wait.is_zero());
            let dismissed_at =
                is_endless.then(|| self.debts.meter.state().last_departure()).flatten();
            Waiting { reason, until: now.max(dismissed_at.unwrap_or(now)) + wait, arrived: None }
        });
        if !self.alarm.has_passed(waiting.until) {
            return Some(Step::Wait);
        }
        let peek = self.peek()?;
        if self.deserves_more_time(status, activity, peek) {
            self.waiting = None;
            self.alarm.has_passed(Instant::now() + KERNEL_CHECK);
            return Some(Step::Wait);
        }
        Some(self.close(activity, peek))
    }

    /// Whether a response is still on its way, or the end of a stream is really being read.
    fn deserves_more_time(&mut self, status: Status, activity: Activity, peek: Peek) -> bool {
        // A handshake that is not reading waits for the server, and a request may be behind it.
        if activity == Activity::Greeting && peek.is_blind {
            return true;
        }
        let is_undelivered = activity == Activity::Idle && peek.sent < self.output.owed;
        // Its client is still reading, and so has no other request on the way.
        if is_undelivered && !self.debts.is(Flag::Http2) && peek.arrived == self.meter().read() {
            self.admitting = None;
        }
        let was_undelivered = std::mem::replace(&mut self.output.was_undelivered, is_undelivered);
        let is_leaving = activity == Activity::Endless
            || (activity == Activity::Idle && self.meter().is_blocked());
        let is_read = if self.debts.is(Flag::Http2) {
            self.debts.take(Flag::Moved)
        } else {
            self.output.acknowledged.replace(peek.acknowledged) != Some(peek.acknowledged)
        };
        is_undelivered || was_undelivered || (is_leaving && is_read && !status.has_notice_of_cut())
    }

    fn close(&mut self, activity: Activity, peek: Peek) -> Step {
        let (is_http2, meter) = (self.debts.is(Flag::Http2), &*self.debts.meter);
        if meter.is_blocked()
            || (!is_http2 && matches!(activity, Activity::Endless | Activity::Exempt))
        {
            self.debts.set(Flag::Broken);
            return Step::End;
        }
        // HTTP/2 input can go on for ever, so only what had come by the first peek counts.
        let first = self
            .waiting
            .as_mut()
            .filter(|_| is_http2)
            .map(|waiting| *waiting.arrived.get_or_insert(peek.arrived));
        if meter.read() < first.unwrap_or(peek.arrived) {
            return Step::Wait;
        }
        if activity == Activity::Closed {
            return Step::End;
        }
        self.debts.set(Flag::Closed);
        self.admitting = None;
        Step::PollAgain
    }

    fn after_cut(&mut self, activity: Activity) -> Option<Step> {
        let cut_at = *self.cut_at.get_or_insert_with(Instant::now);
        if !self.alarm.has_passed(cut_at + LAST_WRITE) {
            return Some(Step::Wait);
        }
        let has_unread = matches!(activity, Activity::Greeting | Activity::Idle)
            && !self.debts.is(Flag::Http2)
            && self.peek().map(|peek| {
                peek.arrived > self.meter().read()
                    || (activity == Activity::Greeting && peek.is_blind)
            })?;
        let (debts, state) = (&self.debts, self.meter().state());
        let has_output = debts.owes(Debt::Chunk) || self.output.unflushed.is_some();
        match (debts.owes(Debt::Request), has_output) {
            (false, true) => state.record_cut(Some(UNDELIVERED)),
            (true, true) => state.record_suspected(&UNDELIVERED),
            (true, false) if !self.limits.is_layered => state.record_suspected(&UNCOUNTED),
            (_, false) if has_unread => {
                state.record_cut(Some((WorkKind::Connection, "request not read".into())))
            }
            (_, false) => {}
        }
        if activity == Activity::Owing {
            self.output = Output::default();
        }
        if matches!(activity, Activity::Owing | Activity::Endless | Activity::Exempt) {
            debts.set(Flag::Broken);
        }
        Some(Step::End)
    }
}
