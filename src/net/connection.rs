//! What runs around each operation on a stock server's connection.

use std::any::Any;
use std::fmt;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::close;
use super::traffic::Wire;
use super::traffic::{Claim, Response, Traffic};
use super::uncounted::Uncounted;
use super::waits::{Intake, Waits};
use crate::drain::{Link, LinkKind, State, Watcher};
use crate::http::Inbox;
use crate::socket::kernel::Io;
use crate::socket::side::{Side, cut_error};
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
    tracker: Tracker,
}

enum Tracker {
    /// The server hides its connections, so the IO has to work out what it owes.
    Stock(Box<Lifecycle>),
}

const TAKEN: &str = "only drop takes the IO";

impl<IO: AsyncRead + AsyncWrite + Send + Unpin + 'static> Connection<IO> {
    /// Counts `io` as a connection of `drain`. A [`Listener`](super::Listener) does this for you.
    pub fn new(drain: &Drain, io: IO) -> Self {
        Self::stock(Lifecycle::new(drain.state()), io)
    }

    pub(super) fn stock(lifecycle: Lifecycle, io: IO) -> Self {
        Self { io: Some(io), tracker: Tracker::Stock(Box::new(lifecycle)) }
    }

    /// The IO beneath.
    #[inline]
    pub fn get_ref(&self) -> &IO {
        self.io.as_ref().expect(TAKEN)
    }

    /// Comes before every operation, and fails if the connection has been ended.
    #[inline]
    fn begin(&mut self, side: Side, cx: &mut Context<'_>) -> io::Result<(&mut IO, &mut Tracker)> {
        let io = self.io.as_mut().expect(TAKEN);
        match &mut self.tracker {
            Tracker::Stock(lifecycle) => lifecycle.before(side, cx)?,
        }
        Ok((io, &mut self.tracker))
    }

    #[inline]
    fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
        write: impl FnOnce(Pin<&mut IO>, &mut Context<'_>) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let (io, tracker) = self.begin(Side::Write, cx)?;
        let result = write(Pin::new(io), cx);
        match tracker {
            Tracker::Stock(lifecycle) => lifecycle.after_write(bufs, &result, cx, io)?,
        }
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
        let ((io, tracker), before) = (self.begin(Side::Read, cx)?, buf.filled().len());
        let result = Pin::new(&mut *io).poll_read(cx, buf);
        let input = &buf.filled()[before..];
        match tracker {
            Tracker::Stock(lifecycle) => {
                lifecycle.after_read(input, result.is_pending(), cx, io)?
            }
        }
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
        let (io, tracker) = self.begin(Side::Write, cx)?;
        ready!(Pin::new(&mut *io).poll_flush(cx))?;
        Poll::Ready(match tracker {
            Tracker::Stock(lifecycle) => lifecycle.after_flush(cx, io),
        })
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let (io, tracker) = self.begin(Side::Write, cx)?;
        match tracker {
            Tracker::Stock(lifecycle) => lifecycle.before_shutdown(io),
        }
        Pin::new(io).poll_shutdown(cx)
    }
}

impl<IO: AsyncRead + AsyncWrite + Send + Unpin + 'static> Drop for Connection<IO> {
    fn drop(&mut self) {
        match (&mut self.tracker, self.io.take()) {
            (Tracker::Stock(lifecycle), Some(io)) => lifecycle.close(io),
            (_, None) => {}
        }
    }
}

impl<IO: AsyncRead + AsyncWrite + Send + Unpin + fmt::Debug + 'static> fmt::Debug
    for Connection<IO>
{
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("io", self.get_ref()).finish_non_exhaustive()
    }
}

pub(super) struct Lifecycle {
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
    pub(super) fn new(state: &Arc<State>) -> Self {
        Self {
            link: Link::new(state, LinkKind::Connection),
            watchers: [Watcher::new(state), Watcher::new(state)],
            inbox: Inbox::default(),
            traffic: Traffic::default(),
            uncounted: Uncounted::default(),
            unread: None,
            admitting: None,
            waits: None,
        }
    }

    /// For a listener's connection, which may hold a request before it is first polled.
    pub(super) fn accepted(
        state: &Arc<State>,
        unread: watch::Receiver<()>,
        is_graceful: bool,
    ) -> Self {
        let traffic = Traffic { is_never_told: !is_graceful, ..Traffic::default() };
        let admitting = Some(Link::new(state, LinkKind::Admitting));
        Self { unread: Some(unread), admitting, traffic, ..Self::new(state) }
    }

    #[inline]
    pub(super) fn before(&mut self, side: Side, cx: &mut Context<'_>) -> io::Result<()> {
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
                if waits.is_past_last_write() {
                    return Err(cut_error());
                }
                waits.alarm.set(cx);
            }
        }
        Ok(())
    }

    fn read_notices(&mut self) {
        if self.inbox.is_empty() {
            return;
        }
        self.inbox.take().into_iter().for_each(|notice| self.traffic.note(notice));
        // The upgrade's own guard does the counting from here on.
        if let Response::Upgraded(_) = self.traffic.response {
            (self.unread, self.admitting, self.waits) = (None, None, None);
            self.uncounted.release();
            self.inbox.close();
        }
    }

    #[inline(always)]
    pub(super) fn after_read(
        &mut self,
        input: &[u8],
        is_pending: bool,
        cx: &mut Context<'_>,
        io: &dyn Any,
    ) -> io::Result<()> {
        self.traffic.wants_input = is_pending;
        if !input.is_empty() {
            self.traffic.read += input.len() as u64;
            self.traffic.has_read_since_writing = true;
            // An HTTP/1 connection that has had a request holds the drain already, until a stop.
            if !matches!(self.traffic.wire, Wire::Http1 | Wire::Opaque) {
                self.follow_input(input);
            }
        }
        self.after(Side::Read, cx, io)
    }

    #[inline(never)]
    fn follow_input(&mut self, input: &[u8]) {
        self.traffic.wire.read(input);
        if let Wire::Http1 | Wire::Http2(_) = self.traffic.wire {
            self.uncounted.hold(self.link.state());
        }
    }

    #[inline]
    pub(super) fn after_write(
        &mut self,
        bufs: &[IoSlice<'_>],
        result: &Poll<io::Result<usize>>,
        cx: &mut Context<'_>,
        io: &dyn Any,
    ) -> io::Result<()> {
        self.traffic.note_write(bufs, result);
        self.after(Side::Write, cx, io)
    }

    #[inline]
    pub(super) fn after_flush(&mut self, cx: &mut Context<'_>, io: &dyn Any) -> io::Result<()> {
        if let Response::Known { has_ended: true, .. } = self.traffic.response {
            self.traffic.response = Response::Unknown;
        }
        self.after(Side::Write, cx, io)
    }

    #[inline]
    fn after(&mut self, side: Side, cx: &mut Context<'_>, io: &dyn Any) -> io::Result<()> {
        if self.waits.is_some() { self.wind_down(side, cx, io) } else { Ok(()) }
    }

    #[cold]
    fn wind_down(&mut self, side: Side, cx: &mut Context<'_>, io: &dyn Any) -> io::Result<()> {
        let (state, traffic) = (self.link.state(), &mut self.traffic);
        let is_closing = state.status().reached(Phase::Closing) && !state.status().is_cut();
        let (Some(waits), claim) = (self.waits.as_mut().filter(|_| is_closing), traffic.claim())
        else {
            return Ok(());
        };
        if claim == Claim::Running {
            self.uncounted.hold(state);
            self.uncounted.watch(state, cx);
        } else {
            self.uncounted.release();
        }
        // hyper polls the response to a new HTTP/1 request before it next writes or flushes.
        if side == Side::Write || !matches!(traffic.wire, Wire::Http1) {
            match waits.intake(traffic, state, io) {
                Intake::Unread => {}
                Intake::Read | Intake::Told(_) => self.unread = None,
                Intake::Admitted => (self.unread, self.admitting) = (None, None),
            }
        }
        let is_over = waits.has_run_out(traffic, state, io);
        waits.alarm.set(cx);
        if is_over && claim != Claim::Nothing {
            traffic.response = Response::Broken;
        }
        if is_over { Err(cut_error()) } else { Ok(()) }
    }

    fn written_before_stop(&self) -> Option<u64> {
        self.waits.as_ref().map(|waits| waits.written_before)
    }

    pub(super) fn before_shutdown(&mut self, io: &dyn Any) {
        let written_before = self.written_before_stop();
        close::refuse_unread_request(&mut self.traffic, written_before, self.link.state(), io);
        self.traffic.is_shut_down = true;
    }

    pub(super) fn close(&mut self, mut io: impl Io) {
        self.read_notices();
        let (state, written_before) = (self.link.state(), self.written_before_stop());
        close::refuse_unread_request(&mut self.traffic, written_before, state, &io);
        close::record_losses(&self.traffic, state);
        if let (Some(linger), Ok(runtime)) =
            (close::linger(&self.traffic, written_before, state), Handle::try_current())
        {
            let link = Link::new(state, LinkKind::Connection);
            runtime.spawn(async move { linger.run(&mut io, link.state()).await });
        }
    }
}
