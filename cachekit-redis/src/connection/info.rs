//! The text that `INFO` and `CLUSTER INFO` return.

use redis::{FromRedisValue, ParsingError, Value};

pub(crate) struct Info(String);

impl Info {
    pub fn get(&self, field: &str) -> Option<&str> {
        let mut lines = self.0.lines();
        lines.find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))
    }

    pub fn is_replica(&self) -> bool {
        matches!(self.get("role"), Some("slave" | "replica"))
    }
}

impl FromRedisValue for Info {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        String::from_redis_value(value).map(Self)
    }
}
