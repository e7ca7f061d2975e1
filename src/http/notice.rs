use std::sync::Arc;

use crate::Guard;

/// What the layer tells a connection about a response that is not an ordinary one.
///
/// It travels in the response's extensions to a layer further out, and through the inbox of a stock
/// server's connection.
#[derive(Clone)]
pub(crate) enum Notice {
    /// Nothing waits for this response.
    Exempt,
    /// The response is ended when it is dismissed, and its client is owed no more than that.
    Endless,
    /// The request was refused or routed, perhaps in the middle of its upload.
    Refused,
    /// The connection now carries another protocol, and is work until it closes unless it is exempt.
    Upgraded(Option<Arc<Guard>>),
    /// The body has ended, though the server may not have written all of it yet.
    Ended,
    /// The body was cut, so the connection must not end in a way that looks deliberate.
    Cut,
}

/// Sends `notice` to the stock connection that the current task is polling, if there is one.
pub(super) fn post(notice: &Notice) {
    #[cfg(feature = "net")]
    super::inbox::post(notice);
    let _ = notice;
}
