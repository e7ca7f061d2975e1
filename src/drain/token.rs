//! The phases as tokio-util's cancellation tokens.

use std::collections::BTreeMap;

use tokio_util::sync::CancellationToken;

use super::handle::Drain;
use super::status::{Phase, Status};
use crate::sync::Mutex;

/// One token for each phase that has been asked for. Users get its children.
#[derive(Default)]
pub(super) struct Tokens(Mutex<BTreeMap<Phase, CancellationToken>>);

impl Tokens {
    pub(super) fn cancel_reached(&self, status: Status) {
        let mut reached = self.0.lock().clone();
        reached.retain(|&phase, _| status.reached(phase));
        // Cancelling wakes tasks, which must not happen under the lock.
        reached.values().for_each(CancellationToken::cancel);
    }
}

impl Drain {
    /// Returns a token that is cancelled when this drain has [reached](Self::reached) `phase`.
    ///
    /// Use [`Phase::LameDuck`] for loops that should take no new work, and [`Phase::Cancelling`]
    /// for work that should go on until the deadline is near. Cancelling the token yourself
    /// affects neither the drain nor the tokens of other calls.
    ///
    /// ```
    /// let drain = tower_drain::Drain::new();
    /// let token = drain.cancellation_token(tower_drain::Phase::LameDuck);
    /// drain.start();
    /// assert!(token.is_cancelled());
    /// ```
    pub fn cancellation_token(&self, phase: Phase) -> CancellationToken {
        let state = self.state();
        let token = state.tokens.0.lock().entry(phase).or_default().child_token();
        // The phase may have come before its token was in the map.
        if state.status().reached(phase) {
            token.cancel();
        }
        token
    }
}
