//! Reads and writes durations as people type them.

use std::fmt;
use std::time::Duration;

use super::LONGEST;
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

const ONE_ENDED: &str = "a range needs both of its ends; write it as 5s..20s";
pub(super) const REVERSED: &str = "the shorter time comes first; write it as 5s..20s";
/// Where one separator starts with another, the longer comes first.
const SEPARATORS: [&str; 8] = ["...", "..=", "..", "\u{2026}", "to", "-", "\u{2013}", "\u{2014}"];

/// The delay lasts for `min`, and then goes on while requests arrive, up to `max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Delay {
    pub(crate) min: Duration,
    pub(crate) max: Duration,
}

impl Delay {
    pub(crate) const NONE: Self = Self::exact(Duration::ZERO);

    pub(super) const fn exact(time: Duration) -> Self {
        Self { min: time, max: time }
    }

    /// Returns `None` for an empty value, which means unset.
    pub(super) fn parse(text: &str) -> Result<Option<Self>, &'static str> {
        let text = unquote(text).to_lowercase();
        // A dash with nothing before it is a minus sign.
        let ends = SEPARATORS.iter().find_map(|&separator| {
            text.split_once(separator).filter(|(min, _)| separator != "-" || !min.is_empty())
        });
        let Some((min, max)) = ends else {
            return Ok(parse_bounded(&text)?.map(Self::exact));
        };
        let (min, max) = (unquote(min), unquote(max));
        // In "1-2m", the one unit belongs to both numbers.
        let unit = max.trim_start_matches(is_number);
        let shares_unit = min.ends_with(is_number) && !unit.contains(char::is_numeric);
        let max = parse_bounded(max)?.ok_or(ONE_ENDED)?;
        let min = format!("{min}{}", if shares_unit { unit } else { "" });
        let min = parse_bounded(&min)?.ok_or(ONE_ENDED)?;
        if min > max { Err(REVERSED) } else { Ok(Some(Self { min, max })) }
    }

    /// The exact value, for an error that quotes the setting.
    pub(super) fn as_written(self) -> String {
        let Self { min, max } = self;
        if min == max { format!("{min:?}") } else { format!("{min:?}..{max:?}") }
    }
}

impl fmt::Display for Delay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&rounded(self.min))?;
        if self.min < self.max { write!(f, " to {}", rounded(self.max)) } else { Ok(()) }
    }
}
