//! A connection's task: the handshake, then hyper, then any tunnel, and then the linger.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;

use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::oneshot;

use super::accept::Client;
use super::app::{App, Body};
use super::cancels::Cancels;
use super::decision::Step;
use super::facts::{Limits, Protocol};
use super::handshake::{Handshake, Peer};
use super::io::{Accepted, Wire, as_io};
use super::lifecycle::Lifecycle;
use super::protocols::Protocols;
use super::service::Service;
use super::transport::Transport;
use super::tunnel::Tunnel;
use crate::drain::{Instant, State, Status, Until, scatter};
use crate::http::debts::{Debts, Flag};
use crate::http::{DrainService, Exempt, Refuse};
use crate::socket::HTTP2_PREFACE;
use crate::socket::linger::{After, BULK, INITIAL_WINDOW, Linger};
use crate::{BoxError, Wait};

/// This is the size of hyper's own first read.
const FIRST_READ: usize = 8192;

/// What all the connections of a server share.
pub(super) struct Config {
    pub(super) protocols: Protocols,
    pub(super) handshake: Handshake,
    pub(super) limits: Limits,
}

pub(super) fn spawn<S, R, E>(config: Arc<Config>, service: DrainService<S, R, E>, client: Client)
where
    S: App,
    R: Refuse<Body> + Send + 'static,
    E: Exempt<Body> + Send + 'static,
{
    let Client { stream, peer, number, slot } = client;
    // It is within a tenth either way, so that connections made together do not retire together.
    let expiry = |age| Instant::now() + age * 9 / 10 + scatter(age / 5, number);
    let debts = Debts::new(service.state(), config.limits.max_age.map(expiry));
    let wire = Arc::new(Wire::new(debts, stream, peer));
    let mut lifecycle = Lifecycle::new(wire, config.limits, number, slot);
    // A task is as large as all that it ever keeps across an await, so each part is boxed in turn.
    tokio::spawn(async move {
        let (opened, mut tunnel) = oneshot::channel();
        let greeted = Box::pin(greet(&mut lifecycle, &config, opened));
        let connection = greeted.await.map(|(io, peer)| {
            let service = Service::new(service, &lifecycle.wire, peer);
            let Protocols { http1, http2, .. } = &config.protocols;
            match lifecycle.protocol {
                Protocol::Http2 => Hyper::Http2(Box::pin(http2.serve_connection(io, service))),
                _ => Hyper::Http1(Box::pin(http1.serve_connection(io, service).with_upgrades())),
            }
        });
        let served = match connection {
            Some(Hyper::Http1(mut it)) => {
                drive(&mut lifecycle, it.as_mut(), |it| it.graceful_shutdown()).await
            }
            Some(Hyper::Http2(mut it)) => {
                drive(&mut lifecycle, it.as_mut(), |it| it.graceful_shutdown()).await
            }
            None => None,
        };
        // hyper refuses a head that is too large without reading the rest.
        lifecycle.may_be_sending |= served.is_some_and(|served| log_error(served).is_none());
        Box::pin(finish(&mut lifecycle, tunnel.try_recv().ok())).await;
    });
}

enum Hyper<A, B> {
    Http1(A),
    Http2(B),
}

/// Shakes hands, and reads enough to tell the protocol.
async fn greet(
    lifecycle: &mut Lifecycle,
    config: &Config,
    opened: oneshot::Sender<Arc<Tunnel>>,
) -> Option<(TokioIo<Transport>, Peer)> {
    let (mut io, mut peer) = (Accepted::new(&lifecycle.wire, None), Peer::default());
    if config.handshake.is_needed() {
        lifecycle.protocol = Protocol::Handshake;
        let mut handshake = Box::pin(config.handshake.run(io, &mut peer));
        io = log_error(drive(lifecycle, handshake.as_mut(), |_| ()).await?)?;
        lifecycle.protocol = Protocol::Unknown;
    }
    config.handshake.describe_peer(&lifecycle.wire, &mut peer);

    let mut io = Transport::new(io, opened);
    let mut first = Vec::new();
    let read_first = async {
        first.reserve_exact(FIRST_READ);
        while first.len() < HTTP2_PREFACE.len() && HTTP2_PREFACE.starts_with(&first) {
            if io.read_buf(&mut first).await? == 0 {
                break;
            }
        }
        Ok::<_, std::io::Error>(())
    };
    log_error(drive(lifecycle, pin!(read_first), |_| ()).await?)?;
    let is_http2 = config.protocols.serves_http2 && first.starts_with(HTTP2_PREFACE);
    lifecycle.protocol = if is_http2 { Protocol::Http2 } else { Protocol::Http1 };
    (io.unread, io.cancels) = (Some(first.into()), is_http2.then(Cancels::new));
    Some((TokioIo::new(io), peer))
}

/// Polls `future` until it ends, or until the lifecycle ends the connection.
fn drive<'a, F: Future>(
    lifecycle: &'a mut Lifecycle,
    mut future: Pin<&'a mut F>,
    go_away: impl Fn(Pin<&mut F>) + 'a,
) -> impl Future<Output = Option<F::Output>> + 'a {
    poll_fn(move |cx| {
        loop {
            lifecycle.before_poll();
            if let Poll::Ready(output) = future.as_mut().poll(cx) {
                return Poll::Ready(Some(output));
            }
            match lifecycle.step(cx) {
                Step::Wait => return Poll::Pending,
                Step::PollAgain => {}
                Step::GoAway => go_away(future.as_mut()),
                Step::End => return Poll::Ready(None),
            }
        }
    })
}

fn log_error<T>(result: Result<T, impl Into<BoxError>>) -> Option<T> {
    result.map_err(Into::into).inspect_err(|error| log!(debug, %error, "a connection failed")).ok()
}

async fn finish(lifecycle: &mut Lifecycle, tunnel: Option<Arc<Tunnel>>) {
    let mut owed = lifecycle.finish();
    let wire = lifecycle.wire.clone();
    let (debts, state) = (&wire.debts, wire.debts.state());
    let upgrade = debts.upgrade.lock().take();
    let is_upgraded = upgrade.is_some();
    let makes_room = lifecycle.slot.is_picked();
    // Any other is about to close, which makes room as well as anything.
    if is_upgraded || owed > INITIAL_WINDOW {
        lifecycle.slot.leave_line();
    }
    if let (Some(upgrade), Some(tunnel)) = (upgrade, tunnel) {
        tunnel.outlive(&wire, *upgrade, &mut owed).await;
    }
    let Some(mut stream) = wire.take_stream() else { return };
    let io = as_io(&mut stream);

    let is_broken = debts.is(Flag::Broken);
    let is_retired = debts.is(Flag::Retiring);
    let is_bulk = lifecycle.protocol == Protocol::Http2 && owed >= BULK;
    if is_bulk && is_retired && !is_broken && !makes_room && state.status().is_in_service() {
        outwait_reader(io, state).await;
    }
    let after = match lifecycle.protocol {
        // A TLS client sends its request right behind the end of its handshake.
        Protocol::Handshake if wire.is_closed() && wire.written() > 0 => After::Idling,
        Protocol::Http1 if is_upgraded => After::Upgrade,
        Protocol::Http1 if !wire.is_closed() => After::Response,
        _ => After::Frames,
    };
    // After a FIN hyper has read on for long enough, except in a handshake.
    let has_waited = wire.is_closed() && !is_bulk && lifecycle.protocol != Protocol::Handshake;
    let is_leaving = state.status().is_stopping() || is_retired;
    let expects_input = (is_leaving || lifecycle.may_be_sending) && !has_waited;
    let linger = Linger { written: wire.written(), owed, after, expects_input, is_broken };
    if linger.is_needed(state.status()) {
        linger.run(io, state).await;
    }
}

/// An HTTP/2 client may pause for any time with a response in its buffers, and then sends window
/// updates, which a closed socket would answer with a reset. While serving there is no hurry, unless
/// another client waits for the room.
async fn outwait_reader(io: &mut dyn crate::socket::kernel::Io, state: &Arc<State>) {
    let _ = io.shutdown().await;
    let mut sink = tokio::io::sink();
    tokio::select! {
        _ = tokio::io::copy(io, &mut sink) => {}
        () = Wait::new(state, Until::Status(Status::is_stopping)) => {}
    }
}
