//! The delay as a setting: one time, or a range.

use std::fmt;
use std::time::Duration;

use super::duration::{self, rounded};
use crate::drain::unquote;

const EXPECTED: &str = "a range needs both of its ends; write it as 5s..20s";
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
            return Ok(duration::parse_bounded(&text)?.map(Self::exact));
        };
        let (min, max) = (unquote(min), unquote(max));
        // In "1-2m", the one unit belongs to both numbers.
        let unit = max.trim_start_matches(duration::is_number);
        let shares_unit = min.ends_with(duration::is_number) && !unit.contains(char::is_numeric);
        let max = duration::parse_bounded(max)?.ok_or(EXPECTED)?;
        let min = format!("{min}{}", if shares_unit { unit } else { "" });
        let min = duration::parse_bounded(&min)?.ok_or(EXPECTED)?;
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
