//! The IO that a stock server gets, and what runs around each operation on it.

use std::any::Any;
use std::fmt;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::close;
use super::traffic::{Claim, Response, Traffic, Wire};
use super::waits::{Intake, Uncounted, Waits};
use crate::drain::{Link, LinkKind, State, Watcher};
use crate::http::Inbox;
use crate::socket::cut_error;
use crate::socket::kernel::Io;
use crate::sync::Arc;
use crate::{Drain, Phase};

/// A counted connection, over any IO. Put it directly on the socket, beneath TLS.
///
/// While serving it only passes bytes through. In a stop:
///
/// - It holds up the hooks while a request is running on it, and the exit while it owes bytes.
/// - Once it owes nothing it ends within a few seconds, whatever its client does.
/// - When dropped it lingers: it lets the kernel send what is queued, sends FIN, and discards input
///   for a while, so that no reset destroys the end of a response.
/// - At the cut every operation fails, which drops the requests on it, and TCP closes with a reset.
///
/// After an HTTP/1 upgrade it counts as work until it is dropped.
pub struct Connection<IO: AsyncRead + AsyncWrite + Send + Unpin + 'static> {
    /// This is `None` only while being dropped.
    io: Option<IO>,
    lifecycle: Box<Lifecycle>,
}

const TAKEN: &str = "only drop takes the IO";

impl<IO: AsyncRead + AsyncWrite + Send + Unpin + 'static> Connection<IO> {
    /// Counts `io` as a connection of `drain`. A [`Listener`](super::Listener) does this for you.
    pub fn new(drain: &Drain, io: IO) -> Self {
        Self { io: Some(io), lifecycle: Lifecycle::new(drain.state()) }
    }

    /// For a listener's connection, which may hold a request before it is first polled.
    pub(super) fn accepted(
        drain: &Drain,
        io: IO,
        unread: watch::Receiver<()>,
        is_graceful: bool,
    ) -> Self {
        let mut lifecycle = Lifecycle::new(drain.state());
        lifecycle.unread = Some(unread);
        lifecycle.admitting = Some(Link::new(drain.state(), LinkKind::Admitting));
        lifecycle.traffic.is_never_told = !is_graceful;
        Self { io: Some(io), lifecycle }
    }

    /// The IO beneath.
    #[inline]
    pub fn get_ref(&self) -> &IO {
        self.io.as_ref().expect(TAKEN)
    }

    /// Comes before every operation, and fails if the connection has been ended.
    #[inline]
    fn begin(&mut self, side: Side, cx: &mut Context<'_>) -> io::Result<(&mut IO, &mut Lifecycle)> {
        self.lifecycle.before(side, cx)?;
        Ok((self.io.as_mut().expect(TAKEN), &mut self.lifecycle))
    }

    #[inline]
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
        write: impl FnOnce(Pin<&mut IO>, &mut Context<'_>) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let (io, lifecycle) = self.begin(Side::Write, cx)?;
        let result = write(Pin::new(io), cx);
        lifecycle.traffic.note_write(bufs, &result);
        lifecycle.after(Side::Write, cx, io)?;
        result
    }
}

impl<IO: AsyncRead + AsyncWrite + Send + Unpin + 'static> AsyncRead for Connection<IO> {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (io, lifecycle) = self.begin(Side::Read, cx)?;
        let before = buf.filled().len();
        let result = Pin::new(&mut *io).poll_read(cx, buf);
        lifecycle.traffic.wants_input = result.is_pending();
        if buf.filled().len() > before {
            lifecycle.note_input(&mut buf.filled_mut()[before..]);
        }
        lifecycle.after(Side::Read, cx, io)?;
        result
    }
}

impl<IO: AsyncRead + AsyncWrite + Send + Unpin + 'static> AsyncWrite for Connection<IO> {
    #[inline]
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_send(cx, &[IoSlice::new(buf)], |io, cx| io.poll_write(cx, buf))
    }

    #[inline]
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_send(cx, bufs, |io, cx| io.poll_write_vectored(cx, bufs))
    }

    #[inline]
    fn is_write_vectored(&self) -> bool {
        self.get_ref().is_write_vectored()
    }

    /// hyper may do nothing but flush while a handler runs, so a stop has to show here too.
    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let (io, lifecycle) = self.begin(Side::Write, cx)?;
        ready!(Pin::new(&mut *io).poll_flush(cx))?;
        if let Response::Known { has_ended: true, .. } = lifecycle.traffic.response {
            lifecycle.traffic.response = Response::Unknown;
        }
        Poll::Ready(lifecycle.after(Side::Write, cx, io))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let (io, lifecycle) = self.begin(Side::Write, cx)?;
        lifecycle.refuse_unread_request(io);
        lifecycle.traffic.is_shut_down = true;
        Pin::new(io).poll_shutdown(cx)
    }
}

impl<IO: AsyncRead + AsyncWrite + Send + Unpin + 'static> Drop for Connection<IO> {
    fn drop(&mut self) {
        self.lifecycle.close(Box::new(self.io.take().expect(TAKEN)));
    }
}

impl<IO: AsyncRead + AsyncWrite + Send + Unpin + fmt::Debug + 'static> fmt::Debug
    for Connection<IO>
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("io", self.get_ref()).finish_non_exhaustive()
    }
}

/// An upgraded connection may be split between two tasks, so each direction waits by itself.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Read,
    Write,
}

/// All of a connection that does not depend on its type of IO.
struct Lifecycle {
    link: Link,
    watchers: [Watcher; 2],
    inbox: Inbox,
    traffic: Traffic,
    uncounted: Uncounted,
    /// This holds back the listener's `closed()` future.
    unread: Option<watch::Receiver<()>>,
    /// This holds back `Draining`.
    admitting: Option<Link>,
    /// This is `None` while serving.
    waits: Option<Box<Waits>>,
}

impl Lifecycle {
    fn new(state: &Arc<State>) -> Box<Self> {
        Box::new(Self {
            link: Link::new(state, LinkKind::Connection),
            watchers: [Watcher::new(state), Watcher::new(state)],
            inbox: Inbox::default(),
            traffic: Traffic::default(),
            uncounted: Uncounted::default(),
            unread: None,
            admitting: None,
            waits: None,
        })
    }

    #[inline]
    fn before(&mut self, side: Side, cx: &mut Context<'_>) -> io::Result<()> {
        let is_ordinary = self.watchers[side as usize].is_watching(cx)
            && self.inbox.is_empty()
            && !matches!(self.traffic.response, Response::Upgraded(_))
            && !self.link.state().status().is_stopping();
        if is_ordinary { Ok(()) } else { self.attend(side, cx) }
    }

    #[cold]
    fn attend(&mut self, side: Side, cx: &mut Context<'_>) -> io::Result<()> {
        self.read_notices();
        let watcher = &mut self.watchers[side as usize];
        if let Response::Upgraded(upgrade) = &mut self.traffic.response {
            let is_cut = [&mut upgrade.watchers[side as usize], watcher]
                .into_iter()
                .any(|watcher| watcher.status(cx).is_cut());
            return if is_cut { Err(cut_error()) } else { Ok(()) };
        }
        // A handshake may have run in another task than the server's own.
        if side == Side::Read && !watcher.is_watching(cx) {
            self.inbox.open();
            if self.traffic.read == 0 && self.admitting.is_none() {
                self.admitting = Some(Link::new(self.link.state(), LinkKind::Admitting));
            }
        }
        let status = watcher.status(cx);
        if status.is_stopping() {
            let waits =
                self.waits.get_or_insert_with(|| Box::new(Waits::new(self.traffic.written)));
            if status.is_cut() {
                if waits.wait_for_last_write().is_ready() {
                    return Err(cut_error());
                }
                waits.alarm.arm(cx);
            }
        }
        Ok(())
    }

    fn read_notices(&mut self) {
        if self.inbox.is_empty() {
            return;
        }
        for notice in self.inbox.take() {
            self.traffic.note(notice);
        }
        // The upgrade's own guard does the counting from here on.
        if let Response::Upgraded(_) = self.traffic.response {
            self.unread = None;
            self.admitting = None;
            self.waits = None;
            self.uncounted.release();
            self.inbox.close();
        }
    }

    #[inline]
    fn note_input(&mut self, input: &mut [u8]) {
        self.traffic.read += input.len() as u64;
        self.traffic.has_read_since_writing = true;
        // An HTTP/1 connection that has had a request holds the drain already, until a stop.
        if !matches!(self.traffic.wire, Wire::Http1 | Wire::Opaque) {
            self.follow_input(input);
        }
    }

    #[inline(never)]
    fn follow_input(&mut self, input: &mut [u8]) {
        if let Wire::Http2(http2) = &mut self.traffic.wire {
            http2.screen(input);
        }
        self.traffic.wire.read(input);
        if let Wire::Http1 | Wire::Http2(_) = self.traffic.wire {
            self.uncounted.hold(self.link.state());
        }
    }

    #[inline]
    fn after(&mut self, side: Side, cx: &mut Context<'_>, io: &dyn Any) -> io::Result<()> {
        if self.waits.is_some() { self.wind_down(side, cx, io) } else { Ok(()) }
    }

    #[cold]
    fn wind_down(&mut self, side: Side, cx: &mut Context<'_>, io: &dyn Any) -> io::Result<()> {
        let Self { link, traffic, waits: Some(waits), .. } = self else { return Ok(()) };
        let state = link.state();
        if side == Side::Read {
            waits.note_read(traffic);
        }
        if !state.status().reached(Phase::Closing) || state.status().is_cut() {
            return Ok(());
        }
        let claim = traffic.claim();
        if claim == Claim::Running {
            self.uncounted.hold(state);
            self.uncounted.watch(state, cx);
        } else {
            self.uncounted.release();
        }
        // hyper polls the response to a new HTTP/1 request before it next writes or flushes.
        if side == Side::Write || !matches!(traffic.wire, Wire::Http1) {
            let intake = waits.advance_intake(traffic, state, io);
            if intake != Intake::Unread {
                self.unread = None;
            }
            if intake == Intake::Admitted {
                self.admitting = None;
            }
        }
        let left = waits.wait_for_client(traffic, state, io);
        waits.alarm.arm(cx);
        if left.is_pending() {
            return Ok(());
        }
        if claim != Claim::Nothing {
            traffic.response = Response::Broken;
        }
        Err(cut_error())
    }

    fn refuse_unread_request(&mut self, io: &dyn Any) {
        if let Some(waits) = &self.waits {
            close::refuse_unread_request(&mut self.traffic, waits, self.link.state(), io);
        }
    }

    fn close(&mut self, mut io: Box<dyn Io>) {
        self.read_notices();
        self.refuse_unread_request(&*io);
        let state = self.link.state();
        let waits = self.waits.as_deref();
        close::record_losses(&self.traffic, waits, state, &*io);
        if let Some(linger) = close::linger(&self.traffic, waits, state, &*io)
            && let Ok(runtime) = Handle::try_current()
        {
            let link = Link::new(state, LinkKind::Connection);
            runtime.spawn(async move { linger.run(&mut *io, link.state()).await });
        }
    }
}
