#![allow(dead_code, reason = "each test program uses a part")]

pub mod client;
#[path = "../../examples"]
pub mod examples {
    #[path = "support/accept_loop.rs"]
    pub mod accept_loop;
    #[path = "support/pacer.rs"]
    pub mod pacer;
    #[path = "drills/routes.rs"]
    pub mod routes;
}
#[cfg(unix)]
pub mod process;

use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// Turns a hang into a failure.
pub async fn soon<F: IntoFuture>(future: F) -> F::Output {
    tokio::time::timeout(Duration::from_secs(60), future).await.expect("waited in vain")
}

/// Raises the limit on descriptors, which is 256 on macOS, and returns whether it is still low.
pub fn has_few_descriptors() -> bool {
    #[cfg(unix)]
    {
        use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
        let limit = getrlimit(Resource::Nofile);
        let wanted = limit.maximum.unwrap_or(u64::MAX).min(4096);
        if limit.current.is_some_and(|current| current < wanted) {
            setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), ..limit }).unwrap();
        }
        wanted < 1024
    }
    #[cfg(not(unix))]
    false
}

/// So many clients, or a quarter of that if there are few descriptors.
pub fn crowd(size: usize) -> std::ops::Range<usize> {
    0..if has_few_descriptors() { size / 4 } else { size }
}

/// Waits for a condition that has no event of its own.
pub async fn until(mut holds: impl AsyncFnMut() -> bool) {
    soon(async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    })
    .await;
}

/// What this thread logs, for as long as it lives.
pub struct Log {
    text: Text,
    _subscriber: tracing::subscriber::DefaultGuard,
}

#[derive(Clone, Default)]
struct Text(Arc<Mutex<Vec<u8>>>);

impl Write for Text {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Log {
    pub fn capture() -> Self {
        // With a single subscriber in the process, tracing lets other threads switch its events off.
        static SECOND: std::sync::OnceLock<tracing::Dispatch> = std::sync::OnceLock::new();
        SECOND.get_or_init(|| tracing_subscriber::fmt().with_writer(std::io::sink).finish().into());
        let text = Text::default();
        let writer = text.clone();
        let format = tracing_subscriber::fmt().without_time().with_ansi(false).with_target(false);
        let _subscriber =
            tracing::subscriber::set_default(format.with_writer(move || writer.clone()).finish());
        Self { text, _subscriber }
    }

    pub fn lines(&self, containing: &str) -> Vec<String> {
        let text = String::from_utf8(self.text.0.lock().unwrap().clone()).unwrap();
        text.lines()
            .filter(|line| line.contains(containing))
            .map(|line| line.trim().to_owned())
            .collect()
    }
}
