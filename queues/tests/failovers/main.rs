//! Workers through a real failover of each broker, while they are deployed again and again.
//! `.ci/queues release` runs this.
#![cfg(unix)]

mod deploys;
mod postgres;
#[path = "../support/mod.rs"]
mod support;
