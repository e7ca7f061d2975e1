//! The count of work in flight and the phases of a stop.
//!
//! From the bottom up: `status`, `waiters` and the other parts that hold data; `state`, which joins
//! them; `wait` and `guard`; `handle`; and `dismissed`, `readiness` and `tracked`, which add to it.

mod counter;
mod dismissed;
mod guard;
mod handle;
mod ledger;
mod links;
mod readiness;
mod reasons;
mod state;
mod status;
mod text;
#[cfg(feature = "tokio-util")]
mod token;
mod tracked;
mod wait;
mod waiters;

pub use self::dismissed::Dismissed;
pub(crate) use self::dismissed::{Timer, scatter};
pub use self::guard::{Cut, Draining, Guard};
pub(crate) use self::guard::{Link, adopt};
pub use self::handle::Drain;
pub(crate) use self::handle::Gate;
pub use self::ledger::WorkKind;
pub(crate) use self::ledger::{Counts, Event, Name, Tally};
pub(crate) use self::links::LinkKind;
#[cfg(feature = "rt")]
pub use self::readiness::Maintenance;
pub use self::readiness::ReadinessHold;
pub use self::reasons::NotReady;
pub(crate) use self::reasons::Unready;
pub(crate) use self::state::{Hold, State};
pub use self::status::Phase;
pub(crate) use self::status::{Instant, Move, Schedule, Status};
pub(crate) use self::text::{
    MAX_NAME, describe_error, describe_panic, error_chain, printable, unquote,
};
pub(crate) use self::tracked::Own;
pub use self::tracked::Tracked;
#[cfg(feature = "rt")]
pub(crate) use self::tracked::spawn;
pub use self::wait::Wait;
pub(crate) use self::wait::{Until, Watcher};
