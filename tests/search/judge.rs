//! Holds a stop to the crate's promises, by what its clients saw and what the process printed.
//!
//! Each excuse is a limit that the docs state.

use crate::plan::{AMPLE_GRACE, Ask, Role, SIGNAL_AT};
use crate::stop::{Exchange, Outcome, Stop};

/// Every bound on a wait for a peer, one after the other, and some time for a busy machine.
const PROMPT: u64 = 9000;
/// The clients learn of the exit a little after the server has stopped reading.
const EXIT_LAG: u64 = 400;
/// Clients that were kept from running for longer were further away than the server allows for.
const MAX_LAG: u64 = 150;
const HOOK: &str = "database closed";

pub fn faults(stop: &Stop) -> Vec<String> {
    [sure_faults(stop), faults_by_the_clock(stop)].concat()
}

/// Whether its only faults are ones that late clients would explain, and the clients were late.
pub fn is_doubtful(stop: &Stop) -> bool {
    stop.lag > MAX_LAG && sure_faults(stop).is_empty() && !faults_by_the_clock(stop).is_empty()
}

fn sure_faults(stop: &Stop) -> Vec<String> {
    let mut faults = [refusals(stop), early_ends(stop)].concat();
    if stop.exit == Some(0) {
        faults.extend([handlers(stop), answers(stop), uploads(stop), plain_tasks(stop)].concat());
    }
    faults
}

fn faults_by_the_clock(stop: &Stop) -> Vec<String> {
    let mut faults = Vec::from_iter(slowness(stop));
    if stop.exit == Some(0) {
        faults.extend(arrivals(stop));
    }
    faults
}

/// Whether the app printed this line about one request.
pub fn is_trace(line: &str) -> bool {
    ["began", "ended", "uploaded", "followed up", "background done"]
        .iter()
        .any(|event| line.starts_with(event))
}

impl Stop {
    fn is_ample(&self) -> bool {
        self.plan.grace == AMPLE_GRACE
    }

    fn with(&self, outcome: Outcome) -> impl Iterator<Item = &Exchange> {
        self.exchanges.iter().filter(move |exchange| exchange.outcome == outcome)
    }

    /// Where in the log this happened to the request.
    fn place(&self, event: &str, exchange: &Exchange) -> Option<usize> {
        self.log.find(&format!("{event} {}.", exchange.id))
    }

    fn ran(&self, exchange: &Exchange) -> bool {
        self.place("began", exchange).is_some()
    }

    fn is_before_the_hook(&self, event: &str, exchange: &Exchange) -> bool {
        self.place(event, exchange).is_some_and(|place| Some(place) < self.log.find(HOOK))
    }

    fn verdict(&self) -> &str {
        self.log.lines().rfind(|line| line.contains(": stopped ")).unwrap_or_default()
    }

    /// The number that the verdict puts before these words.
    fn counted(&self, what: &str) -> usize {
        let before = self.verdict().split_once(&format!(" {what}"));
        before.map_or(0, |(start, _)| start.rsplit(' ').next().unwrap().parse().unwrap())
    }
}

fn blame<'a>(what: &str, exchanges: impl IntoIterator<Item = &'a Exchange>) -> Vec<String> {
    exchanges.into_iter().map(|exchange| format!("{what}: {exchange:?}")).collect()
}

fn refusals(stop: &Stop) -> Vec<String> {
    let refused = stop.with(Outcome::Refused).chain(stop.with(Outcome::NotSent));
    blame("it was refused, but it ran", refused.filter(|exchange| stop.ran(exchange)))
}

/// What has no mark gets all the time there is, and only a subscription is then ended as if whole.
fn early_ends(stop: &Stop) -> Vec<String> {
    let is_early = |exchange: &Exchange| exchange.ended_at < SIGNAL_AT + stop.plan.grace / 2;
    let unmarked = stop.with(Outcome::Whole).filter(|it| it.ask.is_unmarked() && is_early(it));
    let shortened = stop.with(Outcome::Shortened).filter(|exchange| {
        let is_subscription = matches!(exchange.ask, Ask::FiniteEvents(_));
        // The watchdog's verdict has no counts.
        let is_uncounted = stop.counted("dismissed") == 0 && !stop.log.contains("the watchdog");
        !is_subscription || is_early(exchange) || is_uncounted
    });
    blame("it was ended as if it were whole", unmarked.chain(shortened))
}

fn handlers(stop: &Stop) -> Vec<String> {
    let (_, after_the_hook) = stop.log.split_once(HOOK).expect("a clean stop runs its hooks");
    (after_the_hook.lines())
        .filter(|line| line.starts_with("began") || line.starts_with("ended"))
        .map(|line| format!("the database closed under a handler: {line}"))
        .collect()
}

fn answers(stop: &Stop) -> Vec<String> {
    // A stream whose client was sent away is owed nothing when time runs out.
    let is_owed = |exchange: &&Exchange| match exchange.ask {
        _ if stop.is_ample() => true,
        Ask::Events | Ask::UnmarkedEvents | Ask::MarkedSocket => false,
        Ask::FiniteEvents(_) => stop.counted("dismissed") == 0,
        _ => true,
    };
    let broken = stop.with(Outcome::Lost).filter(is_owed).filter(|exchange| stop.ran(exchange));
    blame("it ran, and was not answered whole", broken)
}

/// A request that reached the server and never ran has to be counted.
fn arrivals(stop: &Stop) -> Vec<String> {
    let unanswered: Vec<_> = stop.with(Outcome::Lost).filter(|it| !stop.ran(it)).collect();
    let mut faults = Vec::new();
    let reached: Vec<_> = unanswered
        .iter()
        .filter(|exchange| exchange.arrived_at + EXIT_LAG < stop.exited_at)
        // It may have crossed a close that made room, and the verdict counts only the stop.
        .filter(|exchange| stop.plan.descriptors.is_none() || exchange.arrived_at >= SIGNAL_AT)
        .collect();
    let too_late = stop.counted("too late");
    if reached.len() > too_late {
        faults.push(format!(
            "{too_late} are counted as too late, but these got no answer: {reached:?}"
        ));
    }
    // Only a thread that was paused between its look at a socket and its FIN can miss a request.
    for pause in 0..stop.plan.pauses.len() {
        let missed = unanswered.iter().filter(|exchange| exchange.pause == Some(pause)).count();
        if missed > stop.plan.threads {
            faults.push(format!(
                "{missed} requests were in their sockets during pause {pause}, and got no answer"
            ));
        }
    }
    faults
}

/// A stock server stops reading an HTTP/1 upload that it has answered in the stop.
fn is_dropped_by_hyper(stop: &Stop, exchange: &Exchange) -> bool {
    stop.plan.is_stock() && matches!(exchange.ask, Ask::Ingest(_)) && exchange.was_last
}

fn uploads(stop: &Stop) -> Vec<String> {
    let unread = stop.with(Outcome::Whole).filter(|exchange| {
        matches!(exchange.ask, Ask::Ingest(_))
            && stop.place("uploaded", exchange).is_none()
            && !is_dropped_by_hyper(stop, exchange)
    });
    blame("it was accepted, and its upload was not read", unread)
}

/// With time enough, the hooks wait for a plain task. With less, the stop has to say that they did not.
fn plain_tasks(stop: &Stop) -> Vec<String> {
    let late: Vec<_> = (stop.exchanges.iter())
        .filter(|exchange| match exchange.ask {
            Ask::Spawn(_) => exchange.outcome == Outcome::Whole,
            _ => stop.place("uploaded", exchange).is_some(),
        })
        .filter(|exchange| !stop.is_before_the_hook("followed up", exchange))
        .collect();
    if stop.is_ample() || !stop.log.contains("the hooks wait no longer for") {
        return blame("the database closed under its plain task", late);
    }
    let lost: Vec<_> =
        late.into_iter().filter(|it| stop.place("followed up", it).is_none()).collect();
    if lost.len() <= stop.counted("untracked") {
        return Vec::new();
    }
    blame("its plain task was lost, and the verdict counts too few", lost)
}

/// Whether this exchange may make a stop unclean, however long the grace.
fn may_overrun(stop: &Stop, exchange: &Exchange) -> bool {
    let is_stock = stop.plan.is_stock();
    match (exchange.role, exchange.ask) {
        _ if !stop.ran(exchange) => false,
        (Role::VanishingReader, _) => true,
        (_, Ask::Chat(_)) => is_stock || exchange.spoke_at >= SIGNAL_AT,
        (Role::StalledHttp2Subscriber, _) => is_stock,
        (_, Ask::MarkedSocket | Ask::MarkedTunnel | Ask::Push) => is_stock,
        (Role::StalledSubscriber | Role::VanishedSubscriber, Ask::UnmarkedEvents) => is_stock,
        _ => is_dropped_by_hyper(stop, exchange),
    }
}

/// With time enough, a stop is clean, and ends soon after the last thing that was owed.
fn slowness(stop: &Stop) -> Option<String> {
    let plan = &stop.plan;
    let had_no_descriptor =
        plan.is_stock() && plan.descriptors.is_some() && stop.verdict().contains("accept queue");
    if !stop.is_ample()
        || had_no_descriptor
        || stop.exchanges.iter().any(|exchange| may_overrun(stop, exchange))
    {
        return stop.exit.is_none().then(|| "it was killed by a signal".to_owned());
    }
    let owed_until = |exchange: &Exchange| match (exchange.outcome, exchange.ask) {
        (Outcome::Left, Ask::UnmarkedEvents | Ask::Push) => SIGNAL_AT + plan.grace,
        (Outcome::Whole, Ask::Spawn(ms)) => exchange.ended_at + ms,
        (Outcome::Whole | Outcome::Refused, _) if plan.descriptors.is_some() => exchange.ended_at,
        (Outcome::Whole, _) => exchange.ended_at,
        _ => 0,
    };
    let last_owed = stop.exchanges.iter().map(owed_until).fold(SIGNAL_AT + plan.delay, u64::max);
    let paused: u64 = plan.pauses.iter().map(|(_, length)| length).sum();
    (stop.exit != Some(0) || stop.exited_at > last_owed + paused + PROMPT).then(|| {
        format!(
            "nothing was owed after {last_owed} ms, but it exited with {:?} at {}",
            stop.exit, stop.exited_at
        )
    })
}
