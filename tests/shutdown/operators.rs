use http::Request;
use http_body_util::BodyExt;
use metrics_exporter_prometheus::PrometheusBuilder;
use serde_json::{Value, json};
use tokio::time::sleep;
use tower::ServiceExt;
use tower_drain::{Budget, Shutdown};

use crate::common::Log;
use crate::support::{forever, seconds, serving, shutdown, stop, work_for};

#[tokio::test(start_paused = true)]
async fn the_log_has_the_budget_a_line_for_each_phase_progress_and_the_verdict_last() {
    let (log, shutdown) = (Log::capture(), serving(Budget::new().delay(seconds(1.0))));
    shutdown.drain().spawn("export", forever()).unwrap();
    assert!(!stop(&shutdown).await.is_clean());
    let lines = log.lines("");
    assert_eq!(
        lines[0],
        "INFO shutdown budget: grace 30s (the default), delay 1s (set by the program)"
    );
    for phase in ["lame duck", "closing", "draining", "cancelling", "drained"] {
        assert_eq!(log.lines(&format!("shutdown: {phase}:")).len(), 1, "{lines:#?}");
    }
    let progress = log.lines("waiting");
    assert!((2..25).contains(&progress.len()), "{progress:#?}");
    let start = "INFO shutdown: waiting: 1 task (export) in flight, 0 connections open, draining, ";
    assert!(
        progress[0].starts_with(start) && progress[0].ends_with("s to the cut"),
        "{progress:?}"
    );
    let verdict = "ERROR stopped uncleanly in 25s (test): 0 finished, 0 refused; cut 1 task (export); raise the budget's grace (now 30s)";
    assert_eq!(lines.last().unwrap(), verdict);
}

#[tokio::test(start_paused = true)]
async fn ten_thousand_stragglers_make_a_short_verdict_and_a_full_report() {
    let (log, shutdown) = (Log::capture(), shutdown());
    for number in 0..10_000 {
        shutdown.drain().spawn(format!("task\n{number} {}", "x".repeat(300)), forever()).unwrap();
    }
    for number in 0..9 {
        shutdown.close(number, async { Err::<(), _>("e".repeat(9999)) });
    }
    let report = stop(&shutdown).await;
    let verdict = report.to_string();
    assert!(
        verdict.contains("cut 10000 tasks")
            && verdict.contains("and 9995 more")
            && verdict.ends_with("and 6 more failures")
    );
    assert!(verdict.len() < 2500 && !verdict.contains('\n') && report.cut().len() == 10_000);
    assert!(log.lines("").len() < 30);
}

async fn status(shutdown: &Shutdown) -> Value {
    let response = shutdown.status_service().oneshot(Request::new(())).await.unwrap();
    assert_eq!(response.headers()["content-type"], "application/json");
    serde_json::from_slice(&response.into_body().collect().await.unwrap().to_bytes()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn the_status_service_and_the_report_speak_json() {
    let shutdown = shutdown();
    shutdown.drain().spawn("export", forever()).unwrap();
    let running = tokio::spawn(shutdown.close("database", async { Err::<(), _>("gone") }).run());
    assert!(
        status(&shutdown).await["phase"] == "serving" && status(&shutdown).await["ready"] == true
    );
    shutdown.stop("test");
    sleep(seconds(10.0)).await;
    let (cause, work) = (
        json!({"kind": "requested", "detail": "test"}),
        json!([{"kind": "task", "name": "export", "count": 1}]),
    );
    let expected = json!({
        "phase": "draining", "stage": "main", "ready": false, "not_ready_because": "shutting down", "cause": cause,
        "seconds_left": 15.0, "in_flight": 1, "connections": 0, "finished": 0, "refused": 0, "cut": 0, "work": work,
        "dismissed": 0, "handed_back": 0, "failed": 0, "buried": 0,
    });
    assert_eq!(status(&shutdown).await, expected);

    let report = serde_json::to_value(running.await.unwrap()).unwrap();
    assert_eq!(
        [&report["cause"], &report["cut"], &report["exit_code"]],
        [&cause, &work, &json!(1)]
    );
    assert_eq!(report["phases"][2], json!({"phase": "draining", "seconds": 24.0}));
    assert_eq!(
        report["hooks"],
        json!([{"name": "database", "outcome": "failed", "error": "gone", "seconds": 0.0}])
    );
}

#[tokio::test(start_paused = true)]
async fn metrics_are_published_only_when_asked_for_and_are_final_before_the_hooks() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let (_installed, prometheus) =
        (metrics::set_default_local_recorder(&recorder), recorder.handle());
    assert!(stop(&shutdown()).await.is_clean() && prometheus.render().is_empty());

    let (shutdown, (publish, at_the_hooks)) =
        (shutdown().with_metrics(), tokio::sync::oneshot::channel());
    tokio::spawn(
        shutdown
            .close(
                "exporter",
                async move { publish.send(prometheus.render()).map_err(drop).unwrap() },
            )
            .run(),
    );
    sleep(seconds(0.5)).await;
    work_for(&shutdown.drain(), 99.0);
    sleep(seconds(1.0)).await;
    assert!(recorder.handle().render().contains("\ntower_drain_in_flight 1\n"));
    shutdown.stop("test");
    sleep(seconds(1.0)).await;
    assert!(shutdown.drain().admit().is_err());
    let text = at_the_hooks.await.unwrap();
    for line in [
        "in_flight 0",
        "connections 0",
        "phase 5",
        "refused_total 1",
        "cut_total 1",
        "duration_seconds 25",
    ] {
        assert!(text.contains(&format!("\ntower_drain_{line}\n")), "{line} is not in {text}");
    }
}

#[tokio::test(start_paused = true)]
async fn metrics_that_have_no_recorder_are_warned_of_once() {
    let log = Log::capture();
    assert!(stop(&shutdown().with_metrics()).await.is_clean());
    assert_eq!(log.lines("no recorder").len(), 1);

    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    assert!(stop(&shutdown().with_metrics()).await.is_clean());
    assert_eq!(log.lines("no recorder").len(), 1);
}

#[cfg(feature = "worker")]
#[tokio::test(start_paused = true)]
async fn the_metrics_count_a_job_that_fails_while_serving_and_the_verdict_does_not() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let shutdown = shutdown().with_metrics();
    let (jobs, queue) = tokio::sync::mpsc::unbounded_channel();
    let fail = tower::service_fn(|_| async { Err::<(), _>("broken") });
    let worker = tower_drain::worker::Worker::from_channel(&shutdown.drain(), queue, fail);
    tokio::spawn(shutdown.worker("jobs", worker).run());
    jobs.send(1).unwrap();
    sleep(seconds(5.0)).await;
    let text = recorder.handle().render();
    assert!(text.contains("\ntower_drain_failed_total 1\n"), "{text}");
    assert_eq!(stop(&shutdown).await.failed(), 0);
}
