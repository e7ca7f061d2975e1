pub use crate::budget::SetupError as StartError;

impl StartError {
    pub(super) fn new(action: impl std::fmt::Display, cause: impl std::fmt::Display) -> Self {
        Self::system(action, cause)
    }
}
