//! What is sent, and what counts as a good answer.

use std::collections::HashSet;

use crate::rig::Rig;

#[test]
fn an_error_inside_a_200_is_lost_and_is_counted_for_its_url() {
    let arguments = ["@", "--next", "@/graphql", "--expect", r#""data""#];
    Rig::new().judge(&arguments, "none").finds(&[]);

    let report = Rig::new().judge(&arguments, "hollow");
    let (urls, losses) = (&report.0["urls"], &report.0["runs"][0]["losses"]);
    assert!(report.0["lost"] != 0 && urls[1]["lost"] == report.0["lost"], "{:#}", report.0);
    assert_eq!((&urls[0]["lost"], &losses[0]["url"]), (&0.into(), &urls[1]["url"]));
}

#[test]
fn a_redirect_can_be_named_as_good_and_so_is_a_grpc_status_of_0() {
    Rig::new().judge(&["@/private", "--status=303", "--next", "@/grpc-fine"], "none").finds(&[]);
}

#[test]
fn each_request_has_its_own_number_in_every_place_and_run() {
    let rig = Rig::new();
    let arguments = ["@/order?{n}", "-H", "Key: {n}", "-d", "{n}", "--runs=2"];
    let report = rig.judge(&arguments, "none");
    let mut numbers = HashSet::new();
    for line in rig.read("orders").lines() {
        let n: u64 = line.rsplit_once('?').unwrap().1.parse().unwrap();
        assert!(line.ends_with(&format!(r#"Some("{n}") b"{n}" ?{n}"#)), "{line}");
        numbers.insert(n);
    }
    assert_eq!(report.finds(&[]).0["sent"], numbers.len());
}

#[test]
fn each_side_of_next_has_its_own_request() {
    let rig = Rig::new();
    let first = ["-X", "PUT", "@/order?a", "-H", "Key: k", "@/order?b"];
    let rest = ["--next", "@/order?c", "-d", "two", "--next", "@/order?d"];
    rig.judge(&[first, rest].concat(), "none").finds(&[]);
    let orders = rig.read("orders");
    let requests: HashSet<_> = orders.lines().map(|line| line.split_once(' ').unwrap().1).collect();
    let expected = [
        r#"PUT HTTP/1.1 Some("k") b"" ?a"#,
        r#"PUT HTTP/1.1 Some("k") b"" ?b"#,
        r#"POST HTTP/1.1 None b"two" ?c"#,
        r#"GET HTTP/1.1 None b"" ?d"#,
    ];
    assert_eq!(requests, expected.into());
}

#[test]
fn the_help_shows_how_to_number_requests() {
    let help = Rig::new().checker(&["--help"]).output().unwrap().stdout;
    assert!(String::from_utf8(help).unwrap().contains("\n{n} in a URL"));
}
