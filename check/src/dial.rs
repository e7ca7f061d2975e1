//! Opens connections, and notes how each one ends.

use std::io;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Error, Result, ensure};
use bytes::Bytes;
use http_body_util::Full;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;
use tokio::time::Instant;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::{TlsConnector, rustls};
use tokio_util::either::Either;

use crate::answer::Failure;
use crate::options::Options;
use crate::target::Target;
use crate::text::cause;
use crate::tls;

pub type Stream = Either<TcpStream, TlsStream<TcpStream>>;

#[derive(Clone)]
pub struct Dialer {
    pub http2: bool,
    /// Only a URL with TLS needs this, and a machine may have no root certificates.
    tls: Option<TlsConnector>,
}

pub struct Connection {
    pub sender: Sender,
    end: Arc<OnceLock<End>>,
}

pub enum Sender {
    Http1(http1::SendRequest<Full<Bytes>>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

#[derive(Clone, Copy, Debug)]
pub struct End {
    pub at: Instant,
    /// A GOAWAY came first.
    pub was_announced: bool,
}

impl Connection {
    pub fn end(&self) -> Option<End> {
        self.end.get().copied()
    }
}

impl Dialer {
    pub fn new(options: &Options) -> Result<Self> {
        let probe = options.probe.iter().map(|probe| &probe.target);
        let needs_tls = options.targets().chain(probe).any(Target::has_tls);
        let tls = needs_tls.then(|| tls::connector(options.insecure)).transpose()?;
        Ok(Self { http2: options.http2, tls })
    }

    pub async fn stream(&self, target: &Target) -> Result<Stream> {
        let tcp = target.connect().await?;
        let Some(tls) = self.tls.as_ref().filter(|_| target.has_tls()) else {
            return Ok(Either::Left(tcp));
        };
        let http2 = self.http2 && !target.is_websocket();
        let protocol = if http2 { &b"h2"[..] } else { b"http/1.1" };
        let name = ServerName::try_from(target.host.clone()).context("TLS needs a valid host")?;
        let stream = tls.with_alpn(vec![protocol.to_vec()]).connect(name, tcp).await?;
        let agreed = stream.get_ref().1.alpn_protocol();
        ensure!(!http2 || agreed == Some(protocol), "the server does not offer HTTP/2");
        Ok(Either::Right(stream))
    }

    pub async fn connect(&self, target: &Target) -> Result<Connection, Failure> {
        self.handshake(target).await.map_err(|error| {
            let failure =
                if is_distrust(&error) { Failure::BadCertificate } else { Failure::NoConnection };
            failure(cause(&*error))
        })
    }

    async fn handshake(&self, target: &Target) -> Result<Connection> {
        let io = TokioIo::new(self.stream(target).await?);
        let end = Arc::new(OnceLock::new());
        let ended = {
            let end = end.clone();
            move |was_announced| end.set(End { at: Instant::now(), was_announced })
        };
        let sender = if self.http2 {
            let (sender, connection) = http2::handshake(TokioExecutor::new(), io).await?;
            tokio::spawn(async move { ended(connection.await.is_ok()) });
            Sender::Http2(sender)
        } else {
            let (sender, connection) = http1::handshake(io).await?;
            tokio::spawn(async move {
                let _ = connection.await;
                ended(false)
            });
            Sender::Http1(sender)
        };
        Ok(Connection { sender, end })
    }
}

fn is_distrust(error: &Error) -> bool {
    let inner = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
    let tls = inner.and_then(|inner| inner.downcast_ref());
    matches!(tls, Some(rustls::Error::InvalidCertificate(_)))
}
