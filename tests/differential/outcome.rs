//! What became of each request of a script.

use std::fmt;
use std::sync::Mutex;

use tokio::time::Instant;

use crate::script::TIMEOUT;

#[derive(Clone, Debug)]
pub enum Outcome {
    Whole(Answer),
    /// The client was told to use another connection, and that the request was never started.
    SentAway,
    Broken(String),
}

#[derive(Clone, Default, PartialEq)]
pub struct Answer {
    pub status: u16,
    /// The headers and the trailers, as `name: value`.
    pub fields: Vec<String>,
    pub body: Vec<u8>,
    /// How much of the upload the app got, if it read that after its response.
    pub uploaded: Option<usize>,
}

impl Answer {
    pub fn add_field(&mut self, field: String) {
        // A server may close a connection when it likes, so long as it says so.
        if !field.starts_with("date:") && !field.starts_with("connection:") {
            self.fields.push(field);
            self.fields.sort();
        }
    }
}

impl fmt::Debug for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { status, fields, body, uploaded } = self;
        write!(f, "{status} {fields:?} and {} bytes, uploaded {uploaded:?}", body.len())
    }
}

/// A client fills this in as it goes, so that what came before a hang is kept.
pub struct Record {
    pub outcomes: Mutex<Vec<Outcome>>,
    /// The first request whose head took the client longer than our server allows.
    slow_head: Mutex<Option<usize>>,
}

impl Record {
    pub fn new(count: usize) -> Self {
        let outcomes = vec![Outcome::Broken("there was no answer".to_owned()); count];
        Self { outcomes: Mutex::new(outcomes), slow_head: Mutex::default() }
    }

    pub fn set(&self, nth: usize, outcome: Outcome) {
        self.outcomes.lock().unwrap()[nth] = outcome;
    }

    pub fn outcome(&self, nth: usize) -> Outcome {
        self.outcomes.lock().unwrap()[nth].clone()
    }

    /// No script is that slow on purpose, but a busy machine can make it so.
    pub fn end_head(&self, nth: usize, began_at: Instant) {
        if began_at.elapsed() >= TIMEOUT {
            self.slow_head.lock().unwrap().get_or_insert(nth);
        }
    }

    pub fn was_too_slow_for(&self, nth: usize) -> bool {
        self.slow_head.lock().unwrap().is_some_and(|first| first <= nth)
    }
}
