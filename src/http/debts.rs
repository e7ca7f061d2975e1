//! What a connection of this crate's server owes its client.
//!
//! Guards keep the hooks waiting, and debts keep the connection open. Requests and responses carry
//! the tokens, and the connection's task reads the counts.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Waker;

use crate::Guard;
use crate::drain::{Instant, Name, State};
use crate::sync::{Arc, AtomicBool, AtomicUsize, Mutex, Weak};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Debt {
    /// A request whose response has not been handed to hyper in full.
    Request,
    /// A request's body that the app may still read, even after its response.
    Upload,
    /// A part of an HTTP/2 response that has not been written. It may be waiting on flow control.
    Chunk,
    /// A tunnel over HTTP/2 that the executor has not taken. See [`Offer`].
    Unclaimed,
    /// An event stream with no mark. It is owed until the last call, and endless from then on.
    Subscription,
    /// An exchange, or a part of one, that ends when it is dismissed.
    Endless,
    /// An exchange, or a part of one, that nothing waits for.
    Exempt,
}

/// Whether a connection has each kind of debt.
pub(crate) type Owes = [bool; Debt::Exempt as usize + 1];

/// Something that has happened on a connection, for its task to act on.
#[derive(Clone, Copy)]
pub(crate) enum Flag {
    /// A response has been handed to hyper in full.
    Queued,
    /// An HTTP/2 chunk has been handed to the codec.
    Encoded,
    /// A part of an endless HTTP/2 response has been handed to the codec.
    Moved,
    /// The app has dropped an upload before its end.
    Abandoned,
    /// An HTTP/1 upload of no stated length has begun. It may end with trailers.
    Chunked,
    /// A body was cut, so the connection must not end in a way that looks deliberate.
    Broken,
    /// The next response to be flushed switches an HTTP/1 connection to another protocol.
    Upgrading,
    /// The task has said that HTTP/1 responses are to close the connection.
    Retiring,
    /// The task wants to be woken when a count falls to zero.
    Watched,
}

/// What follows a response that switches protocols.
pub(crate) struct Upgrade {
    /// An exempt one has none.
    pub(crate) guard: Option<Arc<Guard>>,
    pub(crate) name: Name,
    pub(crate) is_websocket: bool,
    pub(crate) is_endless: bool,
}

pub(crate) struct Debts {
    state: Arc<State>,
    counts: [AtomicUsize; Debt::Exempt as usize + 1],
    flags: [AtomicBool; Flag::Watched as usize + 1],
    /// When the connection reaches its maximum age.
    pub(crate) expires_at: Option<Instant>,
    task: Mutex<Option<Waker>>,
    pub(crate) upgrade: Mutex<Option<Box<Upgrade>>>,
}

impl Debts {
    pub(crate) fn new(state: &Arc<State>, expires_at: Option<Instant>) -> Self {
        Self {
            state: state.clone(),
            counts: Default::default(),
            flags: Default::default(),
            expires_at,
            task: Mutex::default(),
            upgrade: Mutex::default(),
        }
    }

    #[inline]
    pub(crate) fn state(&self) -> &Arc<State> {
        &self.state
    }

    #[inline]
    pub(crate) fn owes(&self, debt: Debt) -> bool {
        self.counts[debt as usize].load(SeqCst) > 0
    }

    pub(crate) fn all(&self) -> Owes {
        self.counts.each_ref().map(|count| count.load(SeqCst) > 0)
    }

    #[inline]
    pub(crate) fn is(&self, flag: Flag) -> bool {
        self.flags[flag as usize].load(SeqCst)
    }

    #[inline]
    pub(crate) fn set(&self, flag: Flag) {
        self.flags[flag as usize].store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn take(&self, flag: Flag) -> bool {
        self.is(flag) && self.flags[flag as usize].swap(false, SeqCst)
    }

    /// The task sets the flag and then reads the counts. A token changes its count and then reads the
    /// flag. Both are `SeqCst`, so one of them sees the other.
    pub(crate) fn watch(&self, task: &Waker) {
        if !self.is(Flag::Watched) {
            *self.task.lock() = Some(task.clone());
            self.flags[Flag::Watched as usize].store(true, SeqCst);
        }
    }

    #[inline]
    fn add(&self, debt: Debt) {
        self.counts[debt as usize].fetch_add(1, SeqCst);
    }

    #[inline]
    fn settle(&self, debt: Debt) {
        if self.counts[debt as usize].fetch_sub(1, SeqCst) == 1 && self.is(Flag::Watched) {
            self.wake();
        }
    }

    #[cold]
    fn wake(&self) {
        if let Some(task) = &*self.task.lock() {
            task.wake_by_ref();
        }
    }
}

/// One debt, until it is dropped.
pub(crate) struct Token {
    pub(crate) debts: Arc<Debts>,
    pub(crate) debt: Debt,
}

impl Token {
    #[inline]
    pub(crate) fn new(debts: &Arc<Debts>, debt: Debt) -> Self {
        debts.add(debt);
        Self { debts: debts.clone(), debt }
    }

    pub(super) fn change_to(&mut self, debt: Debt) {
        self.debts.add(debt);
        self.debts.settle(std::mem::replace(&mut self.debt, debt));
    }

    pub(super) fn for_chunk(&self) -> Self {
        Self::new(&self.debts, if self.debt == Debt::Request { Debt::Chunk } else { self.debt })
    }
}

impl Drop for Token {
    #[inline(always)]
    fn drop(&mut self) {
        match self.debt {
            // What is written after the cut only tells of the cut, and is not owed.
            _ if self.debts.state().status().is_cut() => {}
            Debt::Request => self.debts.set(Flag::Queued),
            Debt::Chunk => self.debts.set(Flag::Encoded),
            Debt::Endless => self.debts.set(Flag::Moved),
            Debt::Upload | Debt::Unclaimed | Debt::Subscription | Debt::Exempt => {}
        }
        self.debts.settle(self.debt);
    }
}

/// The debts of one request.
pub(crate) struct Owed {
    pub(crate) response: Token,
    /// The request's body owns this token.
    pub(crate) upload: Option<Weak<Mutex<Token>>>,
}

impl Owed {
    /// Whether the app may still read more of the request's body.
    pub(super) fn is_uploading(&self) -> bool {
        self.upload.as_ref().is_some_and(|upload| upload.strong_count() > 0)
    }

    /// Makes both debts lesser ones.
    pub(super) fn excuse(&mut self, debt: Debt) {
        self.response.change_to(debt);
        if let Some(upload) = self.upload.as_ref().and_then(Weak::upgrade) {
            upload.lock().change_to(debt);
        }
    }
}

thread_local!(static TUNNEL: Cell<Option<(Token, Option<Arc<Guard>>)>> = const { Cell::new(None) });

/// A tunnel over HTTP/2 on its way to the executor. The response's body has this.
///
/// hyper passes nothing from a response to the task that it spawns for its tunnel, so the debt and
/// the guard wait in the thread. That assumes that hyper spawns the task before it drops the body,
/// in the poll that gave it the response. If it does not, or the stream was reset, the connection is
/// left with [`Debt::Unclaimed`]. It then owes output until its frames show that no stream is open.
pub(super) struct Offer(());

impl Offer {
    pub(super) fn new(debts: &Arc<Debts>, guard: Option<Arc<Guard>>, is_endless: bool) -> Self {
        let debt = match guard {
            Some(_) if is_endless => Debt::Endless,
            Some(_) => Debt::Request,
            None => Debt::Exempt,
        };
        debts.add(Debt::Unclaimed);
        TUNNEL.set(Some((Token::new(debts, debt), guard)));
        Self(())
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        let _ = TUNNEL.try_with(Cell::take);
    }
}

#[inline]
pub(crate) fn take_offer() -> Option<(Token, Option<Arc<Guard>>)> {
    TUNNEL.try_with(Cell::take).ok()?.inspect(|(token, _)| token.debts.settle(Debt::Unclaimed))
}
