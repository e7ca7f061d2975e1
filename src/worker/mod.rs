//! Stops background work without losing or repeating a job.
//!
//! - [`Worker`] joins a [`Source`] of jobs to a handler, which is a Tower service. The crate
//!   `tower-drain-queues` has sources for Postgres, Redis Streams, NATS JetStream and RabbitMQ.
//! - [`repeat`] and [`repeat_blocking`] are for periodic jobs, and for loops that fetch and run a
//!   job in one step.
//!
//! Give either to [`Shutdown::worker`](crate::Shutdown::worker), or spawn it and drive the drain
//! yourself.
//!
//! # Terms
//!
//! - To **settle** a job is to tell the queue how it ended: it is acknowledged, failed or handed back.
//! - To **hand back** a job is to return it to the queue unfinished, with no attempt counted.
//! - A **lease** is the time for which the queue keeps a fetched job from other workers.
//! - The **notice** tells a handler to save its progress. A queue's jobs get it half-way from the
//!   signal to the cut.
//! - The **cut** is the deadline, at which handlers that still run are dropped.

mod attempt;
mod feed;
mod handle;
mod job;
mod lease;
mod memory;
mod repeat;
mod source;
mod throttle;

pub use self::handle::Worker;
pub use self::job::{Bury, Job, Postpone, Progress};
pub use self::memory::Channel;
pub use self::repeat::{Again, repeat, repeat_blocking};
pub use self::source::{History, LeaseLost, QueueGone, Source};
