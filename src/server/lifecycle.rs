//! Gathers a connection's [`Facts`] after each poll of hyper, and acts on the [`Decision`].

use std::sync::Arc;
use std::task::Context;

use tokio::time::Instant;

use super::decision::{Admission, Course, Decision, Retirement, Stage, Step};
use super::facts::{Activity, Facts, Limits, Protocol};
use super::io::Wire;
use super::room::Slot;
use crate::drain::{Hold, Link, LinkKind, Schedule, Status, Watcher};
use crate::http::debts::{Debt, Debts, Flag};
use crate::socket::timeouts::Alarm;

/// The most that h2 and rustls buffer between them. Output past that is no part of a response that
/// had been queued before it, but answers to PINGs.
const HTTP2_BUFFERS: u64 = 256 * 1024;

/// How far the output that has to arrive goes.
#[derive(Default)]
struct Output {
    owed: u64,
    /// Where the output stood before the latest poll.
    before_poll: u64,
    /// Some of it is still in hyper's buffers. This is where the output stood when that began.
    unflushed: Option<u64>,
}

pub(super) struct Lifecycle {
    pub(super) wire: Arc<Wire>,
    debts: Arc<Debts>,
    pub(super) protocol: Protocol,
    limits: Limits,
    number: u32,
    course: Course,
    output: Output,
    /// Nothing is timed or planned, so a poll while serving has nothing to decide.
    is_quiet: bool,
    /// hyper is about to discard the rest of an upload that the app has dropped.
    is_discarding: bool,
    /// The client may still be sending something that nobody reads.
    pub(super) may_be_sending: bool,
    /// An upload can outlive its request's guard, so this keeps the hooks waiting for it.
    uploads: Option<Hold>,
    admitting: Option<Link>,
    watcher: Watcher,
    alarm: Alarm,
    pub(super) slot: Slot,
    /// The exit waits for this. It is not in what handlers share, because they may keep that.
    _open: Link,
}

/// What runs around every poll.
impl Lifecycle {
    pub(super) fn new(wire: Arc<Wire>, limits: Limits, number: u32, slot: Slot) -> Self {
        let debts = wire.debts.clone();
        let (state, age) = (debts.state(), debts.expires_at.zip(limits.max_age));
        let retirement =
            age.map(|(at, age)| Retirement::Planned(at, at + age / 10)).unwrap_or_default();
        let was_in_service = state.status().is_in_service();
        Self {
            protocol: Protocol::Unknown,
            limits,
            number,
            course: Course { retirement, was_in_service, ..Course::default() },
            output: Output::default(),
            is_quiet: false,
            is_discarding: false,
            may_be_sending: false,
            uploads: None,
            admitting: Some(Link::new(state, LinkKind::Admitting)),
            watcher: Watcher::new(state),
            alarm: Alarm::default(),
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
            self.output.unflushed = Some(self.output.before_poll);
        }
        if self.debts.take(Flag::Abandoned) {
            (self.is_discarding, self.may_be_sending, self.is_quiet) = (true, true, false);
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
        self.admitting = None;
        self.uploads = None;
        self.alarm = Alarm::default();
        self.owed()
    }
}

/// What runs only when there is something to decide.
impl Lifecycle {
    #[inline(never)]
    fn decide(&mut self, status: Status, cx: &mut Context<'_>) -> Step {
        if !status.is_in_service() || self.debts.is(Flag::Retiring) {
            self.debts.watch(cx.waker());
        }
        self.follow_uploads(status);
        let mut facts = self.facts(status);
        // An HTTP/2 connection also writes for no request.
        let answered = if facts.is_http2() { self.output.owed } else { facts.written };
        let is_in_use = facts.activity() != Activity::Idle || answered > self.output.before_poll;
        self.slot.keep_place(is_in_use && !facts.is_closed, cx.waker());
        facts.is_picked = !is_in_use && self.slot.is_picked();
        // What another task has done since the poll began needs one more poll.
        if self.debts.is(Flag::Queued) || self.debts.is(Flag::Abandoned) {
            return Step::PollAgain;
        }
        self.course.has_moved |= self.debts.take(Flag::Moved);
        loop {
            match Decision::new(self.course, &facts) {
                Some(decision) => return self.act(decision, &facts, cx),
                None => facts.peek = Some(self.wire.peek()),
            }
        }
    }

    fn facts(&self, status: Status) -> Facts {
        let (debts, wire, now) = (&self.debts, &self.wire, Instant::now());
        let (state, owes) = (debts.state(), debts.all());
        let has_expired = debts.expires_at.is_some_and(|at| now >= at);
        // The drain's times lie behind a lock, which a request must not take.
        let is_leaving = !status.is_in_service() || has_expired || self.slot.is_picked();
        let is_queued = owes[Debt::Chunk as usize] || owes[Debt::Unclaimed as usize];
        Facts {
            now,
            status,
            schedule: if is_leaving { state.schedule() } else { Schedule::default() },
            dismissed_at: if is_leaving { state.all_dismissed_at(now) } else { now },
            limits: self.limits,
            number: self.number,
            protocol: self.protocol,
            has_expired,
            is_picked: false,
            owes,
            has_output: (is_queued || self.output.unflushed.is_some())
                && wire.cancelled_from().is_none(),
            may_trail: debts.is(Flag::Chunked),
            owed: self.owed(),
            read: wire.read(),
            written: wire.written(),
            has_heard: wire.has_heard(),
            is_blocked: wire.is_blocked(),
            is_closed: wire.is_closed(),
            peek: None,
        }
    }

    fn act(&mut self, decision: Decision, facts: &Facts, cx: &mut Context<'_>) -> Step {
        let Decision { course, step, wake_at, is_spared, is_broken, loss } = decision;
        let (debts, state) = (&self.debts, self.debts.state());
        if !matches!(course.retirement, Retirement::Unplanned | Retirement::Planned(..)) {
            debts.set(Flag::Retiring);
        }
        if let Stage::Closed(_) = course.stage {
            self.wire.close();
        }
        self.admitting.take_if(|_| course.admission == Admission::Over);
        self.slot.keep_place(is_spared, cx.waker());
        if is_broken {
            debts.set(Flag::Broken);
        }
        match loss {
            Some((name, true)) => state.record_suspected(&name),
            Some((name, false)) => state.record_cut(Some(name)),
            None => {}
        }
        match (step, facts.activity()) {
            (Step::GoAway, Activity::Trailing) => _ = debts.take(Flag::Chunked),
            // The report has it now, so the linger must not add it again.
            (Step::End, Activity::Owing | Activity::Trailing) if facts.status.is_cut() => {
                self.output = Output::default();
            }
            _ => {}
        }
        self.course = course;
        self.is_quiet = facts.status.is_in_service()
            && matches!((course.stage, course.retirement), (Stage::Open, Retirement::Unplanned));
        wake_at.inspect(|&at| self.alarm.ring_by(at));
        self.alarm.arm(cx);
        step
    }

    fn owed(&self) -> u64 {
        self.output.owed.min(self.wire.cancelled_from().unwrap_or(u64::MAX))
    }

    fn follow_uploads(&mut self, status: Status) {
        let is_uploading = self.debts.owes(Debt::Upload);
        if std::mem::take(&mut self.is_discarding) || is_uploading {
            self.wire.claim_input();
        }
        // It is kept between uploads, because the drain may start before this task next runs.
        if is_uploading && self.uploads.is_none() {
            self.uploads = self.debts.state().hold();
        } else if !is_uploading && status.is_stopping() {
            self.uploads = None;
        }
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::task::Waker;
    use std::time::Duration;

    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::UnixStream;

    use super::super::accept::Stream;
    use super::super::io::Accepted;
    use super::super::room::Slots;
    use super::*;
    use crate::http::debts::Token;
    use crate::{Drain, Phase};

    fn connect(drain: &Drain, protocol: Protocol) -> (Lifecycle, Accepted, UnixStream) {
        let (server, client) = UnixStream::pair().unwrap();
        let wire = Arc::new(Wire::new(Debts::new(drain.state(), None), Stream::Unix(server), None));
        let limits = Limits { max_age: None, handshake: Duration::MAX, head: Duration::MAX };
        let (io, slot) = (Accepted::new(&wire, None), Arc::new(Slots::new(1)).take());
        (Lifecycle { protocol, ..Lifecycle::new(wire, limits, 0, slot) }, io, client)
    }

    #[tokio::test]
    async fn what_a_poll_has_written_is_owed_if_a_response_or_an_http2_chunk_was_handed_over() {
        for (protocol, debt, owed) in [
            (Protocol::Http1, Debt::Request, 5),
            (Protocol::Http2, Debt::Chunk, 5),
            // The stream's own task has queued this, and the poll may have come too early for it.
            (Protocol::Http2, Debt::Request, 0),
        ] {
            let (mut lifecycle, mut io, _client) = connect(&Drain::new(), protocol);
            drop(Token::new(&lifecycle.debts, debt));
            io.write_all(b"hello").await.unwrap();
            lifecycle.note_output();
            assert_eq!(lifecycle.owed(), owed, "{protocol:?}");
        }
    }

    #[tokio::test]
    async fn answers_to_pings_do_not_keep_an_http2_response_owed() {
        let (mut lifecycle, mut io, mut client) = connect(&Drain::new(), Protocol::Http2);
        io.write_all(b"earlier").await.unwrap();
        lifecycle.output.unflushed = Some(lifecycle.wire.written());
        let mut read = 0;
        while lifecycle.wire.written() <= 2 * HTTP2_BUFFERS {
            let unread = usize::try_from(lifecycle.wire.written() - read).unwrap();
            read += client.read_exact(&mut vec![0; unread]).await.unwrap() as u64;
            io.write_all(&[0]).await.unwrap();
            while io.write(&[0; 4096]).now_or_never().is_some() {}
            lifecycle.note_output();
        }
        assert!(lifecycle.wire.is_blocked() && lifecycle.output.unflushed.is_none());
    }

    #[tokio::test]
    async fn what_another_task_did_during_a_poll_takes_one_more() {
        for flag in [Flag::Queued, Flag::Abandoned] {
            let (mut lifecycle, ..) = connect(&Drain::new(), Protocol::Http2);
            lifecycle.debts.set(flag);
            assert_eq!(lifecycle.step(&mut Context::from_waker(Waker::noop())), Step::PollAgain);
        }
    }

    #[tokio::test]
    async fn output_stays_owed_when_a_connection_ends_unless_the_cut_has_reported_it() {
        for (is_cut, owed) in [(false, 5), (true, 0)] {
            let drain = Drain::new();
            let (mut lifecycle, ..) = connect(&drain, Protocol::Http2);
            let _request = Token::new(&lifecycle.debts, Debt::Request);
            lifecycle.output.owed = 5;
            is_cut.then(|| drain.cut());
            let facts = lifecycle.facts(drain.state().status());
            let end = Decision { step: Step::End, ..Decision::default() };
            lifecycle.act(end, &facts, &mut Context::from_waker(Waker::noop()));
            assert_eq!(lifecycle.owed(), owed);
        }
    }

    #[tokio::test]
    async fn an_upload_keeps_the_drain_waiting_until_it_ends() {
        let drain = Drain::new();
        let (mut lifecycle, ..) = connect(&drain, Protocol::Http1);
        let upload = Token::new(&lifecycle.debts, Debt::Upload);
        let mut look = || {
            lifecycle.follow_uploads(drain.state().status());
            drain.phase()
        };
        look();
        drain.start();
        assert_eq!(look(), Phase::Draining);
        drop(upload);
        assert_eq!(look(), Phase::Drained);
    }
}
