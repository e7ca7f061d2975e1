//! A connection's task: the handshake, then hyper, then any upgrade, and then the linger.

use std::future::{pending, poll_fn};
use std::pin::{Pin, pin};
use std::task::Poll;

use http::{Request, Response};
use http_body::Body;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto::{Builder, HttpServerConnExec};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::sleep;
use tower_service::Service;

use super::body::OwedBody;
use super::debts::{Flag, Upgrade};
use super::lifecycle::{Lifecycle, Step};
use super::service::{Owing, Peer, ResponseFuture};
use super::transport::Transport;
use crate::drain::Until;
use crate::net::uncounted::UNCOUNTED;
use crate::socket::kernel::Io;
use crate::socket::linger::{BULK, Close, INITIAL_WINDOW, IsRequest, Linger};
use crate::socket::side::starts_a_request;
use crate::socket::timeouts::{LingerTimeouts, peer_wait};
use crate::{BoxError, Phase, Wait};

/// What a handshake ends with. The service is always ready.
pub(super) struct Prepared<IO, S> {
    pub(super) io: IO,
    pub(super) service: S,
    pub(super) peer: Peer,
}

pub(super) async fn run<IO, S, B, E>(
    lifecycle: &mut Lifecycle,
    builder: &Builder<E>,
    handshake: Pin<Box<impl Future<Output = Result<Prepared<IO, S>, BoxError>>>>,
) where
    IO: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    S: Service<Request<Incoming>, Response = Response<B>, Error = BoxError, Future: 'static>
        + Clone,
    B: Body<Error: Into<BoxError>> + 'static,
    E: HttpServerConnExec<ResponseFuture<S::Future>, OwedBody<B>>,
{
    let has_shaken_hands = 'serving: {
        // The handshake is boxed, so that an open connection does not pay for its size.
        let prepared = drive(lifecycle, pin!(handshake), None).await;
        let Some(Prepared { io, service, peer }) = prepared else { break 'serving false };
        let (debts, is_layered) = (&lifecycle.debts, lifecycle.limits.is_layered);
        let io = TokioIo::new(Transport::new(io, debts.clone()));
        let service = Owing { inner: service, debts: debts.clone(), peer, is_layered };
        let connection = pin!(builder.serve_connection_with_upgrades(io, service));
        drive(lifecycle, connection, Some(|connection| connection.graceful_shutdown())).await;
        true
    };
    Box::pin(finish(lifecycle, has_shaken_hands)).await;
}

/// Polls `future` until it ends, or until the lifecycle ends the connection.
fn drive<'a, F: Future<Output = Result<T, BoxError>>, T>(
    lifecycle: &'a mut Lifecycle,
    mut future: Pin<&'a mut F>,
    go_away: Option<fn(Pin<&mut F>)>,
) -> impl Future<Output = Option<T>> + 'a {
    poll_fn(move |cx| {
        loop {
            lifecycle.before_poll();
            if let Poll::Ready(result) = future.as_mut().poll(cx) {
                return Poll::Ready(
                    result.inspect_err(|error| log!(debug, %error, "a connection failed")).ok(),
                );
            }
            match (lifecycle.step(cx), go_away) {
                (Step::Wait, _) => return Poll::Pending,
                (Step::GoAway, Some(go_away)) => go_away(future.as_mut()),
                // Only hyper can read on after the FIN.
                (_, None) if lifecycle.debts.is(Flag::Closed) => return Poll::Ready(None),
                (Step::End, _) => return Poll::Ready(None),
                (Step::PollAgain | Step::GoAway, _) => {}
            }
        }
    })
}

async fn finish(lifecycle: &mut Lifecycle, has_shaken_hands: bool) {
    lifecycle.before_poll();
    lifecycle.note_output();
    lifecycle.admitting = None;
    let debts = lifecycle.debts.clone();
    let (meter, upgrade) = (&*debts.meter, debts.upgrade.lock().take());
    let returned = poll_fn(|cx| Poll::Ready(meter.poll_returned(cx))).await;
    let is_upgraded = returned.is_pending() || upgrade.is_some();
    let mut io = match returned {
        Poll::Ready(io) => io,
        Poll::Pending => outlive_upgrade(lifecycle, upgrade.as_ref()).await,
    };
    drop(upgrade);
    lifecycle.uncounted.release();

    let (status, is_broken) = (meter.state().status(), debts.is(Flag::Broken));
    let (is_http2, owed) = (debts.is(Flag::Http2), lifecycle.output.owed);
    let timeouts = match () {
        () if !(status.is_stopping() || debts.is(Flag::Retiring) || debts.is(Flag::Refused)) => {
            LingerTimeouts::NONE
        }
        () if is_upgraded || !has_shaken_hands => LingerTimeouts::AFTER_IDLING,
        () if is_http2 && owed >= BULK => LingerTimeouts::AFTER_BULK,
        () if debts.is(Flag::Closed) => LingerTimeouts::NONE,
        () if is_http2 => LingerTimeouts::AFTER_IDLING,
        () => LingerTimeouts::AFTER_RESPONSE,
    };
    let close = Close::new(is_broken, is_upgraded && status.is_stopping());
    let is_request: Option<IsRequest> = match (has_shaken_hands, debts.is(Flag::Closed)) {
        // A TLS client sends its request right behind the end of its handshake.
        (false, true) if meter.written() > 0 => Some(|_| true),
        (true, false) if !(is_http2 || is_upgraded) => Some(starts_a_request),
        _ => None,
    };
    // While serving, a connection lingers only for output that a signal could still catch unsent.
    if status.is_stopping() || is_broken || !timeouts.limit.is_zero() || owed > INITIAL_WINDOW {
        Linger { written: meter.written(), owed, close, timeouts, is_request }
            .run(&mut *io, meter.state())
            .await;
    }
}

/// Waits until whoever has the upgraded connection drops it, and ends it for them when time is up.
async fn outlive_upgrade(lifecycle: &mut Lifecycle, upgrade: Option<&Upgrade>) -> Box<dyn Io> {
    let debts = lifecycle.debts.clone();
    let (meter, state) = (&*debts.meter, debts.meter.state());
    match upgrade {
        Some(_) => lifecycle.uncounted.release(),
        None => lifecycle.uncounted.hold(state),
    }
    let ended = async {
        match upgrade {
            // It may be the work of a child drain, which is cut alone.
            Some(Upgrade::Counted(guard)) => Wait::new(guard.state(), Until::CUT).await,
            Some(Upgrade::Exempt) => {
                Wait::new(state, Until::Phase(Phase::Drained)).await;
                sleep(peer_wait(&state.schedule())).await;
            }
            None => pending().await,
        }
    };
    tokio::select! {
        io = poll_fn(|cx| meter.poll_returned(cx)) => return io,
        () = ended => {}
        () = Wait::new(state, Until::CUT) => {
            if upgrade.is_none() {
                state.record_suspected(&UNCOUNTED);
            }
        }
    }
    meter.abort();
    poll_fn(|cx| meter.poll_returned(cx)).await
}
