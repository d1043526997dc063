//! Calendar windows in a time zone.

use chrono::{DateTime, Datelike, Days, Months, NaiveDate, NaiveTime, TimeDelta, Utc};

use super::TimeZone;

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Period {
    Minute,
    Hour,
    Day,
    /// Starts on Monday.
    Week,
    /// Starts on `anchor_day` (1 to 31), or on the last day of a shorter month.
    Month {
        anchor_day: u32,
    },
    /// Never resets, like a prepaid balance.
    Ever,
}

/// The half-open interval `start..end`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    pub start: DateTime<Utc>,
    pub end: DateTime<Utc>,
    /// The local dates of `start` and `end`, if the window consists of whole days.
    pub dates: Option<(NaiveDate, NaiveDate)>,
}

impl Period {
    /// Parses a lowercase name or one of its aliases. A month starts on its first day.
    pub fn from_name(name: &str) -> Option<Self> {
        match name {
            "minute" | "minutely" | "min" => Some(Self::Minute),
            "hour" | "hourly" | "hr" | "h" => Some(Self::Hour),
            "day" | "daily" | "d" => Some(Self::Day),
            "week" | "weekly" | "w" => Some(Self::Week),
            "month" | "monthly" | "mo" => Some(Self::Month { anchor_day: 1 }),
            "ever" => Some(Self::Ever),
            _ => None,
        }
    }

    /// Returns the window that contains `time`, or `None` for [`Period::Ever`].
    pub fn get_window(self, time: DateTime<Utc>, zone: TimeZone) -> Option<Window> {
        let today = Self::get_local_date(time, zone);
        let (start_date, end_date) = match self {
            Self::Ever => return None,
            Self::Minute => return Some(get_fixed_window(time, zone, 60)),
            Self::Hour => return Some(get_fixed_window(time, zone, 3600)),
            Self::Day => (today, today + Days::new(1)),
            Self::Week => {
                let monday = today - Days::new(today.weekday().num_days_from_monday().into());
                (monday, monday + Days::new(7))
            }
            Self::Month { anchor_day } => {
                let get_anchor = |month: NaiveDate| {
                    let day = anchor_day.min(month.num_days_in_month().into());
                    month.with_day(day).expect("`day` is within the month")
                };
                let months_back = Months::new((today < get_anchor(today)).into());
                let start_date = get_anchor(today - months_back);
                (start_date, get_anchor(start_date + Months::new(1)))
            }
        };
        let [start, end] = [start_date, end_date].map(|date| Self::get_day_start(date, zone));
        Some(Window { start, end, dates: Some((start_date, end_date)) })
    }

    /// Returns the local date at `time`. It does not revert if clocks go back over midnight.
    pub fn get_local_date(time: DateTime<Utc>, zone: TimeZone) -> NaiveDate {
        let date = zone.to_local(time).date();
        let next_date = date + Days::new(1);
        if Self::get_day_start(next_date, zone) <= time { next_date } else { date }
    }

    /// Returns the first instant of the local `date`, even if midnight is skipped or repeated.
    pub fn get_day_start(date: NaiveDate, zone: TimeZone) -> DateTime<Utc> {
        zone.to_utc(date.and_time(NaiveTime::MIN)).unwrap_or_else(|gap_end| gap_end)
    }
}

/// Aligns the window to standard time, so that daylight saving time causes no gap or overlap.
fn get_fixed_window(time: DateTime<Utc>, zone: TimeZone, seconds: i64) -> Window {
    let offset = zone.get_standard_offset(time).num_seconds();
    let start_second = time.timestamp() - (time.timestamp() + offset).rem_euclid(seconds);
    let start = DateTime::UNIX_EPOCH + TimeDelta::seconds(start_second);
    Window { start, end: start + TimeDelta::seconds(seconds), dates: None }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_time(text: &str) -> DateTime<Utc> {
        text.parse().unwrap()
    }

    #[track_caller]
    fn assert_window(period: Period, zone: &str, time: &str, start: &str, end: &str) {
        let window =
            period.get_window(parse_time(time), TimeZone::from_name(zone).unwrap()).unwrap();
        assert_eq!((window.start, window.end), (parse_time(start), parse_time(end)));
    }

    #[test]
    fn pacific_days_last_23_and_25_hours() {
        let assert_day =
            |time, start, end| assert_window(Period::Day, "America/Los_Angeles", time, start, end);
        assert_day("2027-03-14T20:00:00Z", "2027-03-14T08:00:00Z", "2027-03-15T07:00:00Z");
        assert_day("2027-11-07T20:00:00Z", "2027-11-07T07:00:00Z", "2027-11-08T08:00:00Z");
    }

    #[test]
    fn vancouver_day_starts_at_0700_utc_in_january_2027() {
        let (start, end) = ("2027-01-06T07:00:00Z", "2027-01-07T07:00:00Z");
        assert_window(Period::Day, "America/Vancouver", "2027-01-06T12:00:00Z", start, end);
    }

    #[test]
    fn day_without_midnight_starts_at_end_of_gap() {
        let assert_day =
            |time, start, end| assert_window(Period::Day, "America/Havana", time, start, end);
        assert_day(
            "2025-03-09T12:00:00-04:00",
            "2025-03-09T01:00:00-04:00",
            "2025-03-10T00:00:00-04:00",
        );
    }

    #[test]
    fn day_with_two_midnights_starts_at_first_midnight() {
        let assert_day =
            |time, start, end| assert_window(Period::Day, "America/Havana", time, start, end);
        assert_day(
            "2025-11-02T00:30:00-05:00",
            "2025-11-02T00:00:00-04:00",
            "2025-11-03T00:00:00-05:00",
        );
    }

    #[test]
    fn date_does_not_revert_when_clocks_go_back_over_midnight() {
        let assert_day =
            |time, start, end| assert_window(Period::Day, "America/St_Johns", time, start, end);
        assert_day(
            "2010-11-06T23:30:00-03:30",
            "2010-11-07T00:00:00-02:30",
            "2010-11-08T00:00:00-03:30",
        );
    }

    #[test]
    fn skipped_date_leaves_no_gap_between_windows() {
        let assert_day =
            |time, start, end| assert_window(Period::Day, "Pacific/Apia", time, start, end);
        assert_day(
            "2011-12-29T12:00:00-10:00",
            "2011-12-29T00:00:00-10:00",
            "2011-12-31T00:00:00+14:00",
        );
    }

    #[test]
    fn anchor_day_is_clamped_to_end_of_month() {
        for (anchor_day, time, start, end) in [
            (31, "2027-02-27", "2027-01-31", "2027-02-28"),
            (31, "2027-02-28", "2027-02-28", "2027-03-31"),
            (31, "2027-03-30", "2027-02-28", "2027-03-31"),
            (30, "2028-02-29", "2028-02-29", "2028-03-30"),
            (17, "2027-01-16", "2026-12-17", "2027-01-17"),
            (1, "2027-12-31", "2027-12-01", "2028-01-01"),
        ] {
            let [time, start, end] = [time, start, end].map(|date| format!("{date}T00:00:00Z"));
            assert_window(Period::Month { anchor_day }, "UTC", &time, &start, &end);
        }
    }

    #[test]
    fn week_starts_on_monday_hour_follows_zone_and_ever_has_no_window() {
        let time = "2027-01-03T23:45:00+05:30";
        let assert_in_india =
            |period, start, end| assert_window(period, "Asia/Kolkata", time, start, end);
        assert_in_india(Period::Week, "2026-12-28T00:00:00+05:30", "2027-01-04T00:00:00+05:30");
        assert_in_india(Period::Hour, "2027-01-03T23:00:00+05:30", "2027-01-04T00:00:00+05:30");
        assert_eq!(Period::Ever.get_window(parse_time(time), TimeZone::UTC), None);
    }

    /// Asserts that `window_count` windows after `from` neither overlap nor leave a gap.
    fn assert_contiguous(period: Period, zone: TimeZone, from: DateTime<Utc>, window_count: usize) {
        let get_window = |time| period.get_window(time, zone).unwrap();
        let mut current = get_window(from);
        assert!(current.start <= from && from < current.end, "{period:?} {zone} {from}");
        for _ in 0..window_count {
            let (last, next) =
                (get_window(current.end - TimeDelta::microseconds(1)), get_window(current.end));
            assert_eq!((last, next.start), (current, current.end), "{period:?} {zone}");
            assert!(next.start < next.end, "{period:?} {zone} {next:?}");
            current = next;
        }
    }

    #[test]
    fn windows_are_contiguous_in_every_zone() {
        let mut rng = fastrand::Rng::with_seed(7);
        for zone in TimeZone::list_all() {
            let from =
                parse_time("2025-01-01T00:00:00Z") + TimeDelta::seconds(rng.i64(0..400_000_000));
            assert_contiguous(Period::Minute, zone, from, 3);
            assert_contiguous(Period::Month { anchor_day: rng.u32(1..=31) }, zone, from, 25);
            // Every day of a year in every zone would take too long in a debug build, so only the
            // first week and the weeks in which the UTC offset changes are checked.
            let get_offset = |time: DateTime<Utc>| zone.to_local(time) - time.naive_utc();
            for start in (0..53).map(|week| from + TimeDelta::weeks(week)) {
                if start == from || get_offset(start) != get_offset(start + TimeDelta::weeks(1)) {
                    assert_contiguous(Period::Day, zone, start, 9);
                    assert_contiguous(Period::Week, zone, start, 2);
                }
            }
        }
    }

    #[test]
    fn hours_are_contiguous_across_unusual_transitions() {
        for zone in [
            TimeZone::from_name("Australia/Lord_Howe").unwrap(),
            TimeZone::from_name("Europe/Dublin").unwrap(),
            TimeZone::from_name("Pacific/Chatham").unwrap(),
        ] {
            assert_contiguous(Period::Hour, zone, parse_time("2027-01-01T00:00:00Z"), 366 * 24);
        }
    }

    #[test]
    fn windows_are_contiguous_in_extreme_years() {
        let zones =
            ["Pacific/Apia", "America/Los_Angeles"].map(|name| TimeZone::from_name(name).unwrap());
        for (zone, year) in itertools::iproduct!(zones, [-200_000, -10_000, 0, 9999, 200_000]) {
            let from =
                NaiveDate::from_ymd_opt(year, 12, 27).unwrap().and_time(NaiveTime::MIN).and_utc();
            for period in
                [Period::Hour, Period::Day, Period::Week, Period::Month { anchor_day: 31 }]
            {
                assert_contiguous(period, zone, from, 10);
            }
        }
    }
}
