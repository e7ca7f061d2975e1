//! Workers and repeated steps against a queue in memory, under paused time.

#[path = "../common/mod.rs"]
mod common;
mod faults;
mod handlers;
mod in_memory;
mod leased_queue;
mod leases;
mod maintenance;
mod queue;
mod repeat;
mod setbacks;
mod source_events;
mod stopping;
