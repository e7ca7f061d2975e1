//! A thread that ends the process in time. One blocked worker can stop all of tokio's timers.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{io, thread};

/// The last words take up to three steps of this length, which have to fit in the margin.
const STEP: Duration = Duration::from_millis(60);
const EXIT_CODE: i32 = 2;
const HEADLINE: &str = "stopped uncleanly: the watchdog ended the process at the end of its grace";

pub(crate) struct Watchdog(mpsc::Sender<Instant>);

impl Watchdog {
    /// `explain` is asked why the process is still there, if it comes to that. A stop that
    /// `is_over` gives way to a newer watchdog, as when a start-up that failed is tried again.
    pub(crate) fn start(
        is_over: impl FnOnce() -> bool + Send + 'static,
        explain: impl FnOnce() -> String + Send + 'static,
    ) -> io::Result<Self> {
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        let number = STARTED.fetch_add(1, Relaxed) + 1;
        let (arm, deadlines) = mpsc::channel();
        thread::Builder::new().name("drain-watchdog".to_owned()).spawn(move || {
            if let Ok(deadline) = deadlines.recv() {
                wait_for(deadline, &deadlines);
                if STARTED.load(Relaxed) == number || !is_over() {
                    end_process(explain);
                }
            }
        })?;
        Ok(Self(arm))
    }

    /// Sets a deadline. The earliest one holds.
    pub(crate) fn arm(&self, deadline: Instant) {
        let _ = self.0.send(deadline);
    }
}

fn wait_for(mut deadline: Instant, updates: &mpsc::Receiver<Instant>) {
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        match updates.recv_timeout(left) {
            Ok(update) => deadline = deadline.min(update),
            Err(RecvTimeoutError::Timeout) => return,
            Err(RecvTimeoutError::Disconnected) => {
                thread::sleep(deadline.saturating_duration_since(Instant::now()))
            }
        }
    }
}

fn end_process(explain: impl FnOnce() -> String + Send + 'static) -> ! {
    let reason = attempt(explain).unwrap_or_else(|| "a thread is blocked".to_owned());
    let line = format!("{HEADLINE}: {reason}");
    let logged = line.clone();
    attempt(move || log!(error, target: "tower_drain", "{logged}"));
    // A log that buffers would lose the line, and its last one may say that the stop was clean.
    attempt(move || crate::log::to_stderr(&line));
    // `process::exit` flushes stdout and runs exit handlers, and either can block.
    signal_hook::low_level::exit(EXIT_CODE)
}

/// Runs `step` on another thread, because it may never return.
fn attempt<T: Send + 'static>(step: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (done, result) = mpsc::channel();
    thread::Builder::new().spawn(move || done.send(step())).ok()?;
    result.recv_timeout(STEP).ok()
}
