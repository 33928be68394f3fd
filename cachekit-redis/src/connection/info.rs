//! The replies in which a server describes itself.

use crate::resp::Value;

/// The text that `INFO` and `CLUSTER INFO` return.
pub(crate) struct Info(String);

impl Info {
    pub fn new(reply: &Value) -> Option<Self> {
        match reply {
            Value::String(text) => Some(Self(String::from_utf8_lossy(text).into())),
            _ => None,
        }
    }

    pub fn get(&self, field: &str) -> Option<&str> {
        let mut lines = self.0.lines();
        lines.find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
    }

    /// The product's name and its own version.
    pub fn product(&self) -> (&'static str, &str) {
        let products = [
            ("Valkey", "valkey_version"),
            ("Dragonfly", "dragonfly_version"),
            ("Kvrocks", "kvrocks_version"),
            ("Garnet", "garnet_version"),
            ("Redis", "redis_version"),
        ];
        let mut products = products.into_iter();
        let found = products.find_map(|(name, field)| Some((name, self.get(field)?)));
        found.unwrap_or(("Redis", ""))
    }

    /// The release of Redis that the server is, or claims to match.
    pub fn redis_version(&self) -> Vec<u32> {
        numbers(self.get("redis_version").unwrap_or_default())
    }

    /// Other products may claim an older release than their commands are from.
    pub fn is_too_old(&self) -> bool {
        let version = self.redis_version();
        self.product().0 == "Redis" && !version.is_empty() && version[..] < [6, 2][..]
    }

    /// Whether `SET` takes `IFEQ`.
    pub fn has_ifeq(&self) -> bool {
        let (product, version) = self.product();
        let version = numbers(version);
        match product {
            "Redis" => version[..] >= [8, 4][..],
            "Valkey" => version[..] >= [8, 1][..],
            _ => false,
        }
    }

    pub fn replication_id(&self) -> Option<&str> {
        self.id("master_replid")
    }

    pub fn was_promoted(&self) -> bool {
        self.id("master_replid2").is_some()
    }

    /// Zeros stand for none.
    fn id(&self, field: &str) -> Option<&str> {
        self.get(field).filter(|id| id.contains(|c| c != '0'))
    }

    pub fn is_replica(&self) -> bool {
        matches!(self.get("role"), Some("slave" | "replica"))
    }
}

fn numbers(version: &str) -> Vec<u32> {
    version.split('.').map_while(|n| n.parse().ok()).collect()
}
