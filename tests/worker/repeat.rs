use std::sync::mpsc;

use tokio::time::sleep;
use tower_drain::worker::{Again, repeat, repeat_blocking};
use tower_drain::{BoxError, Drain, Phase};

use crate::queue::{Queue, SECOND, shutdown, stop_after};

/// Each step takes `takes` seconds. The steps' results are given in turn.
async fn steps(
    takes: u32,
    results: fn(usize) -> Result<Again, BoxError>,
    stop_at: f64,
) -> (Vec<String>, tower_drain::Report) {
    let (shutdown, log, mut turns) = (shutdown(), Queue::of([]), 0..);
    let noted = log.clone();
    let step = move || {
        let (log, turn) = (noted.clone(), turns.next().unwrap());
        async move {
            sleep(SECOND * takes).await;
            log.note("step");
            results(turn)
        }
    };
    shutdown.worker("loop", repeat(&shutdown.drain(), "sweep", SECOND * 10, step));
    let report = stop_after(&shutdown, stop_at).await;
    (log.calls("step"), report)
}

#[tokio::test(start_paused = true)]
async fn a_periodic_step_under_way_runs_to_its_end_and_none_follows() {
    let (steps, report) = steps(3, |_| Ok(().into()), 21.0).await;
    assert_eq!(steps, ["step at 3", "step at 13", "step at 23"]);
    assert!(report.is_clean() && report.finished() == 1);
}

#[tokio::test(start_paused = true)]
async fn a_busy_loop_goes_on_at_once_survives_errors_and_panics_and_its_pause_ends_at_the_signal() {
    let results = |turn| match turn {
        0 => Ok(Again::Now),
        1 => Err("failed".into()),
        _ => panic!("on purpose"),
    };
    let (steps, report) = steps(1, results, 25.0).await;
    assert_eq!(steps, ["step at 1", "step at 2", "step at 12", "step at 22"]);
    assert!(report.is_clean() && report.elapsed().is_zero());
}

#[tokio::test(start_paused = true)]
async fn a_step_that_fails_or_panics_during_a_stop_has_not_finished() {
    let results: [fn(usize) -> _; 2] = [|_| Err("no disk".into()), |_| panic!("no disk")];
    for result in results {
        let (_, report) = steps(3, result, 1.0).await;
        let [failure] = report.failures() else { panic!("{report}") };
        assert!(failure.name() == "sweep" && failure.error().contains("no disk"), "{report}");
        assert_eq!((report.exit_code(), report.finished()), (1, 0));
    }
}

#[tokio::test]
async fn a_blocking_step_that_fails_during_a_stop_has_not_finished() {
    let shutdown = shutdown();
    let own = shutdown.clone();
    let step = move || {
        own.stop("test");
        Err::<(), _>("no disk")
    };
    let report = shutdown
        .worker("loop", repeat_blocking(&shutdown.drain(), "sweep", SECOND, step))
        .run()
        .await;
    assert!(
        report.to_string().ends_with("0 finished, 0 refused; sweep failed: no disk"),
        "{report}"
    );
}

#[tokio::test(start_paused = true)]
async fn only_the_deadline_cuts_a_step_and_the_report_names_it() {
    let (_, report) = steps(999, |_| Ok(Again::Now), 1.0).await;
    assert_eq!(
        (report.cut()[0].name(), report.cut().len(), report.elapsed()),
        ("sweep", 1, SECOND * 25)
    );
}

#[tokio::test]
async fn a_blocking_step_survives_a_panic_and_is_waited_for() {
    let (drain, (finish, finished), (start, mut started)) =
        (Drain::new(), mpsc::channel(), tokio::sync::mpsc::unbounded_channel());
    let mut turns = 0..;
    let step = move || {
        assert!(turns.next() != Some(0), "on purpose");
        start.send(())?;
        finished.recv().map(|()| Again::Now).map_err(BoxError::from)
    };
    let running = tokio::spawn(repeat_blocking(&drain, "import", SECOND / 100, step));
    started.recv().await.unwrap();
    drain.start();
    assert_eq!(drain.phase(), Phase::Draining);
    finish.send(()).unwrap();
    running.await.unwrap();
    assert_eq!((started.recv().await, drain.phase()), (None, Phase::Drained));
}
