use std::convert::Infallible;
use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;

use crate::BoxError;
use crate::drain::{describe_error, describe_panic};
use crate::report::entries::HookOutcome;

/// What a hook, a server or a task may return: `()`, or a `Result` of an `Outcome`.
///
/// The error can be anything that converts into a [`BoxError`]: an error type, `anyhow::Error` or
/// a string. For a `Box<dyn Error>` that is not `Send`, use
/// [`Task::fallible`](crate::shutdown::Task::fallible).
///
/// Results nest, so the `JoinHandle` of a server on another runtime is a server too. This trait is
/// sealed.
#[diagnostic::on_unimplemented(
    note = "return `()`, or `Result<(), E>` where `E: Into<BoxError>`",
    note = "for `Box<dyn Error>`, wrap the future in `Task::fallible`"
)]
pub trait Outcome: Sealed {}

/// Users cannot name this trait, because its module is private.
pub trait Sealed {
    fn into_result(self) -> Result<(), BoxError>;
}

impl Outcome for () {}
impl Sealed for () {
    fn into_result(self) -> Result<(), BoxError> {
        Ok(())
    }
}

impl Outcome for Infallible {}
impl Sealed for Infallible {
    fn into_result(self) -> Result<(), BoxError> {
        match self {}
    }
}

impl<T: Outcome, E: Into<BoxError>> Outcome for Result<T, E> {}
impl<T: Outcome, E: Into<BoxError>> Sealed for Result<T, E> {
    fn into_result(self) -> Result<(), BoxError> {
        self.map_err(Into::into)?.into_result()
    }
}

pub(super) fn to_outcome<T: Outcome>(ended: std::thread::Result<T>) -> HookOutcome {
    match ended.map(Sealed::into_result) {
        Ok(Ok(())) => HookOutcome::Succeeded,
        Ok(Err(error)) => HookOutcome::Failed(describe_error(&*error)),
        Err(panic) => HookOutcome::Panicked(describe_panic(&*panic)),
    }
}

/// Runs `future`, and survives its panic.
pub(crate) fn catch_outcome<F: Future<Output: Outcome>>(
    future: F,
) -> impl Future<Output = HookOutcome> {
    AssertUnwindSafe(future).catch_unwind().map(to_outcome)
}
