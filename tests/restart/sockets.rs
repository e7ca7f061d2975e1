//! Which server gets a socket that was passed in.

use std::net::{TcpStream, UdpSocket};
use std::os::fd::AsFd;

use tempfile::TempDir;

use crate::common::{client, soon, until};
use crate::{Service, assert_none_would_leak, bind, pid, serving};

#[tokio::test]
async fn a_held_socket_keeps_its_clients_for_the_next_process_and_needs_no_delay() {
    let (socket, address) = bind();
    let mut waiting = client::open(address, "/pid").await;
    for (setting, delay) in [("", "0s"), ("200ms", "200ms")] {
        let mut service = Service::activate(&[&socket], &[("DRAIN_DELAY", setting)]);
        assert_eq!(pid(&client::read_response(&mut waiting).await.unwrap().1), service.first.id());
        assert_none_would_leak(service.first.id());
        service.first.stop_cleanly().await;
        service.first.printed(&format!("readiness fails, delay {delay},")).await;
        waiting = soon(client::open(address, "/pid")).await;
    }
}

#[tokio::test]
async fn several_sockets_go_to_their_servers_by_name_or_by_address() {
    let ((admin, admin_address), (http, address)) = (bind(), bind());
    let (port, admin_port) = (address.port().to_string(), admin_address.port().to_string());
    for settings in [
        &[("LISTEN_FDNAMES", "admin:http")][..],
        &[("PORT", &port), ("ADMIN_PORT", &admin_port)],
        &[("LISTEN_FDNAMES", "admin:http"), ("PORT", &admin_port), ("ADMIN_PORT", &port)],
    ] {
        let settings = [settings, &[("DRILL_ADMIN", "serve")]].concat();
        let mut service = Service::activate(&[&admin, &http], &settings);
        assert_eq!(serving(address).await, service.first.id());
        assert!(client::get(admin_address, "/").await.unwrap().1.starts_with("admin"));
        service.first.stop_cleanly().await;
    }
}

#[tokio::test]
async fn all_of_a_units_sockets_are_served_and_passed_on() {
    for names in ["http:http:http", "web.socket:web.socket:web.socket"] {
        let ((first, address), (second, other_address)) = (bind(), bind());
        // A unit may have one for HTTP/3, say, which is the program's own business.
        let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
        let settings = [("LISTEN_FDNAMES", names), ("NOTIFY_SOCKET", "/nowhere")];
        let mut service = Service::activate(&[&first, &udp, &second], &settings);
        assert_eq!(soon(serving(address)).await, service.first.id());
        assert_eq!(soon(serving(other_address)).await, service.first.id());
        let new = service.restart(service.first.id(), address).await;
        until(async || serving(other_address).await == new).await;
        service.stop(new).await;
    }
}

#[tokio::test]
async fn a_socket_that_is_not_listening_is_refused() {
    let (listening, address) = bind();
    let connected = TcpStream::connect(address).unwrap();
    let idle = tokio::net::TcpSocket::new_v4().unwrap();
    idle.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    let cases: [(&[&dyn AsFd], &str); 5] = [
        (&[&idle], "http"),
        (&[&idle], ""),
        (&[&listening, &idle], "http:http"),
        (&[&connected], "connection"),
        (&[&udp], "http"),
    ];
    for (sockets, names) in cases {
        let mut service = Service::activate(sockets, &[("LISTEN_FDNAMES", names)]);
        service.first.expect_exit(1).await;
        service.first.printed("not a listening stream socket").await;
    }
}

#[tokio::test]
async fn an_address_of_both_families_takes_over_a_socket_of_one() {
    let mut service = Service::start(&[("DRILL_ADDRESS", "0.0.0.0:0")]);
    let port = service.first.address().await.port();
    service.deploy(&format!("export DRILL_ADDRESS=:{port}")).await;
    let new = service.restart(service.first.id(), ([127, 0, 0, 1], port).into()).await;
    service.stop(new).await;
}

#[tokio::test]
async fn sockets_that_make_no_sense_fail_the_start_with_the_cause() {
    for (setting, cause) in [
        (("LISTEN_FDS", "many"), "LISTEN_FDS=\"many\": not a number"),
        (("LISTEN_FDS", "60000"), "is not open"),
        (("DRILL_ADMIN", "serve"), "set FileDescriptorName="),
    ] {
        let mut service = Service::activate(&[&bind().0], &[setting]);
        service.first.expect_exit(1).await;
        service.first.printed(cause).await;
    }
}

#[tokio::test]
async fn sockets_that_were_meant_for_another_process_are_ignored() {
    let settings = [("LISTEN_FDS", "900"), ("LISTEN_PID", "1"), ("DRAIN_PREDECESSOR", "1")];
    let mut service = Service::start(&settings);
    assert_eq!(serving(service.first.address().await).await, service.first.id());
    service.first.stop_cleanly().await;
}

#[tokio::test]
#[ignore = "needs `systemd-socket-activate`"]
async fn systemd_socket_activate_starts_the_service_and_it_restarts_in_place() {
    let folder = TempDir::new().unwrap();
    let (address, unix) = (bind().1, folder.path().join("admin"));
    let (tcp, path) = (address.to_string(), unix.to_str().unwrap());
    let wrapper = ["systemd-socket-activate", "-l", path, "-l", &tcp, "--fdname=admin:http"];
    let wrapper = [&wrapper[..], &["-E", "NO_COLOR", "-E", "DRILL_ADMIN=serve"]].concat();
    let mut service = Service::start_with(&wrapper, "serve", |_| ());
    service.first.printed(&format!("Listening on {address}")).await;
    assert_eq!(serving(address).await, service.first.id());

    let new = service.restart(service.first.id(), address).await;
    service.first.printed("(replaced by a new process)").await;
    let mut admin = tokio::net::UnixStream::connect(&unix).await.unwrap();
    client::send(&mut admin, "/").await;
    assert_eq!(client::read_response(&mut admin).await.unwrap().1, format!("admin {new}"));
    service.stop(new).await;
}
