use tokio::time::sleep;
use tower_drain::shutdown::{Cause, Task};
use tower_drain::{BoxError, Budget, Phase, Report, Shutdown};

use crate::support::{Events, endless, finish, forever, seconds, serving, shutdown, stop};

fn failures(report: &Report) -> Vec<(&str, &str)> {
    report.failures().iter().map(|failure| (failure.name(), failure.error())).collect()
}

async fn fails() -> Result<(), BoxError> {
    Err("broken".into())
}

#[tokio::test(start_paused = true)]
async fn a_vital_part_that_fails_or_ends_starts_an_unclean_stop() {
    type Add = fn(&Shutdown) -> &Shutdown;
    let cases: [(Add, &str); 7] = [
        (|shutdown| shutdown.server("part", fails()), "broken"),
        (|shutdown| shutdown.server("part", async {}), "ended by itself"),
        (|shutdown| shutdown.worker("part", async {}), "ended by itself"),
        (|shutdown| shutdown.admin("part", async {}), "ended by itself"),
        (|shutdown| shutdown.task("part", fails()), "broken"),
        (|shutdown| shutdown.background("part", fails()), "broken"),
        (
            |shutdown| {
                shutdown.background("part", async { assert!(seconds(1.0).is_zero(), "oops") })
            },
            "panicked: oops",
        ),
    ];
    for (add, error) in cases {
        let report = finish(add(shutdown().close("database", async {}))).await;
        assert_eq!(
            (report.cause(), failures(&report)),
            (&Cause::Failed("part".into()), vec![("part", error)])
        );
        assert_eq!(
            (report.exit_code(), report.hooks().len(), report.elapsed()),
            (1, 1, seconds(0.0))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_task_that_ends_or_an_optional_one_that_fails_stops_nothing() {
    let shutdown = shutdown();
    shutdown
        .task("ends", async {})
        .background("ends too", async {})
        .task("optional", Task::new(fails()).optional());
    assert!(tokio::time::timeout(seconds(1000.0), shutdown.run()).await.is_err());
    assert!(shutdown.drain().readiness().is_ok());
    let report = stop(&shutdown).await;
    assert_eq!((failures(&report), report.exit_code()), (vec![("optional", "broken")], 1));
}

#[tokio::test(start_paused = true)]
async fn each_kind_of_part_ends_at_its_own_point() {
    let (shutdown, events) = (shutdown(), Events::new());
    shutdown
        .admin("admin", events.until_dropped("admin dropped"))
        .server("http", events.hook("server ended", 11.0))
        .close("database", events.hook("hook ran", 1.0))
        .background("refresh", endless(events.until_dropped("background dropped")))
        .worker("jobs", events.hook("worker ended", 9.0))
        .task("flush", events.hook("task ended", 7.0));
    assert!(stop(&shutdown).await.is_clean());
    let expected = [
        "task ended at 7",
        "worker ended at 9",
        "background dropped at 9",
        "hook ran at 10",
        "server ended at 11",
        "admin dropped at 11",
    ];
    assert_eq!(events.all().await, expected);
}

#[tokio::test(start_paused = true)]
async fn parts_that_never_end_are_dropped_and_named() {
    let (shutdown, events) = (shutdown(), Events::new());
    shutdown
        .server("http", forever())
        .task("flush", forever())
        .worker("jobs", events.until_dropped("worker dropped"));
    let report = stop(shutdown.close("database", events.hook("hook ran", 0.0))).await;
    assert_eq!(report.cut().iter().map(|work| work.name()).collect::<Vec<_>>(), ["flush", "jobs"]);
    assert!(matches!(failures(&report)[..], [("http", why)] if why.contains("closed()")));
    assert_eq!(events.all().await, ["worker dropped at 27", "hook ran at 27"]);
    assert!(report.elapsed() < seconds(29.0));
}

#[tokio::test(start_paused = true)]
async fn a_server_that_fails_during_the_stop_makes_it_unclean() {
    let shutdown = shutdown();
    let closing = shutdown.drain().reached(Phase::Closing);
    shutdown.server("http", async {
        closing.await;
        fails().await
    });
    assert_eq!(failures(&stop(&shutdown).await), [("http", "broken")]);
}

#[tokio::test(start_paused = true)]
async fn an_error_or_a_signal_in_start_up_closes_what_was_opened() {
    for signalled in [false, true] {
        let (shutdown, events) = (serving(Budget::new()), Events::new());
        let startup = async {
            shutdown.close_first("telemetry", events.hook("telemetry", 0.0));
            shutdown.close_first("pool", events.hook("pool", 0.0));
            sleep(seconds(1.0)).await;
            assert_eq!(shutdown.drain().readiness().unwrap_err().to_string(), "starting");
            if signalled {
                shutdown.stop("signal");
                sleep(seconds(60.0)).await;
            }
            fails().await
        };
        let report = shutdown.run_with(startup).await;
        assert_eq!(
            failures(&report),
            if signalled { vec![] } else { vec![("start-up", "broken")] }
        );
        assert_eq!(events.all().await, ["pool at 1", "telemetry at 1"]);
    }
}

#[tokio::test(start_paused = true)]
async fn parts_added_in_start_up_run_at_once_and_readiness_comes_at_its_end() {
    let (shutdown, events) = (shutdown(), Events::new());
    let startup = async {
        shutdown.background("admin", events.hook("running", 0.0));
        assert!(shutdown.stage("later").readiness().is_err());
        sleep(seconds(2.0)).await;
    };
    assert!(tokio::time::timeout(seconds(3.0), shutdown.run_with(startup)).await.is_err());
    assert!(shutdown.drain().readiness().is_ok());
    assert_eq!(events.all().await, ["running at 0"]);
}

#[tokio::test(start_paused = true)]
async fn a_task_can_return_any_ordinary_error() {
    async fn boxed() -> Result<(), Box<dyn std::error::Error>> {
        Err("boxed".into())
    }
    let shutdown = shutdown();
    shutdown
        .task("anyhow", async { Err::<(), _>(anyhow::anyhow!("inner").context("outer")) })
        .task("io", async { Err::<(), _>(std::io::Error::other("io")) })
        .task("text", async { Err::<(), _>("text".to_owned()) })
        .task("boxed", Task::fallible(boxed()));
    let report = finish(&shutdown).await;
    let errors: Vec<&str> = report.failures().iter().map(|failure| failure.error()).collect();
    assert_eq!(errors, ["outer: inner", "io", "text", "boxed"]);
}

#[tokio::test(start_paused = true)]
async fn maintenance_waits_for_requests_but_not_for_the_tasks_of_a_shutdown() {
    let shutdown = shutdown();
    let drain = shutdown.drain();
    shutdown.task("resident", drain.reached(Phase::LameDuck)).task("ends", async {});
    tokio::spawn(shutdown.run());
    let (request, maintenance) = (drain.admit().unwrap(), drain.maintenance("compacting"));
    assert!(tokio::time::timeout(seconds(9.0), maintenance.idle()).await.is_err());
    drop(request);
    assert!(tokio::time::timeout(seconds(9.0), maintenance.idle()).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_start_up_runs_even_if_the_stop_is_running_already() {
    let shutdown = shutdown();
    tokio::spawn(shutdown.run());
    sleep(seconds(1.0)).await;
    let startup = async {
        assert!(shutdown.drain().readiness().is_err());
        shutdown.close("pool", async {});
        fails().await
    };
    let report = tokio::time::timeout(seconds(9.0), shutdown.run_with(startup)).await.unwrap();
    assert_eq!((failures(&report), report.hooks().len()), (vec![("start-up", "broken")], 1));
}

#[tokio::test(start_paused = true)]
async fn a_background_task_can_loop_for_ever() {
    let (shutdown, events) = (serving(Budget::new()), Events::new());
    let ticks = events.clone();
    shutdown.background("refresh", async move {
        loop {
            sleep(seconds(2.0)).await;
            ticks.note("refreshed");
        }
    });
    assert!(stop(&shutdown).await.is_clean());
    assert_eq!(events.all().await, ["refreshed at 2", "refreshed at 4"]);
}
