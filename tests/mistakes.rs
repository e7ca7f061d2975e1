//! A newcomer's mistakes fail at `serve`, with a message that names them.
//!
//! The test compiles this file again with `--cfg mistakes`, and reads the errors.
#![cfg(unix)]

mod common;

#[cfg(mistakes)]
async fn mistakes(shutdown: tower_drain::Shutdown) {
    use axum::extract::State;
    use axum::routing::get;

    let router = axum::Router::<()>::new();
    let _ = shutdown.serve("make", ":0", router.clone().into_make_service()).await;
    let with_peer = router.into_make_service_with_connect_info::<std::net::SocketAddr>();
    let _ = shutdown.serve("peer", ":0", with_peer).await;
    let stateful = axum::Router::new().route("/", get(async |State(_): State<u8>| ()));
    let _ = shutdown.serve("state", ":0", stateful).await;
    let on_hyper = tower::service_fn(async |_: http::Request<hyper::body::Incoming>| {
        Ok::<_, std::io::Error>(http::Response::new(String::new()))
    });
    let _ = shutdown.serve("hyper", ":0", on_hyper).await;
}

#[test]
fn each_mistake_is_named_first_at_its_call_of_serve() {
    let build = ["rustc", "--all-features", "--package", "tower-drain", "--test", "mistakes"];
    let output = common::process::cargo(
        &[&build[..], &["--color", "never", "--", "--cfg", "mistakes"]].concat(),
    );
    let errors = String::from_utf8(output.stderr).unwrap();
    for (server, remedy) in [
        ("make", "pass the router itself"),
        ("peer", "call `.connect_info()`"),
        ("state", "call `.with_state(state)`"),
        ("hyper", "Request<hyper::body::Incoming>"),
    ] {
        let call = format!("shutdown.serve(\"{server}\"");
        let first = errors.split("\nerror").find(|error| error.contains(&call));
        assert!(first.is_some_and(|error| error.contains(remedy)), "{server}: {errors}");
    }
    assert!(!errors.contains("remove the `.await`"), "{errors}");
}
