//! Durations as people write them: `500ms`, `10m`, `1h30m`.

/// Each unit in milliseconds, largest first.
const UNITS: [(&str, u64); 5] = [
    ("d", 86_400_000),
    ("h", 3_600_000),
    ("m", 60_000),
    ("s", 1_000),
    ("ms", 1),
];

const MALFORMED: &str =
    "expected whole numbers with units, largest first, such as \"500ms\" or \"1h30m\"";
const TOO_LONG: &str = "this duration is too long to represent";

/// The milliseconds in `text`, or a message for the user.
pub fn parse_millis(text: &str) -> Result<u64, String> {
    let mut rest = text.trim();
    let mut total = 0_u64;
    let mut previous_scale = u64::MAX;
    loop {
        let (digits, after) = split_while(rest, |c| c.is_ascii_digit());
        if digits.is_empty() {
            return Err(MALFORMED.into());
        }
        let count: u64 = digits.parse().map_err(|_| TOO_LONG)?;
        let (unit, after) = split_while(after.trim_start(), char::is_alphabetic);
        let scale = match UNITS.iter().find(|(name, _)| *name == unit) {
            Some(&(_, scale)) if scale < previous_scale => scale,
            None if !unit.is_empty() => {
                return Err(format!(
                    "unknown unit {unit:?}: use `ms`, `s`, `m`, `h` or `d`"
                ));
            }
            None if after.is_empty() => {
                return Err(format!(
                    "a duration needs a unit: write \"{count}ms\", \"{count}s\", \"{count}m\", \"{count}h\" or \"{count}d\""
                ));
            }
            _ => return Err(MALFORMED.into()),
        };
        total = count
            .checked_mul(scale)
            .and_then(|millis| total.checked_add(millis))
            .ok_or(TOO_LONG)?;
        previous_scale = scale;
        rest = after.trim_start();
        if rest.is_empty() {
            return Ok(total);
        }
    }
}

fn split_while(text: &str, keep: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !keep(c)).unwrap_or(text.len()))
}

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
            assert_eq!(parse_millis(text), Ok(millis));
        }
    }

    #[test]
    fn each_mistake_is_named() {
        for (text, error) in [
            ("10", "needs a unit: write \"10ms\""),
            ("1h30", "needs a unit: write \"30ms\""),
            ("10min", "unknown unit \"min\""),
            ("", MALFORMED),
            ("-1s", MALFORMED),
            ("1.5s", MALFORMED),
            ("1s1m", MALFORMED),
            ("1s1s", MALFORMED),
            ("999999999999999d", TOO_LONG),
            ("99999999999999999999ms", TOO_LONG),
        ] {
            assert!(parse_millis(text).unwrap_err().contains(error), "{text}");
        }
    }
}
