//! The names of the tables, from `Settings`. A dot parts a schema from a table.

use postgres_protocol::escape::escape_identifier;
use tower_drain::BoxError;

use crate::Settings;

/// Postgres cuts a name at this many bytes.
const LONGEST_SCHEMA: usize = 63;
/// The indexes' names add 16 bytes to a table's.
const LONGEST_TABLE: usize = LONGEST_SCHEMA - 16;

/// The names of the tables and indexes, quoted.
pub(super) struct Names {
    pub(super) jobs: String,
    pub(super) dead: String,
    pub(super) new_index: String,
    pub(super) returned_index: String,
}

impl Names {
    /// The names of tables that have yet to be made.
    pub(super) fn of(settings: &Settings) -> Result<Self, BoxError> {
        settings.check()?;
        Ok(Self::new(Name::parse(&settings.queue)?, Name::parse(&settings.dead)?))
    }

    /// The names in a database, of which `exists` says whether it has a table.
    pub(super) async fn find<F>(
        settings: &Settings,
        exists: impl Fn(String) -> F,
    ) -> Result<Self, BoxError>
    where
        F: Future<Output = Result<bool, BoxError>>,
    {
        settings.check()?;
        let jobs = Name::find(&settings.queue, &exists).await?;
        Ok(Self::new(jobs, Name::find(&settings.dead, &exists).await?))
    }

    fn new(jobs: Name<'_>, dead: Name<'_>) -> Self {
        Self {
            jobs: jobs.quoted(),
            dead: dead.quoted(),
            new_index: escape_identifier(&format!("{}_tower_drain_new", jobs.table)),
            returned_index: escape_identifier(&format!("{}_tower_drain_old", jobs.table)),
        }
    }
}

struct Name<'a> {
    schema: Option<&'a str>,
    table: &'a str,
}

impl<'a> Name<'a> {
    fn parse(text: &'a str) -> Result<Self, BoxError> {
        let Some((schema, table)) = text.split_once('.') else { return Self::new(None, text) };
        if [schema, table]
            .iter()
            .any(|part| part.is_empty() || part.contains(['.', '"']) || part.trim() != *part)
        {
            Err(
                "a name with a dot must be SCHEMA.TABLE, with no quotes and no spaces around the two",
            )?;
        }
        Self::new(Some(schema), table)
    }

    fn new(schema: Option<&'a str>, table: &'a str) -> Result<Self, BoxError> {
        let fits = |part: &str, longest| part.len() <= longest && !part.contains('\0');
        if !fits(table, LONGEST_TABLE) {
            Err(format!("a table's name must have at most {LONGEST_TABLE} bytes, and no NUL"))?;
        }
        if !schema.is_none_or(|schema| fits(schema, LONGEST_SCHEMA)) {
            Err(format!("a schema's name must have at most {LONGEST_SCHEMA} bytes, and no NUL"))?;
        }
        Ok(Self { schema, table })
    }

    /// Version 0.2 took a dot for a part of the table's name, and such a table may hold jobs.
    async fn find<F>(text: &'a str, exists: impl Fn(String) -> F) -> Result<Self, BoxError>
    where
        F: Future<Output = Result<bool, BoxError>>,
    {
        let parsed = Self::parse(text);
        let Some(whole) = Self::new(None, text).ok().filter(|_| text.contains('.')) else {
            return parsed;
        };
        if !exists(whole.quoted()).await? {
            return parsed;
        }
        if let Ok(parsed) = parsed
            && exists(parsed.quoted()).await?
        {
            let (parsed, whole) = (parsed.quoted(), whole.quoted());
            Err(format!(
                "the name can mean {parsed} or {whole}; move the rows of one to the other, and drop it"
            ))?;
        }
        Ok(whole)
    }

    fn quoted(&self) -> String {
        let parts = self.schema.into_iter().chain([self.table]);
        parts.map(escape_identifier).collect::<Vec<_>>().join(".")
    }
}
