//! The SQL of the table `cache_invalidation`.
//!
//! Relays keep no position and take no locks: each reads whatever is due, evicts it and then
//! finishes it. So the order of commits cannot hide a row, and no relay can hold up another. The
//! price is that two relays may evict the same row, which does no harm.

use super::Store;
use super::store::DueRow;
use crate::settings::LONGEST;

/// How many rows are evicted and finished together. MariaDB turns a list of 1,000 ids into a join.
pub(super) const BATCH_ROWS: usize = 999;
/// The extra row shows whether the last batch ends where a commit does.
pub(super) const READ_ROWS: usize = 4 * BATCH_ROWS + 1;

/// Cuts one read into batches between commits, whose rows share a time. If a commit's keys were
/// evicted apart, the load of one could copy another's old value.
///
/// The end of a full read is left for the next, since its last commit may have more rows.
pub(super) fn batches(mut rows: &[DueRow]) -> impl Iterator<Item = &[DueRow]> {
    let is_everything = rows.len() < READ_ROWS;
    std::iter::from_fn(move || {
        let length = match rows.get(BATCH_ROWS) {
            Some(next) => match rows.partition_point(|row| row.due_at_ms < next.due_at_ms) {
                0 => BATCH_ROWS,
                earlier => earlier.min(BATCH_ROWS),
            },
            None if is_everything && !rows.is_empty() => rows.len(),
            None => return None,
        };
        rows.split_off(..length)
    })
}

pub(super) fn schema<DB: Store>() -> String {
    format!(
        "CREATE TABLE IF NOT EXISTS cache_invalidation (
    id {id},
    namespace {namespace} NOT NULL,
    evictions {text} NOT NULL,
    again_after_ms BIGINT,
    due_at_ms BIGINT NOT NULL DEFAULT ({now}),
    CONSTRAINT cache_invalidation_due UNIQUE (namespace, due_at_ms, id)
){options};
",
        id = DB::ID_TYPE,
        namespace = DB::NAMESPACE_TYPE,
        text = DB::TEXT_TYPE,
        now = DB::NOW_MS,
        options = DB::TABLE_OPTIONS,
    )
}

/// Fails unless the table is there with all its columns.
pub(super) async fn probe<DB: Store>(connection: &mut DB::Connection) -> sqlx::Result<()> {
    let sql = "SELECT id, namespace, evictions, again_after_ms, due_at_ms \
        FROM cache_invalidation WHERE 1 = 0";
    DB::execute(connection, sql.to_owned()).await
}

/// Selects some of one namespace's due rows, oldest first.
pub(super) fn select_due<DB: Store>(namespace: &str) -> String {
    format!(
        "SELECT id, due_at_ms, {now}, again_after_ms, evictions FROM cache_invalidation \
         WHERE namespace = {namespace} AND due_at_ms <= {now} ORDER BY due_at_ms LIMIT {limit}",
        now = DB::NOW_MS,
        namespace = DB::namespace_term(namespace),
        limit = DB::limit(READ_ROWS),
    )
}

/// The statements that finish evicted rows: a double delete is put off, and any other is deleted.
pub(super) fn finish<DB: Store>(rows: &[DueRow]) -> Vec<String> {
    // The delay counts from now, which is surely after the commit.
    let put_off = matching(rows, true).map(|rows| {
        format!(
            "{update} SET due_at_ms = {now} + CASE WHEN again_after_ms BETWEEN 0 AND {longest} \
             THEN again_after_ms ELSE 0 END, again_after_ms = NULL \
             WHERE {rows} AND again_after_ms IS NOT NULL",
            update = DB::UPDATE,
            now = DB::NOW_MS,
            longest = LONGEST.as_millis(),
        )
    });
    let delete = matching(rows, false).map(|rows| format!("{} WHERE {rows}", DB::DELETE));
    put_off.into_iter().chain(delete).collect()
}

/// The condition that finds these rows again.
///
/// A database that restarts or fails over may give an id out again, but only to a later row: hence
/// the time. The range and the `+ 0` keep Postgres on the primary key when its statistics are stale.
fn matching(rows: &[DueRow], evicts_again: bool) -> Option<String> {
    let read_at = rows.first()?.now_ms;
    let rows = rows.iter().filter(|row| row.evicts_again == evicts_again);
    let ids = rows.map(|row| row.id);
    let (first, last) = (ids.clone().min()?, ids.clone().max()?);
    let ids = ids.map(|id| id.to_string()).collect::<Vec<_>>().join(",");
    Some(format!(
        "id IN ({ids}) AND id BETWEEN {first} AND {last} AND due_at_ms + 0 <= {read_at}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batch_lengths(commits: &[usize]) -> Vec<usize> {
        let times = (0..).zip(commits);
        let times = times.flat_map(|(time, rows)| std::iter::repeat_n(time, *rows));
        let row = |due_at_ms| DueRow {
            id: 0,
            due_at_ms,
            now_ms: 0,
            evicts_again: false,
            evictions: Vec::new(),
        };
        let read: Vec<_> = times.take(READ_ROWS).map(row).collect();
        batches(&read).map(<[_]>::len).collect()
    }

    #[test]
    fn only_a_statement_larger_than_a_batch_is_cut() {
        assert_eq!(batch_lengths(&[998, 2, 3]), [998, 5]);
        assert_eq!(batch_lengths(&[900; 5]), [900; 4]);
        assert_eq!(batch_lengths(&[5000]), [BATCH_ROWS; 4]);
    }
}
