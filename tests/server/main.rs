//! The crate's own server, against real clients.

mod arrivals;
mod browser;
mod call;
mod cancels;
#[path = "../common/mod.rs"]
mod common;
mod goaways;
mod grpc;
mod limits;
mod maintenance;
mod responses;
mod restarts;
#[path = "../common/rig.rs"]
mod rig;
mod room;
mod start;
mod streams;
mod subscriptions;
mod tunnels;
mod uploads;
mod websockets;
