//! An HTTP and gRPC server whose connections know what they owe.
//!
//! [`Shutdown::serve`](crate::Shutdown::serve) makes one. [`Server::new`] makes one that needs only
//! a [`Drain`](crate::Drain).

mod accept;
mod address;
mod app;
mod builder;
mod cancels;
mod connection;
mod decision;
mod facts;
#[cfg(feature = "tonic")]
mod grpc;
mod handshake;
mod io;
mod lifecycle;
mod listen;
mod protocols;
mod room;
mod service;
#[cfg(feature = "tls")]
mod tls;
mod transport;
mod tunnel;
mod upload;
mod websocket;

pub use self::address::Bind;
pub use self::app::{App, Body};
pub use self::builder::Server;
pub use self::io::Accepted;
pub use self::listen::Serving;
pub use self::protocols::{Executor, Protocols};
