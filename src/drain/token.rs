//! The phases as tokio-util's cancellation tokens.

use std::collections::BTreeMap;

use tokio_util::sync::CancellationToken;

use super::status::{Phase, Status};
use crate::sync::Mutex;

/// One token for each phase that has been asked for. Users get its children.
#[derive(Default)]
pub(super) struct Tokens(Mutex<BTreeMap<Phase, CancellationToken>>);

impl Tokens {
    pub(super) fn child(&self, phase: Phase) -> CancellationToken {
        self.0.lock().entry(phase).or_default().child_token()
    }

    pub(super) fn cancel_reached(&self, status: Status) {
        let mut reached = self.0.lock().clone();
        reached.retain(|&phase, _| status.reached(phase));
        // Cancelling wakes tasks, which must not happen under the lock.
        reached.values().for_each(CancellationToken::cancel);
    }
}
