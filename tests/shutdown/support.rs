use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tower_drain::{Budget, Drain, Phase, Report, Shutdown};

pub fn seconds(count: f64) -> Duration {
    Duration::from_secs_f64(count)
}

pub fn shutdown() -> Shutdown {
    Shutdown::new(Budget::new()).unwrap()
}

/// A shutdown with a server that ends when it is told to.
pub fn serving(budget: Budget) -> Shutdown {
    let shutdown = Shutdown::new(budget).unwrap();
    shutdown.server("http", shutdown.drain().reached(Phase::Closing));
    shutdown
}

pub async fn finish(shutdown: &Shutdown) -> Report {
    timeout(seconds(1e6), shutdown.run()).await.expect("the stop never ended")
}

pub async fn stop(shutdown: &Shutdown) -> Report {
    shutdown.stop("test");
    finish(shutdown).await
}

pub fn work_for(drain: &Drain, time: f64) {
    drain.spawn("work", sleep(seconds(time))).unwrap();
}

pub async fn forever() {
    std::future::pending().await
}

/// A loop, as its type says.
pub async fn endless(first: impl Future) -> ! {
    first.await;
    loop {
        forever().await;
    }
}

/// Runs the calling test in a process of its own, under paused time, with the `Shutdown` that a
/// platform with this variable would give it.
pub fn on_platform((variable, value): (&str, &str), test: impl AsyncFnOnce(Shutdown)) {
    if std::env::var_os("IS_ALONE").is_some() {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().start_paused(true).build().unwrap();
        return runtime.block_on(test(Shutdown::from_env().unwrap()));
    }
    let output = std::process::Command::new(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env_clear()
        .envs([(variable, value), ("IS_ALONE", "1")])
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(printed.contains("ok. 1 passed"), "{printed}");
}

/// What happened when, as "what at 1.5".
#[derive(Clone)]
pub struct Events(Instant, Arc<Mutex<Vec<String>>>);

impl Events {
    pub fn new() -> Self {
        Self(Instant::now(), Arc::default())
    }

    pub fn note(&self, what: &str) {
        self.1
            .lock()
            .unwrap()
            .push(format!("{what} at {}", (self.0.elapsed().as_secs_f64() * 10.0).round() / 10.0));
    }

    /// Notes `what` once `event` has happened.
    pub fn after<F: Future>(
        &self,
        what: &'static str,
        event: F,
    ) -> impl Future<Output = ()> + use<F> {
        let events = self.clone();
        async move {
            event.await;
            events.note(what);
        }
    }

    /// A hook that takes `time`, and then notes `what`.
    pub fn hook(&self, what: &'static str, time: f64) -> impl Future<Output = ()> + use<> {
        self.after(what, async move { sleep(seconds(time)).await })
    }

    pub fn watch(&self, what: &'static str, drain: &Drain, phase: Phase) {
        tokio::spawn(self.after(what, drain.reached(phase)));
    }

    /// A future that never ends, and notes `what` when it is dropped.
    pub fn until_dropped(&self, what: &'static str) -> impl Future<Output = ()> + use<> {
        struct OnDrop(Events, &'static str);
        impl Drop for OnDrop {
            fn drop(&mut self) {
                self.0.note(self.1);
            }
        }
        let on_drop = OnDrop(self.clone(), what);
        async move {
            let _on_drop = on_drop;
            forever().await;
        }
    }

    pub async fn all(&self) -> Vec<String> {
        sleep(seconds(0.001)).await;
        self.1.lock().unwrap().clone()
    }
}
