//! The SQL that `init` installs, and the statements that call it.
//!
//! The rules are in functions because the server keeps their plans. A client's own prepared
//! statements would not survive a pooler. Each function starts with `#variable_conflict`, because the
//! table may have the name of one of its variables.

use lease_core::Error;

/// The table that the SQL files are written for.
pub(crate) const DEFAULT_TABLE: &str = "public.leasehold";
/// The format of the table and its rows.
pub(crate) const FORMAT: u64 = 1;
/// PostgreSQL cuts names at 63 bytes, and the functions' names are the table's with a suffix.
const LONGEST_NAME: usize = 48;

const FILES: [&str; 5] = [
    include_str!("table.sql"),
    include_str!("server.sql"),
    include_str!("notify.sql"),
    include_str!("write.sql"),
    include_str!("read.sql"),
];

/// A new table has forgotten nobody, so it grants at once.
const FINISH: &str = "
    SELECT public.leasehold_update_server();
    UPDATE public.leasehold SET since = 0 WHERE name = '' AND current_setting('leasehold.is_new')::boolean";

/// Two `init`s at once would collide in the catalogue.
const BEGIN: &str = "
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    SET LOCAL synchronous_commit = on;
    SELECT pg_advisory_xact_lock(hashtext('public.leasehold'), 0);
    SELECT set_config('leasehold.is_new', (to_regclass('public.leasehold') IS NULL)::text, true);
";

/// Creates the default table and its functions, in one transaction.
pub(crate) fn init() -> String {
    [BEGIN, &FILES.concat(), FINISH].concat()
}

/// A table's name with its schema. Both have only plain characters, so they are safe to put in SQL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Table {
    schema: String,
    name: String,
}

impl Table {
    /// The schema is never left to `search_path`, by which two roles could get different tables.
    pub(crate) fn new(table: &str) -> Result<Self, Error> {
        let (schema, name) = table.split_once('.').unwrap_or(("public", table));
        let is_plain = |part: &str| {
            part.len() <= LONGEST_NAME
                && part.starts_with(|c: char| c.is_ascii_lowercase() || c == '_')
                && part.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '_'))
        };
        if !is_plain(schema) || !is_plain(name) {
            return Err(Error::invalid(format!(
                "the table must be NAME or SCHEMA.NAME, each of up to {LONGEST_NAME} lower-case \
                 letters, digits and '_', and not starting with a digit"
            )));
        }
        Ok(Self { schema: schema.into(), name: name.into() })
    }

    /// `sql`, which is written for the default table, for this one.
    pub(crate) fn adapt(&self, sql: &str) -> String {
        let Self { schema, name } = self;
        let sql = sql.replace("INDEX leasehold_waiters", &format!("INDEX {name}_waiters"));
        // The schema or the name may be a reserved word, but the name with a suffix is not.
        let (table, stem) = (format!(r#""{schema}"."{name}""#), self.stem());
        let mut parts = sql.split(DEFAULT_TABLE);
        let first = parts.next().unwrap_or_default().to_owned();
        parts.fold(first, |sql, rest| {
            sql + if rest.starts_with('_') { &stem } else { &table } + rest
        })
    }

    /// What its functions' names start with. Outside PL/pgSQL this also names the table.
    pub(crate) fn stem(&self) -> String {
        format!("{}.{}", self.quoted_schema(), self.name)
    }

    /// Any schema but the default one may be a reserved word.
    fn quoted_schema(&self) -> String {
        match &*self.schema {
            "public" => self.schema.clone(),
            schema => format!(r#""{schema}""#),
        }
    }

    /// The least that a client's role needs.
    pub(crate) fn requirements(&self) -> String {
        let (schema, table) = (self.quoted_schema(), self.stem());
        format!(
            "-- First run `lease init` as a role that may create tables in the schema {schema}.\n\
             CREATE ROLE leasehold LOGIN PASSWORD 'PASSWORD';\n\
             GRANT USAGE ON SCHEMA {schema} TO leasehold;\n\
             GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO leasehold;\n\
             -- Only on a server with standbys, to see whether they still follow it.\n\
             GRANT pg_read_all_stats TO leasehold;\n"
        )
    }
}

impl std::fmt::Display for Table {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}
