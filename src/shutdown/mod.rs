//! The whole stop: signals, the wait for the load balancer, one deadline, clean-up, an exit code.
//!
//! [`Shutdown`] drives a [`Drain`](crate::Drain) through its phases within a [`Budget`], and ends
//! with a [`Report`]. The [manual](crate::manual::stop) defines the terms.

mod check;
mod driver;
mod handle;
mod hook;
mod inner;
mod leftovers;
#[cfg(all(unix, feature = "hyper"))]
mod listen;
mod parts;
mod process;
mod register;
#[cfg(all(unix, feature = "restart"))]
mod restart;
mod stages;
mod startup;
#[cfg(feature = "tokio-util")]
mod trackers;
mod untracked;

pub use self::check::Check;
pub use self::handle::Shutdown;
pub use self::hook::Hook;
pub use self::parts::{Outcome, Task};
pub use crate::budget::SetupError;
pub use crate::budget::settings::Budget;
pub use crate::drain::WorkKind;
#[cfg(feature = "serde")]
pub use crate::report::json::StatusService;
pub use crate::report::verdict::UncleanStop;
pub use crate::report::{Cause, Failure, HookOutcome, HookReport, Report, Work};
