//! Parses durations in the formats that users and providers write.

use std::time::Duration;

/// humantime panics if the terms sum to exactly 2^64 seconds, which this many digits cannot reach.
const MAX_INTEGER_DIGITS: usize = 11;

/// Parses `500ms`, `1.5s`, `2h30m` or `2 hours`. Letter case is ignored, so `1M` is a minute.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let integers = text.split(char::is_alphabetic).filter_map(|number| number.split('.').next());
    if integers.flat_map(str::bytes).filter(u8::is_ascii_digit).count() > MAX_INTEGER_DIGITS {
        return None;
    }
    humantime::parse_duration(&text.to_lowercase()).ok()
}

/// Parses a duration with units, or a number of seconds.
pub fn parse_duration_or_seconds(text: &str) -> Option<Duration> {
    match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => parse_duration(text),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_case_insensitive() {
        for text in ["90s", "1.5m", "1m30s", "1M 30S", "90 Seconds", "90000ms"] {
            assert_eq!(parse_duration(text), Some(Duration::from_secs(90)), "{text}");
        }
    }

    #[test]
    fn number_without_unit_is_seconds_only_where_allowed() {
        assert_eq!(parse_duration("90"), None);
        assert_eq!(parse_duration_or_seconds("1.5"), Some(Duration::from_millis(1500)));
        assert_eq!(
            ["-1", "-1s", "inf", "NaN", "soon", ""].map(parse_duration_or_seconds),
            [None; 6]
        );
    }

    #[test]
    fn sum_that_overflows_is_rejected() {
        for text in ["18446744073709551615s 1000ms", "18 446 744 073 709 551 615s 0.5s 0.5s"] {
            assert_eq!(parse_duration_or_seconds(text), None, "{text}");
        }
        let precise = parse_duration("23h59m59.123456789s");
        assert_eq!(precise, Some(Duration::new(86_399, 123_456_789)));
    }
}
