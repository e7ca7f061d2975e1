use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Barrier, mpsc};
use std::task::Poll;

use tower_drain::{Drain, Draining, Phase};

use crate::support::{Task, now, soon};

const BEFORE_DRAINED: [Phase; 4] =
    [Phase::LameDuck, Phase::Closing, Phase::Draining, Phase::Cancelling];

#[test]
fn admitted_work_is_always_counted_before_drained() {
    for _ in 0..200 {
        let (drain, barrier, admitted_late) = (Drain::new(), Barrier::new(2), AtomicUsize::new(0));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                barrier.wait();
                for _guard in std::iter::from_fn(|| drain.admit().ok()).take(10_000) {
                    admitted_late.fetch_add((drain.phase() == Phase::Drained).into(), SeqCst);
                }
            });
            barrier.wait();
            drain.start();
        });
        assert_eq!((admitted_late.load(SeqCst), drain.phase()), (0, Phase::Drained));
    }
}

#[test]
fn drained_needs_both_the_start_and_a_count_of_zero() {
    let (drain, task) = (Drain::new(), Task::default());
    let mut drained = drain.drained();
    drop(drain.admit());
    assert!(task.poll(&mut drained).is_pending());

    let guard = drain.admit().unwrap();
    drain.start();
    assert!(task.was_woken());
    assert!(task.poll(&mut drained).is_pending());

    drop(guard);
    assert!(task.was_woken());
    assert!(task.poll(&mut drained).is_ready());
}

#[test]
fn drained_is_final() {
    let drain = Drain::new();
    drain.start();
    assert_eq!(drain.guard().unwrap_err(), Draining::new());
    drain.advance(Phase::LameDuck);
    drain.cut();
    assert_eq!((drain.phase(), drain.in_flight()), (Phase::Drained, 0));
}

#[tokio::test(start_paused = true)]
async fn any_number_of_tasks_can_await_drained_and_some_can_give_up() {
    let drain = Drain::new();
    let guard = drain.admit().unwrap();
    let waiters: Vec<_> = (0..100).map(|_| tokio::spawn(drain.drained())).collect();
    tokio::task::yield_now().await;
    waiters.iter().step_by(2).for_each(|waiter| waiter.abort());
    drain.start();
    tokio::task::yield_now().await;
    drop(guard);
    let results = soon(futures_util::future::join_all(waiters)).await;
    assert_eq!(results.iter().filter(|result| result.is_ok()).count(), 50);
}

#[test]
fn a_wait_wakes_the_task_that_polled_it_last_and_forgets_it_when_dropped() {
    let (drain, first, second) = (Drain::new(), Task::default(), Task::default());
    let mut wait = drain.reached(Phase::Closing);
    assert!(first.poll(&mut wait).is_pending() && second.poll(&mut wait).is_pending());
    drain.advance(Phase::LameDuck);
    assert!(second.was_woken() && !first.was_woken());
    drop(wait);
    assert!(!first.is_registered() && !second.is_registered());
}

#[test]
fn a_wait_does_not_resolve_just_because_the_handles_are_gone() {
    let mut drained = Drain::new().drained();
    assert!(Task::default().poll(&mut drained).is_pending());
}

#[test]
fn phases_only_move_forward_and_each_has_a_future() {
    let (drain, task) = (Drain::new(), Task::default());
    let _guard = drain.admit().unwrap();
    assert_eq!(drain.phase(), Phase::Serving);
    now(drain.reached(Phase::Serving));
    for phase in BEFORE_DRAINED {
        let mut reached = drain.reached(phase);
        assert!(task.poll(&mut reached).is_pending());
        drain.advance(phase);
        drain.advance(Phase::LameDuck);
        assert!(task.was_woken() && task.poll(&mut reached).is_ready());
        assert_eq!(drain.phase(), phase);
        assert_eq!(drain.admit().is_ok(), phase < Phase::Draining);
    }
}

#[test]
fn skipped_phases_count_as_reached() {
    let drain = Drain::new();
    drain.start();
    assert!(
        BEFORE_DRAINED
            .iter()
            .all(|&phase| Task::default().poll(&mut drain.reached(phase)).is_ready())
    );
}

#[test]
fn asking_for_drained_only_starts_draining() {
    let drain = Drain::new();
    let _guard = drain.admit().unwrap();
    drain.advance(Phase::Drained);
    assert_eq!(drain.phase(), Phase::Draining);
}

#[test]
fn admitted_work_can_start_more_work_from_any_thread_while_draining() {
    let drain = Drain::new();
    let request = drain.admit().unwrap();
    drain.start();
    assert!(drain.admit().is_err());
    let from_thread =
        || std::thread::scope(|scope| scope.spawn(|| drain.guard().unwrap()).join().unwrap());
    let mut more = vec![request.clone(), drain.guard().unwrap()];
    more.extend((0..8).map(|_| from_thread()));
    drop(request);
    for left in (1..=10).rev() {
        assert_eq!((drain.phase(), drain.in_flight()), (Phase::Draining, left));
        more.pop();
    }
    assert_eq!(drain.phase(), Phase::Drained);
}

#[test]
fn only_guards_hold_the_drain_up() {
    let drain = Drain::new();
    let _others = (
        drain.clone(),
        drain.child(),
        drain.drained(),
        drain.dismissed(),
        drain.hold_readiness("x"),
    );
    let _layer = tower_drain::http::DrainLayer::new(&drain);
    drain.start();
    assert_eq!(drain.phase(), Phase::Drained);
}

#[tokio::test(start_paused = true)]
async fn panics_and_cancellation_leak_nothing() {
    let drain = Drain::new();
    let panics = drain.spawn("panics", async { panic!("on purpose") }).unwrap();
    let cancelled = drain.spawn("cancelled", std::future::pending::<()>()).unwrap();
    assert_eq!(drain.in_flight(), 2);
    cancelled.abort();
    assert!(panics.await.unwrap_err().is_panic() && cancelled.await.unwrap_err().is_cancelled());
    assert_eq!(drain.in_flight(), 0);
}

#[test]
fn only_the_cut_cancels_tracked_work() {
    let (drain, task) = (Drain::new(), Task::default());
    let (keep, resource) = tokio::sync::oneshot::channel::<()>();
    let mut work = drain.track("work", resource).unwrap();
    for phase in BEFORE_DRAINED {
        drain.advance(phase);
        assert!(task.poll(&mut work).is_pending());
    }
    task.was_woken();
    drain.cut();
    assert!(task.was_woken());
    let Poll::Ready(Err(cut)) = task.poll(&mut work) else { panic!("the work was not cut") };
    assert!(cut.to_string().starts_with("cut"));
    assert!(keep.is_closed(), "the work outlived its guard");
    assert_eq!(drain.phase(), Phase::Drained);
}

#[test]
fn a_tracked_future_stops_counting_when_it_ends_and_leaves_no_waker() {
    let (drain, task) = (Drain::new(), Task::default());
    let (finish, finished) = tokio::sync::oneshot::channel();
    let mut work = drain.track("work", finished).unwrap();
    assert!(task.poll(&mut work).is_pending());
    finish.send(7).unwrap();
    assert_eq!(task.poll(&mut work), Poll::Ready(Ok(Ok(7))));
    assert_eq!((drain.in_flight(), task.is_registered()), (0, false));
}

#[tokio::test]
async fn blocking_work_counts_until_its_closure_returns() {
    let (drain, (finish, finished), (start, started)) =
        (Drain::new(), mpsc::channel::<()>(), mpsc::channel());
    let handle =
        drain.spawn_blocking("blocking", move || (start.send(()), finished.recv())).unwrap();
    started.recv().unwrap();
    handle.abort();
    drop(handle);
    drain.cut();
    assert_eq!((drain.phase(), drain.in_flight()), (Phase::Cancelling, 1));
    drop(finish);
    drain.drained().await;
}

#[test]
fn nothing_can_be_tracked_once_drained() {
    let drain = Drain::new();
    drain.start();
    assert!(drain.track("late", async {}).is_err() && drain.spawn("late", async {}).is_err());
    assert!(drain.spawn_blocking("late", || ()).unwrap_err().to_string().contains("draining"));
}

#[test]
fn phases_print_plainly() {
    let names = BEFORE_DRAINED.map(|phase| phase.to_string());
    assert_eq!(names, ["lame duck", "closing", "draining", "cancelling"]);
}

const _: () = {
    const fn is_shareable<T: Send + Sync + Unpin + 'static>() {}
    is_shareable::<(Drain, tower_drain::Guard, tower_drain::Wait, tower_drain::Dismissed)>();
    is_shareable::<(tower_drain::ReadinessHold, tower_drain::http::ResponseBody<String>)>();
};

#[tokio::test]
#[should_panic(expected = "polled after its end")]
async fn a_tracked_future_that_is_polled_after_its_end_panics() {
    let mut work = Box::pin(Drain::new().track("export", async {}).unwrap());
    work.as_mut().await.unwrap();
    let _ = work.await;
}
