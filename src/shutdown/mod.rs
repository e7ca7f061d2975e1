//! The whole stop: signals, the wait for the load balancer, one deadline, clean-up, an exit code.
//!
//! [`Shutdown`] drives a [`Drain`](crate::Drain) through its phases within a [`Budget`], and ends
//! with a [`Report`]. These terms are used throughout:
//!
//! - The *grace* is the time from the stop signal to the platform's SIGKILL.
//! - The *delay* is the time for which requests are still served while readiness fails, so that
//!   the load balancer can notice.
//! - The *cut* is the deadline at which work that is still running is dropped.
//! - A *hook* is one step of the clean-up, such as closing a database pool.
//! - The *verdict* is the last line of the log. It says whether anything was lost.

// Each module imports only from those above it.
mod parts;

mod inner;

mod process;

mod driver;
mod startup;
mod supervise;

mod handle;

#[cfg(all(unix, feature = "hyper"))]
mod listen;
mod register;
#[cfg(all(unix, feature = "restart"))]
mod restart;

pub use self::handle::Shutdown;
pub use self::parts::check::Check;
pub use self::parts::hook::Hook;
pub use self::parts::outcome::Outcome;
pub use self::parts::task::Task;
pub use crate::budget::error::SetupError;
pub use crate::budget::settings::Budget;
pub use crate::drain::WorkKind;
pub use crate::report::cause::Cause;
pub use crate::report::entries::{Failure, HookOutcome, HookReport, Work};
#[cfg(feature = "serde")]
pub use crate::report::status::StatusService;
pub use crate::report::summary::Report;
pub use crate::report::verdict::UncleanStop;
