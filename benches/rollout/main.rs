//! Counts the requests lost in deploys. No proxy or client ever retries.
//!
//! It needs `haproxy`. Give `told`, `checks`, `pools` or `in-place` to run one part, and a number
//! for other than that part's usual count of restarts.

mod clients;
mod proxy;
mod servers;
#[path = "../support/mod.rs"]
mod support;

use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use clients::{Tally, busy, idle, under};
use proxy::Proxy;
use servers::{DELAY, Way, free_ports};

fn restarts(usual: usize) -> usize {
    std::env::args().find_map(|word| word.parse().ok()).unwrap_or(usual)
}

fn table(title: &str, rows: impl IntoIterator<Item = (Way, Tally)>) {
    println!("\n| {title} | requests | lost | longest wait |\n|---|--:|--:|--:|");
    for (way, Tally { sent, lost, longest }) in rows {
        println!("| {} | {sent} | {lost} | {} ms |", way.name(), longest.as_millis());
    }
}

/// Runs ways whose load is light side by side.
fn at_once<const N: usize>(ways: [Way; N], run: impl Fn(Way) -> Tally + Sync) -> [(Way, Tally); N] {
    let run = &run;
    std::thread::scope(|scope| {
        ways.map(|way| scope.spawn(move || (way, run(way)))).map(|row| row.join().unwrap())
    })
}

/// Two instances stand behind a TCP proxy. Each in turn gets SIGTERM, and the proxy is told half a
/// second later, as on Kubernetes.
fn told() {
    let count = restarts(20);
    let roll = |way: Way| {
        let ports = free_ports();
        let (mut instances, proxy) = (ports.map(|port| way.start(port)), Proxy::told(ports));
        under(busy(proxy.port, 32, 4), || {
            for index in [0, 1].into_iter().cycle().take(count) {
                sleep(Duration::from_millis(400));
                instances[index].terminate();
                sleep(DELAY / 2);
                proxy.set_state(index, "drain");
                assert!(instances[index].0.wait().unwrap().success());
                instances[index] = way.start(ports[index]);
                proxy.set_state(index, "ready");
            }
        })
    };
    table(
        &format!("{count} restarts, the proxy is told"),
        [Way::Stock, Way::Recipe, Way::OneSecond].map(|way| (way, roll(way))),
    );
}

/// The proxy learns of a stop only from its default health checks.
fn checks() {
    let count = restarts(6);
    let rows = at_once([Way::FiveSeconds, Way::OnlyGrace], |way| {
        let ports = free_ports();
        let (mut instances, proxy) = (ports.map(|port| way.start(port)), Proxy::checking(ports));
        under(busy(proxy.port, 4, 100), || {
            for index in [0, 1].into_iter().cycle().take(count) {
                // The signal falls anywhere between two checks.
                sleep(Duration::from_millis(fastrand::u64(..2000)));
                instances[index].terminate();
                // A fixed delay can end under traffic, and the exit then says so.
                assert!(matches!(instances[index].0.wait().unwrap().code(), Some(0 | 1)));
                instances[index] = way.start(ports[index]);
                proxy.await_passing_check(index);
            }
        })
    });
    table(&format!("{count} restarts, the proxy checks"), rows);
}

/// New connections go to the new instance at once, but each idle client keeps its old one.
fn pools() {
    let count = restarts(12);
    let rows = at_once([Way::FiveSeconds, Way::OnlyGrace], |way| {
        let ports: [u16; 2] = free_ports();
        let (mut instance, current) = (way.start(ports[0]), AtomicU16::new(ports[0]));
        under(idle(&current), || {
            sleep(clients::LONGEST_PAUSE);
            for port in ports.into_iter().cycle().skip(1).take(count) {
                let (mut old, began) =
                    (std::mem::replace(&mut instance, way.start(port)), std::time::Instant::now());
                current.store(port, Relaxed);
                old.terminate();
                assert!(matches!(old.0.wait().unwrap().code(), Some(0 | 1)));
                // A client that was told to close connects again with its next request.
                sleep((2 * clients::LONGEST_PAUSE).saturating_sub(began.elapsed()));
            }
        })
    });
    table(&format!("{count} restarts, 500 idle clients"), rows);
}

/// One instance with no proxy. It is replaced in place, or stopped and then started.
fn in_place() {
    let count = restarts(100);
    let roll = |way: Way| {
        let [port] = free_ports();
        let mut instance = way.start(port);
        let tally = under(busy(port, 32, 4), || {
            for _ in 0..count {
                sleep(Duration::from_millis(200));
                if way == Way::InPlace {
                    servers::restart_in_place(port);
                } else {
                    instance.terminate();
                    instance.0.wait().unwrap();
                    instance = way.start(port);
                }
            }
        });
        servers::stop(port);
        tally
    };
    table(
        &format!("{count} restarts, one host"),
        [Way::NoDelay, Way::InPlace].map(|way| (way, roll(way))),
    );
}

fn main() -> std::process::ExitCode {
    if let Some([way, port]) = support::serve_arguments().as_deref() {
        return servers::serve(way, port.parse().unwrap());
    }
    support::run_parts(&[
        ("told", &told),
        ("checks", &checks),
        ("pools", &pools),
        ("in-place", &in_place),
    ]);
    std::process::ExitCode::SUCCESS
}
