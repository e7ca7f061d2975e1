//! Reads budgets from configuration files.

use std::fmt;

use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::settings::Budget;

/// A time as it was written. Numbers become text, so that one parser judges everything.
#[derive(Deserialize)]
#[serde(untagged, expecting = "a number of seconds, or a duration such as \"30s\"")]
enum Written {
    Text(String),
    Seconds(f64),
    Nothing,
}

impl Written {
    fn into_text(self) -> String {
        match self {
            Self::Text(text) => text,
            Self::Seconds(seconds) if seconds.fract() == 0.0 => seconds.to_string(),
            Self::Seconds(seconds) => format!("{seconds:.6}"),
            Self::Nothing => String::new(),
        }
    }
}

struct BudgetVisitor;

impl<'de> Visitor<'de> for BudgetVisitor {
    type Value = Budget;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a grace such as \"30s\", or a map with keys such as grace and delay")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Budget, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_f64<E: Error>(self, seconds: f64) -> Result<Budget, E> {
        self.visit_str(&Written::Seconds(seconds).into_text())
    }

    fn visit_u64<E: Error>(self, seconds: u64) -> Result<Budget, E> {
        self.visit_str(&seconds.to_string())
    }

    fn visit_i64<E: Error>(self, seconds: i64) -> Result<Budget, E> {
        self.visit_str(&seconds.to_string())
    }

    fn visit_unit<E: Error>(self) -> Result<Budget, E> {
        Ok(Budget::new())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Budget, A::Error> {
        let mut entries = Vec::new();
        while let Some((key, time)) = map.next_entry::<String, Written>()? {
            entries.push((key, time.into_text()));
        }
        Budget::from_entries(entries.iter().map(|(key, time)| (key.as_str(), time.as_str())))
            .map_err(A::Error::custom)
    }
}

impl<'de> Deserialize<'de> for Budget {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(BudgetVisitor)
    }
}
