//! The command line.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use clap::{Parser, value_parser};
use hyper::Method;
use hyper::header::{HeaderName, HeaderValue};

use crate::parse::{self, Ready, StopSignal};
use crate::target::Target;

const AFTER_HELP: &str = "\
Example:
  drain-check http://127.0.0.1:8080/ http://127.0.0.1:8080/export -- ./target/debug/web

It exits 0 with no findings, 1 with any, and 2 if it could not judge.";

/// Starts a service, stops it under traffic as a deploy would, and says what was lost.
#[derive(Debug, Parser)]
#[command(name = "drain-check", version, after_help = AFTER_HELP)]
pub struct Options {
    /// Where to send requests. Give a quick URL and the slowest that you have
    #[arg(required = true, value_name = "URL", value_parser = Target::http)]
    pub urls: Vec<Target>,

    /// The service itself, not a wrapper that keeps signals from it
    #[arg(required = true, last = true)]
    pub command: Vec<OsString>,

    /// How long the balancer goes on sending after the signal
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse::duration, allow_hyphen_values = true)]
    pub lag: Duration,

    /// How long after the signal SIGKILL comes
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse::duration, allow_hyphen_values = true)]
    pub grace: Duration,

    /// The signal that stops the service
    #[arg(long, default_value = "TERM", value_parser = parse::signal, allow_hyphen_values = true)]
    pub signal: StopSignal,

    /// The readiness probe to watch: a path at the first URL's port, or a URL
    #[arg(long, value_name = "PATH", default_value = "/readyz", value_parser = parse::ready)]
    pub ready: Ready,

    /// Go on sending until the probe fails, and count the lag from then
    #[arg(long)]
    pub until_unready: bool,

    /// The requests' method [default: GET, or POST with a body]
    #[arg(long, short = 'X', value_parser = parse::method)]
    method: Option<Method>,

    /// A header for every request. May be repeated
    #[arg(long = "header", short = 'H', value_name = "NAME: VALUE", value_parser = parse::header)]
    pub headers: Vec<(HeaderName, HeaderValue)>,

    /// The requests' body, or @FILE to read it from a file
    #[arg(long, short = 'd', value_name = "TEXT", value_parser = parse::body)]
    pub body: Option<Bytes>,

    /// Speak HTTP/2, without TLS
    #[arg(long)]
    pub http2: bool,

    /// The most requests in flight to each URL
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u32).range(1..=128))]
    pub concurrency: u32,

    /// A subscription (http://) or WebSocket (ws://) to keep open across the stop. May be repeated
    #[arg(long, value_name = "URL", value_parser = Target::http_or_websocket)]
    pub open: Vec<Target>,

    /// A shell command that must succeed after the exit. ANSWERED is the run's number of good answers
    #[arg(long, value_name = "SHELL")]
    pub then: Option<OsString>,

    /// How many times to start and stop the service
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub runs: u32,

    /// The longest wait for the service to start, and for --then
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse::duration, allow_hyphen_values = true)]
    pub timeout: Duration,

    /// Print one JSON object, and no progress
    #[arg(long)]
    pub json: bool,
}

impl Options {
    pub fn validate(&self) -> Result<()> {
        ensure!(
            self.lag < self.grace,
            "--lag ({:?}) must be shorter than --grace ({:?})",
            self.lag,
            self.grace
        );
        let probe = self.probe()?;
        ensure!(
            !self.urls.contains(&probe),
            "{probe} is the readiness probe, which is meant to fail in a stop. \
             Give a URL that does real work, or name another probe with --ready"
        );
        Ok(())
    }

    pub fn method(&self) -> Method {
        let usual = if self.body.is_some() { Method::POST } else { Method::GET };
        self.method.clone().unwrap_or(usual)
    }

    pub fn probe(&self) -> Result<Target> {
        match &self.ready {
            Ready::Url(target) => Ok(target.clone()),
            Ready::Path(path) => self.urls[0].with_path(path),
        }
    }
}
