//! An HTTP and gRPC server whose connections know what they owe.
//!
//! `Shutdown::serve` makes one. [`Server::new`] makes one that needs only a [`Drain`](crate::Drain).

mod accept;
mod accepted;
mod address;
mod always_ready;
mod body;
mod builder;
mod connection;
mod debts;
mod error;
mod executor;
#[cfg(feature = "tonic")]
mod grpc;
mod handshake;
mod lifecycle;
mod listen;
mod meter;
mod service;
mod start;
#[cfg(feature = "tls")]
mod tls;
mod transport;

pub use self::accepted::Accepted;
pub use self::address::Bind;
pub use self::builder::Server;
pub use self::error::StartError;
pub use self::executor::Executor;
pub use self::listen::Serving;
