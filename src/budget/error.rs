use std::error::Error;
use std::fmt;

use crate::drain::printable;

/// A [`Shutdown`](crate::Shutdown) or a server could not be set up. The message names the setting,
/// address or file, and the cause.
#[derive(Clone, PartialEq, Eq)]
pub struct SetupError(String);

impl SetupError {
    pub(crate) fn setting(name: &str, value: &str, problem: impl fmt::Display) -> Self {
        Self(format!("{}=\"{}\": {problem}", printable(name, 40), printable(value, 80)))
    }

    pub(crate) fn system(action: impl fmt::Display, cause: impl fmt::Display) -> Self {
        let action = printable(&action.to_string(), 300);
        Self(format!("cannot {action}: {}", printable(&cause.to_string(), 400)))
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
