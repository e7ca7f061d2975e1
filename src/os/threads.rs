//! Counts the threads that may be doing work. Only Linux lists them.
//!
//! tokio's blocking pool keeps its idle threads for a while, and does not say which they are. So it
//! is given empty jobs, and a thread that runs one was idle. The pool wakes the longest idle first,
//! so each gets its turn. If that changed, an idle thread would only be taken for a busy one.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Handle, RuntimeFlavor};

use crate::sync::Mutex;

/// How tokio's names for its workers and its blocking pool begin.
const TOKIOS: &str = "tokio-r";
const OURS: &str = "drain-";
const MAX_CALLS: usize = 32;
/// An empty job takes this long, so that one quick thread does not run them all.
const CALL_TIME: Duration = Duration::from_millis(2);

pub(crate) struct Threads {
    runtime: Handle,
    /// The threads that start-up has left, tokio's aside. Its pool uses them again for later work.
    residents: BTreeSet<OsString>,
    /// These have the same name as the pool's threads, and can swap places with them.
    workers: usize,
    idle: Arc<Mutex<BTreeSet<OsString>>>,
}

impl Threads {
    /// Call this when start-up ends.
    pub(crate) fn new(runtime: Handle) -> Self {
        let (tokios, others): (Vec<_>, _) = list().partition(|(_, name)| name.starts_with(TOKIOS));
        let workers = match runtime.runtime_flavor() {
            RuntimeFlavor::CurrentThread => 0,
            _ => runtime.metrics().num_workers().min(tokios.len()),
        };
        let residents = others.into_iter().map(|(id, _)| id).collect();
        Self { runtime, residents, workers, idle: Arc::default() }
    }

    /// Counts those that are not known to be idle, and asks the pool. The next count has its answers.
    pub(crate) fn roll_call(&self) -> usize {
        let idle = self.idle.lock().clone();
        let is_known = |id| self.residents.contains(&id) || idle.contains(&id);
        let unknown = list().filter(|(id, name)| !is_known(id.clone()) && !name.starts_with(OURS));
        let busy = unknown.count().saturating_sub(self.workers);
        // A full pool has yet to answer the last call.
        if busy > 0 && Arc::strong_count(&self.idle) == 1 {
            (0..busy.max(idle.len()).min(MAX_CALLS)).for_each(|_| self.call());
        }
        busy
    }

    /// Forgets the answers, since an idle thread may have been given work.
    pub(crate) fn forget(&self) {
        self.idle.lock().clear();
    }

    fn call(&self) {
        let idle = self.idle.clone();
        let answer = move || {
            let own = fs::read_link("/proc/thread-self").unwrap_or_default();
            idle.lock().extend(own.file_name().map(OsString::from));
            std::thread::sleep(CALL_TIME);
        };
        // tokio panics if the system allows no more threads.
        let _ = catch_unwind(AssertUnwindSafe(|| self.runtime.spawn_blocking(answer)));
    }
}

/// The id and the name of each thread.
fn list() -> impl Iterator<Item = (OsString, String)> {
    fs::read_dir("/proc/self/task").into_iter().flatten().flatten().filter_map(|thread| {
        let name = fs::read(thread.path().join("comm")).ok()?;
        Some((thread.file_name(), String::from_utf8_lossy(&name).into_owned()))
    })
}
