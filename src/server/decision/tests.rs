//! A table of decisions, and a check of every kind of input.

use super::*;
use crate::Drain;
use crate::drain::{Move, Schedule, Status};
use crate::http::debts::Debt;
use crate::server::facts::Limits;

const HEAD: Duration = Duration::from_secs(30);
const HANDSHAKE: Duration = Duration::from_secs(10);
const DELAY: Duration = Duration::from_secs(12);
const DEBTS: [Debt; 7] = [
    Debt::Request,
    Debt::Upload,
    Debt::Chunk,
    Debt::Unclaimed,
    Debt::Subscription,
    Debt::Endless,
    Debt::Exempt,
];

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// The status of a drain that has work, after `change`.
fn status(change: impl FnOnce(&Drain)) -> Status {
    let drain = Drain::new();
    let _work = drain.admit();
    change(&drain);
    drain.state().status()
}

fn at(phase: Phase) -> Status {
    let drain = Drain::new();
    let _work = drain.admit().ok().filter(|_| phase != Phase::Drained);
    drain.advance(if phase == Phase::Drained { Phase::Draining } else { phase });
    assert_eq!(drain.phase(), phase);
    drain.state().status()
}

fn paused() -> Status {
    status(|drain| std::mem::forget(drain.maintenance("test")))
}

fn last_call() -> Status {
    status(|drain| {
        drain.advance(Phase::Cancelling);
        drain.state().make(Move::LastCall);
    })
}

fn cut() -> Status {
    status(Drain::cut)
}

/// An HTTP/1 connection whose one response has arrived.
fn idle(status: Status) -> Facts {
    let now = Instant::now();
    Facts {
        now,
        status,
        schedule: Schedule { closes_at: Some(now + DELAY), ..Schedule::default() },
        dismissed_at: now,
        limits: Limits { max_age: None, handshake: HANDSHAKE, head: HEAD },
        number: 0,
        protocol: Protocol::Http1,
        has_expired: false,
        is_picked: false,
        owes: Default::default(),
        has_output: false,
        may_trail: false,
        owed: 100,
        read: 10,
        written: 100,
        has_heard: false,
        is_blocked: false,
        is_closed: false,
        peek: Some(Peek { arrived: 10, sent: 100, acknowledged: 100 }),
    }
}

impl Facts {
    fn owing(mut self, debt: Debt) -> Self {
        self.owes[debt as usize] = true;
        self.has_output |= matches!(debt, Debt::Chunk | Debt::Unclaimed);
        self
    }

    fn over(self, protocol: Protocol) -> Self {
        Self { protocol, ..self }
    }

    fn with_unread(self) -> Self {
        Self { peek: self.peek.map(|peek| Peek { arrived: peek.arrived + 1, ..peek }), ..self }
    }

    fn with_unsent(self) -> Self {
        Self { peek: self.peek.map(|peek| Peek { sent: 99, acknowledged: 99, ..peek }), ..self }
    }
}

/// What becomes of a connection in a minute in which only time passes, and at which millisecond.
fn story(mut facts: Facts) -> String {
    let (start, mut events) = (facts.now, Vec::new());
    let mut course = Course { was_in_service: true, ..Course::default() };
    for turn in 0.. {
        assert!(turn < 10_000, "it spins: {course:?}");
        if facts.now >= start + ms(60_000) {
            break;
        }
        let next = Decision::new(course, &facts).unwrap();
        let is_fin = !facts.is_closed && matches!(next.course.stage, Stage::Closed(_));
        let loss = next.loss.map(|(name, _)| name.1);
        let happened = [
            (next.step == Step::GoAway).then_some("go away"),
            is_fin.then_some("FIN"),
            loss.as_deref(),
            (next.step == Step::End).then_some(if next.is_broken { "reset" } else { "end" }),
        ];
        let time = (facts.now - start).as_millis();
        events.extend(happened.into_iter().flatten().map(|event| format!("{event} {time}")));
        (course, facts.is_closed) = (next.course, facts.is_closed || is_fin);
        match (next.step, next.wake_at) {
            (Step::End, _) | (Step::Wait, None) => break,
            (Step::Wait, Some(at)) => (facts.now, facts.dismissed_at) = (at, at),
            (Step::GoAway, _) => facts.may_trail = false,
            (Step::PollAgain, _) => {}
        }
    }
    events.join(", ")
}

#[test]
fn each_kind_of_connection_has_its_story() {
    use Protocol::{Handshake, Http2, Unknown};

    let [serving, in_delay, closing, drained] =
        [Phase::Serving, Phase::LameDuck, Phase::Closing, Phase::Drained].map(at).map(idle);
    let [paused, last_call, cut] = [paused(), last_call(), cut()].map(idle);
    let picked = Facts { is_picked: true, ..serving };
    let calling = |facts: Facts| facts.over(Http2).owing(Debt::Request);
    let trailing = |facts: Facts| Facts { may_trail: true, ..facts }.owing(Debt::Upload);
    let table = [
        (serving, ""),
        (serving.over(Http2), ""),
        (serving.owing(Debt::Endless), ""),
        (trailing(serving), ""),
        (serving.over(Unknown), "FIN 30000, end 31000"),
        (Facts { has_heard: true, ..serving }, "FIN 30000, end 31000"),
        (Facts { written: 0, ..serving }, "FIN 30000, end 31000"),
        (serving.over(Handshake), "FIN 10000, end 10000"),
        (serving.over(Handshake).with_unread(), "FIN 20000, end 20000"),
        // The first wait shows where a stream stands, and the second that it has not moved.
        (Facts { has_expired: true, ..serving }.owing(Debt::Endless), "reset 3000"),
        (picked, "FIN 500, end 1500"),
        (picked.with_unread(), ""),
        (picked.with_unsent(), ""),
        (picked.over(Http2), "go away 0, FIN 1500, end 2500"),
        (paused, ""),
        (paused.over(Http2), "go away 500, FIN 30500, end 31500"),
        (paused.owing(Debt::Endless), "reset 3000"),
        (in_delay, ""),
        (in_delay.over(Http2), "go away 3000, FIN 33000, end 34000"),
        (calling(in_delay), "go away 5400"),
        (calling(in_delay).owing(Debt::Endless), "go away 3000"),
        (calling(in_delay).owing(Debt::Subscription), "go away 3000"),
        (closing, "FIN 500, end 1500"),
        (closing.with_unread(), ""),
        (closing.with_unsent(), ""),
        (Facts { has_heard: true, ..closing }, "FIN 1500, end 2500"),
        (closing.over(Http2), "go away 0, FIN 1500, end 2500"),
        (Facts { is_blocked: true, ..closing }.over(Http2), "go away 0, reset 1500"),
        (calling(closing), "go away 0"),
        (closing.owing(Debt::Upload), ""),
        (trailing(closing), "go away 1500"),
        (trailing(closing).with_unread(), ""),
        (closing.owing(Debt::Subscription), ""),
        (closing.owing(Debt::Endless), "reset 3000"),
        (closing.over(Http2).owing(Debt::Endless), "go away 0, FIN 1500, end 2500"),
        (closing.owing(Debt::Exempt), ""),
        (drained.owing(Debt::Exempt), "reset 1500"),
        (drained.over(Http2).owing(Debt::Exempt), "go away 0, FIN 1500, end 2500"),
        (last_call.owing(Debt::Subscription), "reset 1500"),
        (cut, "end 25"),
        (cut.with_unread(), "request not read 25, end 25"),
        (Facts { is_closed: true, ..cut }.with_unread(), "end 25"),
        (cut.over(Http2).with_unread(), "end 25"),
        (cut.owing(Debt::Request), "reset 25"),
        (cut.owing(Debt::Upload), "request not read 25, reset 25"),
        (cut.owing(Debt::Chunk), "response not delivered 25, reset 25"),
    ];
    for (row, (facts, expected)) in table.into_iter().enumerate() {
        assert_eq!(story(facts), expected, "row {row}: {facts:?}");
    }
}

#[test]
fn the_admission_lasts_until_what_was_on_its_way_has_been_read() {
    let closing = idle(at(Phase::Closing));
    let http2 = closing.over(Protocol::Http2).owing(Debt::Request);
    let told =
        |ago| Course { retirement: Retirement::Told(closing.now - ms(ago)), ..Course::default() };
    let table = [
        (idle(at(Phase::LameDuck)).owing(Debt::Request), 0, Admission::Open),
        (closing, 0, Admission::Open),
        (closing.owing(Debt::Request), 0, Admission::Over),
        (http2, 1499, Admission::Open),
        (http2, 1500, Admission::Over),
        (http2.with_unread(), 1500, Admission::CatchingUp(11)),
        (Facts { is_blocked: true, ..http2 }.with_unread(), 1500, Admission::Over),
    ];
    for (row, (facts, ago, expected)) in table.into_iter().enumerate() {
        assert_eq!(
            Decision::new(told(ago), &facts).unwrap().course.admission,
            expected,
            "row {row}"
        );
    }
}

#[test]
fn every_client_is_sent_away_between_the_first_quarter_of_the_delay_and_the_last() {
    let course = Course { was_in_service: true, ..Course::default() };
    let facts = idle(at(Phase::LameDuck)).over(Protocol::Http2);
    for number in 0..1000 {
        let planned = Decision::new(course, &Facts { number, ..facts }).unwrap().course.retirement;
        let Retirement::Planned(at, by) = planned else { panic!("{planned:?}") };
        assert!(facts.now + DELAY / 4 <= at && at < by && by < facts.now + DELAY * 3 / 4);
    }
}

#[test]
fn a_connection_that_was_made_in_the_delay_stays_until_the_second_round_or_else_until_closing() {
    let mut facts = idle(at(Phase::LameDuck)).over(Protocol::Http2);
    let (from, to) = (facts.now + DELAY, facts.now + DELAY * 2);
    facts.schedule.second_round = Some((from, to));
    let plan = |facts| Decision::new(Course::default(), &facts).unwrap().course.retirement;
    for number in 0..1000 {
        let Retirement::Planned(at, by) = plan(Facts { number, ..facts }) else { panic!() };
        assert!(from <= at && at <= from + DELAY / 2 && by == to);
    }
    assert_eq!(plan(Facts { now: from, ..facts }), Retirement::Unplanned);
    assert_eq!(plan(Facts { status: at(Phase::Serving), ..facts }), Retirement::Unplanned);
}

/// Every status and protocol, with each set of debts.
fn all_facts(sets: impl Iterator<Item = u8>) -> Vec<Facts> {
    use Phase::{Cancelling, Closing, Drained, LameDuck, Serving};
    use Protocol::{Handshake, Http1, Http2, Unknown};

    let phases = [Serving, LameDuck, Closing, Cancelling, Drained].map(at);
    let statuses = phases.into_iter().chain([paused(), last_call(), cut()]).map(idle);
    let kinds = statuses.flat_map(|it| [Handshake, Unknown, Http1, Http2].map(|p| it.over(p)));
    let mut all = Vec::new();
    for (set, facts) in sets.flat_map(|set| kinds.clone().map(move |facts| (set, facts))) {
        let debts = DEBTS.into_iter().enumerate().filter(|(nth, _)| set >> nth & 1 == 1);
        let facts = debts.fold(facts, |facts, (_, debt)| facts.owing(debt));
        all.extend((0..1 << 7).map(|bits: u8| {
            let bit = |nth: u8| bits >> nth & 1 == 1;
            let facts = if bit(5) { facts.with_unread() } else { facts };
            Facts {
                has_expired: bit(0),
                is_picked: bit(1),
                may_trail: bit(2),
                has_heard: bit(3),
                is_blocked: bit(4),
                ..if bit(6) { facts.with_unsent() } else { facts }
            }
        }));
    }
    all
}

/// The stages before a FIN. A wait may be for what the connection does now, or for what it did.
fn stages(facts: &Facts, was_told: bool) -> [Stage; 5] {
    let (past, future) = (facts.now - HEAD, facts.now + HEAD);
    let own = (facts.activity(), facts.time_allowed(was_told).unwrap_or(HEAD), facts.progress());
    let waiting = |reason, until| Stage::Waiting { reason, until, arrived: None };
    let other = waiting((Activity::Idle, ms(500), facts.owed), past);
    let last = if facts.status.is_cut() { Stage::Cut(past) } else { waiting(own, future) };
    [Stage::Open, other, waiting(own, past), waiting(own, facts.now), last]
}

/// This states the promise in its own terms, and does not ask `Facts::activity`.
fn check(course: Course, facts: &Facts) {
    let owes = |debt| facts.owes[debt as usize];
    let is_owed = owes(Debt::Request)
        || owes(Debt::Upload)
        || facts.has_output
        || (owes(Debt::Subscription) && !facts.status.has_last_call());
    let next = Decision::new(course, facts).unwrap();
    let closes = next.step == Step::End || matches!(next.course.stage, Stage::Closed(_));
    let holds = if facts.status.is_cut() {
        // A request's guard reports that request.
        let is_lost = facts.has_output || owes(Debt::Upload);
        !closes || ((next.loss.is_some() || !is_lost) && (next.is_broken || !is_owed))
    } else {
        let peek = facts.peek.unwrap();
        let is_idle = facts.owes == [false; DEBTS.len()] && !facts.has_heard;
        let is_known = matches!(facts.protocol, Protocol::Http1 | Protocol::Http2);
        let has_unsent = is_known && is_idle && peek.sent < facts.owed;
        let has_unread = is_known && is_idle && peek.arrived > facts.read && !facts.is_blocked;
        // No timer closes a connection by itself.
        let is_blind = || Decision::new(course, &Facts { peek: None, ..*facts }).is_some();
        next.loss.is_none() && !(closes && (is_owed || has_unsent || has_unread || is_blind()))
    };
    assert!(holds, "{course:#?}\n{facts:#?}\n{next:#?}");
}

#[test]
fn no_connection_that_is_owed_something_is_closed_before_the_cut_whatever_its_debts() {
    for facts in all_facts(0..1 << DEBTS.len()) {
        let (retirement, stage) = (Retirement::Told(facts.now - HEAD), stages(&facts, true)[2]);
        check(Course { stage, retirement, ..Course::default() }, &facts);
    }
}

#[test]
fn nor_is_one_whatever_its_course() {
    use Retirement::{Due, Planned, Queued, Told, Unplanned};

    for facts in all_facts((0..DEBTS.len()).map(|nth| 1 << nth).chain([0])) {
        let (past, future) = (facts.now - HEAD, facts.now + HEAD);
        let planned = [Unplanned, Planned(future, future), Planned(past, future)];
        for retirement in planned.into_iter().chain([Due(past), Due(future), Queued, Told(past)]) {
            for stage in stages(&facts, matches!(retirement, Queued | Told(_))) {
                let course = Course { stage, retirement, ..Course::default() };
                let admission = Admission::CatchingUp(11);
                check(course, &facts);
                check(
                    Course { admission, was_in_service: true, has_moved: true, ..course },
                    &facts,
                );
            }
        }
    }
}

#[test]
fn refusals_do_not_keep_an_http2_connection_busy_once_the_work_has_ended() {
    let activity = |phase| idle(at(phase)).over(Protocol::Http2).owing(Debt::Exempt).activity();
    assert!(activity(Phase::Draining) == Activity::Exempt);
    assert!(activity(Phase::Drained) == Activity::Idle);
}
