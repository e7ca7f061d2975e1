//! Says what to change when a stop was short of time.

use crate::budget::plan::Plan;
use crate::budget::settings::{DELAY_VARIABLE, GRACE_VARIABLE, Origin};

/// Whose stop it is. Only that of a process is bound by a platform and set by variables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    Process,
    Embedded,
}

/// Says how to get a longer grace.
pub(crate) fn longer_grace(plan: &Plan, scope: Scope) -> String {
    let now = plan.grace.map(|grace| format!(" (now {grace:?})")).unwrap_or_default();
    if let Some(variable) = plan.stated_in() {
        return format!("raise {variable}{now}");
    }
    let raise = format!("raise {GRACE_VARIABLE}{now} together with");
    match plan.platform.map(|platform| (platform, platform.setting)) {
        _ if scope == Scope::Embedded => format!("raise the budget's grace{now}"),
        Some((platform, Some(setting))) => format!("{raise} {}'s {setting}", platform.name),
        Some((platform, None)) => format!(
            "{} allows no more than {:?}, so shorten or checkpoint the work",
            platform.name, platform.grace
        ),
        None => format!("{raise} the platform's grace period"),
    }
}

/// Says how to get a longer delay.
pub(crate) fn longer_delay(plan: &Plan, scope: Scope) -> String {
    let grace_is_fixed = plan.platform.is_some_and(|platform| platform.setting.is_none());
    match plan.delay_origin {
        None if plan.grace.is_some() && !grace_is_fixed => longer_grace(plan, scope),
        Some(Origin::Program) | None if scope == Scope::Embedded => {
            format!("raise the budget's delay (now {})", plan.delay)
        }
        _ => format!("raise {DELAY_VARIABLE} (now {})", plan.delay),
    }
}
