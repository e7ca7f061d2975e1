//! What the process can learn of its surroundings.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::Path;

/// A restart in place sets this to the id of the process that is to be replaced.
pub(crate) const PREDECESSOR_VARIABLE: &str = "DRAIN_PREDECESSOR";

/// What detection looks at. It is passed in, so that tests need not set it.
pub(crate) trait Environment {
    fn var(&self, name: &str) -> Option<OsString>;
    fn has_file(&self, path: &str) -> bool;
    fn is_terminal(&self) -> bool;
    fn id(&self) -> u32;
    fn parent_id(&self) -> Option<u32>;

    /// The value of a variable, which is empty if it is not set.
    fn text(&self, name: &str) -> String {
        self.var(name).unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Whether the process was started to replace its parent.
    fn is_successor(&self) -> bool {
        self.parent_id().is_some_and(|id| self.text(PREDECESSOR_VARIABLE).parse() == Ok(id))
    }

    /// Whether a variable holds the id of this process. A predecessor cannot know that id before
    /// it starts its successor, so it gives its own.
    fn is_named_in(&self, name: &str) -> bool {
        let id = if self.is_successor() { self.parent_id() } else { Some(self.id()) };
        self.text(name).parse().ok() == id
    }
}

pub(crate) struct Process;

#[cfg(unix)]
static FIRST_PARENT: std::sync::OnceLock<u32> = std::sync::OnceLock::new();

impl Environment for Process {
    fn var(&self, name: &str) -> Option<OsString> {
        std::env::var_os(name)
    }

    fn has_file(&self, path: &str) -> bool {
        Path::new(path).exists()
    }

    fn is_terminal(&self) -> bool {
        std::io::stdin().is_terminal() || std::io::stderr().is_terminal()
    }

    fn id(&self) -> u32 {
        std::process::id()
    }

    fn parent_id(&self) -> Option<u32> {
        // A successor is known by its first parent, and gets another after the takeover.
        #[cfg(unix)]
        return Some(*FIRST_PARENT.get_or_init(std::os::unix::process::parent_id));
        #[cfg(not(unix))]
        None
    }
}
