//! A thread that ends the process in time. One blocked worker can stop all of tokio's timers.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Instant;
use std::{io, thread};

use crate::budget::times::WATCHDOG_WRITE;

const EXIT_CODE: i32 = 2;
const HEADLINE: &str = "stopped uncleanly: the watchdog ended the process at the end of its grace";

pub(crate) struct Watchdog(mpsc::Sender<Instant>);

impl Watchdog {
    /// `explain` is asked why the process is still there, if it comes to that.
    pub(crate) fn start(explain: impl FnOnce() -> String + Send + 'static) -> io::Result<Self> {
        let (arm, deadlines) = mpsc::channel();
        thread::Builder::new().name("drain-watchdog".to_owned()).spawn(move || {
            if let Ok(deadline) = deadlines.recv() {
                wait_for(deadline, &deadlines);
                end_process(explain);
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
    if !try_write(move || crate::log::error(&format!("{HEADLINE}: {}", explain()))) {
        try_write(|| crate::log::to_stderr(&format!("{HEADLINE}: the log is blocked")));
    }
    // `process::exit` flushes stdout and runs exit handlers, and either can block.
    signal_hook::low_level::exit(EXIT_CODE)
}

/// Runs `write` on another thread, because it may never return. Returns whether it ended in time.
fn try_write(write: impl FnOnce() + Send + 'static) -> bool {
    let (done, written) = mpsc::channel();
    let _ = thread::Builder::new().spawn(move || {
        write();
        let _ = done.send(());
    });
    written.recv_timeout(WATCHDOG_WRITE).is_ok()
}
