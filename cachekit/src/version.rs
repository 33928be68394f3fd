//! Row versions, which keep a lagging replica's old rows out of the cache.

use std::fmt;
use std::time::SystemTime;

/// The version of a row: a counter, or a timestamp in microseconds since 1970.
///
/// It converts from the integer types, [`SystemTime`] and, with the feature of the same name, the
/// timestamps of `chrono`, `time` and `jiff`. Anything below zero counts as zero.
///
/// Prefer a counter. A timestamp taken when a transaction began (Postgres's `now()`) does not
/// follow the order of commits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version(u64);

impl Version {
    /// The version as a number.
    pub const fn get(self) -> u64 {
        self.0
    }

    fn saturating(number: i128) -> Self {
        Self(u64::try_from(number.max(0)).unwrap_or(u64::MAX))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

macro_rules! from_integers {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Version {
            fn from(number: $integer) -> Self {
                Self::saturating(number as i128)
            }
        }
    )*};
}

from_integers!(u8, u16, u32, u64, usize, i8, i16, i32, i64, isize);

impl From<SystemTime> for Version {
    fn from(time: SystemTime) -> Self {
        let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH);
        Self::saturating(since_epoch.unwrap_or_default().as_micros() as i128)
    }
}

#[cfg(feature = "chrono")]
impl<Zone: chrono::TimeZone> From<chrono::DateTime<Zone>> for Version {
    fn from(time: chrono::DateTime<Zone>) -> Self {
        time.timestamp_micros().into()
    }
}

#[cfg(feature = "chrono")]
impl From<chrono::NaiveDateTime> for Version {
    fn from(time: chrono::NaiveDateTime) -> Self {
        time.and_utc().into()
    }
}

#[cfg(feature = "time")]
impl From<time::OffsetDateTime> for Version {
    fn from(time: time::OffsetDateTime) -> Self {
        Self::saturating(time.unix_timestamp_nanos() / 1000)
    }
}

#[cfg(feature = "time")]
impl From<time::PrimitiveDateTime> for Version {
    fn from(time: time::PrimitiveDateTime) -> Self {
        time.assume_utc().into()
    }
}

#[cfg(feature = "jiff")]
impl From<jiff::Timestamp> for Version {
    fn from(time: jiff::Timestamp) -> Self {
        time.as_microsecond().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn integers_keep_their_order_at_both_ends() {
        assert_eq!(Version::from(-1).get(), 0);
        assert_eq!(Version::from(u64::MAX).get(), u64::MAX);
        assert!(Version::from((1_i64 << 53) + 1) > Version::from(1_i64 << 53));
    }

    #[test]
    fn every_timestamp_type_counts_microseconds() {
        let micros = 1_700_000_000_123_456_i64;
        let expected = Version::from(micros);
        let system = SystemTime::UNIX_EPOCH + Duration::from_micros(expected.get());
        assert_eq!(Version::from(system), expected);
        #[cfg(feature = "chrono")]
        {
            let time = chrono::DateTime::from_timestamp_micros(micros).unwrap();
            assert_eq!(Version::from(time), expected);
            assert_eq!(Version::from(time.naive_utc()), expected);
        }
        #[cfg(feature = "time")]
        assert_eq!(Version::from(time::OffsetDateTime::from(system)), expected);
        #[cfg(feature = "jiff")]
        assert_eq!(
            Version::from(jiff::Timestamp::from_microsecond(micros).unwrap()),
            expected
        );
    }
}
