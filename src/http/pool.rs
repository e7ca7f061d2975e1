use std::cell::RefCell;

use super::debts::Owed;
use super::exchange::Exchange;

/// A thread keeps this many boxes, which is under 64 KiB. A burst past it allocates.
const KEPT: usize = 256;

thread_local! {
    #[expect(clippy::vec_box, reason = "the boxes are what is reused")]
    static FREE: RefCell<Vec<Box<Exchange>>> = const { RefCell::new(Vec::new()) };
}

/// An exchange, or none. It lies out of line, so that futures and bodies are cheap to move, and its
/// box is reused, so that a request allocates nothing. It ends when this is dropped.
#[derive(Default)]
pub(crate) struct Pooled(Option<Box<Exchange>>);

impl Pooled {
    /// Gets an exchange, and has `begin` fill it in where it lies.
    #[inline]
    pub(super) fn new(begin: impl FnOnce(&mut Exchange)) -> Self {
        let reused = FREE.try_with(|free| free.borrow_mut().pop()).ok().flatten();
        let mut exchange = reused.unwrap_or_else(allocate);
        begin(&mut exchange);
        Self(Some(exchange))
    }

    /// An exchange that counts for nothing, and tells no connection anything.
    pub(crate) fn detached() -> Self {
        Self::new(|exchange| exchange.info = Default::default())
    }

    /// See [`Exchange::attach`].
    #[inline(always)]
    pub(crate) fn on(mut self, owed: Option<Owed>) -> Self {
        if let Some(exchange) = &mut self.0 {
            exchange.attach(owed);
        }
        self
    }

    #[inline]
    pub(super) fn get(&self) -> Option<&Exchange> {
        self.0.as_deref()
    }

    #[inline]
    pub(super) fn get_mut(&mut self) -> Option<&mut Exchange> {
        self.0.as_deref_mut()
    }
}

#[cold]
fn allocate() -> Box<Exchange> {
    Box::default()
}

fn recycle(mut exchange: Box<Exchange>) {
    exchange.reset();
    let _ = FREE.try_with(|free| {
        let mut free = free.borrow_mut();
        if free.len() < KEPT {
            free.push(exchange);
        }
    });
}

impl Drop for Pooled {
    #[inline]
    fn drop(&mut self) {
        if let Some(exchange) = self.0.take() {
            recycle(exchange);
        }
    }
}
