//! Tells the refusals that will last from the troubles that pass.

use tokio_postgres::Error;
use tokio_postgres::error::{DbError, SqlState};
use tokio_postgres::types::Type;
use tower_drain::BoxError;
use tower_drain::worker::QueueGone;

use super::connection::Connection;

const LASTING: &[SqlState] = &[
    SqlState::INVALID_AUTHORIZATION_SPECIFICATION,
    SqlState::INVALID_PASSWORD,
    SqlState::INSUFFICIENT_PRIVILEGE,
    SqlState::READ_ONLY_SQL_TRANSACTION,
    SqlState::INVALID_CATALOG_NAME,
    SqlState::INVALID_SCHEMA_NAME,
    SqlState::UNDEFINED_TABLE,
    SqlState::UNDEFINED_COLUMN,
];

pub(super) fn classify(error: Error) -> BoxError {
    // PgBouncer has one code for all its errors.
    let will_last = |said: &DbError| {
        LASTING.contains(said.code()) || said.message().ends_with("authentication failed")
    };
    if error.as_db_error().is_some_and(will_last) {
        QueueGone::new(error).into()
    } else {
        error.into()
    }
}

/// Row-level security with no policy for a command hides every row from it, and gives no error.
pub(super) async fn check_policies(
    connection: &Connection,
    table: &str,
    commands: &[&str],
) -> Result<(), BoxError> {
    let unmet = "SELECT command FROM unnest($2) AS command
        WHERE row_security_active($1::regclass) AND NOT EXISTS (
            SELECT FROM pg_policy, unnest(polroles) AS member
            WHERE polrelid = $1::regclass AND polpermissive
                AND polcmd::text IN ('*', CASE command
                    WHEN 'SELECT' THEN 'r' WHEN 'INSERT' THEN 'a' WHEN 'UPDATE' THEN 'w' ELSE 'd' END)
                AND CASE WHEN member = 0 THEN true ELSE pg_has_role(member, 'USAGE') END)";
    let rows =
        connection.query(unmet, &[(&table, Type::TEXT), (&commands, Type::TEXT_ARRAY)]).await?;
    let Some(row) = rows.first() else { return Ok(()) };
    let command: &str = row.try_get(0)?;
    let why = format!("{table} has row-level security, and no policy lets this user {command}");
    Err(QueueGone::new(why).into())
}
