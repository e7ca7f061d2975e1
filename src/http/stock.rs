//! An exchange under any other server. Over HTTP/1 it sends notices to its connection, and over
//! HTTP/2 it leaves its guard with its last chunks.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;

use super::answer::attach;
use super::endless::Course;
use super::inbox::{Notice, Sender};
use super::request::RequestGuard;

/// A shorter HTTP/2 body is taken to fit the client's window, unless a stop is under way. This is a
/// quarter of the default window, and spares small responses an allocation.
pub(crate) const FITS_A_WINDOW: u32 = 16 * 1024;
/// A shorter HTTP/1 body is taken to fit the socket's buffers.
pub(super) const FITS_A_SOCKET: u32 = 64 * 1024;

pub(super) enum Stock {
    /// What is untold waits for the body, since a middleware may run the future in another task.
    Http1 {
        sender: Sender,
        untold: Option<Notice>,
    },
    Http2 {
        unsent: Option<Arc<OnceLock<RequestGuard>>>,
    },
}

impl Stock {
    pub(super) fn tell(&mut self, notice: &Notice) {
        if let Self::Http1 { sender, .. } = self {
            sender.send(notice);
        }
    }

    pub(super) fn tell_later(&mut self, notice: Notice) {
        if let Self::Http1 { untold, .. } = self {
            *untold = Some(notice);
        }
    }

    pub(super) fn tell_untold(&mut self) {
        if let Self::Http1 { sender, untold } = self {
            untold.take().inspect(|notice| sender.send(notice));
        }
    }

    pub(super) fn follow(&mut self, chunk: &mut Bytes) {
        if let Self::Http2 { unsent } = self {
            attach(chunk, unsent.get_or_insert_default().clone());
        }
    }

    pub(super) fn end_body(
        &mut self,
        course: Course,
        is_dismissed: bool,
        guard: &mut RequestGuard,
    ) {
        self.tell_untold();
        if course == Course::Subscription && is_dismissed {
            self.tell(&Notice::Endless);
        }
        self.tell(&Notice::Ended);
        if let Self::Http2 { unsent: Some(unsent) } = self {
            unsent.get_or_init(|| std::mem::take(guard));
        }
    }
}
