//! Catches signals on a thread of their own, so that a blocked runtime does not miss them.

use std::time::{Duration, Instant};
use std::{io, thread};

#[cfg(unix)]
pub(crate) use self::unix::{catch, catch_defaults};

/// A wrapper such as `timeout` passes on its copy of a Ctrl-C within this time.
const DUPLICATE_INTERRUPT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub(crate) struct Signal {
    pub(crate) name: &'static str,
    pub(crate) kind: Kind,
    /// A person pressed a key for it.
    pub(crate) is_typed: bool,
}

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
    /// It has no use for it. If no handler has, the signal does what it did before it was caught.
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

#[cfg(unix)]
mod unix {
    use std::io;
    use std::time::Instant;

    use signal_hook::consts::{FORBIDDEN, SIGINT, SIGQUIT, SIGTERM, SIGUSR2};
    use signal_hook::iterator::exfiltrator::WithRawSiginfo;
    use signal_hook::iterator::{Handle, SignalsInfo};
    use signal_hook::low_level::{emulate_default_handler, signal_name};

    use super::{Disposition, Interrupts, Kind, Signal, spawn};
    use crate::sync::Mutex;

    type Handler = Box<dyn FnMut(i32, Signal) -> Disposition + Send>;

    /// One thread asks all the handlers, so that one whose owner is gone cannot kill the others.
    static CATCHER: std::sync::LazyLock<Mutex<Catcher>> = std::sync::LazyLock::new(Mutex::default);

    #[derive(Default)]
    struct Catcher {
        thread: Option<Handle>,
        handlers: Vec<Handler>,
    }

    /// Catches the signals that ask any process to stop. Images that are built on nginx's or PHP's
    /// stop it with SIGQUIT. A unit sends SIGUSR2 for a reload whether or not the program can
    /// restart, and by default that kills.
    pub(crate) fn catch_defaults(
        mut handler: impl FnMut(Signal) -> Disposition + Send + 'static,
    ) -> io::Result<()> {
        let handler = move |number, signal: Signal| match number {
            SIGUSR2 => handler(Signal { kind: Kind::Restart, ..signal }),
            // Ctrl-\ asks for a core dump.
            SIGQUIT if signal.is_typed => Disposition::Default,
            SIGTERM | SIGINT | SIGQUIT => handler(signal),
            _ => Disposition::Default,
        };
        add(&[SIGTERM, SIGINT, SIGQUIT, SIGUSR2], Box::new(handler))
    }

    /// Calls `handler` for one more signal, for the life of the process.
    pub(crate) fn catch(
        wanted: i32,
        mut handler: impl FnMut(Signal) -> Disposition + Send + 'static,
    ) -> io::Result<()> {
        // signal-hook panics on these, and on numbers beyond its table.
        if FORBIDDEN.contains(&wanted) || !(1..128).contains(&wanted) {
            return Err(io::Error::other(format!("no program can handle signal {wanted}")));
        }
        let handler = move |number, signal| {
            if number == wanted { handler(signal) } else { Disposition::Default }
        };
        add(&[wanted], Box::new(handler))
    }

    fn add(numbers: &[i32], handler: Handler) -> io::Result<()> {
        let mut catcher = CATCHER.lock();
        match &catcher.thread {
            Some(thread) => numbers.iter().try_for_each(|&number| thread.add_signal(number))?,
            None => {
                let signals = SignalsInfo::<WithRawSiginfo>::new(numbers)?;
                let thread = signals.handle();
                spawn(move || listen(signals))?;
                catcher.thread = Some(thread);
            }
        }
        catcher.handlers.push(handler);
        Ok(())
    }

    fn listen(mut signals: SignalsInfo<WithRawSiginfo>) {
        let mut interrupts = Interrupts::default();
        for info in &mut signals {
            let number = info.si_signo;
            let signal = Signal {
                name: signal_name(number).unwrap_or("a signal"),
                kind: if number == SIGINT {
                    interrupts.classify(Instant::now())
                } else {
                    Kind::Stop
                },
                is_typed: matches!(number, SIGINT | SIGQUIT) && is_from_terminal(&info),
            };
            let handlers = &mut CATCHER.lock().handlers;
            let answers: Vec<_> = handlers.iter_mut().map(|it| it(number, signal)).collect();
            if !answers.contains(&Disposition::Handled) {
                let _ = emulate_default_handler(number);
            }
        }
    }

    /// A terminal's signals come from the kernel, and a supervisor's from a process.
    #[cfg(target_os = "linux")]
    fn is_from_terminal(info: &libc::siginfo_t) -> bool {
        info.si_code == libc::SI_KERNEL
    }

    #[cfg(not(target_os = "linux"))]
    fn is_from_terminal(_: &libc::siginfo_t) -> bool {
        use crate::os::environment::{Environment, Process};
        Process.is_terminal()
    }
}

/// Catches the console events that ask any process to stop.
#[cfg(windows)]
pub(crate) fn catch_defaults(
    mut handler: impl FnMut(Signal) -> Disposition + Send + 'static,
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
                if handler(Signal { name, kind, is_typed: name == "CTRL_C" })
                    == Disposition::Default
                {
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
