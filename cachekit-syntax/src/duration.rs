//! Durations as people write them: `500ms`, `10m`, `1h30m`.

use std::fmt;
use std::time::Duration;

/// Each unit in milliseconds, largest first.
const UNITS: [(&str, u64); 5] = [
    ("d", 86_400_000),
    ("h", 3_600_000),
    ("m", 60_000),
    ("s", 1_000),
    ("ms", 1),
];

/// Why a text is not a duration.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DurationError {
    /// A number with nothing after it.
    NoUnit(u64),
    /// A unit other than `ms`, `s`, `m`, `h` and `d`.
    UnknownUnit(String),
    /// Not whole numbers with units in descending order.
    Malformed,
    /// More milliseconds than a `u64` holds.
    TooLong,
}

/// Parses whole numbers that each have a unit, largest unit first.
///
/// ```
/// # use std::time::Duration;
/// assert_eq!(cachekit_syntax::parse_duration("1m30s"), Ok(Duration::from_secs(90)));
/// ```
pub fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    let mut rest = text.trim();
    let mut total = 0_u64;
    let mut previous_scale = u64::MAX;
    loop {
        let (digits, after) = split_while(rest, |c| c.is_ascii_digit());
        if digits.is_empty() {
            return Err(DurationError::Malformed);
        }
        let count: u64 = digits.parse().map_err(|_| DurationError::TooLong)?;
        let (unit, after) = split_while(after.trim_start(), char::is_alphabetic);
        let scale = match UNITS.iter().find(|(name, _)| *name == unit) {
            Some(&(_, scale)) if scale < previous_scale => scale,
            None if !unit.is_empty() => return Err(DurationError::UnknownUnit(unit.to_owned())),
            None if after.is_empty() => return Err(DurationError::NoUnit(count)),
            _ => return Err(DurationError::Malformed),
        };
        total = count
            .checked_mul(scale)
            .and_then(|millis| total.checked_add(millis))
            .ok_or(DurationError::TooLong)?;
        previous_scale = scale;
        rest = after.trim_start();
        if rest.is_empty() {
            return Ok(Duration::from_millis(total));
        }
    }
}

fn split_while(text: &str, keep: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !keep(c)).unwrap_or(text.len()))
}

impl fmt::Display for DurationError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoUnit(count) => write!(
                f,
                "a duration needs a unit: write \"{count}ms\", \"{count}s\", \"{count}m\", \"{count}h\" or \"{count}d\""
            ),
            Self::UnknownUnit(unit) => {
                write!(f, "unknown unit {unit:?}: use `ms`, `s`, `m`, `h` or `d`")
            }
            Self::Malformed => f.write_str(
                "expected whole numbers with units, largest first, such as \"500ms\" or \"1h30m\"",
            ),
            Self::TooLong => f.write_str("this duration is too long to represent"),
        }
    }
}

impl std::error::Error for DurationError {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_unit_and_their_sums_parse() {
        for (text, millis) in [
            ("500ms", 500),
            ("3s", 3_000),
            ("10m", 600_000),
            ("1h30m", 5_400_000),
            (" 1d 2 h ", 93_600_000),
            ("0s", 0),
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)));
        }
    }

    #[test]
    fn each_mistake_is_named() {
        for (text, error) in [
            ("10", DurationError::NoUnit(10)),
            ("1h30", DurationError::NoUnit(30)),
            ("10min", DurationError::UnknownUnit("min".into())),
            ("", DurationError::Malformed),
            ("-1s", DurationError::Malformed),
            ("1.5s", DurationError::Malformed),
            ("1s1m", DurationError::Malformed),
            ("1s1s", DurationError::Malformed),
            ("999999999999999d", DurationError::TooLong),
            ("99999999999999999999ms", DurationError::TooLong),
        ] {
            assert_eq!(parse_duration(text), Err(error), "{text}");
        }
    }
}
