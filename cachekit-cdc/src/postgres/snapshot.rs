//! Which transactions other connections can see.
//!
//! A commit reaches the WAL before it becomes visible: a moment earlier as a rule, and much
//! earlier while it waits for a synchronous standby.

use super::Postgres;
use crate::error::Error;

/// The log names transactions by 32 bits, which wrap around, so that is all that is compared.
pub(super) struct Snapshot {
    /// No transaction from this one on has ended.
    xmax: u32,
    running: Vec<u32>,
}

impl Snapshot {
    pub async fn take(source: &mut Postgres) -> Result<Self, Error> {
        let query = sqlx::query_scalar("SELECT pg_current_snapshot()::text");
        let text: String = query.fetch_one(&mut source.connection).await?;
        Self::parse(&text).ok_or_else(|| Error::unavailable("it sent an unreadable snapshot"))
    }

    /// Reads `xmin:xmax:running,running`.
    fn parse(text: &str) -> Option<Self> {
        let ids = text.split([':', ',']).skip(1).filter(|id| !id.is_empty());
        let mut ids = ids.map(|id| id.parse::<u64>().ok().map(|id| id as u32));
        Some(Self {
            xmax: ids.next()??,
            running: ids.collect::<Option<_>>()?,
        })
    }

    pub fn has_ended(&self, transaction: u32) -> bool {
        precedes(transaction, self.xmax) && !self.running.contains(&transaction)
    }

    pub fn all_have_ended_up_to(&self, newest: u32) -> bool {
        self.has_ended(newest) && !self.running.iter().any(|&id| precedes(id, newest))
    }
}

/// A transaction id that is newer than those of all open transactions.
pub(super) async fn new_transaction_id(source: &mut Postgres) -> Result<u32, Error> {
    let query = sqlx::query_scalar("SELECT pg_current_xact_id()::text::int8");
    let id: i64 = query.fetch_one(&mut source.connection).await?;
    Ok(id as u32)
}

fn precedes(one: u32, other: u32) -> bool {
    one.wrapping_sub(other).cast_signed() < 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn visibility_is_right_across_a_wraparound() {
        let snapshot = Snapshot::parse("4294967290:4294967306:4294967290,4294967300").unwrap();
        let ended =
            [4_294_967_289, 4_294_967_290, u32::MAX, 4, 9, 10].map(|id| snapshot.has_ended(id));
        assert_eq!(ended, [true, false, true, false, true, false]);
        assert!(!snapshot.all_have_ended_up_to(9));
        assert!(Snapshot::parse("10:10:").unwrap().all_have_ended_up_to(9));
    }
}
