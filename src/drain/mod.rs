//! The count of work in flight and the phases of a stop.
//!
//! `state` joins the parts that one drain shares. `handle`, `guard`, `tracked`, `wait` and
//! `dismissed` are what users hold.

mod counter;
mod dismissed;
mod guard;
mod handle;
mod ledger;
mod links;
mod readiness;
mod state;
mod status;
mod text;
#[cfg(feature = "tokio-util")]
mod token;
mod tracked;
mod wait;

pub use self::dismissed::Dismissed;
pub(crate) use self::dismissed::{Timer, scatter};
pub(crate) use self::guard::adopt;
pub use self::guard::{Cut, Draining, Guard};
pub use self::handle::Drain;
pub(crate) use self::handle::Gate;
pub use self::ledger::WorkKind;
pub(crate) use self::ledger::{Counts, Event, Name, Tally};
#[cfg(feature = "rt")]
pub(crate) use self::links::spawn;
pub(crate) use self::links::{Link, LinkKind, Own};
#[cfg(feature = "rt")]
pub use self::readiness::Maintenance;
pub(crate) use self::readiness::Unready;
pub use self::readiness::{NotReady, ReadinessHold};
pub(crate) use self::state::{Hold, State};
pub use self::status::Phase;
pub(crate) use self::status::{Instant, Move, Schedule, Status};
pub(crate) use self::text::{
    MAX_NAME, describe_error, describe_panic, error_chain, printable, unquote,
};
pub use self::tracked::Tracked;
pub use self::wait::Wait;
pub(crate) use self::wait::{Until, Watcher};
