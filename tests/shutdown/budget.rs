use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use tower_drain::{Budget, Shutdown};

use crate::support::seconds;

fn grace(time: f64) -> Budget {
    Budget::new().grace(seconds(time))
}

fn refusal(text: &str) -> String {
    text.parse().and_then(Shutdown::new).unwrap_err().to_string()
}

#[test]
fn durations_are_read_as_people_type_them() {
    let plain = ["30", "30s", "30S", "30 s", "030", "30.0", "30sec", "30 Seconds", "20s 10s"];
    let wrapped = [" 30\t\r\n", "\"30s\"", "' 30 '"];
    let other_units = ["0.5m", "0.5M", "0.5 min", "30000ms", "30000 MS"];
    for text in [&plain[..], &wrapped, &other_units].concat() {
        assert_eq!(text.parse(), Ok(grace(30.0)), "{text:?}");
    }
    for (text, time) in [
        ("1.5", 1.5),
        ("1m30s", 90.0),
        ("1 min 30 sec", 90.0),
        ("2h", 7200.0),
        ("0", 0.0),
        ("1d", 86400.0),
    ] {
        assert_eq!(text.parse(), Ok(grace(time)), "{text:?}");
    }
    for text in ["", "  ", "\"\"", "grace=, delay=''"] {
        assert_eq!(text.parse(), Ok(Budget::new()), "{text:?}");
    }
    assert_eq!(" Unbounded".parse(), Ok(Budget::new().unbounded()));
}

#[test]
fn nonsense_is_refused_with_the_setting_the_value_and_the_cause() {
    for (text, cause) in [
        ("soon", "not a duration"),
        ("1 5s", "not a duration"),
        ("1m30", "not a duration"),
        ("1e3", "not a duration"),
        ("1.2.3", "not a duration"),
        ("s", "not a duration"),
        ("-1s", "negative"),
        ("1,5", "not a duration"),
        ("“30s”", "not a duration"),
        ("infinity", "not a duration"),
        ("999999999999y", "too long"),
        ("2y", "longer than a year"),
        ("99999999999999999999999", "too many digits"),
        ("18446744073709551615s 1000ms", "too many digits"),
    ] {
        let message = refusal(text);
        assert!(
            message.starts_with(&format!("grace=\"{text}\": ")) && message.contains(cause),
            "{message}"
        );
    }
    assert!(refusal("grace=1s, gracce=2s").starts_with("gracce=\"2s\": no such time"));
    assert!(refusal("delay=1, Delay=2").contains("twice"));
    assert!(refusal("delay=1,5").contains("delay=1.5s"));
    assert!(refusal("delay=unbounded").contains("only the grace"));
    assert!(refusal(&"\n\u{1b}x".repeat(9999)).len() < 200);
}

#[test]
fn a_budget_that_leaves_no_time_for_work_is_refused() {
    assert!(
        refusal("delay=24s")
            .starts_with("delay=\"24s\": leaves no time for work in a grace of 30s")
    );
    assert!(refusal("delay=20s, closing=4s").starts_with("closing=\"4s\": leaves no time"));
    assert!(refusal("750ms").starts_with("grace=\"750ms\": leaves no time"));
    assert!(
        Shutdown::new(Budget::new().delay(seconds(23.9))).is_ok()
            && Shutdown::new(grace(1.0)).is_ok()
    );
    assert!(
        Shutdown::new(Budget::new().unbounded().cleanup(Duration::MAX))
            .unwrap_err()
            .to_string()
            .starts_with("cleanup=")
    );
}

#[test]
fn every_time_can_come_from_text_or_from_serde() {
    let [one, two, three, four, five] = [1.0, 2.0, 3.0, 4.0, 0.1].map(seconds);
    let budget = grace(60.0).delay(one).closing(two).checkpoint(three).cleanup(four).margin(five);
    let budget = budget.untracked(one);
    assert_eq!(
        "Grace = 1m; delay=1\r\nclosing=2, checkpoint=3, cleanup=4, margin=0.1, untracked=1,"
            .parse(),
        Ok(budget.clone())
    );
    let read = |value| serde_json::from_value::<Budget>(value).map_err(|error| error.to_string());
    let map = json!({"grace": "1m", "delay": 1, "closing": "2", "checkpoint": 3.0, "cleanup": 4, "margin": 0.1, "untracked": 1});
    assert_eq!(read(map), Ok(budget));
    assert_eq!(
        [read(json!(45)), read(json!("45s")), read(json!({"grace": 45, "delay": null}))],
        [(); 3].map(|()| Ok(grace(45.0)))
    );
    assert_eq!([read(json!(1.5)), read(json!(null))], [Ok(grace(1.5)), Ok(Budget::new())]);
    assert_eq!(read(json!(0.1 + 0.2)), Ok(grace(0.3)));
    assert!(read(json!({"delay": true})).unwrap_err().contains("a map of such times"));
    assert!(
        read(json!(-1)).unwrap_err().contains("negative")
            && read(json!({"dealy": 1})).unwrap_err().contains("dealy")
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_text_gives_a_budget_or_a_one_line_error(text in r"\PC{0,20}|(grace=|delay=|[0-9]{1,20}|[. ,+\n-]|[smhdy]|ms|ns){0,8}") {
        if let Err(error) = text.parse().and_then(Shutdown::new) {
            let message = error.to_string();
            prop_assert!(message.contains("=\"") && !message.contains('\n') && message.len() < 400, "{}", message);
        }
    }

    #[test]
    fn whole_milliseconds_are_read_exactly_in_any_form(ms in 0..100_000_000_u64) {
        let expected = Ok(Budget::new().grace(Duration::from_millis(ms)));
        prop_assert_eq!(&format!("{ms}ms").parse(), &expected);
        prop_assert_eq!(&format!("{}.{:03}", ms / 1000, ms % 1000).parse(), &expected);
        prop_assert_eq!(&format!("{}M {}S {}MS", ms / 60_000, ms / 1000 % 60, ms % 1000).parse(), &expected);
    }
}
