//! Catches signals on a thread of their own, so that a blocked runtime does not miss them.

use std::time::{Duration, Instant};
use std::{io, thread};

#[cfg(unix)]
use signal_hook::consts::{FORBIDDEN, SIGINT, SIGTERM, SIGUSR2};

/// A wrapper such as `timeout` passes on its copy of a Ctrl-C within this time.
const DUPLICATE_INTERRUPT: Duration = Duration::from_millis(500);

/// What a signal means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Stop,
    /// SIGUSR2, which asks for a restart in place.
    Restart,
    /// SIGINT or Ctrl-C.
    Interrupt,
    /// An interrupt that is not the first.
    RepeatedInterrupt,
    /// The console is closing, and Windows will end the process soon.
    #[cfg(windows)]
    ConsoleClosing,
}

/// What a handler did with a signal.
#[derive(PartialEq, Eq)]
pub(crate) enum Disposition {
    Handled,
    /// Nobody wants signals any more, so they should do what they did before they were caught.
    Default,
}

/// Tells a second Ctrl-C from a copy of the first. A terminal signals the whole process group, and
/// a wrapper such as `timeout` or `npm run` then passes on the signal that it got.
#[derive(Default)]
struct Interrupts {
    first: Option<Instant>,
}

impl Interrupts {
    fn classify(&mut self, now: Instant) -> Kind {
        let first = *self.first.get_or_insert(now);
        if now - first < DUPLICATE_INTERRUPT { Kind::Interrupt } else { Kind::RepeatedInterrupt }
    }
}

fn spawn(listen: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name("drain-signals".to_owned()).spawn(listen).map(drop)
}

/// Catches the signals that ask any process to stop. SIGUSR2 is caught too, because a unit sends it
/// for a reload whether or not the program can restart, and by default it kills.
#[cfg(unix)]
pub(crate) fn catch_defaults(
    handler: impl FnMut(&'static str, Kind) -> Disposition + Send + 'static,
) -> io::Result<()> {
    catch(&[SIGTERM, SIGINT], Some(SIGUSR2), handler)
}

/// Calls `handler` with the name and the kind of each of these signals, for the life of the process.
#[cfg(unix)]
pub(crate) fn catch(
    stops: &[i32],
    restart: Option<i32>,
    mut handler: impl FnMut(&'static str, Kind) -> Disposition + Send + 'static,
) -> io::Result<()> {
    use signal_hook::low_level::{emulate_default_handler, signal_name};

    // signal-hook panics on these, and on numbers beyond its table.
    let is_refused = |number: &&i32| FORBIDDEN.contains(number) || !(1..128).contains(*number);
    if let Some(number) = stops.iter().find(is_refused) {
        return Err(io::Error::other(format!("no program can handle signal {number}")));
    }
    let mut signals = signal_hook::iterator::Signals::new(stops.iter().chain(&restart))?;
    let mut interrupts = Interrupts::default();
    spawn(move || {
        for number in &mut signals {
            let kind = match number {
                SIGINT => interrupts.classify(Instant::now()),
                _ if Some(number) == restart => Kind::Restart,
                _ => Kind::Stop,
            };
            if handler(signal_name(number).unwrap_or("a signal"), kind) == Disposition::Default {
                let _ = emulate_default_handler(number);
            }
        }
    })
}

/// Catches the console events that ask any process to stop.
#[cfg(windows)]
pub(crate) fn catch_defaults(
    mut handler: impl FnMut(&'static str, Kind) -> Disposition + Send + 'static,
) -> io::Result<()> {
    use tokio::signal::windows::{ctrl_break, ctrl_c, ctrl_close, ctrl_shutdown};

    let (mut c, mut brk, mut close, mut shutdown) =
        (ctrl_c()?, ctrl_break()?, ctrl_close()?, ctrl_shutdown()?);
    let mut interrupts = Interrupts::default();
    spawn(move || {
        // The runtime is built here, because it must not be dropped inside the caller's.
        let Ok(runtime) = tokio::runtime::Builder::new_current_thread().build() else { return };
        runtime.block_on(async {
            loop {
                let (name, kind) = tokio::select! {
                    _ = c.recv() => ("CTRL_C", interrupts.classify(Instant::now())),
                    _ = brk.recv() => ("CTRL_BREAK", Kind::Stop),
                    _ = close.recv() => ("CTRL_CLOSE", Kind::ConsoleClosing),
                    _ = shutdown.recv() => ("CTRL_SHUTDOWN", Kind::ConsoleClosing),
                };
                if handler(name, kind) == Disposition::Default {
                    return;
                }
            }
        });
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interrupt_that_follows_at_once_is_a_copy_and_a_later_one_is_not() {
        let (mut interrupts, start) = (Interrupts::default(), Instant::now());
        let kinds =
            [0, 10, 100, 1000].map(|ms| interrupts.classify(start + Duration::from_millis(ms)));
        assert_eq!(
            kinds,
            [Kind::Interrupt, Kind::Interrupt, Kind::Interrupt, Kind::RepeatedInterrupt]
        );
    }
}
