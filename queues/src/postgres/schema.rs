//! The stored format on Postgres: how to make the tables, and how to tell that they are right.

use tokio_postgres::Client;
use tokio_postgres::types::Type;
use tower_drain::BoxError;

use super::connection::Connection;
use super::names::Names;
use crate::{ConnectError, Settings};

/// The comment on each table.
const VERSION: &str = "tower-drain-v1";
/// The advisory lock under which tables are made. The number spells "towerdrn".
const LOCK: i64 = i64::from_be_bytes(*b"towerdrn");

/// The two indexes' conditions. They are ranges, because with no statistics the planner expects an
/// equality to match few rows, and would then sort them all for each claim.
pub(super) const NEW: &str = "claims < 1";
pub(super) const RETURNED: &str = "claims > 0";

/// Each column's name, its type as Postgres prints it, and the rest of its definition.
pub(super) type Columns = &'static [(&'static str, &'static str, &'static str)];

pub(super) const JOBS: Columns = &[
    ("id", "bigint", " GENERATED ALWAYS AS IDENTITY PRIMARY KEY"),
    ("payload", "bytea", " NOT NULL"),
    ("headers", "jsonb", " CHECK (jsonb_typeof(headers) = 'object')"),
    ("run_at", "timestamp with time zone", " NOT NULL DEFAULT now()"),
    ("created_at", "timestamp with time zone", " NOT NULL DEFAULT now()"),
    ("attempts", "integer", " NOT NULL DEFAULT 0"),
    ("strikes", "integer", " NOT NULL DEFAULT 0"),
    ("claims", "bigint", " NOT NULL DEFAULT 0"),
];

pub(super) const DEAD: Columns = &[
    ("queue", "text", " NOT NULL"),
    ("id", "bigint", " NOT NULL"),
    ("payload", "bytea", " NOT NULL"),
    ("headers", "jsonb", ""),
    ("attempts", "integer", " NOT NULL"),
    ("error", "text", " NOT NULL"),
    ("buried_at", "timestamp with time zone", " NOT NULL DEFAULT now()"),
    (DEAD_KEY, "bigint", " GENERATED ALWAYS AS IDENTITY PRIMARY KEY"),
];

/// A table under a publication needs a key before a row can be deleted. No statement names it, so
/// the tables of version 0.2 work without.
const DEAD_KEY: &str = "burial";

const EXISTS: &str = "SELECT WHERE to_regclass($1) IS NOT NULL";

/// Each table, with the statements that make it.
fn tables(Names { jobs, dead, new_index, returned_index }: &Names) -> [(&str, String); 2] {
    // A claim walks past deleted rows until a vacuum, which must not wait for a long backlog.
    let vacuum = " WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000)";
    let indexes = format!(
        "CREATE INDEX IF NOT EXISTS {new_index} ON {jobs} (run_at) WHERE {NEW};\n\
         CREATE INDEX IF NOT EXISTS {returned_index} ON {jobs} (run_at) WHERE {RETURNED};\n"
    );
    [(jobs, table(jobs, JOBS, vacuum) + &indexes), (dead, table(dead, DEAD, ""))]
}

fn table(name: &str, columns: Columns, options: &str) -> String {
    let columns = columns.iter().map(|(name, kind, rest)| format!("    {name} {kind}{rest}"));
    let columns = columns.collect::<Vec<_>>().join(",\n");
    format!(
        "CREATE TABLE IF NOT EXISTS {name} (\n{columns}\n){options};\n\
         COMMENT ON TABLE {name} IS '{VERSION}';\n"
    )
}

/// The SQL that makes the two tables that `settings` names, for a migration of your own.
///
/// ```
/// use tower_drain_queues::{Settings, postgres};
///
/// let sql = postgres::schema(&Settings::new("jobs", "dead"))?;
/// assert!(sql.starts_with(r#"CREATE TABLE IF NOT EXISTS "jobs" ("#));
/// # Ok::<(), tower_drain::BoxError>(())
/// ```
///
/// # Errors
///
/// If a name or another setting cannot work.
pub fn schema(settings: &Settings) -> Result<String, ConnectError> {
    let names = Names::of(settings).map_err(|error| refusal(settings, &error))?;
    Ok(tables(&names).map(|(_, sql)| sql).concat())
}

/// Makes the tables that `settings` names, if they are missing. Several instances may call it at
/// once. It neither changes nor locks a table that exists.
///
/// # Errors
///
/// If a name or another setting cannot work, or if Postgres refuses.
pub async fn create_tables(client: &Client, settings: &Settings) -> Result<(), ConnectError> {
    let create = async {
        let exists = |name: String| async move {
            Ok::<_, BoxError>(!client.query_typed(EXISTS, &[(&name, Type::TEXT)]).await?.is_empty())
        };
        for (name, sql) in tables(&Names::find(settings, exists).await?) {
            if !exists(name.to_owned()).await? {
                // Statements that are sent together are one transaction.
                let locked = format!("SELECT pg_advisory_xact_lock({LOCK});\n{sql}");
                client.batch_execute(&locked).await?;
            }
        }
        Ok(())
    };
    create.await.map_err(|error| refusal(settings, &error))
}

fn refusal(settings: &Settings, error: &BoxError) -> ConnectError {
    ConnectError::new(settings, "Postgres", &**error)
}

/// Finds the tables, and checks their format. Columns that the user has added do no harm.
pub(super) async fn find(connection: &Connection, settings: &Settings) -> Result<Names, BoxError> {
    let exists = |name: String| async move {
        Ok(!connection.query(EXISTS, &[(&name, Type::TEXT)]).await?.is_empty())
    };
    let names = Names::find(settings, exists).await?;
    let describe = "SELECT obj_description(attrelid, 'pg_class'),
            array_agg(attname || ' ' || format_type(atttypid, NULL))
        FROM pg_attribute WHERE attrelid = to_regclass($1) AND NOT attisdropped GROUP BY attrelid";
    for (table, columns) in [(&names.jobs, JOBS), (&names.dead, DEAD)] {
        let rows = connection.query(describe, &[(table, Type::TEXT)]).await?;
        let row = rows.first().ok_or_else(|| {
            format!("the table {table} does not exist; make it with postgres::create_tables")
        })?;
        let comment: Option<&str> = row.try_get(0)?;
        if let Some(other) = comment.filter(|it| it.starts_with("tower-drain-v") && *it != VERSION)
        {
            Err(format!("the table {table} has the format {other}, and not {VERSION}"))?;
        }
        let found: Vec<String> = row.try_get(1)?;
        let needed = columns.iter().filter(|(name, ..)| *name != DEAD_KEY);
        let mut wanted = needed.map(|(name, kind, _)| format!("{name} {kind}"));
        if let Some(missing) = wanted.find(|column| !found.contains(column)) {
            Err(format!("the table {table} has no column '{missing}'; see postgres::schema"))?;
        }
    }
    Ok(names)
}
