//! The followed tables and their publication, as the system catalogs describe them now.

use std::collections::{BTreeMap, BTreeSet};

use sqlx::postgres::PgRow;
use sqlx::postgres::types::Oid;
use sqlx::{AssertSqlSafe, Error as SqlError, FromRow, PgConnection, Row as _};

use super::Postgres;
use super::column::Kind;
use crate::cell::Cell;
use crate::error::{Error, Problem};
use crate::rule::{Row, Rule, TableColumn, TableName};

/// From Postgres 18 on, a table's updates fail if its replica identity holds a stored generated
/// column and its publication lacks this option.
pub(super) const PUBLISH_GENERATED: &str = "publish_generated_columns = stored";

/// Each named table, and all of its partitions and children.
///
/// `revision` moves with any change to a column or to an enum's labels, even one that rewrites
/// the values and keeps the type.
const TABLES: &str = "
    WITH RECURSIVE tree (rule, oid, is_named) AS (
        SELECT rule, coalesce(to_regclass(exact), to_regclass(lower(exact)))::oid, true
        FROM unnest($1::text[]) WITH ORDINALITY AS named (exact, rule)
      UNION
        SELECT rule, inhrelid, false FROM tree JOIN pg_inherits ON inhparent = tree.oid
    )
    SELECT rule, c.oid, is_named, format('%I.%I', nspname, relname) AS name,
        relkind = 'p' AS is_partitioned, relkind IN ('r', 'p') AND relpersistence = 'p' AS is_logged,
        pg_has_role(relowner, 'USAGE') AS is_owned,
        EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND indimmediate) AS has_primary_key,
        columns.*
    FROM tree JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace
    LEFT JOIN pg_index i ON indrelid = c.oid AND indisvalid AND indimmediate
        AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END,
    LATERAL (
        SELECT coalesce(array_agg(attname::text ORDER BY attnum), '{}') AS names,
            coalesce(array_agg(atttypid ORDER BY attnum), '{}') AS types,
            coalesce(array_agg(attgenerated::text ORDER BY attnum), '{}') AS generated,
            coalesce(array_agg(relreplident = 'f' OR coalesce(
                attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1]), false
            ) ORDER BY attnum), '{}') AS in_identity,
            coalesce(sum(a.xmin::text::int8 + coalesce(
                (SELECT sum(e.xmin::text::int8) FROM pg_enum e WHERE enumtypid = atttypid), 0
            )), 0)::text AS revision
        FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    ) AS columns
    ORDER BY rule, is_named DESC, c.oid";

/// What is underneath each type, through any number of domains.
const TYPES: &str = "
    WITH RECURSIVE chain (start, oid) AS (
        SELECT oid, oid FROM unnest($1::oid[]) AS given (oid)
      UNION
        SELECT start, typbasetype FROM chain JOIN pg_type USING (oid) WHERE typtype = 'd'
    )
    SELECT start, typname::text, typtype = 'e', format_type(oid, NULL)
    FROM chain JOIN pg_type USING (oid) WHERE typtype <> 'd'";

/// Row filters, column lists and `pubgencols` are read through JSON because older servers lack them.
///
/// The revision shows a table or an option that was taken away and then put back.
const PUBLICATION: &str = "
    SELECT p.oid, pg_has_role(pubowner, 'USAGE') AS is_owned,
        pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot AS has_our_options,
        coalesce(to_jsonb(p) ->> 'pubgencols' = 'n', false) AS omits_generated,
        (p.xmin::text::int8 + coalesce(sum(r.oid::int8) OVER (), 0))::text AS revision,
        prrelid AS member, prrelid::regclass::text AS name,
        coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NULL AS is_whole
    FROM pg_publication p LEFT JOIN pg_publication_rel r ON prpubid = p.oid WHERE pubname = $1";

#[derive(Hash, PartialEq)]
pub(super) struct Catalog {
    /// For each rule, the table that it names and then that table's descendants.
    pub hierarchies: Vec<Vec<Table>>,
    pub kinds: BTreeMap<u32, Kind>,
    pub publication: Option<Publication>,
}

#[derive(Hash, PartialEq)]
pub(super) struct Table {
    pub oid: u32,
    /// Qualified, and quoted for SQL.
    pub name: String,
    pub is_owned: bool,
    is_partitioned: bool,
    is_logged: bool,
    has_primary_key: bool,
    columns: Vec<TableColumn<Kind>>,
    /// For each column, whether updates and deletes log its old value.
    in_identity: Vec<bool>,
    /// Postgres refuses updates to such a table once it is published.
    has_virtual_identity: bool,
    has_stored_generated_identity: bool,
    revision: String,
}

#[derive(FromRow, Hash, PartialEq)]
pub(super) struct Publication {
    oid: Oid,
    revision: String,
    pub is_owned: bool,
    pub has_our_options: bool,
    omits_generated: bool,
    #[sqlx(skip)]
    pub members: BTreeMap<u32, Member>,
}

#[derive(FromRow, Hash, PartialEq)]
pub(super) struct Member {
    pub name: String,
    /// It has no row filter and no column list.
    pub is_whole: bool,
}

type Types = BTreeMap<u32, (Kind, String)>;

impl Catalog {
    pub async fn read(source: &mut Postgres, rules: &[Rule]) -> Result<Self, Error> {
        let names: Vec<_> = rules.iter().map(|rule| qualified(&rule.table)).collect();
        let tables = sqlx::query(TABLES).bind(names);
        let rows = tables.fetch_all(&mut source.connection).await?;
        let types = read_types(source, &rows).await?;
        let mut hierarchies: Vec<Vec<Table>> = rules.iter().map(|_| Vec::new()).collect();
        for row in &rows {
            let ordinal: i64 = row.try_get("rule")?;
            if let Some(hierarchy) = hierarchies.get_mut((ordinal as usize).wrapping_sub(1)) {
                hierarchy.push(Table::from_row(row, &types)?);
            }
        }
        Ok(Self {
            hierarchies,
            kinds: types
                .into_iter()
                .map(|(id, (kind, _))| (id, kind))
                .collect(),
            publication: read_publication(source).await?,
        })
    }

    pub fn problems(&self, rules: &[Rule], publication: &str) -> Vec<Problem> {
        let mut problems = Vec::new();
        for (rule, hierarchy) in rules.iter().zip(&self.hierarchies) {
            let Some(named) = hierarchy.first() else {
                problems.push(rule.problem_with_table("does not exist"));
                continue;
            };
            problems.extend(rule.problems_with(&named.columns));
            problems.extend(leaves(hierarchy).filter_map(|table| table.problem(rule)));
        }
        if let Some(Table { name, .. }) = self.with_failing_updates() {
            let fault =
                format!("updates of {name} fail, because its generated columns are not published");
            let fix = format!("ALTER PUBLICATION {publication} SET ({PUBLISH_GENERATED});");
            problems.push(Problem::new(fault).fixed_by(fix));
        }
        problems
    }

    /// A table that needs [`PUBLISH_GENERATED`], if the publication lacks it.
    fn with_failing_updates(&self) -> Option<&Table> {
        self.publication.as_ref().filter(|p| p.omits_generated)?;
        let mut tables = self.hierarchies.iter().flat_map(|tables| leaves(tables));
        tables.find(|table| table.has_stored_generated_identity)
    }

    /// The tables that belong in the publication. Publishing one that has no replica identity
    /// would make the application's own updates fail.
    pub fn publishable(&self) -> BTreeMap<u32, &Table> {
        let mut tables = Vec::new();
        for hierarchy in &self.hierarchies {
            match hierarchy.first() {
                // Only a primary key promises that future partitions will have an identity too.
                Some(root)
                    if root.is_partitioned
                        && root.has_primary_key
                        && leaves(hierarchy).all(Table::is_safe_to_publish) =>
                {
                    tables.push(root);
                }
                _ => tables.extend(leaves(hierarchy).filter(|table| table.is_safe_to_publish())),
            }
        }
        tables.into_iter().map(|table| (table.oid, table)).collect()
    }

    /// A followed table whose changes do not reach the log, if there is one.
    pub fn unpublished(&self) -> Option<&Table> {
        let is_published = |table: &Table| {
            let publication = self.publication.as_ref().filter(|p| p.has_our_options);
            let member = publication.and_then(|p| p.members.get(&table.oid));
            member.is_some_and(|member| member.is_whole)
        };
        self.hierarchies.iter().find_map(|hierarchy| {
            let root = hierarchy.first()?;
            let through_root = root.is_partitioned && is_published(root);
            leaves(hierarchy).find(|leaf| !(leaf.is_logged && (through_root || is_published(leaf))))
        })
    }
}

/// The tables of a hierarchy that hold rows.
fn leaves(hierarchy: &[Table]) -> impl Iterator<Item = &Table> {
    hierarchy.iter().filter(|table| !table.is_partitioned)
}

impl Table {
    fn from_row(row: &PgRow, types: &Types) -> Result<Self, SqlError> {
        let names: Vec<String> = row.try_get("names")?;
        let type_ids: Vec<Oid> = row.try_get("types")?;
        let generated: Vec<String> = row.try_get("generated")?;
        let in_identity: Vec<bool> = row.try_get("in_identity")?;
        let columns = names.into_iter().zip(type_ids).zip(&generated);
        let columns = columns.map(|((name, Oid(id)), generated)| {
            let (kind, type_name) = types.get(&id).cloned().unwrap_or_default();
            TableColumn {
                name,
                type_name,
                kind,
                logged: generated.is_empty(),
            }
        });
        let identity_has = |kind: &str| {
            let mut each = generated.iter().zip(&in_identity);
            each.any(|(generated, in_identity)| generated == kind && *in_identity)
        };
        Ok(Self {
            oid: row.try_get::<Oid, _>("oid")?.0,
            name: row.try_get("name")?,
            is_owned: row.try_get("is_owned")?,
            is_partitioned: row.try_get("is_partitioned")?,
            is_logged: row.try_get("is_logged")?,
            has_primary_key: row.try_get("has_primary_key")?,
            columns: columns.collect(),
            has_virtual_identity: identity_has("v"),
            has_stored_generated_identity: identity_has("s"),
            in_identity,
            revision: row.try_get("revision")?,
        })
    }

    pub async fn sample(
        &self,
        rule: &Rule,
        connection: &mut PgConnection,
    ) -> Result<Option<Row>, Error> {
        let indexes = rule.indexes_in(&self.columns);
        let selected = self.columns.iter().enumerate().map(|(index, column)| {
            match indexes.cells.contains(&Some(index)) {
                true => quoted(&column.name),
                false => "NULL".to_owned(),
            }
        });
        let selected = selected.collect::<Vec<_>>().join(", ");
        let sql = format!("SELECT {selected} FROM {} LIMIT 1", self.name);
        // A statement that is not prepared gives values as text, as pgoutput does.
        let rows = sqlx::raw_sql(AssertSqlSafe(sql))
            .fetch_all(connection)
            .await?;
        Ok(rows.first().map(|row| {
            let cell = |index: usize| match row.try_get_unchecked(index).ok()? {
                Some(text) => self.columns[index].kind.cell(text),
                None => Some(Cell::null()),
            };
            rule.row(&indexes, cell, |_| None)
        }))
    }

    fn is_safe_to_publish(&self) -> bool {
        self.is_logged && self.in_identity.contains(&true) && !self.has_virtual_identity
    }

    fn problem(&self, rule: &Rule) -> Option<Problem> {
        let (name, line) = (&self.name, rule.line);
        let problem = |fault: &str| Problem::new(format!("config line {line}: {name} {fault}"));
        if !self.is_logged {
            return Some(problem(
                "is a view or an unlogged or foreign table, whose changes are not in the WAL",
            ));
        }
        if self.has_virtual_identity {
            return Some(problem(
                "has a virtual generated column in its replica identity, so publishing it would \
                 make its updates fail",
            ));
        }
        let indexes = rule.indexes_in(&self.columns);
        let needed = indexes.cells.into_iter().flatten().chain(indexes.version);
        let lacking: Vec<_> = needed
            .filter(|&index| self.in_identity.get(index) != Some(&true))
            .map(|index| self.columns[index].name.as_str())
            .collect();
        let fault = if !self.is_safe_to_publish() {
            "has no replica identity, so publishing it would make its updates fail".to_owned()
        } else if !lacking.is_empty() {
            let lacking = lacking.join(", ");
            format!("does not log the old value of {lacking} when a row is updated or deleted")
        } else {
            return None;
        };
        Some(problem(&fault).fixed_by(format!("ALTER TABLE {name} REPLICA IDENTITY FULL;")))
    }
}

async fn read_types(source: &mut Postgres, tables: &[PgRow]) -> Result<Types, SqlError> {
    let mut ids = BTreeSet::new();
    for row in tables {
        ids.extend(row.try_get::<Vec<Oid>, _>("types")?.iter().map(|id| id.0));
    }
    let query = sqlx::query_as(TYPES).bind(ids.into_iter().map(Oid).collect::<Vec<_>>());
    let rows: Vec<(Oid, String, bool, String)> = query.fetch_all(&mut source.connection).await?;
    let types = rows.into_iter();
    Ok(types
        .map(|(Oid(id), base, is_enum, shown)| (id, (Kind::of(&base, is_enum), shown)))
        .collect())
}

async fn read_publication(source: &mut Postgres) -> Result<Option<Publication>, SqlError> {
    let query = sqlx::query(PUBLICATION).bind(&source.slot);
    let rows = query.fetch_all(&mut source.connection).await?;
    let Some(mut publication) = rows.first().map(Publication::from_row).transpose()? else {
        return Ok(None);
    };
    for row in &rows {
        if let Some(Oid(table)) = row.try_get("member")? {
            publication.members.insert(table, Member::from_row(row)?);
        }
    }
    Ok(Some(publication))
}

fn qualified(table: &TableName) -> String {
    let parts = table.schema.iter().chain([&table.name]);
    parts.map(|part| quoted(part)).collect::<Vec<_>>().join(".")
}

fn quoted(identifier: &str) -> String {
    format!("\"{}\"", identifier.replace('"', "\"\""))
}
