//! Phrases that the verdict and the progress line share.

use std::collections::BTreeMap;
use std::fmt;

use super::entries::Work;
use crate::drain::WorkKind;

const NAMES_SHOWN: usize = 5;

pub(super) fn counted(count: usize, noun: impl fmt::Display) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Writes work as "3 requests, 1 job (GET /export x3, resize 17)".
pub(super) struct WorkList<'a>(pub(super) &'a [Work]);

impl fmt::Display for WorkList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("nothing");
        }
        let mut kinds = BTreeMap::<WorkKind, usize>::new();
        for work in self.0 {
            *kinds.entry(work.kind()).or_default() += work.count();
        }
        let plural = |(kind, count)| counted(count, kind);
        let (shown, rest) = self.0.split_at(self.0.len().min(NAMES_SHOWN));
        let mut names: Vec<String> = shown
            .iter()
            .map(|work| {
                if work.count() == 1 {
                    work.name().to_owned()
                } else {
                    format!("{} x{}", work.name(), work.count())
                }
            })
            .collect();
        if !rest.is_empty() {
            names.push(format!("and {} more", rest.iter().map(Work::count).sum::<usize>()));
        }
        write!(
            f,
            "{} ({})",
            kinds.into_iter().map(plural).collect::<Vec<_>>().join(", "),
            names.join(", ")
        )
    }
}
