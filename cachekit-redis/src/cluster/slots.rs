//! The reply to `CLUSTER SLOTS`.

use redis::{FromRedisValue, Value};

use crate::url::Address;

/// Each range is its first slot, its last, its primary and its replicas.
pub(crate) type Ranges = Vec<Vec<Value>>;

/// The nodes that serve slots. One that does not know its own host shares that of `asked`.
pub(crate) fn primaries(ranges: &Ranges, asked: &Address) -> Vec<Address> {
    let mut primaries: Vec<_> = ranges.iter().filter_map(|r| owner(r, asked)).collect();
    primaries.sort();
    primaries.dedup();
    primaries
}

fn owner(range: &[Value], asked: &Address) -> Option<Address> {
    let [host, port, ..] = range.get(2)?.as_sequence()? else {
        return None;
    };
    let port = u16::from_redis_value_ref(port).ok()?;
    let host = String::from_redis_value_ref(host).ok();
    let host = match (host.filter(|host| !host.is_empty()), asked) {
        (Some(host), _) => host,
        (None, Address::Tcp { host, .. }) => host.clone(),
        (None, Address::Unix(_)) => return None,
    };
    Some(Address::Tcp { host, port })
}
