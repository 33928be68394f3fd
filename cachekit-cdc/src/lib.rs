//! Evicts cachekit entries by following the Postgres WAL or the MySQL binlog.
