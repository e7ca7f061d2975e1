//! Reads and writes durations as people type them.

use std::time::Duration;

use super::times::LONGEST;
use crate::drain::unquote;

pub(super) const TOO_LONG: &str = "longer than a year; for no limit, make the grace \"unbounded\"";
const EXPECTED: &str = "not a duration; write it as 30, 30s, 1.5m, 500ms or 1m30s";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Span {
    Bounded(Duration),
    Unbounded,
}

pub(super) fn is_number(c: char) -> bool {
    c.is_ascii_digit() || c == '.'
}

/// Writes a time as "0s", "833ms" or "1.7s".
pub(crate) fn rounded(time: Duration) -> String {
    match (time.as_micros() + 500) / 1000 {
        ms @ 1..1000 => format!("{ms}ms"),
        ms => format!("{}s", ((ms + 50) / 100) as f64 / 10.0),
    }
}

/// Works as [`parse`] does, for a time that has to have an end.
pub(super) fn parse_bounded(text: &str) -> Result<Option<Duration>, &'static str> {
    match parse(text)? {
        Some(Span::Bounded(time)) => Ok(Some(time)),
        Some(Span::Unbounded) => Err("only the grace can be unbounded"),
        None => Ok(None),
    }
}

/// Returns `None` for an empty value, which means unset.
pub(super) fn parse(text: &str) -> Result<Option<Span>, &'static str> {
    let text = unquote(text).to_lowercase();
    let text = text.strip_prefix('+').filter(|rest| !rest.is_empty()).unwrap_or(&text);
    match text {
        "" => return Ok(None),
        "unbounded" | "unlimited" | "infinite" | "infinity" | "inf" => {
            return Ok(Some(Span::Unbounded));
        }
        _ if text.starts_with(['-', '\u{2212}']) => return Err("a duration cannot be negative"),
        _ if text.contains(',') => return Err("a comma is ambiguous; write 1.5 or 1500"),
        _ => {}
    }
    let words: Vec<&str> = text.split_whitespace().collect();
    // humantime would read "1 5s" as fifteen seconds.
    if words.windows(2).any(|pair| pair[0].ends_with(is_number) && pair[1].starts_with(is_number)) {
        return Err(EXPECTED);
    }
    let zero = if text.starts_with('.') { "0" } else { "" };
    let unit = if text.chars().all(is_number) { "s" } else { "" };
    let text = format!("{zero}{}{unit}", words.join(" "))
        .replace("millisecond", "msec")
        .replace("msecs", "msec");
    // This is checked first, so that no sum in the parser comes near overflowing.
    if text
        .split(|c: char| !c.is_ascii_digit())
        .any(|digits| digits.trim_start_matches('0').len() > 17)
    {
        return Err(TOO_LONG);
    }
    match humantime::parse_duration(&text) {
        Ok(duration) if duration <= LONGEST => Ok(Some(Span::Bounded(duration))),
        Err(humantime::DurationError::NumberOverflow) if text.contains('.') => {
            Err("too long or too finely divided; use a whole number of a smaller unit")
        }
        Ok(_) | Err(humantime::DurationError::NumberOverflow) => Err(TOO_LONG),
        Err(_) => Err(EXPECTED),
    }
}
