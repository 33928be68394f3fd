//! Statements that the binlog holds as text: DDL, TRUNCATE, and writes from a client that does
//! not log rows. Their keys cannot be known, so one that may touch a followed table clears.

use super::catalog::Name;

const HARMLESS: [&str; 10] = [
    "begin",
    "commit",
    "rollback",
    "savepoint",
    "xa",
    "grant",
    "revoke",
    "analyze",
    "optimize",
    "flush",
];

/// Whether `sql`, run in the database `schema`, may change one of `tables` (by folded name).
pub(super) fn may_change(tables: &[Name], schema: &str, sql: &str) -> bool {
    let (schema, sql) = (schema.to_lowercase(), sql.to_lowercase());
    let mut words = sql.split_ascii_whitespace();
    match (words.next(), words.next()) {
        // Its rows were logged when it was prepared, and only now become visible.
        (Some("xa"), Some("commit")) => return true,
        (Some(verb), _) if HARMLESS.contains(&verb) => return false,
        _ => {}
    }
    let has = |word: &str| has_word(&sql, word);
    let ends_a_database = (has("drop") || has("replace")) && (has("database") || has("schema"));
    tables.iter().any(|name| match has(&name.schema) {
        true => ends_a_database || has(&name.table),
        false => schema == name.schema && has(&name.table),
    })
}

fn has_word(text: &str, word: &str) -> bool {
    let is_in_a_name = |letter: char| letter.is_alphanumeric() || letter == '_' || letter == '$';
    text.match_indices(word).any(|(at, _)| {
        !text[..at].ends_with(is_in_a_name) && !text[at + word.len()..].starts_with(is_in_a_name)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_statements_that_name_a_followed_table_count() {
        let tables = [Name {
            schema: "shop".into(),
            table: "products".into(),
        }];
        let cases = [
            ("shop", "TRUNCATE Products", true),
            (
                "shop",
                "/* migration */ ALTER TABLE `products` ADD x INT",
                true,
            ),
            (
                "",
                "RENAME TABLE shop.products TO shop.old, shop.new TO shop.products",
                true,
            ),
            ("", "DROP DATABASE IF EXISTS shop", true),
            ("", "XA COMMIT X'61',X'',1", true),
            ("other", "TRUNCATE products", false),
            ("shop", "TRUNCATE products_archive", false),
            ("shop", "ANALYZE TABLE products", false),
            ("shop", "SAVEPOINT products", false),
        ];
        for (schema, sql, expected) in cases {
            assert_eq!(may_change(&tables, schema, sql), expected, "{sql}");
        }
    }
}
