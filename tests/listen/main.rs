//! The server's sockets: addresses, certificates, limits, and how a socket closes.

mod addresses;
mod certificates;
#[path = "../common/mod.rs"]
mod common;
mod connections;
#[cfg(target_os = "linux")]
mod distant_by_script;
#[cfg(target_os = "linux")]
mod lingering;
#[path = "../common/rig.rs"]
mod rig;
mod support;
