//! What the examples share, and what has nothing to do with stopping.
#![allow(dead_code, reason = "each example uses a part")]

pub mod accept_loop;
pub mod pacer;

use std::str::FromStr;

use tokio::net::TcpListener;

pub fn setting<T: FromStr>(name: &str, default: T) -> T {
    std::env::var(name).ok().and_then(|value| value.parse().ok()).unwrap_or(default)
}

/// Binds the port that the variable `name` gives, on `HOST`, and prints the address.
pub async fn bind(name: &str, default: u16) -> std::io::Result<TcpListener> {
    let host = setting("HOST", "127.0.0.1".to_owned());
    let listener = TcpListener::bind((host, setting(name, default))).await?;
    println!("{name} listening on {}", listener.local_addr()?);
    Ok(listener)
}
