use std::process::{ExitCode, Termination};

use futures_util::FutureExt;
use tower::{Layer, ServiceExt};
use tower_drain::http::DrainLayer;
use tower_drain::shutdown::Task;
use tower_drain::{Guard, Phase, Shutdown};

use crate::common::Log;
use crate::support::{finish, forever, shutdown, stop};

#[tokio::test(start_paused = true)]
async fn a_longer_grace_is_not_advised_for_work_that_the_deadline_did_not_cut() {
    let shutdown = shutdown();
    shutdown.task("export", forever()).drain().cut();
    assert!(finish(&shutdown).await.to_string().ends_with("cut 1 task (export)"));
}

#[tokio::test(start_paused = true)]
async fn the_figures_of_the_verdict_are_also_fields() {
    let (log, shutdown) = (Log::capture(), shutdown());
    shutdown.task("export", forever()).task("short", async {});
    assert!(!stop(shutdown.close("database", async { Err::<(), _>("gone") })).await.is_clean());
    let fields = "exit_code=1 cause=test seconds=25.0 finished=1 refused=0 dismissed=0 \
                  handed_back=0 failed=0 buried=0 too_late=0 untracked=0 still_arriving=false \
                  cut=1 failures=1";
    assert_eq!(log.lines("totals"), [format!("INFO shutdown: totals {fields}")]);
}

#[tokio::test(start_paused = true)]
async fn a_main_that_returns_anyhow_fails_for_an_unclean_stop() {
    async fn main(shutdown: &Shutdown) -> anyhow::Result<()> {
        Ok(stop(shutdown).await.into_result()?)
    }
    assert_eq!(main(&shutdown()).await.report(), ExitCode::SUCCESS);
    let unclean = main(shutdown().task("export", forever())).await;
    assert!(unclean.as_ref().unwrap_err().to_string().starts_with("stopped uncleanly"));
    assert_eq!(unclean.report(), ExitCode::FAILURE);
}

#[tokio::test(start_paused = true)]
async fn a_guard_that_a_handler_took_is_named_after_its_request() {
    let shutdown = shutdown();
    let app = axum::Router::new().fallback(async |guard: Guard| std::mem::forget(guard));
    let service = DrainLayer::new(&shutdown.drain()).share_drain().layer(app);
    let request = http::Request::get("/chat?token=secret").body(String::new()).unwrap();
    drop(service.oneshot(request).await);
    let verdict = stop(&shutdown).await.to_string();
    assert!(verdict.contains("cut 1 request (GET /chat);"), "{verdict}");
}

#[tokio::test(start_paused = true)]
async fn work_that_panics_during_a_stop_has_not_finished() {
    let shutdown = shutdown();
    let drain = shutdown.drain();
    assert!(drain.spawn("earlier", async { panic!("a bug") }).unwrap().await.is_err());
    let panic_later = || drain.reached(Phase::Draining).map(|()| panic!("a bug"));
    drain.spawn("export", panic_later()).unwrap();
    let (guard, work) = (drain.admit().unwrap(), panic_later());
    tokio::spawn(async move {
        let _guard = guard;
        work.await
    });
    let report = stop(&shutdown).await;
    let mut names: Vec<&str> = report.failures().iter().map(|failure| failure.name()).collect();
    names.sort_unstable();
    assert_eq!((names, report.finished(), report.exit_code()), (vec!["export", "unnamed"], 0, 1));
}

#[tokio::test(start_paused = true)]
async fn failures_do_not_pile_up_without_bound() {
    let shutdown = shutdown();
    for number in 0..5000 {
        shutdown.task(number, Task::new(async { Err::<(), _>("broken") }).optional());
    }
    let report = stop(&shutdown).await;
    assert!(!report.is_clean() && report.failures().len() < 1000);
}
