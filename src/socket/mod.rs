//! What any server has to do with a socket so that closing it loses nothing.

pub(crate) mod accept;
pub(crate) mod farewell;
pub(crate) mod frames;
pub(crate) mod kernel;
pub(crate) mod linger;
pub(crate) mod queue;
pub(crate) mod timeouts;

use std::io;

pub(crate) const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// The codes of a WebSocket's Close that send its client elsewhere: going away, and a restart.
pub(crate) const SENDS_AWAY: [u16; 2] = [1001, 1012];

/// What an operation fails with, once the stop has ended the connection.
#[cold]
pub(crate) fn cut_error() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, "the connection was ended by a shutdown")
}

/// Whether `input` starts with a method and a space, as a request does and the rest of an upload
/// hardly ever does.
pub(crate) fn starts_a_request(input: &[u8]) -> bool {
    let method = input.iter().take_while(|byte| byte.is_ascii_uppercase()).count();
    method >= 3 && input.get(method) == Some(&b' ')
}

/// Runs what may block for long. A thread of tokio's pool would stay on afterwards, and a stop would
/// take it for the app's.
pub(crate) async fn on_a_thread<T: Send + 'static>(
    work: impl FnOnce() -> Option<T> + Send + 'static,
) -> Option<T> {
    let (tell, told) = tokio::sync::oneshot::channel();
    std::thread::Builder::new().spawn(move || tell.send(work())).ok()?;
    told.await.ok()?
}
