//! Parses dates in the formats that users and spreadsheets write.

use chrono::{Datelike, NaiveDate};
use itertools::Itertools;

/// Returns every date that `text` can denote. `day_first` disambiguates `01/02/2027`. The year
/// must have four digits.
pub fn parse_date_candidates(text: &str, day_first: Option<bool>) -> Vec<NaiveDate> {
    let text = text.replace(',', "").replace(['/', '-'], " ");
    // A space in a chrono format also matches nothing, so `202011` and `1 2020` would be dates.
    let formats: &[_] = match text.split([' ', '.']).filter(|part| !part.is_empty()).count() {
        1 => &[("%Y%m%d", text.len() == 8)],
        3 => &[
            ("%Y %m %d", true),
            ("%Y.%m.%d", true),
            ("%d %B %Y", true),
            ("%B %d %Y", true),
            ("%d %m %Y", day_first != Some(false)),
            ("%m %d %Y", day_first != Some(true)),
            ("%d.%m.%Y", day_first != Some(false)),
            ("%m.%d.%Y", day_first == Some(false)),
        ],
        _ => &[],
    };
    (formats.iter().filter(|(_, is_enabled)| *is_enabled))
        .filter_map(|(format, _)| NaiveDate::parse_from_str(&text, format).ok())
        .filter(|date| (1000..=9999).contains(&date.year()))
        .dedup()
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_candidates(text: &str, day_first: Option<bool>) -> String {
        parse_date_candidates(text, day_first).iter().join(" ")
    }

    #[test]
    fn unambiguous_formats_have_one_candidate() {
        let texts = "2027-01-17|2027/1/17|2027.01.17|20270117|17.01.2027|17/01/2027|1/17/2027|\
                     17 Jan 2027|January 17, 2027|17-JAN-2027";
        for text in texts.split('|') {
            assert_eq!(format_candidates(text, None), "2027-01-17", "{text}");
        }
        assert_eq!(format_candidates("02/02/2027", None), "2027-02-02");
    }

    #[test]
    fn day_first_selects_among_ambiguous_dates() {
        for (text, day_first, expected) in [
            ("01/02/2027", None, "2027-02-01 2027-01-02"),
            ("01/02/2027", Some(true), "2027-02-01"),
            ("01/02/2027", Some(false), "2027-01-02"),
            ("01.02.2027", None, "2027-02-01"),
            ("01.02.2027", Some(false), "2027-01-02"),
            ("17/02/2027", Some(false), ""),
        ] {
            assert_eq!(format_candidates(text, day_first), expected, "{text} {day_first:?}");
        }
    }

    #[test]
    fn incomplete_and_invalid_dates_have_no_candidate() {
        for text in ["", "202011", "1 2020", "17/01/27", "2027-02-30", "2027-01-17 06:00"] {
            assert_eq!(format_candidates(text, None), "", "{text}");
        }
    }
}
