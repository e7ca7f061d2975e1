//! The one call, which joins a `Server` to a `Shutdown`.

use std::fmt::Display;

use socket2::Socket;

use crate::server::{Address, Bind, Running, StartError, Supervisor};
use crate::socket::queue::Ownership;
use crate::{Drain, Server, Shutdown};

impl Shutdown {
    /// Serves `app` on `address`, and stops it without losing a request. This is the whole set-up.
    ///
    /// The app is an axum `Router`, tonic's `Routes`, or any Tower service that takes hyper's
    /// requests. Call the [`Server`]'s methods for TLS and other settings, and then await it, which
    /// binds the address. It accepts connections once [`run`](Self::run) has been called.
    ///
    /// If systemd passed in a socket with this `name` or address, or just one socket with no name,
    /// the server uses that and binds nothing. A stop then leaves waiting clients to the next
    /// process, and has no delay unless one was set.
    ///
    /// ```no_run
    /// use tower_drain::{BoxError, Report, Shutdown};
    ///
    /// #[tokio::main]
    /// async fn main() -> Result<Report, BoxError> {
    ///     let shutdown = Shutdown::from_env()?;
    ///     let app = axum::Router::new().route("/", axum::routing::get("hello"));
    ///     shutdown.serve("http", "0.0.0.0:8080", app).await?;
    ///     Ok(shutdown.run().await)
    /// }
    /// ```
    pub fn serve<S>(&self, name: impl Display, address: impl Bind, app: S) -> Server<S> {
        let part = Part { shutdown: self.clone(), name: name.to_string(), ownership: None };
        Server::new(&self.drain(), address, app).supervised(part)
    }
}

struct Part {
    shutdown: Shutdown,
    name: String,
    /// This stays `None` if the program opened the socket itself. Its next version would do the
    /// same, and would not take the socket over.
    ownership: Option<Ownership>,
}

impl Supervisor for Part {
    fn listen(&mut self, address: &Address) -> Result<(Socket, Ownership), StartError> {
        #[cfg(unix)]
        let passed = self.shutdown.passed_socket(&self.name, &address.0).map_err(|problem| {
            StartError::new(format_args!("find the socket for \"{}\"", self.name), problem)
        })?;
        #[cfg(not(unix))]
        let passed = None;
        let (socket, ownership) = match passed {
            Some(passed) => passed,
            None => (address.listen()?, Ownership::Bound),
        };
        self.ownership = Some(ownership.clone());
        Ok((socket, ownership))
    }

    #[cfg_attr(not(unix), allow(unused_variables, reason = "only Unix passes sockets on"))]
    fn run(self: Box<Self>, server: Running, socket: Socket, drain: Drain) {
        #[cfg(unix)]
        if let Some(ownership) = self.ownership {
            return self.shutdown.server_on(&self.name, server, socket, &ownership, drain);
        }
        self.shutdown.server(&self.name, server);
    }
}
