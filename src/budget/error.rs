use std::error::Error;
use std::fmt;

use crate::drain::printable;

/// A [`Shutdown`](crate::Shutdown) could not be set up. The message names the setting and its value.
#[derive(Clone, PartialEq, Eq)]
pub struct SetupError(String);

impl SetupError {
    pub(crate) fn setting(name: &str, value: &str, problem: impl fmt::Display) -> Self {
        Self(format!("{}=\"{}\": {problem}", printable(name, 40), printable(value, 80)))
    }

    pub(crate) fn system(action: &str, error: impl fmt::Display) -> Self {
        Self(format!("cannot {action}: {error}"))
    }
}

impl fmt::Display for SetupError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The same as `Display`, because this is what `main` prints when it returns the error.
impl fmt::Debug for SetupError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for SetupError {}
