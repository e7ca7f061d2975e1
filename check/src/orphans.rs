//! Ends the processes that a service leaves behind, even those that left its process group.
//!
//! This needs Linux. Elsewhere it finds none, and only the group is killed.

use std::fs;

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, waitpid};

/// The default adopts and ends none, which is right for the servers that a deploy starts.
#[derive(Default)]
pub struct Orphans {
    /// A shell that became this program may have had children already. They are not ours to end.
    spared: Option<Vec<Pid>>,
}

struct Child {
    pid: Pid,
    is_alive: bool,
}

impl Orphans {
    /// Makes this process the parent of each descendant whose own parent ends.
    pub fn adopt() -> Self {
        #[cfg(target_os = "linux")]
        let _ = rustix::process::set_child_subreaper(Some(getpid()));
        Self { spared: Some(children().map(|child| child.pid).collect()) }
    }

    pub fn count(&self) -> usize {
        self.ours().filter(|child| child.is_alive).count()
    }

    /// Kills all children of this process. Each hands us its own children as it dies, so this repeats.
    pub fn kill(&self) {
        loop {
            let killed = |child: &Child| kill_process(child.pid, Signal::KILL).is_ok();
            let dying: Vec<Child> = self.ours().filter(killed).collect();
            let reaped = |child: &&Child| waitpid(Some(child.pid), WaitOptions::empty()).is_ok();
            if dying.iter().filter(reaped).count() == 0 {
                return;
            }
        }
    }

    fn ours(&self) -> impl Iterator<Item = Child> {
        let is_ours = |pid| self.spared.as_ref().is_some_and(|spared| !spared.contains(&pid));
        children().filter(move |child| is_ours(child.pid))
    }
}

fn children() -> impl Iterator<Item = Child> {
    let me = getpid().as_raw_nonzero().to_string();
    // A /proc that was mounted for another PID namespace has other processes under our numbers.
    let is_our_proc = fs::read_link("/proc/self").is_ok_and(|link| link.as_os_str() == &*me);
    let entries = fs::read_dir("/proc").ok().filter(|_| is_our_proc);
    entries.into_iter().flatten().flatten().filter_map(move |entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        // The state and the parent follow the name, which may hold any character.
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
        let (state, parent) = (fields.next()?, fields.next()?);
        (parent == me).then_some(Child { pid, is_alive: state != "Z" })
    })
}
