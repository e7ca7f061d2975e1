//! An HTTP/1 connection after an upgrade. The handler has its IO, and the connection's task shares
//! it in order to end it.

use std::future::{pending, poll_fn};
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::io::{Accepted, Wire};
use super::websocket::WebSocket;
use crate::drain::{Event, State, Until};
use crate::http::debts::Upgrade;
use crate::socket::cut_error;
use crate::socket::timeouts::{LAST_WRITE, peer_wait};
use crate::sync::Mutex;
use crate::{Dismissed, Phase, Wait};

pub(super) struct Tunnel {
    shared: Mutex<Shared>,
    dropped: Notify,
}

struct Shared {
    io: Accepted,
    websocket: Option<WebSocket>,
    /// The handler may have split the IO between a reading and a writing task.
    wakers: [Option<Waker>; 2],
    /// The handler's operations fail.
    is_ended: bool,
}

const READ: usize = 0;
const WRITE: usize = 1;

/// The handler's end of a tunnel.
pub(super) struct Handle(Arc<Tunnel>);

impl Tunnel {
    pub(super) fn open(io: Accepted) -> (Arc<Self>, Handle) {
        let is_websocket = io.wire.debts.upgrade.lock().as_ref().is_some_and(|it| it.is_websocket);
        let websocket = is_websocket.then(WebSocket::default);
        let shared = Shared { io, websocket, wakers: [None, None], is_ended: false };
        let tunnel = Arc::new(Self { shared: Mutex::new(shared), dropped: Notify::new() });
        (tunnel.clone(), Handle(tunnel))
    }

    /// Waits until the handler drops the connection, and ends it for the handler when time is up.
    /// Raises `owed` if more of the output has to arrive.
    pub(super) async fn outlive(&self, wire: &Wire, upgrade: Upgrade, owed: &mut u64) {
        // It may be the work of a child drain, which stops alone.
        let state =
            upgrade.guard.as_ref().map_or(wire.debts.state(), |guard| guard.state()).clone();
        let dismissed = async {
            match &upgrade {
                Upgrade { is_endless: true, .. } => {
                    let mut dismissed = Dismissed::new(&state);
                    dismissed.leave_by(wire.debts.expires_at);
                    dismissed.await;
                }
                Upgrade { guard: None, .. } => {
                    Wait::new(&state, Until::Phase(Phase::Drained)).await;
                    sleep(peer_wait(&state.schedule())).await;
                }
                Upgrade { is_websocket: true, .. } => Dismissed::at_last_call(&state).await,
                Upgrade { .. } => pending().await,
            }
        };
        tokio::select! {
            biased;
            () = self.dropped.notified() => {
                if !upgrade.is_endless {
                    *owed = self.shared.lock().owed_by_handler(&upgrade).max(*owed);
                }
                return;
            }
            () = dismissed => {}
            () = Wait::new(&state, Until::CUT) => {}
            () = Wait::new(wire.debts.state(), Until::CUT) => {}
        }
        if upgrade.is_websocket {
            self.close_websocket(&state).await;
        }
        self.end();
        let websocket = self.shared.lock().websocket.take();
        let Some(mut guard) = upgrade.guard.and_then(Arc::into_inner) else { return };
        if upgrade.is_endless {
            return guard.mark(Event::Dismissed);
        }
        let Some(websocket) = websocket else { return };
        state.record_unmarked(&upgrade.name);
        if !websocket.has_lost_nothing() {
            return guard.mark_lost();
        }
        guard.mark(Event::Dismissed);
        // A handler that has closed has said all that it had to, though it waits for the reply.
        let said =
            if websocket.has_finished() { wire.written() } else { websocket.answered_through };
        *owed = said.max(*owed);
    }

    /// Sends our Close, and reads on until the client's, because a message may cross ours.
    async fn close_websocket(&self, state: &State) {
        let (schedule, now) = (state.schedule(), Instant::now());
        let wait = schedule.fit(peer_wait(&schedule), now);
        let deadline = now + if state.status().is_cut() { LAST_WRITE } else { wait };
        let send_close = poll_fn(|cx| {
            let Shared { io, websocket, .. } = &mut *self.shared.lock();
            if let Some(websocket) = websocket {
                websocket.go_away();
                let _ = websocket.poll_close(io, cx);
            }
            Poll::<()>::Pending
        });
        tokio::select! {
            biased;
            () = send_close => {}
            () = self.dropped.notified() => {}
            () = sleep_until(deadline) => {}
        }
        self.end();
        // Unlike a `select!`, this ends even if the input uses up the task's budget at each poll.
        let client_closed = poll_fn(|cx| self.shared.lock().poll_client_close(cx));
        let _ = timeout_at(deadline, client_closed).await;
    }

    fn end(&self) {
        let mut shared = self.shared.lock();
        shared.is_ended = true;
        let wakers = std::mem::take(&mut shared.wakers);
        drop(shared);
        wakers.into_iter().flatten().for_each(Waker::wake);
    }
}

impl Shared {
    /// How far the output of a handler that has ended has to arrive. That is all of it, unless the
    /// handler gave up on a write or sent its client away. Then it is the answers.
    fn owed_by_handler(&self, upgrade: &Upgrade) -> u64 {
        let (wire, websocket) = (&self.io.wire, self.websocket.as_ref());
        let is_excused = upgrade.guard.is_none()
            || wire.is_blocked()
            || websocket.is_some_and(WebSocket::has_sent_away);
        if is_excused { websocket.map_or(0, |it| it.answered_through) } else { wire.written() }
    }

    fn poll_read(&mut self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.io).poll_read(cx, buf))?;
        if let Some(websocket) = &mut self.websocket {
            let is_stopping = self.io.wire.debts.state().status().is_stopping();
            websocket.note_input(&buf.filled()[before..], is_stopping);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_client_close(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let mut discarded = [0; 1024];
        while self.websocket.as_ref().is_some_and(|websocket| !websocket.has_client_closed()) {
            let mut buf = ReadBuf::new(&mut discarded);
            if ready!(self.poll_read(cx, &mut buf)).is_err() || buf.filled().is_empty() {
                break;
            }
        }
        Poll::Ready(())
    }
}

impl Handle {
    fn poll<T>(
        &self,
        side: usize,
        cx: &mut Context<'_>,
        operation: impl FnOnce(&mut Shared, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let mut shared = self.0.shared.lock();
        if shared.is_ended {
            return Poll::Ready(Err(cut_error()));
        }
        let polled = operation(&mut shared, cx);
        if polled.is_pending() {
            shared.wakers[side] = Some(cx.waker().clone());
        }
        polled
    }
}

impl AsyncRead for Handle {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll(READ, cx, |shared, cx| shared.poll_read(cx, buf))
    }
}

impl AsyncWrite for Handle {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll(WRITE, cx, |Shared { io, websocket, .. }, cx| match websocket {
            Some(websocket) => websocket.poll_write(io, cx, buf),
            None => Pin::new(io).poll_write(cx, buf),
        })
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(WRITE, cx, |Shared { io, websocket, .. }, cx| {
            if let Some(websocket) = websocket {
                ready!(websocket.poll_close(io, cx))?;
            }
            Pin::new(io).poll_flush(cx)
        })
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(WRITE, cx, |shared, cx| Pin::new(&mut shared.io).poll_shutdown(cx))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.dropped.notify_one();
    }
}
