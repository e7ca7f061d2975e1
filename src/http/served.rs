//! An exchange under this crate's server, where it is a debt of its connection.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http::response::Parts;

use super::answer::attach;
use super::debts::{Debt, Flag, Offer, Owed, Token, Upgrade};
use super::endless::{Course, Expiry};

pub(super) struct Served {
    owed: Owed,
    /// A subscription's chunks share this, because what they are owed is known only at its end.
    unsent: Option<Arc<OnceLock<Token>>>,
    tunnel: Option<Offer>,
}

impl Served {
    #[inline]
    pub(super) fn new(owed: Owed) -> Self {
        Self { owed, unsent: None, tunnel: None }
    }

    #[inline]
    pub(super) fn is_retiring(&self) -> bool {
        self.owed.response.debts.is(Flag::Retiring)
    }

    /// curl and Node give up on an upload at a response that closes, and report success.
    pub(super) fn closes(&self, is_leaving: bool) -> bool {
        (is_leaving || self.is_retiring()) && !self.owed.is_uploading()
    }

    pub(super) fn begin_body(&mut self, head: &Parts, course: Course) {
        match course {
            Course::Finite => {}
            Course::Subscription => self.owed.excuse(Debt::Subscription),
            Course::Endless => {
                let expires_at = self.owed.response.debts.expires_at;
                if let (Some(at), Some(Expiry(expiry))) = (expires_at, head.extensions.get()) {
                    expiry.get_or_init(|| at);
                }
                self.owed.excuse(Debt::Endless);
            }
        }
    }

    pub(super) fn upgrade(&mut self, upgrade: Upgrade, is_http1: bool) {
        let debts = &self.owed.response.debts;
        if is_http1 {
            *debts.upgrade.lock() = Some(Box::new(upgrade));
            debts.set(Flag::Upgrading);
        } else {
            self.tunnel = Some(Offer::new(debts, upgrade.guard, upgrade.is_endless));
        }
    }

    /// Makes an HTTP/2 chunk a debt.
    pub(super) fn follow(&mut self, chunk: &mut Bytes, course: Course) {
        match course {
            Course::Subscription => attach(chunk, self.unsent.get_or_insert_default().clone()),
            Course::Finite | Course::Endless => attach(chunk, self.owed.response.for_chunk()),
        }
    }

    pub(super) fn break_connection(&self) {
        self.owed.response.debts.set(Flag::Broken);
    }

    /// The debt lasts until this is dropped, because hyper queues the end of an HTTP/2 stream later.
    pub(super) fn end_body(&mut self, course: Course, is_dismissed: bool) {
        // It has ended by itself, so its client is owed all of it.
        if course == Course::Subscription && !is_dismissed {
            self.owed.response.change_to(Debt::Request);
        }
        if let Some(unsent) = self.unsent.take() {
            unsent.get_or_init(|| self.owed.response.for_chunk());
        }
    }
}
