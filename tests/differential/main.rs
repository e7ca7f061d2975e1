//! A seeded search for requests that stock axum or tonic answers, and this crate does not.
