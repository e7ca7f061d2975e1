//! What a connection's IO shares with the task that serves it, under this crate's own server.

use std::any::Any;
use std::io;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Context, Poll, Waker};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::drain::{Link, LinkKind, State};
use crate::socket::kernel::{self, Backlog, Io};
use crate::socket::side::{Side, cut_error};
use crate::sync::{Arc, Mutex};

/// The counts are written by one task at a time, and read by that task or after a lock.
pub(crate) struct Meter {
    link: Link,
    read: AtomicU64,
    written: AtomicU64,
    is_blocked: AtomicBool,
    /// The next operation has to look at `shared`.
    is_wanted: AtomicBool,
    shared: Mutex<Shared>,
}

#[derive(Default)]
struct Shared {
    mode: Mode,
    wakers: [Option<Waker>; 2],
    owner: Option<Waker>,
    returned: Option<Box<dyn Io>>,
}

#[derive(Default)]
enum Mode {
    #[default]
    Counting,
    Peeking,
    Peeked(Peek),
    /// Other tasks use the IO now, so it keeps their wakers.
    Upgraded,
    Aborted,
}

/// What the kernel said of a socket, as offsets in its input and output.
#[derive(Clone, Copy)]
pub(crate) struct Peek {
    pub(crate) arrived: u64,
    pub(crate) sent: u64,
    pub(crate) acknowledged: u64,
    /// Nothing used the IO, so the kernel was not asked.
    pub(crate) is_blind: bool,
}

/// The task's side.
impl Meter {
    pub(crate) fn new(state: &Arc<State>) -> Self {
        Self {
            link: Link::new(state, LinkKind::Connection),
            read: AtomicU64::new(0),
            written: AtomicU64::new(0),
            is_blocked: AtomicBool::new(false),
            is_wanted: AtomicBool::new(false),
            shared: Mutex::default(),
        }
    }

    #[inline]
    pub(crate) fn state(&self) -> &Arc<State> {
        self.link.state()
    }

    #[inline]
    pub(crate) fn read(&self) -> u64 {
        self.read.load(Relaxed)
    }

    #[inline]
    pub(crate) fn written(&self) -> u64 {
        self.written.load(Relaxed)
    }

    /// Whether the last write found no room.
    #[inline]
    pub(crate) fn is_blocked(&self) -> bool {
        self.is_blocked.load(Relaxed)
    }

    /// Has the next operation on the IO ask the kernel first.
    pub(crate) fn request_peek(&self) {
        if !self.is_upgraded() {
            self.enter(Mode::Peeking);
        }
    }

    /// If the IO was not used since the request, nobody wants its input, and all output counts as sent.
    pub(crate) fn take_peek(&self) -> Peek {
        let mut shared = self.shared.lock();
        let peek = if let Mode::Peeked(peek) = shared.mode {
            peek
        } else {
            Peek { is_blind: true, ..self.peek_at(Backlog::default(), 0) }
        };
        if let Mode::Peeking | Mode::Peeked(_) = shared.mode {
            shared.mode = Mode::Counting;
            self.is_wanted.store(false, Relaxed);
        }
        peek
    }

    pub(crate) fn upgrade(&self) {
        self.enter(Mode::Upgraded);
    }

    /// Fails every operation from now on.
    pub(crate) fn abort(&self) {
        self.enter(Mode::Aborted);
        let wakers = std::mem::take(&mut self.shared.lock().wakers);
        wakers.into_iter().flatten().for_each(Waker::wake);
    }

    /// Resolves to the IO once its `Connection` has been dropped.
    pub(crate) fn poll_returned(&self, cx: &Context<'_>) -> Poll<Box<dyn Io>> {
        let mut shared = self.shared.lock();
        let returned = shared.returned.take();
        shared.owner = returned.is_none().then(|| cx.waker().clone());
        returned.map_or(Poll::Pending, Poll::Ready)
    }

    fn enter(&self, mode: Mode) {
        self.shared.lock().mode = mode;
        self.is_wanted.store(true, Relaxed);
    }

    fn peek_at(&self, backlog: Backlog, unread: u64) -> Peek {
        Peek {
            arrived: self.read() + unread,
            sent: self.written().saturating_sub(backlog.unsent),
            acknowledged: self.written().saturating_sub(backlog.unacknowledged),
            is_blind: false,
        }
    }
}

/// The IO's side.
impl Meter {
    #[inline]
    pub(crate) fn before(&self, side: Side, cx: &Context<'_>, io: &dyn Any) -> io::Result<()> {
        if self.is_wanted.load(Relaxed) { self.attend(side, cx, io) } else { Ok(()) }
    }

    #[cold]
    fn attend(&self, side: Side, cx: &Context<'_>, io: &dyn Any) -> io::Result<()> {
        let mut shared = self.shared.lock();
        match shared.mode {
            Mode::Counting | Mode::Peeked(_) => {}
            // The input comes last, so that the least time passes between it and a FIN.
            Mode::Peeking => {
                shared.mode = Mode::Peeked(self.peek_at(Backlog::of(io), kernel::unread(io)))
            }
            Mode::Upgraded => shared.wakers[side as usize] = Some(cx.waker().clone()),
            Mode::Aborted => return Err(cut_error()),
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn count_read(&self, count: usize) {
        self.read.store(self.read() + count as u64, Relaxed);
    }

    #[inline]
    pub(crate) fn count_write(&self, result: &Poll<io::Result<usize>>) {
        self.is_blocked.store(result.is_pending(), Relaxed);
        if let Poll::Ready(Ok(count)) = *result {
            self.written.store(self.written() + count as u64, Relaxed);
        }
    }

    fn is_upgraded(&self) -> bool {
        matches!(self.shared.lock().mode, Mode::Upgraded)
    }

    pub(crate) fn give_back(&self, io: Box<dyn Io>) {
        let mut shared = self.shared.lock();
        shared.returned = Some(io);
        let owner = shared.owner.take();
        drop(shared);
        owner.into_iter().for_each(Waker::wake);
    }
}

pub(super) struct Metered {
    io: Option<Box<dyn Io>>,
    meter: std::sync::Arc<Meter>,
}

impl Metered {
    pub(super) fn new(meter: std::sync::Arc<Meter>, io: Box<dyn Io>) -> Self {
        Self { io: Some(io), meter }
    }

    fn begin(&mut self, side: Side, cx: &Context<'_>) -> io::Result<Pin<&mut dyn Io>> {
        let io = &mut **self.io.as_mut().expect("only drop takes the IO");
        self.meter.before(side, cx, io)?;
        Ok(Pin::new(io))
    }
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        let result = self.begin(Side::Read, cx)?.poll_read(cx, buf);
        self.meter.count_read(buf.filled().len() - before);
        result
    }
}

impl AsyncWrite for Metered {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[io::IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let result = self.begin(Side::Write, cx)?.poll_write_vectored(cx, bufs);
        self.meter.count_write(&result);
        result
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.begin(Side::Write, cx)?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.begin(Side::Write, cx)?.poll_shutdown(cx)
    }
}

impl Drop for Metered {
    fn drop(&mut self) {
        if let Some(io) = self.io.take() {
            self.meter.give_back(io);
        }
    }
}
