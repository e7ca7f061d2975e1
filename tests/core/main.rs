//! The drain and the layers, with no sockets and no real time.

mod allocations;
mod children;
mod cuts;
mod drain;
mod endless;
mod http_layer;
mod layers;
mod ledger;
mod maintenance;
mod model;
mod own_probes;
mod probes;
mod refusals;
mod settings;
mod stacking;
mod support;
