//! The server's settings, the privileges, and the publication and slot that CDC keeps.

use sqlx::{AssertSqlSafe, FromRow};

use super::catalog::{Catalog, PUBLISH_GENERATED};
use super::{APPLICATION_NAME, Postgres};
use crate::error::{Error, Problem};

const OLDEST_VERSION: i32 = 13;

const SERVER: &str = "
    SELECT current_setting('server_version_num')::int4 / 10000 AS version,
        current_setting('wal_level') = 'logical' AS is_logical,
        current_setting('server_encoding') <> 'SQL_ASCII' AS has_encoding,
        current_setting('synchronous_standby_names') AS synchronous_standbys,
        current_setting('max_wal_senders')::int4 > 0 AS has_senders,
        current_setting('max_replication_slots')::int4 AS max_slots,
        s.slot_name IS NOT NULL OR current_setting('max_replication_slots')::int4
            > (SELECT count(*) FROM pg_replication_slots) AS has_room_for_slot,
        (s.confirmed_flush_lsn - '0/0')::int8 AS slot_position,
        coalesce(s.plugin = 'pgoutput' AND s.restart_lsn IS NOT NULL
            AND to_jsonb(s) ->> 'wal_status' IS DISTINCT FROM 'lost'
            AND to_jsonb(s) ->> 'invalidation_reason' IS NULL, false) AS slot_is_usable,
        CASE WHEN NOT pg_is_in_recovery() THEN (pg_current_wal_lsn() - '0/0')::int8 END AS wal_end,
        CASE WHEN NOT pg_is_in_recovery() THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) END AS timeline,
        quote_ident(current_user) AS role,
        rolsuper OR rolreplication OR EXISTS (
            SELECT FROM pg_roles WHERE rolname = 'rds_replication' AND pg_has_role(oid, 'USAGE')
        ) AS may_replicate,
        has_database_privilege(current_database(), 'CREATE') AS may_create,
        (extract(epoch FROM clock_timestamp()) * 1000000)::int8 AS now
    FROM pg_roles LEFT JOIN pg_replication_slots s ON s.slot_name = $1 WHERE rolname = current_user";

#[derive(FromRow)]
pub(super) struct Server {
    version: i32,
    is_logical: bool,
    pub has_encoding: bool,
    synchronous_standbys: String,
    has_senders: bool,
    max_slots: i32,
    has_room_for_slot: bool,
    pub slot_position: Option<i64>,
    pub slot_is_usable: bool,
    /// `None` on a standby, as is `timeline`.
    pub wal_end: Option<i64>,
    pub timeline: Option<String>,
    role: String,
    may_replicate: bool,
    may_create: bool,
    pub now: i64,
}

impl Server {
    pub fn is_supported(&self) -> bool {
        self.version >= OLDEST_VERSION
    }

    pub fn problems(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        let mut require = |holds: bool, fault: &str, fix: Option<String>| {
            if !holds {
                let message = fault.to_owned();
                problems.push(Problem { message, fix });
            }
        };
        let set = |setting: &str| {
            Some(format!(
                "ALTER SYSTEM SET {setting}; -- then restart Postgres"
            ))
        };
        require(self.is_supported(), "Postgres 13 or newer is needed", None);
        require(
            self.wal_end.is_some(),
            "this server is a standby; connect to the primary",
            None,
        );
        require(
            self.is_logical,
            "wal_level is not logical",
            set("wal_level = logical"),
        );
        require(
            self.has_senders,
            "max_wal_senders is 0",
            set("max_wal_senders = 10"),
        );
        let more_slots = self.max_slots.saturating_add(4);
        require(
            self.has_room_for_slot,
            "no replication slot is free",
            set(&format!("max_replication_slots = {more_slots}")),
        );
        require(
            self.may_replicate,
            "the user may not use replication",
            Some(format!("ALTER ROLE {} REPLICATION;", self.role)),
        );
        require(
            !would_wait_for_us(&self.synchronous_standbys),
            "synchronous_standby_names matches cachekit-cdc, so the application's commits would \
             wait for it; name the real standbys",
            Some(
                "ALTER SYSTEM SET synchronous_standby_names = 'your_standby';\n\
                 SELECT pg_reload_conf();"
                    .into(),
            ),
        );
        problems
    }
}

fn would_wait_for_us(standby_names: &str) -> bool {
    let mut names = standby_names.split([',', ' ', '(', ')', '"']);
    names.any(|name| name == "*" || name.eq_ignore_ascii_case(APPLICATION_NAME))
}

impl Catalog {
    /// The statements that bring the publication in line with the config.
    fn publishing(&self, server: &Server, name: &str) -> Vec<String> {
        let mut options =
            "publish = 'insert, update, delete, truncate', publish_via_partition_root = false"
                .to_owned();
        if server.version >= 18 {
            options = format!("{options}, {PUBLISH_GENERATED}");
        }
        let alter = |change: String| format!("ALTER PUBLICATION {name} {change};");
        let mut missing = self.publishable();
        let mut statements = Vec::new();
        match &self.publication {
            None => statements.push(format!("CREATE PUBLICATION {name} WITH ({options});")),
            Some(publication) => {
                if !publication.has_our_options {
                    statements.push(alter(format!("SET ({options})")));
                }
                for (oid, member) in &publication.members {
                    if !member.is_whole || missing.remove(oid).is_none() {
                        statements.push(alter(format!("DROP TABLE ONLY {}", member.name)));
                    }
                }
            }
        }
        let additions = missing.values();
        statements.extend(additions.map(|table| alter(format!("ADD TABLE ONLY {}", table.name))));
        statements
    }

    pub fn problem_with_publishing(&self, server: &Server, name: &str) -> Option<Problem> {
        let statements = self.publishing(server, name);
        let publication = self.publication.as_ref();
        let is_member = |oid| publication.is_some_and(|p| p.members.contains_key(oid));
        let permitted = publication.map_or(server.may_create, |p| p.is_owned)
            && (self.publishable().iter()).all(|(oid, table)| table.is_owned || is_member(oid));
        (!permitted && !statements.is_empty()).then(|| {
            Problem::new("the user may not publish the tables; run this as their owner")
                .fixed_by(statements.join("\n"))
        })
    }
}

impl Postgres {
    pub(super) async fn server(&mut self) -> Result<Server, Error> {
        let query = sqlx::query_as(SERVER).bind(&self.slot);
        Ok(query.fetch_one(&mut self.connection).await?)
    }

    /// The statements go as one transaction. Their locks do not block reads or writes of rows.
    pub(super) async fn publish(
        &mut self,
        catalog: &Catalog,
        server: &Server,
    ) -> Result<(), Error> {
        let statements = catalog.publishing(server, &self.slot).join("\n");
        if !statements.is_empty() {
            tracing::info!(statements, "updating the publication");
            self.execute(format!("SET LOCAL lock_timeout = '5s'; {statements}"))
                .await?;
        }
        Ok(())
    }

    /// An upgrade to Postgres 18 leaves this option off in an existing publication.
    pub(super) async fn publish_generated_columns(&mut self) -> Result<(), Error> {
        let is_off = "SELECT FROM pg_publication p WHERE pubname = $1 \
            AND to_jsonb(p) ->> 'pubgencols' = 'n' \
            AND pg_has_role(pubowner, 'USAGE') AND NOT pg_is_in_recovery()";
        let query = sqlx::query(is_off).bind(&self.slot);
        if query.fetch_optional(&mut self.connection).await?.is_some() {
            let statements = format!("ALTER PUBLICATION {} SET ({PUBLISH_GENERATED});", self.slot);
            tracing::info!(statements, "updating the publication");
            self.execute(statements).await?;
        }
        Ok(())
    }

    pub(super) async fn create_slot(&mut self) -> Result<(), Error> {
        let slot = &self.slot;
        tracing::info!(
            slot,
            "creating the replication slot, once the open transactions have ended"
        );
        self.execute(format!(
            "SELECT FROM pg_create_logical_replication_slot('{slot}', 'pgoutput')"
        ))
        .await
    }

    /// Says whether there was one.
    pub(super) async fn drop_slot(&mut self) -> Result<bool, Error> {
        let drop = "SELECT pg_drop_replication_slot(slot_name)::text FROM pg_replication_slots \
                    WHERE slot_name = $1";
        let query = sqlx::query(drop).bind(&self.slot);
        Ok(query.fetch_optional(&mut self.connection).await?.is_some())
    }

    /// Says whether there was one.
    pub(super) async fn drop_publication(&mut self) -> Result<bool, Error> {
        let query = sqlx::query("SELECT FROM pg_publication WHERE pubname = $1").bind(&self.slot);
        let exists = query.fetch_optional(&mut self.connection).await?.is_some();
        if exists {
            self.execute(format!("DROP PUBLICATION {}", self.slot))
                .await?;
        }
        Ok(exists)
    }

    /// Every name in `sql` is either the slot's or one that the server has quoted.
    async fn execute(&mut self, sql: String) -> Result<(), Error> {
        sqlx::raw_sql(AssertSqlSafe(sql))
            .execute(&mut self.connection)
            .await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_among_the_synchronous_standbys_is_noticed() {
        for names in ["*", "ANY 1 (*)", "FIRST 2 (a,*)", "a, \"Cachekit-CDC\""] {
            assert!(would_wait_for_us(names), "{names}");
        }
        for names in ["", "replica", "ANY 1 (a, b)"] {
            assert!(!would_wait_for_us(names), "{names}");
        }
    }
}
