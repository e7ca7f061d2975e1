//! Reads and writes durations as people type them.

use std::fmt;
use std::time::Duration;

use super::LONGEST;
use crate::drain::unquote;

pub(super) const TOO_LONG: &str = "longer than a year; for no limit, make the grace \"unbounded\"";
pub(super) const REVERSED: &str = "the shorter time comes first; write it as 5s..20s";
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
    let mut text = unquote(text).to_lowercase();
    match text.as_str() {
        "" => return Ok(None),
        "unbounded" => return Ok(Some(Span::Unbounded)),
        negative if negative.starts_with('-') => return Err("a duration cannot be negative"),
        bare if bare.chars().all(is_number) => text.push('s'),
        _ => {}
    }
    // humantime reads "1 5s" as fifteen seconds, and panics on a sum that just overflows.
    let mut gaps = text.split(is_number).filter(|gap| !gap.is_empty());
    if gaps.any(|gap| gap.trim().is_empty()) {
        return Err(EXPECTED);
    }
    if text.matches(|c: char| c.is_ascii_digit()).count() > 16 {
        return Err("too many digits; use a larger unit");
    }
    match humantime::parse_duration(&text) {
        Ok(duration) if duration <= LONGEST => Ok(Some(Span::Bounded(duration))),
        Ok(_) => Err(TOO_LONG),
        Err(humantime::DurationError::NumberOverflow) => Err("too long, or too finely divided"),
        Err(_) => Err(EXPECTED),
    }
}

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
        let Some((min, max)) = text.split_once("..") else {
            let time = parse_bounded(text).map_err(|problem| match problem {
                EXPECTED => "not a duration or a range; write it as 10s, 500ms or 5s..20s",
                other => other,
            })?;
            return Ok(time.map(Self::exact));
        };
        let is_bare = |end: &str| unquote(end).chars().all(is_number);
        let has_one_unit = is_bare(min) && !is_bare(&max.replace(['s', 'S'], ""));
        let (Some(min), Some(max)) = (parse_bounded(min)?, parse_bounded(max)?) else {
            return Err("a range needs both of its ends; write it as 5s..20s");
        };
        // "1..2m" could start at a second or at a minute.
        if has_one_unit && !min.is_zero() {
            return Err("give each end its unit; write it as 1m..2m");
        }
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
