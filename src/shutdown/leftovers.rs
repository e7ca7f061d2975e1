//! The wait for what the work has handed on: to a channel, a plain task or a thread.
//!
//! | what is left | is waited for |
//! |---|---|
//! | a background task that can end, a busy thread, or a plain task once a newer one was seen | the long time |
//! | any other plain task | the short time, from when the servers have ended |
//! | a background task that cannot end | not at all, but it outlives the newer tasks |
//!
//! Each task that ends renews the short time, up to the cut.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::inner::Inner;
use super::parts::Role;
use super::untracked::Untracked;
use crate::budget::MIN_POLL;
use crate::budget::timeline::Timeline;
use crate::drain::{Event, Phase};
use crate::report::verdict::{NAMES_SHOWN, counted};

/// A task that is dropped may have held a writer's last sender. The writer gets this long to flush.
const LAST_FLUSH: Duration = Duration::from_secs(1);

/// A turn of the wait that took longer was time in which the process did not run, and proves nothing.
const LONGEST_TURN: Duration = Duration::from_millis(100);

/// The setting that makes a stop quick again, and when it is safe.
const SKIP_THE_WAIT: &str = "start work with drain.spawn and give writers to Shutdown::actor; \
    if only idle pools, clients and loops remain, \
    `Shutdown::from_env_or(Budget::new().untracked(Duration::ZERO))` skips this wait";

pub(super) struct Leftovers<'a> {
    inner: &'a Inner,
    timeline: &'a Timeline,
    untracked: Option<&'a Untracked>,
    /// When the wait ends for newer tasks, and when for all that is left.
    newer_end: Instant,
    end: Instant,
    /// Something has ended or was dropped, so the rest gets until then whatever it is.
    reprieve: Instant,
    is_renewable: bool,
    /// What the last look found.
    plain: usize,
    background: usize,
    busy_threads: usize,
    /// Tasks that come and go for ever set no new low.
    fewest: usize,
    /// How long the process has run since the servers dropped their apps.
    waited: Duration,
}

impl<'a> Leftovers<'a> {
    /// Call this when the work has ended.
    pub(super) fn new(inner: &'a Inner, timeline: &'a Timeline) -> Self {
        let now = Instant::now();
        // A parent's hooks come after its child's stop.
        let shares = inner.parent.is_some() || !inner.hooks.lock().list.is_empty();
        let end = timeline.tasks_end(now, inner.spare_time(), shares);
        let mut leftovers = Self {
            inner,
            timeline,
            untracked: inner.untracked.get(),
            newer_end: end.min(now + timeline.patience.long),
            end,
            reprieve: now,
            is_renewable: true,
            plain: 0,
            background: 0,
            busy_threads: 0,
            fewest: usize::MAX,
            waited: Duration::ZERO,
        };
        leftovers.look();
        leftovers
    }

    /// Returns once every background task has ended or has been aborted.
    pub(super) async fn wait(&mut self) {
        let parts = &self.inner.parts;
        if parts.has(Role::Loop) {
            self.wait_while(Self::is_newer_left).await;
            parts.abort(Role::Loop);
            self.allow_last_flush();
        }
        self.wait_while(Self::is_any_left).await;
        // A loop may hold a writer's only sender, and is most often added after its writer.
        for id in parts.ids(Role::Background).into_iter().rev() {
            let Some(name) = parts.abort_one(id) else { continue };
            self.inner.drain.state().record(Event::Abandoned);
            crate::log::warn(&format!(
                "shutdown: the background task \"{name}\" did not end, and is dropped; if it is a \
                 loop, declare it `-> !`, and no stop waits for it; if it is a writer, keep none \
                 of its senders in main or in a hook, and see Shutdown::actor for more time"
            ));
            self.allow_last_flush();
            self.wait_while(Self::is_any_left).await;
        }
    }

    /// Waits for what was handed on since `wait` returned, in the time that is left of it.
    pub(super) async fn wait_again(&mut self) {
        self.fewest = usize::MAX;
        self.look();
        self.allow_last_flush();
        self.wait_while(Self::is_any_left).await;
    }

    pub(super) fn busy_threads(&self) -> usize {
        self.busy_threads
    }

    async fn wait_while(&mut self, is_busy: fn(&Self) -> bool) {
        while is_busy(self) && !self.is_hurried() && Instant::now() < self.due() {
            let before = Instant::now();
            sleep(MIN_POLL).await;
            if !self.inner.parts.has(Role::Server) {
                self.waited += before.elapsed().min(LONGEST_TURN);
            }
            if self.look() && self.is_renewable {
                let renewed = Instant::now() + self.timeline.patience.short;
                self.reprieve(self.timeline.cut_at.map_or(renewed, |cut| cut.min(renewed)));
            }
        }
    }

    /// Counts what is left, and returns whether there are fewer tasks than ever.
    fn look(&mut self) -> bool {
        self.untracked.inspect(|tasks| tasks.look());
        self.plain = self.untracked.map_or(0, Untracked::count);
        self.background = self.inner.parts.ids(Role::Background).len();
        let has_fallen = self.plain + self.background < self.fewest;
        self.fewest = self.fewest.min(self.plain + self.background);
        // Threads come last, because a task may start one as it ends.
        if let Some(threads) = self.untracked.and_then(|tasks| tasks.threads.as_ref()) {
            if has_fallen {
                threads.forget();
            }
            self.busy_threads = threads.roll_call();
        }
        has_fallen
    }

    /// A parent that has been cut waits for little more than its child's hooks.
    fn is_hurried(&self) -> bool {
        let parent = self.inner.parent.as_ref();
        self.inner.hurried.borrow().is_some()
            || parent.is_some_and(|parent| parent.drain.state().status().is_cut())
    }

    fn due(&self) -> Instant {
        if self.background > 0 || self.waited < self.timeline.patience.short {
            self.reprieve.max(self.end)
        } else if self.is_newer_left() {
            self.reprieve.max(self.newer_end)
        } else {
            self.reprieve
        }
    }

    fn allow_last_flush(&mut self) {
        let now = Instant::now();
        // What ends because something was dropped is no progress, and must not take the hooks' time.
        self.is_renewable &= now < self.end;
        self.reprieve(now + LAST_FLUSH.min(self.inner.spare_time() / 8));
    }

    fn reprieve(&mut self, until: Instant) {
        self.reprieve = self.reprieve.max(until);
    }

    fn is_newer_left(&self) -> bool {
        self.busy_threads > 0
            || (self.plain > 0 && self.untracked.is_some_and(Untracked::has_seen_newer))
    }

    fn is_any_left(&self) -> bool {
        self.background + self.plain + self.busy_threads > 0
    }
}

/// Says what the hooks did not wait for, and how to make the next stop quick.
pub(super) fn warn_of(tasks: usize) {
    let tasks = counted(tasks, "untracked task");
    crate::log::warn(&format!("shutdown: the hooks wait no longer for {tasks}; {SKIP_THE_WAIT}"));
}

/// The end of a progress line, once no work is left to name.
pub(super) fn describe(inner: &Inner) -> String {
    if !inner.stages.drains().all(|drain| drain.phase() == Phase::Drained) {
        return String::new();
    }
    let named =
        [Role::Actor, Role::Background].into_iter().flat_map(|role| inner.parts.names(role));
    let plain = inner.untracked.get().map(Untracked::count).filter(|&count| count > 0);
    let plain = plain.map(|count| counted(count, "untracked task"));
    let left: Vec<String> = named.take(NAMES_SHOWN).chain(plain).collect();
    if left.is_empty() { String::new() } else { format!("; still running: {}", left.join(", ")) }
}
