//! Real signals to real processes.
#![cfg(unix)]

#[path = "../common/mod.rs"]
mod common;
mod examples;
mod hardship;
mod signals;
#[cfg(target_os = "linux")]
mod terminal;
