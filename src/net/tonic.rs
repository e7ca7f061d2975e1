//! What lets a listener fit tonic's server.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::Stream;
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::transport::server::Connected;

use super::connection::Connection;
use super::listener::Listener;
use crate::socket::accept::Accept;

/// For `serve_with_incoming_shutdown`. The stream never ends: that would make tonic shut its
/// connections down before they have read what is on the wire.
impl<L: Accept> Stream for Listener<L> {
    type Item = Result<Connection<L::Io>, Infallible>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.get_mut().poll_accept(cx).map(|(connection, _)| Some(Ok(connection)))
    }
}

impl<IO: Connected + AsyncRead + AsyncWrite + Send + Unpin + 'static> Connected for Connection<IO> {
    type ConnectInfo = IO::ConnectInfo;

    fn connect_info(&self) -> IO::ConnectInfo {
        self.get_ref().connect_info()
    }
}
