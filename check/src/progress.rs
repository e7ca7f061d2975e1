//! Tells a person what is being waited for.

use std::fmt::Display;
use std::io::Write;
use std::pin::pin;
use std::time::Duration;

use anstyle::Style;
use tokio::time::{Instant, timeout};

pub const FAINT: Style = Style::new().dimmed();

const REMINDER: Duration = Duration::from_secs(10);

pub struct Progress {
    pub is_shown: bool,
}

impl Progress {
    pub fn say(&self, text: impl Display) {
        if self.is_shown {
            // There is nowhere left to report a failure.
            let _ = writeln!(anstream::stderr(), "{FAINT}{text}{FAINT:#}");
        }
    }

    /// Says what is being waited for, and says so again from time to time.
    pub async fn during<T>(&self, what: &str, work: impl Future<Output = T>) -> T {
        self.say(what);
        let began = Instant::now();
        let mut work = pin!(work);
        loop {
            match timeout(REMINDER, &mut work).await {
                Ok(result) => return result,
                Err(_) => self.say(format!("still waiting, after {}s", began.elapsed().as_secs())),
            }
        }
    }
}
