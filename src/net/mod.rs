//! Listeners and connections that close without losing anything on the socket.
//!
//! Counting requests is not enough. Closing a listener resets the connections in its accept queue,
//! a graceful shutdown drops a request that has arrived but is unread, and closing a socket with
//! unread input throws away its unsent output. [`Listener`] and [`Connection`] close in an order
//! that avoids all three.
//!
//! `Shutdown::serve` uses them for you. To keep another server, give it a listener, the listener's
//! [`closed`](Listener::closed) future, and a [`DrainLayer`](crate::http::DrainLayer) on the same drain:
//!
//! | server | feature | how |
//! |---|---|---|
//! | axum | `axum` | `axum::serve(listener, app).with_graceful_shutdown(closed)` |
//! | tonic | `tonic` | `router.serve_with_incoming_shutdown(listener, closed)` |
//! | hyper | `hyper` | an accept loop of your own, which ends at `closed` |
//!
//! Under TLS, axum's and tonic's connections cannot be read from beneath. There the promise covers
//! only the requests that have reached the layer.

mod connection;
mod handover;
mod listener;
pub(crate) mod stock;
pub(crate) mod uncounted;

pub use self::connection::Connection;
pub use self::handover::Handover;
pub use self::listener::Listener;
pub use self::stock::Closed;
#[cfg(feature = "axum")]
pub use self::stock::{AxumListener, WithConnectInfo};
pub use crate::socket::accept::Accept;
