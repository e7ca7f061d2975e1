//! Checks the real `src/drain` and `Debts` under every interleaving, by compiling them against loom's primitives.

#[macro_use]
#[path = "../../src/macros.rs"]
#[allow(unused_macros, reason = "the layers are not here")]
mod macros;

#[path = "../../src/http/debts.rs"]
#[allow(dead_code, reason = "the rest of the crate is not here to use it")]
mod debts;
#[path = "../../src/drain/mod.rs"]
#[allow(dead_code, unused_imports, reason = "the rest of the crate is not here to use it")]
mod drain;
mod sync;

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Wake, Waker};

use loom::future::block_on;
use loom::sync::atomic::AtomicBool;
use loom::thread;

use crate::debts::{Debt, Debts, Flag, Token};
use crate::drain::{
    Drain, Gate, Guard, Link, LinkKind, Move, Phase, ReadinessHold, Unready, Until,
};

fn model(scenario: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(3);
    builder.check(scenario);
}

/// Work that writes something, and a closer that must see the write if the work was let in.
/// The flag is Relaxed, so only the drain can order the two.
#[derive(Clone, Default)]
struct Resource(std::sync::Arc<AtomicBool>);

impl Resource {
    fn work<G, E>(&self, guard: Result<G, E>) -> bool {
        guard.map(|_guard| self.0.store(true, Relaxed)).is_ok()
    }

    fn close_after(&self, drain: &Drain) -> bool {
        drain.start();
        block_on(drain.drained());
        self.0.load(Relaxed)
    }
}

/// Races `work` on another thread against the stop of `drain`.
fn race(drain: &Drain, work: impl FnOnce(&Resource) -> bool + Send + 'static) {
    let resource = Resource::default();
    let worker = thread::spawn({
        let resource = resource.clone();
        move || work(&resource)
    });
    let seen = resource.close_after(drain);
    assert_eq!(worker.join().unwrap(), seen, "work ran that drained() did not wait for");
    assert_eq!((drain.phase(), drain.in_flight()), (Phase::Drained, 0));
}

#[test]
fn admit_against_start() {
    model(|| {
        let drain = Drain::new();
        let gate = Gate::new(&drain);
        race(&drain, move |resource| resource.work(gate.clone().admit()));
    });
}

#[test]
fn the_last_drop_against_a_waiter() {
    model(|| {
        let drain = Drain::new();
        let guard = drain.admit();
        drain.start();
        race(&drain, move |resource| resource.work(guard));
    });
}

#[test]
fn clone_against_drained() {
    model(|| {
        let drain = Drain::new();
        let guard = drain.admit().unwrap();
        race(&drain, move |resource| {
            let clone = guard.clone();
            drop(guard);
            resource.work(Ok::<_, ()>(clone))
        });
    });
}

#[test]
fn tracking_against_drained() {
    model(|| {
        let drain = Drain::new();
        let handle = drain.clone();
        race(&drain, move |resource| resource.work(handle.guard()));
    });
}

#[test]
fn admitted_work_can_always_track_more() {
    model(|| {
        let drain = Drain::new();
        let (handle, request) = (drain.clone(), drain.admit());
        race(&drain, move |resource| {
            let task = handle.guard().expect("tracking failed under a live guard");
            drop(request);
            resource.work(Ok::<_, ()>(task))
        });
    });
}

#[test]
fn a_childs_work_against_its_parent() {
    model(|| {
        let parent = Drain::new();
        let child = parent.child();
        race(&parent, move |resource| resource.work(child.admit()));
    });
}

#[test]
fn a_new_child_against_its_parent() {
    model(|| {
        let parent = Drain::new();
        let handle = parent.clone();
        let maker = thread::spawn(move || handle.child());
        parent.start();
        let child = maker.join().unwrap();
        assert_eq!([parent.phase(), child.phase()], [Phase::Drained; 2]);
    });
}

#[test]
fn a_parked_caller_against_start() {
    model(|| {
        let drain = Drain::new();
        let mut gate = Gate::new(&drain);
        let starter = thread::spawn(move || drain.start());
        let never_ready = |_: &mut Context<'_>| Poll::<Result<(), ()>>::Pending;
        assert!(
            block_on(std::future::poll_fn(|cx| gate.poll_ready(cx, Phase::Draining, never_ready)))
                .is_ok()
        );
        starter.join().unwrap();
    });
}

#[test]
fn tracked_work_against_the_cut() {
    model(|| {
        let drain = Drain::new();
        let work = drain.track("work", std::future::pending::<()>()).unwrap();
        let cutter = thread::spawn(move || drain.cut());
        assert!(block_on(work).is_err());
        cutter.join().unwrap();
    });
}

/// The listener hands over to its last connection, so the two counts are never zero together.
#[test]
fn the_last_connection_against_disconnected() {
    for drain_of in [Drain::clone, Drain::child] {
        model(move || {
            let (drain, socket) = (Drain::new(), Resource::default());
            let (own, written) = (drain_of(&drain), socket.clone());
            let listener = Link::new(own.state(), LinkKind::Intake);
            drain.advance(Phase::Closing);
            let server = thread::spawn(move || {
                let connection = Link::new(own.state(), LinkKind::Connection);
                drop(listener);
                written.work(Ok::<_, ()>(connection));
            });
            block_on(drain.disconnected());
            assert!(socket.0.load(Relaxed), "a connection was still open");
            server.join().unwrap();
        });
    }
}

#[test]
fn a_pending_request_against_the_cut() {
    model(|| {
        let drain = Drain::new();
        drain.state().make(Move::Supervise);
        let mut request = drain.admit().unwrap();
        let cutter = thread::spawn(move || drain.cut());
        block_on(std::future::poll_fn(|cx| {
            if request.is_cut() {
                return Poll::Ready(());
            }
            request.listen_as_request(cx);
            Poll::Pending
        }));
        cutter.join().unwrap();
        assert_eq!(request.state().in_flight(), 1);
    });
}

/// Any change of readiness can be the one that notices the end of maintenance.
#[test]
fn the_end_of_maintenance_against_a_readiness_hold() {
    model(|| {
        let drain = Drain::new();
        let handle = drain.clone();
        let holder = thread::spawn(move || handle.hold_readiness("warming up"));
        let maintenance = ReadinessHold::new(drain.state(), &"compacting", Unready::Maintenance);
        let worker = std::sync::Arc::new(Woken::default());
        let mut resumed = drain.until(Until::RESUMED);
        let waker = Waker::from(worker.clone());
        assert!(Pin::new(&mut resumed).poll(&mut Context::from_waker(&waker)).is_pending());
        drop(maintenance);
        let _hold = holder.join().unwrap();
        assert!(worker.0.load(Relaxed), "the worker sleeps on");
    });
}

#[derive(Default)]
struct Woken(std::sync::atomic::AtomicBool);

impl Wake for Woken {
    fn wake(self: std::sync::Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// A connection's task that missed the last settlement would sleep until the cut.
#[test]
fn watch_against_settle() {
    for count in [1, 2] {
        model(move || {
            let debts = sync::Arc::new(Debts::new(Drain::new().state(), None));
            let tokens: Vec<_> = (0..count).map(|_| Token::new(&debts, Debt::Request)).collect();
            for token in tokens {
                thread::spawn(move || drop(token));
            }
            block_on(std::future::poll_fn(|cx| {
                debts.watch(cx.waker());
                if debts.owes(Debt::Request) { Poll::Pending } else { Poll::Ready(()) }
            }));
            assert!(debts.is(Flag::Queued), "the response would be taken for written");
        });
    }
}
