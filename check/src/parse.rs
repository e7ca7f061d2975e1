//! Reads the options' values as people type them.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use hyper::header::{CONTENT_LENGTH, HeaderName, HeaderValue, TRANSFER_ENCODING};
use hyper::http::uri::PathAndQuery;
use hyper::{Method, StatusCode};
use rustix::process::Signal;

use crate::target::Target;
use crate::text::trim;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);

const SIGNALS: [(&str, Signal); 7] = [
    ("TERM", Signal::TERM),
    ("INT", Signal::INT),
    ("QUIT", Signal::QUIT),
    ("HUP", Signal::HUP),
    ("USR1", Signal::USR1),
    ("USR2", Signal::USR2),
    ("WINCH", Signal::WINCH),
];

#[derive(Clone, Debug)]
pub struct StopSignal {
    pub name: String,
    pub signal: Signal,
}

#[derive(Clone, Debug)]
pub enum Ready {
    Path(PathAndQuery),
    Url(Target),
}

pub fn duration(text: &str) -> Result<Duration> {
    const FORMS: &str = "write a time as 30, 30s, 1.5m, 500ms or 1m30s";
    let text = trim(text).to_lowercase();
    let is_number = |c: char| c.is_ascii_digit() || c == '.';
    let mut numbers = text.split(|c| !is_number(c) && !c.is_whitespace());
    // humantime would read "1 5s" as fifteen seconds, and a long text can overflow its sum.
    ensure!(numbers.all(|number| number.split_whitespace().count() <= 1), FORMS);
    ensure!(text.len() <= 24, FORMS);

    let unit = if text.chars().all(is_number) { "s" } else { "" };
    let time = humantime::parse_duration(&format!("{text}{unit}")).map_err(|_| anyhow!(FORMS))?;
    ensure!(time <= DAY, "that is longer than a day");
    Ok(time)
}

pub fn signal(text: &str) -> Result<StopSignal> {
    let text = trim(text).to_uppercase();
    let text = text.trim_start_matches('-');
    let text = text.strip_prefix("SIG").unwrap_or(text);
    SIGNALS
        .into_iter()
        .find(|(name, signal)| text == *name || text.parse() == Ok(signal.as_raw()))
        .map(|(name, signal)| StopSignal { name: format!("SIG{name}"), signal })
        .with_context(|| format!("use one of {}", SIGNALS.map(|(name, _)| name).join(", ")))
}

pub fn method(text: &str) -> Result<Method> {
    trim(text).to_uppercase().parse().context("a method is one word, such as POST")
}

pub fn header(text: &str) -> Result<(HeaderName, HeaderValue)> {
    let (name, value) = text.split_once(':').context("write a header as 'Name: value'")?;
    let name: HeaderName =
        name.trim().parse().context("a header's name is one word, with no quotes")?;
    ensure!(name != CONTENT_LENGTH && name != TRANSFER_ENCODING, "{name} follows from --body");
    let value = HeaderValue::from_bytes(value.trim().as_bytes())
        .context("a header's value has no control characters")?;
    Ok((name, value))
}

pub fn body(text: &str) -> Result<Bytes> {
    match text.strip_prefix('@') {
        Some(path) => Ok(std::fs::read(path).map_err(|error| anyhow!("{path}: {error}"))?.into()),
        None => Ok(text.to_owned().into()),
    }
}

pub fn statuses(text: &str) -> Result<Vec<StatusCode>> {
    const FORM: &str = "write a status as a number from 200 to 599, or several as 302,303";
    let codes = trim(text).split([',', ' ']).filter(|code| !code.is_empty());
    let status = |code: &str| {
        let code = code.parse().ok().filter(|code| (200..600).contains(code));
        StatusCode::from_u16(code.context(FORM)?).context(FORM)
    };
    let statuses = codes.map(status).collect::<Result<Vec<_>>>()?;
    ensure!(!statuses.is_empty(), FORM);
    Ok(statuses)
}

/// Quotes are kept, since they matter in JSON.
pub fn expected(text: &str) -> Result<String> {
    ensure!(!text.trim().is_empty(), "any answer would pass");
    Ok(text.trim().to_owned())
}

/// An empty command, as from a variable that is not set, would succeed and so pass the run.
pub fn script(text: &str) -> Result<OsString> {
    ensure!(!text.trim().is_empty(), "the command is empty");
    Ok(text.trim().into())
}

pub fn ready(text: &str) -> Result<Ready> {
    let text = trim(text);
    if text.contains(':') && !text.starts_with('/') {
        return Target::http(text).map(Ready::Url);
    }
    let path = format!("/{}", text.trim_start_matches('/'));
    path.parse().map(Ready::Path).context("write a path such as /readyz, or a URL")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_as_typed() {
        for text in
            ["90", "90s", " 90 S\r", "1.5m", "1m30s", "1m 30s", "90000ms", "\"90s\"", "90.0"]
        {
            assert_eq!(duration(text).unwrap(), Duration::from_secs(90), "{text:?}");
        }
        assert_eq!(duration("0").unwrap(), Duration::ZERO);
    }

    #[test]
    fn a_doubtful_time_is_refused() {
        let huge = "584542046090y 19767615s 1000ms";
        for text in ["", "1 5s", "1,5s", "-1s", "1:30", "soon", "2d", "1e3", huge] {
            assert!(duration(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_signal_is_a_name_or_a_number() {
        for text in ["INT", "sigint", "SIGINT\r", "2", "-2", "-INT"] {
            let read = signal(text).unwrap();
            assert_eq!((read.name.as_str(), read.signal), ("SIGINT", Signal::INT), "{text:?}");
        }
        assert!(signal("KILL").unwrap_err().to_string().contains("TERM, INT"));
    }

    #[test]
    fn a_header_keeps_the_colons_and_quotes_of_its_value() {
        let (name, value) = header(" If-Match :\"a:b\"\r").unwrap();
        assert_eq!((name.as_str(), value.to_str().unwrap()), ("if-match", "\"a:b\""));
        assert_eq!(header("City: Zürich").unwrap().1.as_bytes(), "Zürich".as_bytes());
        for text in ["Name=value", "Two words: x", "A: b\r\nC: d", ": x", "Content-Length: 3"] {
            assert!(header(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn statuses_are_a_list_of_numbers() {
        for text in ["302,303", " 302, 303\r", "'302 303'"] {
            assert_eq!(statuses(text).unwrap(), [302, 303], "{text:?}");
        }
        for text in ["", ",", "3xx", "30", "101", "600", "300-399"] {
            assert!(statuses(text).is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_probe_is_a_path_or_a_url() {
        assert!(matches!(ready("healthz").unwrap(), Ready::Path(path) if path == "/healthz"));
        assert!(matches!(ready("localhost:9000/up").unwrap(), Ready::Url(url) if url.port == 9000));
    }
}
