//! The command line.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use bytes::Bytes;
use clap::{ArgAction, ArgMatches, CommandFactory, FromArgMatches, Parser, value_parser};
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use hyper::{Method, StatusCode};

use crate::parse::{self, Ready, StopSignal};
use crate::request::Request;
use crate::target::Target;

const USAGE: &str = "\
drain-check [OPTIONS] <URL>... -- <COMMAND>...
       drain-check [OPTIONS] <URL>... --during <SHELL>
       drain-check [OPTIONS] --fill <SHELL> --for <TIME> --then <SHELL> -- <COMMAND>...";

/// This is a whole template, since clap makes a new line of each `{n}` in any other text.
const HELP: &str = "\
{about-with-newline}
{usage-heading} {usage}

{all-args}

Examples:
  drain-check http://127.0.0.1:8080/ http://127.0.0.1:8080/export -- ./target/debug/web
  drain-check http://127.0.0.1:8080/ --next http://127.0.0.1:8080/orders -d 'id={n}' -- ./web
  drain-check https://staging.example.com/ --lag 30s --during ./deploy

{n} in a URL, a header or a body is a number that is different in each request.
It exits 0 with no findings, 1 with any, and 2 if it could not judge.";

const REQUESTS: &str = "Requests (each option is for the URLs on its side of --next)";
const TRAFFIC: &str = "Traffic";
const STOP: &str = "The stop";

/// Stops a service under traffic as a deploy would, or watches a real deploy, and says what was lost.
#[derive(Debug, Parser)]
#[command(name = "drain-check", version, arg_required_else_help = true)]
#[command(override_usage = USAGE, help_template = HELP)]
pub struct Options {
    /// Where to send requests. Give a quick URL and the slowest that you have
    #[arg(value_name = "URL", value_parser = Target::http)]
    urls: Vec<Target>,

    /// The service itself, not a wrapper that keeps signals from it
    #[arg(last = true)]
    pub command: Vec<OsString>,

    /// Start and signal nothing, but send to a running service while this command deploys it
    #[arg(long, value_name = "SHELL", value_parser = parse::script)]
    #[arg(conflicts_with_all = ["command", "grace", "signal", "ready", "until_unready"])]
    pub during: Option<OsString>,

    /// A command to run before each start, such as one that fills a worker's queue
    #[arg(long, value_name = "SHELL", value_parser = parse::script)]
    pub fill: Option<OsString>,

    /// How long a worker runs before the signal. With URLs, it is added to the warm-up
    #[arg(long = "for", value_name = "TIME", value_parser = parse::duration, allow_hyphen_values = true)]
    pub run_for: Option<Duration>,

    /// A command that must succeed at the end. ANSWERED counts the good answers from all URLs
    #[arg(long, value_name = "SHELL", value_parser = parse::script)]
    pub then: Option<OsString>,

    /// How many times to do it all, since a race may not show in one
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    pub runs: u32,

    /// The longest wait for the start, for --fill and --then, and for a deploy's last answers
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = parse::duration, allow_hyphen_values = true)]
    pub timeout: Duration,

    /// Print one JSON object, and no progress
    #[arg(long)]
    pub json: bool,

    /// The method [default: GET, or POST with a body]
    #[arg(long, short = 'X', value_parser = parse::method, help_heading = REQUESTS)]
    method: Vec<Method>,

    /// A header. May be repeated
    #[arg(long, short = 'H', value_name = "NAME: VALUE", value_parser = parse::header, help_heading = REQUESTS)]
    header: Vec<(HeaderName, HeaderValue)>,

    /// The body, or @FILE to read it from a file
    #[arg(long, short = 'd', value_name = "TEXT", value_parser = parse::body, help_heading = REQUESTS)]
    body: Vec<Bytes>,

    /// A good status beside 2xx, such as 303. May be a list, or repeated
    #[arg(long, value_name = "CODE", value_parser = parse::statuses, help_heading = REQUESTS)]
    status: Vec<Vec<StatusCode>>,

    /// Text that the body of a good answer has
    #[arg(long, value_name = "TEXT", value_parser = parse::expected, help_heading = REQUESTS)]
    expect: Vec<String>,

    /// A subscription (http://) or WebSocket (ws://) to keep open. May be repeated
    #[arg(long, value_name = "URL", value_parser = Target::http_or_websocket, help_heading = REQUESTS)]
    open: Vec<Target>,

    /// Begin another set of URLs and these options, as with curl
    #[arg(long, action = ArgAction::Append, num_args = 0, default_missing_value = "true", help_heading = REQUESTS)]
    next: Vec<bool>,

    /// How long requests go on after the signal, or after the end of --during
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = parse::duration, allow_hyphen_values = true, help_heading = TRAFFIC)]
    pub lag: Duration,

    /// How many requests to keep in flight to each URL, at up to 100 a second
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u32).range(1..=128), help_heading = TRAFFIC)]
    pub concurrency: u32,

    /// Leave no large answer unread, as behind a proxy that buffers them
    #[arg(long, help_heading = TRAFFIC)]
    pub read_at_once: bool,

    /// Speak HTTP/2
    #[arg(long, help_heading = TRAFFIC)]
    pub http2: bool,

    /// Accept any TLS certificate
    #[arg(long, short = 'k', help_heading = TRAFFIC)]
    pub insecure: bool,

    /// The signal that stops the service
    #[arg(long, default_value = "TERM", value_parser = parse::signal, allow_hyphen_values = true, help_heading = STOP)]
    pub signal: StopSignal,

    /// How long after the signal SIGKILL comes. The service is not told
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse::duration, allow_hyphen_values = true, help_heading = STOP)]
    pub grace: Duration,

    /// The readiness probe to watch: a path at the first URL's port, or a URL
    #[arg(long, value_name = "PATH", default_value = "/readyz", value_parser = parse::ready, help_heading = STOP)]
    ready: Ready,

    /// Go on sending until the probe fails, and count the lag from then
    #[arg(long, help_heading = STOP)]
    pub until_unready: bool,

    /// Each URL, with the options on its side of `--next`.
    #[arg(skip)]
    pub requests: Vec<Arc<Request>>,

    /// The same for each `--open`.
    #[arg(skip)]
    pub streams: Vec<Arc<Request>>,

    /// Neither a worker nor a deploy has one.
    #[arg(skip)]
    pub probe: Option<Arc<Request>>,
}

impl Options {
    /// Also returns why the options cannot work together, which is reported as they ask.
    pub fn read(arguments: impl IntoIterator<Item = OsString>) -> (Self, Result<()>) {
        let matches = Self::command().get_matches_from(arguments);
        let mut options = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        let checked = options.gather(&matches).and_then(|()| options.validate());
        (options, checked)
    }

    pub fn targets(&self) -> impl Iterator<Item = &Target> {
        self.urls.iter().chain(&self.open)
    }

    fn gather(&mut self, matches: &ArgMatches) -> Result<()> {
        let mut after = 0;
        for before in matches.indices_of("next").into_iter().flatten().chain([usize::MAX]) {
            self.gather_set(&Set { matches, after, before })?;
            after = before;
        }
        if let (Some(first), None) = (self.requests.first(), &self.during) {
            let target = match &self.ready {
                Ready::Url(target) => target.clone(),
                Ready::Path(path) => first.target.with_path(path)?,
            };
            self.probe = Some(Request::probe(target, first.headers.clone()).into());
        }
        Ok(())
    }

    fn gather_set(&mut self, set: &Set<'_>) -> Result<()> {
        let (urls, streams) = (set.all("urls", &self.urls), set.all("open", &self.open));
        ensure!(
            self.next.is_empty() || !urls.is_empty() || !streams.is_empty(),
            "each side of --next needs a URL"
        );
        let headers: HeaderMap = set.all("header", &self.header).into_iter().collect();
        let body = set.one("body", &self.body)?;
        let usual = if body.is_some() { Method::POST } else { Method::GET };
        let method = set.one("method", &self.method)?.unwrap_or(usual);
        let expected = set.one("expect", &self.expect)?;
        self.requests.extend(urls.into_iter().map(|target| {
            Arc::new(Request {
                target,
                method: method.clone(),
                headers: headers.clone(),
                body: body.clone().unwrap_or_default(),
                statuses: set.all("status", &self.status).concat(),
                expected: expected.clone(),
            })
        }));
        let stream = |target| Arc::new(Request::stream(target, headers.clone()));
        self.streams.extend(streams.into_iter().map(stream));
        Ok(())
    }

    fn validate(&self) -> Result<()> {
        ensure!(
            !self.command.is_empty() || self.during.is_some(),
            "give the service's command after --, or a deploy's command with --during"
        );
        if self.urls.is_empty() {
            ensure!(
                self.during.is_none() && self.open.is_empty(),
                "give a URL to send requests to"
            );
            ensure!(
                self.run_for.is_some() && self.then.is_some(),
                "give a URL to send requests to. A worker with no port needs --for and --then"
            );
            return Ok(());
        }
        ensure!(
            self.lag < self.grace || self.during.is_some(),
            "--lag ({:?}) must be shorter than --grace ({:?})",
            self.lag,
            self.grace
        );
        for url in &self.urls {
            ensure!(
                self.probe.as_ref().is_none_or(|probe| probe.target != *url),
                "{url} is the readiness probe, which is meant to fail in a stop. \
                 Give a URL that does real work, or name another probe with --ready"
            );
            ensure!(
                !url.is_health_check(),
                "{url} is a health check, which is meant to fail in a stop. \
                 Give a URL that does real work"
            );
        }
        Ok(())
    }
}

/// The arguments between one `--next` and another.
struct Set<'a> {
    matches: &'a ArgMatches,
    after: usize,
    before: usize,
}

impl Set<'_> {
    /// Picks from all the values of an option those that are in this set.
    fn all<T: Clone>(&self, option: &str, values: &[T]) -> Vec<T> {
        let places = self.matches.indices_of(option).into_iter().flatten();
        let own = places.zip(values).filter(|(place, _)| (self.after..self.before).contains(place));
        own.map(|(_, value)| value.clone()).collect()
    }

    fn one<T: Clone>(&self, option: &str, values: &[T]) -> Result<Option<T>> {
        let mut own = self.all(option, values);
        ensure!(own.len() <= 1, "--{option} is given twice. Put --next before another URL's");
        Ok(own.pop())
    }
}
