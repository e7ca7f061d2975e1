//! Workers through a real failover of each broker, while they are deployed again and again.
//! `.ci/queues release` runs this.
#![cfg(unix)]

mod deploys;
mod nats;
mod postgres;
mod rabbitmq;
mod redis;
#[path = "../support/mod.rs"]
mod support;
