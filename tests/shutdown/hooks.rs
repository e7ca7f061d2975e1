use tokio::time::sleep;
use tower_drain::shutdown::{Hook, HookOutcome};
use tower_drain::{Budget, Phase, Report};

use crate::common::Log;
use crate::support::{Events, forever, seconds, serving, shutdown, stop};

fn outcomes(report: &Report) -> Vec<(&str, HookOutcome)> {
    report.hooks().iter().map(|hook| (hook.name(), hook.outcome().clone())).collect()
}

#[tokio::test(start_paused = true)]
async fn hooks_run_one_at_a_time_from_the_top_of_the_list() {
    let (shutdown, events) = (shutdown(), Events::new());
    shutdown
        .close("b", events.hook("b", 1.0))
        .close("c", events.hook("c", 1.0))
        .close_first("a", events.hook("a", 1.0));
    let report = stop(&shutdown).await;
    assert!(report.is_clean() && report.hooks()[1].elapsed() == seconds(1.0));
    assert_eq!(events.all().await, ["a at 1", "b at 2", "c at 3"]);
}

#[tokio::test(start_paused = true)]
async fn a_hook_that_fails_panics_or_hangs_is_reported_and_the_next_runs() {
    let (shutdown, events, (_keep, never)) =
        (shutdown(), Events::new(), std::sync::mpsc::channel::<()>());
    shutdown
        .close("fails", async { Err::<(), _>("no\ndisk") })
        .close("panics", async { assert_eq!(1, 2 - 2, "no disk") })
        .close("hangs", events.until_dropped("dropped"))
        .close("fails blocking", Hook::blocking(|| Err::<(), _>("no disk")))
        .close("panics blocking", Hook::blocking(|| -> () { panic!("no disk") }))
        .close("hangs blocking", Hook::blocking(move || never.recv()))
        .close("runs", Hook::blocking(|| drop(tokio::runtime::Handle::current())));
    let report = stop(&shutdown).await;
    let [fails, panics, hangs, fails_blocking, panics_blocking, hangs_blocking, runs] =
        &outcomes(&report)[..]
    else {
        panic!("{report}")
    };
    assert_eq!(
        [&fails.1, &fails_blocking.1],
        [&HookOutcome::Failed(r"no\ndisk".into()), &HookOutcome::Failed("no disk".into())]
    );
    assert!(
        [panics, panics_blocking]
            .iter()
            .all(|hook| matches!(&hook.1, HookOutcome::Panicked(why) if why.contains("no disk")))
    );
    assert_eq!(
        [&hangs.1, &hangs_blocking.1, &runs.1],
        [&HookOutcome::TimedOut, &HookOutcome::TimedOut, &HookOutcome::Succeeded]
    );
    // It has under 29 s, less 2 s for each of the four hooks after it.
    assert!((seconds(20.9)..seconds(21.0)).contains(&report.hooks()[2].elapsed()), "{report}");
    assert_eq!((report.exit_code(), events.all().await.len()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_reserve_comes_out_of_the_work_and_is_a_floor_and_no_ceiling() {
    let (shutdown, events) = (shutdown(), Events::new());
    shutdown.drain().spawn("stuck", events.until_dropped("cut")).unwrap();
    shutdown.close("greedy", events.until_dropped("greedy"));
    shutdown.close("reserved", Hook::new(events.hook("reserved", 5.9)).reserve(seconds(6.0)));
    shutdown.close("slower", Hook::new(events.hook("flushed", 2.05)).reserve(seconds(2.0)));
    let report = stop(&shutdown).await;
    let [greedy, reserved, slower] = report.hooks() else { panic!("{report}") };
    assert_eq!(events.all().await[0], "cut at 17");
    assert!(greedy.elapsed() <= seconds(4.0) && report.elapsed() < seconds(29.0), "{report}");
    assert_eq!([reserved.outcome(), slower.outcome()], [&HookOutcome::Succeeded; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_hook_may_use_what_the_later_ones_are_unlikely_to_need() {
    for (times, timed_out) in
        [(&[17.0, 1.0, 1.0, 1.0][..], 0), (&[99.0, 3.9], 1), (&[99.0, 1.9, 1.9], 1)]
    {
        let shutdown = serving(Budget::new());
        for &time in times {
            shutdown.close(time, Events::new().hook("ran", time));
        }
        let report = stop(&shutdown).await;
        let failed = report.hooks().iter().filter(|hook| *hook.outcome() != HookOutcome::Succeeded);
        assert_eq!(failed.count(), timed_out, "{report}");
    }
}

#[tokio::test(start_paused = true)]
async fn reserves_that_do_not_fit_starve_neither_the_work_nor_the_next_hook() {
    let (shutdown, events) = (shutdown(), Events::new());
    shutdown.drain().spawn("stuck", events.until_dropped("cut")).unwrap();
    shutdown.close("huge", Hook::new(forever()).reserve(std::time::Duration::MAX));
    shutdown.close("last", events.hook("last", 2.0));
    let report = stop(&shutdown).await;
    assert_eq!(events.all().await[0], "cut at 16");
    assert_eq!(outcomes(&report)[1], ("last", HookOutcome::Succeeded));
    assert!(report.elapsed() < seconds(29.0), "{report}");
}

#[tokio::test(start_paused = true)]
async fn work_before_the_close_extends_the_delay_within_the_budget() {
    for (takes, reserve, closes, clean) in [
        (2.0, None, 5, true),
        (8.0, None, 8, true),
        (99.0, None, 14, false),
        (19.0, Some(20.0), 19, true),
    ] {
        let (shutdown, events) = (serving(Budget::new()), Events::new());
        let (drain, leave) = (shutdown.drain(), Events::new().hook("left", takes));
        let hook = Hook::new(async move {
            leave.await;
            assert!(drain.readiness().is_err() && drain.phase() == Phase::LameDuck);
        });
        shutdown
            .before_close("cluster", reserve.map(seconds).into_iter().fold(hook, Hook::reserve));
        events.watch("closing", &shutdown.drain(), Phase::Closing);
        assert_eq!(stop(&shutdown).await.is_clean(), clean);
        assert_eq!(events.all().await, [format!("closing at {closes}")]);
    }
}

#[test]
fn a_shutdown_that_is_dropped_with_hooks_to_run_warns() {
    let log = Log::capture();
    shutdown().close("database", async {});
    assert_eq!(log.lines("before its hook \"database\" ran").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_error_is_reported_with_its_causes() {
    let endpoint = tonic::transport::Endpoint::from_shared("not a uri").unwrap_err();
    let report = stop(shutdown().close("client", async { Err::<(), _>(endpoint) })).await;
    assert_eq!(
        outcomes(&report),
        [("client", HookOutcome::Failed("invalid URI: invalid uri character".into()))]
    );
}

#[tokio::test(start_paused = true)]
async fn a_reserve_is_no_limit_under_an_unbounded_budget() {
    let (shutdown, events) = (serving(Budget::new().unbounded()), Events::new());
    shutdown.close("traces", Hook::new(events.hook("flushed", 60.0)).reserve(seconds(1.0)));
    assert!(stop(&shutdown).await.is_clean());
    assert_eq!(events.all().await, ["flushed at 65"]);
}

#[tokio::test(start_paused = true)]
async fn a_late_hook_runs_if_its_turn_has_not_passed_and_is_a_failure_if_it_has() {
    let (log, shutdown, events) = (Log::capture(), shutdown(), Events::new());
    shutdown.server("http", sleep(seconds(9.0))).stop("test");
    let running = tokio::spawn(shutdown.run());
    sleep(seconds(2.0)).await;
    shutdown.before_close("in the delay", events.hook("left", 0.0));
    sleep(seconds(5.0)).await;
    shutdown.before_close("after the delay", events.hook("never", 0.0));
    shutdown.close("under the server", events.hook("closed", 0.0));
    let report = running.await.unwrap();
    assert_eq!(events.all().await, ["left at 5", "closed at 9"]);
    assert!(report.to_string().contains("after the delay failed: never ran"), "{report}");
    assert!(!report.is_clean());

    shutdown.close_first("after the verdict", async {});
    assert_eq!(log.lines("after the verdict failed: never ran").len(), 1);
}
