//! Turns a plan's times into the deadlines of one stop.

use std::time::Duration;

use tokio::time::Instant;

use super::LONG_WAIT;
use super::parse::Delay;
use super::plan::{Patience, Plan};
use crate::drain::Schedule;

/// The deadlines of one stop. A deadline of `None` never comes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeline {
    pub(crate) start: Instant,
    pub(crate) delay: Delay,
    /// A child knows only the shortest delay, so it is told when the second round of clients goes.
    parents_second_round: Option<(Instant, Instant)>,
    pub(crate) closing: Duration,
    checkpoint: Duration,
    pub(crate) patience: Patience,
    /// How long cut work gets to be dropped and handed back.
    pub(crate) settle: Duration,
    /// How much sooner each stage is cut than the next, which it may still need.
    pub(crate) stagger: Duration,
    /// When the last stage is cut.
    pub(crate) cut_at: Option<Instant>,
    /// When the watchdog fires.
    pub(crate) ends_at: Option<Instant>,
}

impl Timeline {
    /// The hooks' `reserves` and the later `stages` take their time from the work. Each takes at
    /// most half of what is left.
    pub(crate) fn new(plan: &Plan, start: Instant, reserves: Duration, stages: u32) -> Self {
        let mut timeline = Self {
            start,
            delay: plan.delay,
            parents_second_round: None,
            closing: plan.closing,
            checkpoint: plan.checkpoint,
            patience: plan.patience,
            settle: plan.cleanup / 2,
            stagger: Duration::ZERO,
            cut_at: None,
            ends_at: None,
        };
        let Some(grace) = plan.grace else { return timeline };
        let Delay { min, max } = plan.delay;
        let work = grace - plan.margin - plan.cleanup - plan.checkpoint - plan.closing - min;
        let reserved = reserves.min(work / 2);
        let later = stages.saturating_sub(1);
        timeline.stagger =
            (plan.closing + plan.checkpoint * 2).min((work - reserved) / 2 / later.max(1));
        let ends_at = start + (grace - plan.margin);
        timeline.cut_at = Some(ends_at - plan.cleanup - reserved);
        timeline.ends_at = Some(ends_at);

        // The longest delay gives way to reserves and stages, so the first stage can still work.
        let first_stage = work - reserved - timeline.stagger * later;
        let kept = (work - (max - min)).min(first_stage / 3);
        timeline.delay.max = max.min(min + (first_stage - kept));
        timeline
    }

    /// A child's timeline when its parent is the one that stops.
    pub(crate) fn following(self, parent: Schedule) -> Self {
        let delay = parent.closes_at.map(|at| at.saturating_duration_since(self.start));
        Self {
            start: self.start,
            delay: delay.map_or(self.delay, Delay::exact),
            parents_second_round: parent.second_round,
            closing: parent.closing_window(),
            // The parent tells the work when to checkpoint.
            checkpoint: Duration::ZERO,
            patience: self.patience,
            stagger: Duration::ZERO,
            settle: self.settle / 2,
            cut_at: parent.cut_at,
            ends_at: parent.cut_at.map(|cut| cut + self.settle),
        }
    }

    /// What a stage that has `later` stages after it is told of the stop.
    pub(crate) fn schedule_of(&self, later: u32) -> Schedule {
        // The load balancer gets half of the longest delay, and the last quarter has to be quiet.
        let share = |part: f64| self.start + self.delay.max.mul_f64(part);
        Schedule {
            closes_at: Some(self.start + self.delay.min),
            second_round: self.parents_second_round.or(Some((share(0.55), share(0.7)))),
            closing: Some(self.closing),
            cut_at: self.cut_of(later),
        }
    }

    /// When to cut a stage that has `later` stages after it.
    pub(crate) fn cut_of(&self, later: u32) -> Option<Instant> {
        self.cut_at.map(|cut| earlier(cut, self.stagger * later))
    }

    /// When to tell that stage's work to save its progress.
    pub(crate) fn checkpoint_of(&self, later: u32) -> Option<Instant> {
        self.cut_of(later).map(|cut| earlier(cut, self.checkpoint))
    }

    /// When to end that stage's unmarked streams. What a handler sends at the notice goes out first.
    pub(crate) fn last_call_of(&self, later: u32) -> Option<Instant> {
        self.cut_of(later).map(|cut| earlier(cut, self.checkpoint / 2))
    }

    /// When the hooks that run beside the delay have to end. They may use half of the first
    /// stage's time for work, or more of it if they have `reserves`.
    pub(crate) fn before_close_ends(&self, reserves: Duration, later: u32) -> Option<Instant> {
        let closes_at = self.start + self.delay.min;
        let work = self.checkpoint_of(later)?.saturating_duration_since(closes_at + self.closing);
        Some(closes_at + reserves.clamp(work / 2, work))
    }

    /// When a `Closing` that begins `now` has to end. It may use half of the time left for work.
    pub(crate) fn closing_ends(&self, now: Instant, later: u32) -> Option<Instant> {
        let checkpoint = self.checkpoint_of(later)?;
        let half = checkpoint.saturating_duration_since(now) / 2;
        Some(checkpoint.min(now + half.max(self.closing)))
    }

    /// When a wait for tasks that begins `now` has to end. If it `shares` the `spare` time with
    /// hooks, it takes half. Even after the cut it gets a little, since that has freed the last senders.
    pub(crate) fn tasks_end(&self, now: Instant, spare: Duration, shares: bool) -> Instant {
        let to_cut = self.cut_at.map_or(Duration::MAX, |cut| cut.saturating_duration_since(now));
        let share = if shares { spare / 2 } else { spare };
        let time = share.min(LONG_WAIT).max(self.patience.short);
        now + time.min(to_cut.max(spare / 4))
    }
}

pub(crate) fn earlier(moment: Instant, by: Duration) -> Instant {
    moment.checked_sub(by).unwrap_or(moment)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::settings::{Budget, Origin};
    use super::super::{LONGEST, MIN_SHARE};
    use super::*;

    fn time() -> impl Strategy<Value = Duration> {
        prop_oneof![
            9 => (0..3000_u64).prop_map(Duration::from_millis),
            3 => (0..400_u64).prop_map(Duration::from_secs),
            1 => any::<u64>().prop_map(Duration::from_nanos),
        ]
    }

    #[test]
    fn the_second_round_follows_the_longest_delay_and_a_child_keeps_to_its_parents() {
        let (plan, start) = (Plan::new(&Budget::new()).unwrap(), Instant::now());
        let timeline = Timeline::new(&plan, start, Duration::ZERO, 1);
        let parent = timeline.schedule_of(0);
        let (from, to) = parent.second_round.unwrap();
        assert!(start + plan.delay.max / 2 < from && to < start + plan.delay.max * 3 / 4);
        assert_eq!(timeline.following(parent).schedule_of(0).second_round, parent.second_round);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_budget_is_refused_or_gives_ordered_deadlines_inside_the_grace(
            grace in time(),
            [min, max, closing, checkpoint, cleanup, margin] in prop::array::uniform6(prop::option::weighted(0.3, time())),
            from_env: bool,
            reserves in time(),
            stages in 1..6_u32,
        ) {
            let delay = min.map(|min| (Delay { min, max: max.unwrap_or(min) }, Origin::Program));
            let mut budget = Budget { delay, closing, checkpoint, cleanup, margin, ..Budget::new().grace(grace) };
            let is_plain = budget == Budget::new().grace(grace);
            if from_env {
                budget.grace = budget.grace.map(|(grace, _)| (grace, Origin::Variable));
            }
            let is_roomy = (Duration::from_secs(1)..=LONGEST).contains(&grace);
            let Ok(plan) = Plan::new(&budget) else {
                prop_assert!(!(is_plain && (is_roomy || from_env && grace <= LONGEST)), "a plain grace was refused");
                return Ok(());
            };
            let start = Instant::now();
            let timeline = Timeline::new(&plan, start, reserves, stages);
            let (Delay { min, max }, first) = (timeline.delay, timeline.checkpoint_of(stages - 1).unwrap());
            let cuts = (0..stages).rev().map(|later| timeline.cut_of(later).unwrap());
            let mut moments = vec![start + min, start + max, start + max + timeline.closing, first];
            moments.extend(cuts.chain([timeline.cut_at.unwrap() + timeline.settle, timeline.ends_at.unwrap(), start + plan.grace.unwrap()]));
            prop_assert!(moments.is_sorted() && start + min < first, "{plan:?}");
            prop_assert!(delay.is_some() || max <= plan.grace.unwrap() / 2);
            prop_assert!(!is_roomy || checkpoint.is_some() || plan.checkpoint >= MIN_SHARE);
            prop_assert!(!is_roomy || margin.is_some() || plan.margin >= MIN_SHARE);
            prop_assert_eq!(Timeline::new(&plan, start, Duration::ZERO, 1).delay, plan.delay);
        }
    }
}
