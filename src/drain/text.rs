//! Makes text from outside safe for one line of a log.

use std::any::Any;
use std::error::Error;

/// The names of work come from clients and from users.
pub(crate) const MAX_NAME: usize = 160;
const MAX_ERROR: usize = 400;

/// Escapes what a terminal or a log parser would act on, and keeps about `limit` bytes.
pub(crate) fn printable(text: &str, limit: usize) -> String {
    let mut line = String::new();
    for character in text.chars() {
        if line.len() >= limit {
            line.push_str("...");
            break;
        }
        match character {
            '"' | '\'' | '\\' => line.push(character),
            _ => line.extend(character.escape_debug()),
        }
    }
    line
}

/// The error, then its source, and so on. It is bounded, because a chain of sources can be a cycle.
pub(crate) fn error_chain<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source()).take(16)
}

/// The error and its causes.
pub(crate) fn describe_error(error: &(dyn Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in error_chain(error).skip(1) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    printable(&text, MAX_ERROR)
}

pub(crate) fn describe_panic(payload: &(dyn Any + Send)) -> String {
    let message = payload.downcast_ref::<&str>().copied();
    let message = message.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
    printable(message.unwrap_or("no message"), MAX_ERROR)
}

/// Strips the space and the plain quotes that shells and YAML leave around a value.
pub(crate) fn unquote(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '"' || c == '\'')
}
