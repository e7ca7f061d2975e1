//! Moves rows to the dead table and back, with the columns that the user has added.

use std::time::SystemTime;

use postgres_protocol::escape::escape_literal;
use tokio_postgres::types::Type;
use tower_drain::BoxError;

use super::connection::{Connection, Values};
use super::names::Names;
use super::refusal::check_policies;
use super::schema::{Columns, DEAD, JOBS};

/// The header of a buried job that holds those of the user's columns that the dead table lacks.
const COLUMNS: &str = "tower-drain-v1-columns";
/// One transaction moves no more jobs back than this, and stops at the first past so many bytes.
const MAX_ROWS: usize = 1000;
const MAX_BYTES: usize = 8 << 20;

/// A column that the user has added to the table of jobs.
struct Column {
    name: String,
    quoted: String,
    /// Whether the dead table has it too.
    is_shared: bool,
    is_required: bool,
    /// What a new row has in it, as SQL. This is `None` if Postgres computes every value.
    default: Option<String>,
}

/// A migration can change them at any time, so they are read for each use.
async fn own_columns(connection: &Connection, names: &Names) -> Result<Vec<Column>, BoxError> {
    let describe = "SELECT attname::text, quote_ident(attname),
            attname <> ALL ($4) AND EXISTS (
                SELECT FROM pg_attribute AS twin WHERE twin.attrelid = to_regclass($2)
                    AND (twin.attname, twin.atttypid) = (own.attname, own.atttypid)
                    AND twin.attidentity = '' AND twin.attgenerated = ''),
            CASE WHEN attidentity = '' AND attgenerated = ''
                THEN coalesce(pg_get_expr(adbin, adrelid), 'NULL') END,
            attnotnull
        FROM pg_attribute AS own LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped AND attname <> ALL ($3)";
    let [of_jobs, of_dead] = [JOBS, DEAD].map(|columns| names_of(columns).collect::<Vec<_>>());
    let values: Values<'_> = &[
        (&names.jobs, Type::TEXT),
        (&names.dead, Type::TEXT),
        (&of_jobs, Type::TEXT_ARRAY),
        (&of_dead, Type::TEXT_ARRAY),
    ];
    let column = |row: tokio_postgres::Row| {
        Ok(Column {
            name: row.try_get(0)?,
            quoted: row.try_get(1)?,
            is_shared: row.try_get(2)?,
            default: row.try_get(3)?,
            is_required: row.try_get(4)?,
        })
    };
    connection.query(describe, values).await?.into_iter().map(column).collect()
}

fn names_of<'a>(columns: Columns) -> impl Iterator<Item = &'a str> {
    columns.iter().map(|(name, ..)| *name)
}

/// What is stored with a buried job.
pub(super) struct Burial<'a> {
    pub(super) queue: &'a str,
    /// This is `None` if the row has the payload already.
    pub(super) payload: Option<&'a [u8]>,
    pub(super) attempts: u32,
    pub(super) error: &'a str,
}

/// Returns whether the job was still ours. A row that is gone was buried by an earlier try.
pub(super) async fn bury(
    connection: &Connection,
    names: &Names,
    (id, claims): (i64, i64),
    burial: Burial<'_>,
) -> Result<bool, BoxError> {
    let Names { jobs, dead, .. } = names;
    let columns = own_columns(connection, names).await?;
    let shared = columns.iter().filter(|column| column.is_shared);
    let listed: String = shared.clone().map(|column| format!(", {}", column.quoted)).collect();
    let taken: String = shared.clone().map(|column| format!(", gone.{}", column.quoted)).collect();
    let stored: Vec<&str> = names_of(JOBS).chain(shared.map(|column| &*column.name)).collect();
    // The payload is blanked first, since it may be too large for JSON. A producer's header of our
    // name is overwritten, or it could set the columns when the job comes back.
    let statement = format!(
        r#"WITH gone AS (DELETE FROM {jobs} WHERE id = $1 AND claims = $2 RETURNING *),
        buried AS (
            INSERT INTO {dead} (queue, id, payload, headers, attempts, error{listed})
            SELECT $4, id, coalesce($3, payload),
                CASE WHEN rest.own = '{{}}' AND (headers ? '{COLUMNS}') IS NOT TRUE THEN headers
                    ELSE coalesce(headers, '{{}}') || jsonb_build_object('{COLUMNS}', rest.own) END,
                $5, $6{taken}
            FROM gone, LATERAL (
                SELECT to_jsonb(jsonb_populate_record(gone.*, '{{"payload": ""}}')) - $7 AS own) AS rest)
        SELECT WHERE EXISTS (SELECT FROM gone) OR NOT EXISTS (SELECT FROM {jobs} WHERE id = $1)"#
    );
    let values: Values<'_> = &[
        (&id, Type::INT8),
        (&claims, Type::INT8),
        (&burial.payload, Type::BYTEA),
        (&burial.queue, Type::TEXT),
        (&i64::from(burial.attempts), Type::INT8),
        (&burial.error, Type::TEXT),
        (&stored, Type::TEXT_ARRAY),
    ];
    Ok(!connection.query(&statement, values).await?.is_empty())
}

/// Moves back the jobs that are buried now, and counts them.
pub(super) async fn retry(
    connection: &Connection,
    names: &Names,
    queue: &str,
) -> Result<u64, BoxError> {
    check_policies(connection, &names.dead, &["SELECT", "DELETE"]).await?;
    let statement = move_back(names, &own_columns(connection, names).await?);
    // The last id is null if there is no sequence. Newer servers give that for a missing right too.
    let start = "SELECT now(), CASE WHEN ids IS NOT NULL THEN coalesce(pg_sequence_last_value(ids::regclass), 0) END
        FROM pg_get_serial_sequence($1, 'id') AS ids WHERE has_sequence_privilege(ids, 'SELECT, USAGE') IS NOT FALSE";
    let start = connection.query(start, &[(&names.jobs, Type::TEXT)]).await?;
    let start = start.first().ok_or_else(|| {
        format!("the user needs SELECT on the sequence that gives {} its ids", names.jobs)
    })?;
    let began: SystemTime = start.try_get(0)?;
    let last_id = start.try_get::<_, Option<i64>>(1)?.unwrap_or(i64::MAX);
    let values: Values<'_> =
        &[(&queue, Type::TEXT), (&began, Type::TIMESTAMPTZ), (&last_id, Type::INT8)];
    let (mut total, mut last_stuck) = (0, None);
    loop {
        let rows = connection.query(&statement, values).await?;
        let row = rows.first().ok_or("Postgres gave no count")?;
        let (moved, found): (i64, Option<&str>) = (row.try_get(0)?, row.try_get(1)?);
        total += moved.unsigned_abs();
        if found.is_none() {
            return Ok(total);
        }
        // Another caller may have moved these rows. If they are found again, nobody can.
        let stuck = found.filter(|_| moved == 0).map(str::to_owned);
        if stuck.is_some() && stuck == last_stuck {
            return Err(format!("a policy or a trigger keeps rows in {}", names.dead).into());
        }
        last_stuck = stuck;
    }
}

/// Rows are chosen by their place, since a table of version 0.2 has no key. A job gets a new id if
/// another has its own or is yet to get it, as after the table was made anew.
fn move_back(Names { jobs, dead, .. }: &Names, columns: &[Column]) -> String {
    let (mut listed, mut taken) = (String::new(), String::new());
    for Column { name, quoted, is_shared, is_required, default } in columns {
        let Some(default) = default else { continue };
        let otherwise = match (is_shared, is_required) {
            (true, true) => format!("coalesce((job).{quoted}, {default})"),
            (true, false) => format!("(job).{quoted}"),
            (false, _) => default.clone(),
        };
        listed += &format!(", {quoted}");
        taken += &format!(
            ", CASE WHEN (job).headers -> '{COLUMNS}' ? {} THEN (own).{quoted} ELSE {otherwise} END",
            escape_literal(name)
        );
    }
    let rest = format!("(job).payload, nullif((job).headers - '{COLUMNS}', '{{}}'){taken}");
    format!(
        "WITH found AS (
            SELECT place FROM (
                SELECT ctid AS place, sum(octet_length(payload))
                    OVER (ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW) AS before
                FROM (SELECT ctid, payload FROM {dead} WHERE queue = $1 AND buried_at <= $2
                    LIMIT {MAX_ROWS}) AS some_rows) AS summed
            WHERE coalesce(before, 0) < {MAX_BYTES}),
        gone AS (
            DELETE FROM {dead} WHERE ctid = ANY (ARRAY(SELECT place FROM found))
                AND queue = $1 AND buried_at <= $2 RETURNING *),
        moved AS (
            SELECT tower_drain_row AS job, jsonb_populate_record(NULL::{jobs}, headers -> '{COLUMNS}') AS own,
                row_number() OVER (PARTITION BY id) = 1 AND id <= $3
                    AND NOT EXISTS (SELECT FROM {jobs} AS live WHERE live.id = tower_drain_row.id) AS keeps_id
            FROM gone AS tower_drain_row),
        same_id AS (
            INSERT INTO {jobs} (id, payload, headers{listed}) OVERRIDING SYSTEM VALUE
            SELECT (job).id, {rest} FROM moved WHERE keeps_id),
        new_id AS (
            INSERT INTO {jobs} (payload, headers{listed}) SELECT {rest} FROM moved WHERE NOT keeps_id)
        SELECT (SELECT count(*) FROM gone), (SELECT min(place::text) FROM found)"
    )
}
