//! Parses decimal numbers from the configuration, the command line and spreadsheets.

use itertools::Itertools;
use rust_decimal::Decimal;

/// Pairs of thousands separator and decimal separator.
const LOCALES: [(char, char); 5] = [('.', ','), (' ', ','), (',', '.'), (' ', '.'), ('\'', '.')];

/// The notations that [`parse_number`] accepts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NumberSyntax {
    /// `-1234.5` or `1_234.5`. More digits than a [`Decimal`] holds are an error.
    Plain,
    /// `Plain`, or with an exponent: `1.2345e3`.
    Scientific,
    /// `Plain`, or with commas between thousands: `1,234.5`, but not `0,750`.
    Grouped,
    /// `Scientific` with `.` or `,` as the decimal separator, and `-` or `−` as the sign. Excess
    /// digits are rounded.
    DecimalComma,
    /// `DecimalComma`, or with the separators of a common locale: `1.234,5` or `1'234.5`.
    AnyLocale,
}

/// Each message completes a sentence whose subject is the number's text.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum NumberError {
    #[error("is not a number; write it like 5 or 0.75, with no symbol or thousands separator")]
    NotANumber,
    #[error("could be {0} or {1}; write one of those")]
    Ambiguous(Decimal, Decimal),
    #[error("has more than {0} decimal places")]
    TooPrecise(u32),
    #[error("is larger than {0}")]
    TooLarge(i64),
}

/// Parses `text`, which must be trimmed. The result has no trailing zeros.
pub fn parse_number(text: &str, syntax: NumberSyntax) -> Result<Decimal, NumberError> {
    let number = match syntax {
        NumberSyntax::Plain => Decimal::from_str_exact(text).ok(),
        NumberSyntax::Scientific => {
            Decimal::from_str_exact(text).or_else(|_| Decimal::from_scientific(text)).ok()
        }
        NumberSyntax::Grouped => {
            let (integer, fraction) = text.split_at(text.find('.').unwrap_or(text.len()));
            Decimal::from_str_exact(&(integer.replace(',', "") + fraction))
                .ok()
                .filter(|_| has_valid_grouping(integer.trim_start_matches(['-', '+']), ','))
        }
        NumberSyntax::DecimalComma => {
            let text = text.replace('−', "-").replace(',', ".");
            text.parse().or_else(|_| Decimal::from_scientific(&text)).ok()
        }
        NumberSyntax::AnyLocale => {
            let ungrouped = parse_number(text, NumberSyntax::DecimalComma);
            return match parse_in_each_locale(text)[..] {
                [first, second, ..] if text.contains(',') => {
                    Err(NumberError::Ambiguous(first, second))
                }
                [grouped] => ungrouped.or(Ok(grouped)),
                _ => ungrouped,
            };
        }
    };
    number.map(|number| number.normalize()).ok_or(NumberError::NotANumber)
}

/// Returns whether `text` is a number with a comma as its decimal or thousands separator.
pub fn is_number_with_comma(text: &str) -> bool {
    text.contains(',') && !parse_in_each_locale(text).is_empty()
}

/// Returns the values that `text` has in those [`LOCALES`] in which it is valid.
fn parse_in_each_locale(text: &str) -> Vec<Decimal> {
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let parse_in_locale = |(separator, decimal_separator): (char, char)| {
        let (integer, fraction) = text.split_once(decimal_separator).unwrap_or((text, "0"));
        let unsigned = integer.trim_start_matches(['-', '−']);
        let is_valid = has_valid_grouping(unsigned, separator)
            && unsigned.split(separator).chain([fraction]).all(is_digits);
        let ungrouped = is_valid.then(|| integer.replace(separator, "") + "." + fraction)?;
        parse_number(&ungrouped, NumberSyntax::DecimalComma).ok()
    };
    LOCALES.into_iter().filter_map(parse_in_locale).dedup().collect()
}

/// Returns whether `separator` occurs in the unsigned `integer` only between thousands.
fn has_valid_grouping(integer: &str, separator: char) -> bool {
    integer.split_once(separator).is_none_or(|(first_group, rest)| {
        (1..=3).contains(&first_group.len())
            && !first_group.starts_with('0')
            && rest.split(separator).all(|group| group.len() == 3)
    })
}

#[cfg(test)]
mod tests {
    use super::{NumberSyntax::*, *};

    #[test]
    fn each_syntax_accepts_only_its_notations() {
        // The columns are Plain, Scientific, Grouped, DecimalComma and AnyLocale.
        for (text, expected) in [
            ("-1_250.50", ["-1250.5"; 5]),
            ("1.250", ["1.25"; 5]),
            ("1.25e3", ["", "1250", "", "1250", "1250"]),
            ("0,750", ["", "", "", "0.75", "0.75"]),
            ("−1,5", ["", "", "", "-1.5", "-1.5"]),
            ("1,250", ["", "", "1250", "1.25", ""]),
            ("-1,250,000.5", ["", "", "-1250000.5", "", "-1250000.5"]),
            ("1.250,5", ["", "", "", "", "1250.5"]),
            ("1 250,5", ["", "", "", "", "1250.5"]),
            ("1'250.5", ["", "", "", "", "1250.5"]),
            ("1.00000000000000000000000000000001", ["", "", "", "1", "1"]),
            ("1,25.5", [""; 5]),
            ("12 5", [""; 5]),
            ("NaN", [""; 5]),
            ("1e999", [""; 5]),
            ("", [""; 5]),
        ] {
            let actual = [Plain, Scientific, Grouped, DecimalComma, AnyLocale].map(|syntax| {
                parse_number(text, syntax).map(|number| number.to_string()).unwrap_or_default()
            });
            assert_eq!(actual, expected, "{text}");
        }
    }

    #[test]
    fn ambiguous_number_reports_both_values() {
        let error = parse_number("1,234", AnyLocale).unwrap_err();
        assert_eq!(error.to_string(), "could be 1.234 or 1234; write one of those");
    }

    #[test]
    fn detects_numbers_with_a_comma() {
        assert_eq!(["12,5", "1.250,5", "1,234"].map(is_number_with_comma), [true; 3]);
        assert_eq!(["1.5", "1,2,3", "1,5e3", "a, b"].map(is_number_with_comma), [false; 4]);
    }
}
