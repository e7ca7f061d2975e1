//! What clients see on the wire, against real hyper, axum and tonic.

mod adapters;
#[path = "../common/mod.rs"]
mod common;
mod grpc;
mod idle;
mod listener;
mod pipes;
mod protocols;
#[path = "../common/rig.rs"]
mod rig;
mod sockets;
mod streams;
mod tls;
mod uncounted;
mod uploads;
