//! What runs around each operation on a stock server's connection.

use std::any::Any;
use std::io::{self, IoSlice};
use std::task::{Context, Poll};

use tokio::runtime::Handle;
use tokio::sync::watch;

use super::close;
use super::traffic::{Claim, Response, Traffic};
use super::waits::{Intake, Waits};
use super::wire::Wire;
use crate::Phase;
use crate::drain::{Link, LinkKind, State, Watcher};
use crate::http::Inbox;
use crate::net::uncounted::Uncounted;
use crate::socket::kernel::Io;
use crate::socket::side::{Side, cut_error};
use crate::sync::Arc;

pub(in crate::net) struct Lifecycle {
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
    pub(in crate::net) fn new(state: &Arc<State>) -> Self {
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
    pub(in crate::net) fn accepted(
        state: &Arc<State>,
        unread: watch::Receiver<()>,
        is_graceful: bool,
    ) -> Self {
        let traffic = Traffic { is_never_told: !is_graceful, ..Traffic::default() };
        let admitting = Some(Link::new(state, LinkKind::Admitting));
        Self { unread: Some(unread), admitting, traffic, ..Self::new(state) }
    }

    #[inline]
    pub(in crate::net) fn before(&mut self, side: Side, cx: &mut Context<'_>) -> io::Result<()> {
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
    pub(in crate::net) fn after_read(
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
    pub(in crate::net) fn after_write(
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
    pub(in crate::net) fn after_flush(
        &mut self,
        cx: &mut Context<'_>,
        io: &dyn Any,
    ) -> io::Result<()> {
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

    pub(in crate::net) fn before_shutdown(&mut self, io: &dyn Any) {
        let written_before = self.written_before_stop();
        close::refuse_unread_request(&mut self.traffic, written_before, self.link.state(), io);
        self.traffic.is_shut_down = true;
    }

    pub(in crate::net) fn close(&mut self, mut io: impl Io) {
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
