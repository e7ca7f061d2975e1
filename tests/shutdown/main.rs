//! The whole stop, under paused time.

mod actors;
mod behind;
mod budget;
mod checks;
mod children;
#[path = "../common/mod.rs"]
mod common;
mod delay;
mod hooks;
mod hosts;
mod operators;
mod parts;
mod sequence;
mod stages;
mod support;
#[cfg(feature = "tokio-util")]
mod trackers;
mod untracked;
mod verdict;
