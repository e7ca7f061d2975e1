//! When a connection is told to go, when it has admitted all that it will, and when it closes.
//!
//! [`Decision::new`] is a function of plain values. It reads no clock and no socket, and changes
//! nothing. Three things move, and together they are a connection's [`Course`]:
//!
//! ```text
//! Stage       Open ◀──▶ Waiting ──▶ Closed ──▶ the end         any ──▶ Cut ──▶ the end
//!               the client's  the time is up,  the client has     the drain   its last writes
//!               move, with a  and the socket   closed, or has     is cut      have had their
//!               time limit    is empty: FIN    had its time                   time
//!
//! Retirement  Unplanned ──▶ Planned ──▶ Due ──▶ Queued ──▶ Told
//!               an age limit,  the moment,  no stream  hyper has written the GOAWAY. HTTP/1 says
//!               a stop or      or Closing   is open    `Connection: close` from `Due` on
//!               maintenance
//!
//! Admission   Open ──▶ CatchingUp ──▶ Over
//!               the client has had     what had arrived by then has been read. HTTP/1 is over
//!               time to hear a GOAWAY  as soon as it has a request, or is closed
//! ```
//!
//! A deadline never closes a connection by itself, because the process may not have run while it
//! passed. It only leads to a peek at the socket, and that decides.

use std::time::Duration;

use tokio::time::Instant;

use super::facts::{Activity, Facts, Loss, Protocol};
use super::io::Peek;
use crate::Phase;
use crate::drain::scatter;
use crate::socket::timeouts::{KERNEL_CHECK, LAST_WRITE, LingerTimeouts, peer_wait};

/// What the task does next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Step {
    #[default]
    Wait,
    PollAgain,
    /// Start hyper's graceful shutdown.
    GoAway,
    /// Drop hyper's connection.
    End,
}

/// All that one decision leaves for the next.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Course {
    pub(super) stage: Stage,
    pub(super) retirement: Retirement,
    pub(super) admission: Admission,
    /// The drain was in service at the last decision. If it was not when the connection was made,
    /// the client has probably been sent away once, and the load balancer has sent it back. Sending
    /// it away at once would only make it spin, so it stays until the second round.
    pub(super) was_in_service: bool,
    /// An endless HTTP/2 response has moved since a wait last ran out.
    pub(super) has_moved: bool,
    /// What the kernel said then.
    pub(super) last_peek: Option<Peek>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) enum Stage {
    #[default]
    Open,
    /// It starts again when its reason changes. `arrived` is the input when the time ran out.
    Waiting { reason: (Activity, Duration, u64), until: Instant, arrived: Option<u64> },
    /// The FIN has been sent. hyper reads on until then, to count the requests that crossed it.
    Closed(Instant),
    /// The responses that tell of the cut can be written until then.
    Cut(Instant),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Retirement {
    #[default]
    Unplanned,
    /// An HTTP/2 client is told at a quiet moment between these two, or else at the second.
    Planned(Instant, Instant),
    Due(Instant),
    Queued,
    Told(Instant),
}

/// Until it is over, the connection keeps the drain from `Draining`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Admission {
    #[default]
    Open,
    CatchingUp(u64),
    Over,
}

#[derive(Debug, Default)]
pub(super) struct Decision {
    pub(super) course: Course,
    pub(super) step: Step,
    /// When to decide again, if nothing else happens.
    pub(super) wake_at: Option<Instant>,
    /// The client is still at work, so the connection cannot make room.
    pub(super) is_spared: bool,
    /// The connection must not end in a way that looks deliberate.
    pub(super) is_broken: bool,
    pub(super) loss: Option<Loss>,
}

/// Whatever returns an `Option` is `None` if it takes a peek, and the facts have none.
impl Decision {
    pub(super) fn new(course: Course, facts: &Facts) -> Option<Self> {
        let mut this = Self { course, ..Self::default() };
        this.step = if facts.status.is_cut() {
            this.after_cut(facts)?
        } else if let step @ (Step::PollAgain | Step::GoAway) = this.retire(facts) {
            step
        } else {
            this.close_admission(facts)?;
            this.wait_for_client(facts)?
        };
        Some(this)
    }

    fn wait_until(&mut self, deadline: Instant) -> Step {
        self.wake_at = Some(self.wake_at.map_or(deadline, |at| at.min(deadline)));
        Step::Wait
    }

    /// Tells the client to reconnect, once it is time to.
    fn retire(&mut self, facts: &Facts) -> Step {
        use Retirement::{Due, Planned, Queued, Told, Unplanned};

        self.plan_retirement(facts);
        let (now, is_http2) = (facts.now, facts.is_http2());
        let is_urgent = facts.status.reached(Phase::Closing) || (is_http2 && facts.is_picked);
        let (next, step) = match self.course.retirement {
            Told(at) => (Told(at), Step::Wait),
            Queued => (Told(now), Step::Wait),
            Unplanned if !is_urgent => (Unplanned, Step::Wait),
            Planned(at, by) if !is_urgent && now < at => (Planned(at, by), self.wait_until(at)),
            // From `Due` on the debts are watched, so they have to be read again.
            Planned(_, by) if !is_urgent => (Due(by), Step::PollAgain),
            Due(by) if !is_urgent && now < by && facts.may_get_quiet() => {
                (Due(by), self.wait_until(by))
            }
            _ if is_http2 => (Queued, Step::GoAway),
            _ if facts.protocol == Protocol::Http1 => (Told(now), Step::Wait),
            // It is told once it has said what it speaks.
            _ => (Due(now), Step::Wait),
        };
        self.course.retirement = next;
        step
    }

    /// The first quarter of the delay is left for the load balancer to notice. Clients are gone by
    /// the last quarter, in which their requests would pass for the balancer's. A slower balancer
    /// sends some back, and they go in a second round. Those that come back again stay until `Closing`.
    fn plan_retirement(&mut self, facts: &Facts) {
        let course = &mut self.course;
        course.was_in_service |= facts.status.is_in_service();
        let Some(delay) = facts.delay() else { return };
        let (at, by) = if std::mem::take(&mut course.was_in_service) {
            let at = facts.now + delay / 4 + scatter(delay / 4, facts.number);
            (at, at + delay / 5)
        } else {
            let Some((from, to)) = facts.second_round() else { return };
            (from + scatter((to - from) / 2, facts.number), to)
        };
        course.retirement = match course.retirement {
            Retirement::Unplanned => Retirement::Planned(at, by),
            Retirement::Planned(from, to) => Retirement::Planned(at.min(from), by.min(to)),
            Retirement::Due(to) => Retirement::Due(by.min(to)),
            begun => begun,
        };
    }

    /// Ends the admission once every request that the client sent before it heard of the close has
    /// been admitted.
    fn close_admission(&mut self, facts: &Facts) -> Option<()> {
        match (self.course.admission, self.course.retirement) {
            _ if !facts.status.reached(Phase::Closing) => {}
            (Admission::Open, Retirement::Told(at)) if facts.is_http2() => {
                let heard_at = at + peer_wait(&facts.schedule);
                if facts.now < heard_at {
                    self.wait_until(heard_at);
                } else {
                    self.course.admission = Admission::CatchingUp(facts.peek?.arrived);
                }
            }
            (Admission::Open, _) if facts.has_exchange() => self.course.admission = Admission::Over,
            _ => {}
        }
        // hyper stops reading from a client that does not read.
        if let Admission::CatchingUp(through) = self.course.admission
            && (facts.read >= through || facts.is_blocked)
        {
            self.course.admission = Admission::Over;
        }
        Some(())
    }

    fn wait_for_client(&mut self, facts: &Facts) -> Option<Step> {
        let (activity, now) = (facts.activity(), facts.now);
        if let Stage::Closed(until) = self.course.stage {
            let is_over = now >= until && !facts.has_unread_request()?;
            return Some(if is_over {
                Step::End
            } else {
                self.wait_until(until.max(now + KERNEL_CHECK))
            });
        }
        let is_told = matches!(self.course.retirement, Retirement::Told(_));
        let Some(allowed) = facts.time_allowed(is_told) else {
            self.course.stage = Stage::Open;
            return Some(Step::Wait);
        };
        let reason = (activity, allowed, facts.progress());
        if let Stage::Waiting { reason: known, until, arrived } = self.course.stage
            && known == reason
        {
            if now < until {
                return Some(self.wait_until(until));
            }
            let peek = facts.peek?;
            // hyper closes now if it has had the trailers, and else when the upload ends.
            if activity == Activity::Trailing && peek.arrived == facts.read {
                return Some(Step::GoAway);
            }
            self.is_spared = activity == Activity::Trailing || self.is_reading(facts, peek);
            if !self.is_spared {
                let first = arrived.unwrap_or(peek.arrived);
                self.course.stage = Stage::Waiting { reason, until, arrived: Some(first) };
                // HTTP/2 input can go on for ever, so only what had come by the first peek counts.
                let arrived = if facts.is_http2() { first } else { peek.arrived };
                return Some(self.close(facts, until, arrived));
            }
        }
        let until = facts.deadline(allowed);
        self.course.stage = Stage::Waiting { reason, until, arrived: None };
        Some(self.wait_until(until))
    }

    /// Notes how far the client has read. Returns whether it is to get more time, because a response
    /// is still on its way or the end of a stream is really being read.
    fn is_reading(&mut self, facts: &Facts, peek: Peek) -> bool {
        let (course, activity, status) = (&mut self.course, facts.activity(), facts.status);
        let last = course.last_peek.replace(peek);
        // After the last of a response has been sent, the client gets one more wait to act on it.
        let is_undelivered = |peek: Peek| activity == Activity::Idle && peek.sent < facts.owed;
        if is_undelivered(peek) || last.is_some_and(is_undelivered) {
            // An HTTP/1 client that is still reading has no other request on the way.
            let is_silent = !facts.is_http2() && peek.arrived == facts.read;
            if is_silent && is_undelivered(peek) && status.reached(Phase::Closing) {
                course.admission = Admission::Over;
            }
            return true;
        }
        let is_leaving =
            activity == Activity::Endless || (activity == Activity::Idle && facts.is_blocked);
        let has_moved = match facts.is_http2() {
            true => std::mem::take(&mut course.has_moved),
            false => last.is_none_or(|last| last.acknowledged != peek.acknowledged),
        };
        is_leaving && has_moved && !status.has_notice_of_cut() && !status.has_last_call()
    }

    /// The client's time ran out at `due`. Its input has to be read as far as `arrived`.
    fn close(&mut self, facts: &Facts, due: Instant, arrived: u64) -> Step {
        self.is_broken = facts.is_blocked || (!facts.is_http2() && facts.has_exchange());
        if self.is_broken {
            return Step::End;
        }
        // A step of the user's own may never read, and then it has the handshake's time once more.
        let is_handshake = facts.protocol == Protocol::Handshake;
        if facts.read < arrived && (!is_handshake || facts.now < due + facts.limits.handshake) {
            return self.wait_until(facts.now + KERNEL_CHECK);
        }
        self.course.admission = Admission::Over;
        self.course.stage = Stage::Closed(facts.now + LingerTimeouts::AFTER_IDLING.limit);
        // A handshake cannot read on after the FIN.
        if is_handshake { Step::End } else { Step::PollAgain }
    }

    fn after_cut(&mut self, facts: &Facts) -> Option<Step> {
        let until = match self.course.stage {
            Stage::Cut(until) => until,
            _ => facts.now + LAST_WRITE,
        };
        self.course.stage = Stage::Cut(until);
        if facts.now < until {
            return Some(self.wait_until(until));
        }
        (self.loss, self.is_broken) = (facts.loss()?, facts.has_exchange());
        Some(Step::End)
    }
}

#[cfg(test)]
mod tests;
