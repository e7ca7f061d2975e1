//! Work that was given to a plain `tokio::spawn`, in a runtime whose older tasks are its host's.

use futures_util::FutureExt;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tower_drain::net::{Connection, Listener};
use tower_drain::shutdown::Hook;
use tower_drain::{Budget, Phase, Report, Shutdown};

use crate::support::{Events, endless, forever, seconds, serving, work_for};

fn service() -> Shutdown {
    serving(Budget::new().delay(seconds(0.0)))
}

async fn start(shutdown: &Shutdown) -> JoinHandle<Report> {
    let running = tokio::spawn(shutdown.run());
    sleep(seconds(0.001)).await;
    running
}

async fn stop(shutdown: &Shutdown, running: JoinHandle<Report>) -> Report {
    shutdown.stop("test");
    let report = running.await.unwrap();
    assert!(report.is_clean(), "{report}");
    report
}

/// Stops the service under one job of 3 s, and checks that the hooks wait for it.
async fn expect_a_job_to_be_awaited(shutdown: &Shutdown, running: JoinHandle<Report>) {
    let events = Events::new();
    tokio::spawn(events.hook("job", 3.0));
    shutdown.close("pool", events.hook("closed", 0.0));
    assert_eq!(stop(shutdown, running).await.untracked(), 0);
    assert_eq!(events.all().await, ["job at 3", "closed at 3"]);
}

#[tokio::test(start_paused = true)]
async fn a_plain_task_ends_before_the_hooks_and_one_from_start_up_is_not_awaited() {
    let shutdown = service();
    tokio::spawn(forever());
    let running = start(&shutdown).await;
    expect_a_job_to_be_awaited(&shutdown, running).await;
}

#[tokio::test(start_paused = true)]
async fn an_idle_service_does_not_wait() {
    let shutdown = service();
    let running = shutdown.run_with(async {
        sleep(seconds(1.0)).await;
        tokio::spawn(forever());
    });
    let signal = sleep(seconds(2.0)).map(|()| shutdown.stop("test"));
    let (report, ()) = tokio::join!(running, signal);
    assert_eq!((report.elapsed(), report.untracked()), (seconds(0.0), 0));
}

#[tokio::test(start_paused = true)]
async fn a_task_that_outlasts_the_wait_is_counted_and_the_exit_is_clean() {
    let shutdown = service();
    let running = start(&shutdown).await;
    tokio::spawn(forever());
    let report = stop(&shutdown, running).await;
    assert!((seconds(25.0)..seconds(26.0)).contains(&report.elapsed()), "{report}");
    assert!(report.to_string().ends_with(", 1 untracked") && report.untracked() == 1, "{report}");
}

#[tokio::test(start_paused = true)]
async fn each_task_that_ends_renews_the_wait_until_the_cut() {
    let (shutdown, events) = (service(), Events::new());
    let running = start(&shutdown).await;
    work_for(&shutdown.drain(), 8.0);
    for time in [12.0, 16.0, 20.0, 24.0, 28.0] {
        tokio::spawn(sleep(seconds(time)));
    }
    shutdown.close("pool", events.hook("closed", 0.0));
    assert_eq!(stop(&shutdown, running).await.untracked(), 1);
    assert_eq!(events.all().await, ["closed at 25.3"]);
}

#[tokio::test(start_paused = true)]
async fn tasks_that_come_and_go_for_ever_do_not_renew_the_wait() {
    let shutdown = service();
    let running = start(shutdown.close("pool", async {})).await;
    tokio::spawn(async {
        loop {
            sleep(seconds(0.5)).await;
            tokio::spawn(sleep(seconds(0.1)));
        }
    });
    assert!(stop(&shutdown, running).await.elapsed() < seconds(15.0));
}

#[tokio::test(start_paused = true)]
async fn a_time_that_was_set_is_the_whole_wait_whether_it_is_shorter_or_longer() {
    for time in [1.0, 40.0] {
        let shutdown = serving(Budget::new().grace(seconds(60.0)).untracked(seconds(time)));
        let running = start(shutdown.close("pool", async {})).await;
        tokio::spawn(forever());
        let waited = stop(&shutdown, running).await.time_in(Phase::Drained);
        assert_eq!(waited, seconds(time + 0.25));
    }
}

#[tokio::test(start_paused = true)]
async fn a_reserve_is_kept_from_the_wait() {
    let (shutdown, events) = (service(), Events::new());
    shutdown.close("flush", Hook::new(events.hook("flushed", 16.9)).reserve(seconds(17.0)));
    let running = start(&shutdown).await;
    tokio::spawn(forever());
    assert_eq!(stop(&shutdown, running).await.untracked(), 1);
}

#[tokio::test(start_paused = true)]
async fn older_jobs_and_pooled_connections_do_not_hide_a_job() {
    let shutdown = service();
    tokio::spawn(forever());
    let running = start(&shutdown).await;
    for _ in 0..9 {
        tokio::spawn(sleep(seconds(59.9)));
    }
    sleep(seconds(60.0)).await;
    expect_a_job_to_be_awaited(&shutdown, running).await;
}

#[tokio::test(start_paused = true)]
async fn a_warm_up_that_has_ended_does_not_hide_a_job() {
    let shutdown = service();
    tokio::spawn(sleep(seconds(10.0)));
    let running = start(&shutdown).await;
    sleep(seconds(60.0)).await;
    expect_a_job_to_be_awaited(&shutdown, running).await;
}

#[tokio::test(start_paused = true)]
async fn our_own_tasks_that_end_in_the_stop_do_not_hide_a_job() {
    let shutdown = service();
    let (handle, drain) = (shutdown.clone(), shutdown.drain());
    let running = tokio::spawn(shutdown.run_with(async move {
        handle.task("flush", drain.reached(Phase::LameDuck));
        tokio::spawn(Shutdown::child(&drain, "tenant", Budget::new()).unwrap().run());
        drain.child().spawn("export", drain.reached(Phase::LameDuck)).unwrap();
    }));
    sleep(seconds(0.001)).await;
    expect_a_job_to_be_awaited(&shutdown, running).await;
}

#[tokio::test(start_paused = true)]
async fn our_own_tasks_that_outlast_the_work_are_not_taken_for_a_job() {
    let shutdown = service();
    let running = start(&shutdown).await;
    shutdown.admin("admin", forever()).background("refresh", endless(async {}));
    shutdown.check("cache", || sleep(seconds(1.9)));
    expect_a_job_to_be_awaited(&shutdown, running).await;
}

#[tokio::test(start_paused = true)]
async fn the_signal_task_of_axums_own_server_does_not_hide_a_job() {
    let shutdown = Shutdown::new(Budget::new().delay(seconds(0.0))).unwrap();
    let socket = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let listener = Listener::new(&shutdown.drain(), socket);
    let closed = listener.closed();
    let server = axum::serve(listener, axum::Router::new()).with_graceful_shutdown(closed);
    let running = tokio::spawn(shutdown.server("http", server).run_with(sleep(seconds(0.01))));
    sleep(seconds(0.5)).await;
    expect_a_job_to_be_awaited(&shutdown, running).await;
}

#[tokio::test(start_paused = true)]
async fn the_task_of_a_connection_does_not_keep_the_hooks() {
    let (shutdown, events) = (service(), Events::new());
    let running = start(&shutdown).await;
    let connection = Connection::new(&shutdown.drain(), tokio::io::empty());
    tokio::spawn(sleep(seconds(4.0)).map(|()| drop(connection)));
    shutdown.close("pool", events.hook("closed", 0.0));
    assert_eq!(stop(&shutdown, running).await.untracked(), 0);
    assert_eq!(events.all().await, ["closed at 1"]);
}

#[tokio::test(start_paused = true)]
async fn nothing_is_awaited_if_it_is_turned_off_or_the_stop_is_a_childs() {
    let parent = service();
    let child = Shutdown::child(&parent.drain(), "tenant", Budget::new()).unwrap();
    for shutdown in [Shutdown::new("untracked=0".parse().unwrap()).unwrap(), child] {
        let running = start(&shutdown).await;
        tokio::spawn(forever());
        let report = stop(&shutdown, running).await;
        assert_eq!((report.elapsed(), report.untracked()), (seconds(0.0), 0));
    }
}
