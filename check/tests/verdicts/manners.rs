//! What the checker prints, and what it leaves behind.

use crate::rig::Rig;

#[test]
fn people_get_progress_a_timeline_and_advice_with_no_colour_in_a_pipe() {
    let output = Rig::new().run(&["@", "@/slow"], "sour");
    let report = String::from_utf8(output.stdout).unwrap();
    let progress = String::from_utf8(output.stderr).unwrap();
    assert!(progress.contains("sent SIGTERM"), "{progress}");
    let mut rest = report.as_str();
    let verdict = "failed for the findings above, though it lost 0";
    for words in ["0.00s  SIGTERM", "exit 3", "unclean", "likely", "  | goodbye", verdict] {
        rest = rest.split_once(words).unwrap_or_else(|| panic!("no {words:?} in {report}")).1;
    }
    assert!(!report.contains('\x1b') && !progress.contains('\x1b'));
}

#[test]
fn a_closed_output_changes_no_verdict() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let rig = Rig::new();
    let mut command = rig.command(&["@"], r#"exec "$FIXTURE" none"#);
    command.stdout(writer.try_clone().unwrap()).stderr(writer);
    assert_eq!(command.status().unwrap().code(), Some(0));
}

#[cfg(target_os = "linux")]
mod processes {
    use std::path::Path;
    use std::process::{Command, Stdio};
    use std::thread::sleep;
    use std::time::Duration;

    use rustix::process::{Pid, Signal, kill_process};

    use crate::rig::{Report, Rig, assert_no_verdict};

    /// Starts one child in the service's group and one outside it.
    const CHILDREN: &str = "sleep 100 & a=$!; setsid sleep 100 & echo $$ $a $! >pids";

    fn is_running(pid: &str) -> bool {
        Path::new("/proc").join(pid).exists()
    }

    fn running(rig: &Rig) -> usize {
        rig.read("pids").split_whitespace().filter(|pid| is_running(pid)).count()
    }

    #[test]
    fn none_is_left_after_a_run() {
        let rig = Rig::new();
        let script = format!("{CHILDREN}; exec \"$FIXTURE\" none");
        let report = Report::from(rig.command(&["@", "--json"], &script).output().unwrap());
        report.finds(&[]).says("left processes running (2)");
        assert_eq!(running(&rig), 0);
    }

    #[test]
    fn a_wrapper_is_named_before_the_losses_that_it_causes() {
        let rig = Rig::new();
        let mut command =
            rig.command(&["@", "@/slow", "--lag=3", "--json"], "\"$FIXTURE\" none; true");
        Report::from(command.output().unwrap()).finds(&["wrapper", "dropped", "refused"]);
    }

    #[test]
    fn none_is_left_after_an_interruption() {
        for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
            let rig = Rig::new();
            let mut command = rig.command(&["@"], &format!("{CHILDREN}; wait"));
            let mut checker = command.stderr(Stdio::piped()).spawn().unwrap();
            while running(&rig) < 3 {
                assert_eq!(checker.try_wait().unwrap(), None);
                sleep(Duration::from_millis(10));
            }
            kill_process(Pid::from_child(&checker), signal).unwrap();
            assert_no_verdict(&checker.wait_with_output().unwrap(), "interrupted");
            assert_eq!(running(&rig), 0);
        }
    }

    #[test]
    fn a_child_of_the_calling_shell_is_spared() {
        let rig = Rig::new();
        let checker = rig.command(&["@"], "exit 1");
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"sleep 100 >/dev/null 2>&1 & echo $! >pids; exec "$0" "$@""#]);
        shell.arg(checker.get_program()).args(checker.get_args()).current_dir(&rig.folder);
        assert_no_verdict(&shell.output().unwrap(), "ended before the signal");
        assert_eq!(running(&rig), 1);
        let pid = Pid::from_raw(rig.read("pids").trim().parse().unwrap()).unwrap();
        kill_process(pid, Signal::KILL).unwrap();
    }
}
