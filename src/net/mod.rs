//! Listeners and connections that close without losing anything on the socket.
//!
//! Counting requests is not enough. Closing a listener resets the connections in its accept queue,
//! a graceful shutdown drops a request that has arrived but is unread, and closing a socket with
//! unread input throws away its unsent output. [`Listener`] and [`Connection`] close in an order
//! that avoids all three.
//!
//! `Shutdown::serve` needs none of this. To keep another server, give it a listener, the listener's
//! [`closed`](Listener::closed) future, and a [`DrainLayer`](crate::http::DrainLayer) on the same drain:
//!
//! | server | feature | how |
//! |---|---|---|
//! | axum | `axum` | `axum::serve(listener, app).with_graceful_shutdown(closed)` |
//! | tonic | `tonic` | `router.serve_with_incoming_shutdown(listener, closed)` |
//! | hyper | `net` | an accept loop of your own, which ends at `closed` |
//!
//! Such a server hides its connections, so they are followed from beneath, by their bytes. Under TLS
//! those cannot be read, and the promise covers only the requests that have reached the layer.

#[cfg(feature = "axum")]
mod axum;
mod close;
mod connection;
mod http2;
mod listener;
#[cfg(feature = "tonic")]
mod tonic;
mod traffic;
mod waits;

#[cfg(feature = "axum")]
pub(crate) use self::axum::prepare_router;
#[cfg(feature = "axum")]
pub use self::axum::{AxumListener, WithConnectInfo};
pub use self::connection::Connection;
pub use self::listener::{Closed, Handover, Listener};
pub use crate::socket::accept::Accept;
