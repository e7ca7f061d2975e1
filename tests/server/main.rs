//! The crate's own server, against real clients.

mod arrivals;
mod browser;
mod call;
#[path = "../common/mod.rs"]
mod common;
mod grpc;
mod limits;
mod maintenance;
mod responses;
mod restarts;
mod rig;
mod start;
mod streams;
mod subscriptions;
mod uploads;
mod websockets;
