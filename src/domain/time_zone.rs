//! IANA time zones. This is the only module that uses `jiff`; all others use `chrono` types.

use std::sync::LazyLock;

use chrono::{DateTime, NaiveDateTime, TimeDelta, Utc};
use jiff::{
    Timestamp,
    tz::{self, AmbiguousOffset, Offset, TimeZoneDatabase},
};

/// The rules are compiled in, so that window boundaries do not depend on a replica's host.
static DATABASE: LazyLock<TimeZoneDatabase> = LazyLock::new(TimeZoneDatabase::bundled);
static NAMES: LazyLock<Vec<String>> =
    LazyLock::new(|| DATABASE.available().map(|name| name.to_string()).collect());

/// A time zone, identified by its name in the IANA database.
#[derive(Debug, Clone, Copy, PartialEq, Eq, derive_more::Display)]
pub struct TimeZone(&'static str);

impl TimeZone {
    pub const UTC: Self = Self("UTC");

    /// Looks up `name`, ignoring letter case.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::list_all().find(|zone| zone.0.eq_ignore_ascii_case(name))
    }

    pub fn list_all() -> impl Iterator<Item = Self> {
        // `Factory` is the database's placeholder for an unconfigured host.
        NAMES.iter().filter(|name| *name != "Factory").map(|name| Self(name))
    }

    pub fn name(self) -> &'static str {
        self.0
    }

    pub fn to_local(self, time: DateTime<Utc>) -> NaiveDateTime {
        add_offset(time.naive_utc(), self.get_rules().to_offset(to_timestamp(time)))
    }

    /// Returns the first instant whose local time is `local`. If a transition skips `local`, the
    /// error is the instant of that transition.
    pub fn to_utc(self, local: NaiveDateTime) -> Result<DateTime<Utc>, DateTime<Utc>> {
        let rules = self.get_rules();
        let civil_time = Offset::UTC.to_datetime(to_timestamp(local.and_utc()));
        let subtract_offset = |offset: Offset| add_offset(local, offset.negate()).and_utc();
        match rules.to_ambiguous_timestamp(civil_time).offset() {
            AmbiguousOffset::Unambiguous { offset }
            | AmbiguousOffset::Fold { before: offset, .. } => Ok(subtract_offset(offset)),
            AmbiguousOffset::Gap { after, .. } => {
                let transition = rules.following(to_timestamp(subtract_offset(after))).next();
                let seconds = transition.expect("a gap has a transition").timestamp().as_second();
                Err(DateTime::UNIX_EPOCH + TimeDelta::seconds(seconds))
            }
        }
    }

    /// Returns the UTC offset at `time` without daylight saving time.
    pub(super) fn get_standard_offset(self, time: DateTime<Utc>) -> TimeDelta {
        let (rules, timestamp) = (self.get_rules(), to_timestamp(time));
        let current = rules.to_offset_info(timestamp);
        let mut earlier = rules.preceding(timestamp).take_while(|_| current.dst().is_dst());
        let standard = earlier.find(|transition| transition.dst().is_std());
        let offset = standard.map_or(current.offset(), |transition| transition.offset());
        TimeDelta::seconds(offset.seconds().into())
    }

    /// Returns the abbreviation in use at `time`, such as `PST`.
    pub fn get_abbreviation(self, time: DateTime<Utc>) -> String {
        self.get_rules().to_offset_info(to_timestamp(time)).abbreviation().to_owned()
    }

    /// Returns the time and the new offset, both in seconds, of each transition from 2025 to 2040.
    pub(super) fn list_transitions(self) -> Vec<(i64, i32)> {
        let [start, end] = ["2025-01-01T00:00Z", "2041-01-01T00:00Z"]
            .map(|text| text.parse::<Timestamp>().expect("the constant is valid"));
        let rules = self.get_rules();
        let transitions = rules.following(start).take_while(|next| next.timestamp() < end);
        transitions.map(|next| (next.timestamp().as_second(), next.offset().seconds())).collect()
    }

    fn get_rules(self) -> tz::TimeZone {
        DATABASE.get(self.0).expect("the name is from `DATABASE`")
    }
}

/// Clamps `time` to the range of `jiff`, which is narrower than that of `chrono`.
fn to_timestamp(time: DateTime<Utc>) -> Timestamp {
    let seconds = time.timestamp().clamp(Timestamp::MIN.as_second(), Timestamp::MAX.as_second());
    Timestamp::from_second(seconds).expect("`seconds` is within range")
}

/// Returns `time` unchanged if the sum is outside the range of `chrono`.
fn add_offset(time: NaiveDateTime, offset: Offset) -> NaiveDateTime {
    time.checked_add_signed(TimeDelta::seconds(offset.seconds().into())).unwrap_or(time)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_zone(name: &str) -> TimeZone {
        TimeZone::from_name(name).unwrap()
    }

    /// Parses `2027-01-06T07:00` as a UTC time.
    fn parse_time(text: &str) -> DateTime<Utc> {
        format!("{text}:00Z").parse().unwrap()
    }

    #[test]
    fn lookup_ignores_case_and_preserves_aliases() {
        assert_eq!(get_zone("asia/TOKYO").name(), "Asia/Tokyo");
        assert_eq!(get_zone("us/pacific").to_string(), "US/Pacific");
        assert_eq!(get_zone("utc"), TimeZone::UTC);
        assert_eq!(["Tokyo", "+01:00", "Factory", ""].map(TimeZone::from_name), [None; 4]);
    }

    #[test]
    fn unambiguous_and_repeated_local_times_convert_to_their_first_instant() {
        for (zone, local, expected) in [
            ("America/Vancouver", "2027-01-06T00:00", "2027-01-06T07:00"),
            ("America/Vancouver", "2026-01-06T00:00", "2026-01-06T08:00"),
            ("America/Los_Angeles", "2027-03-14T03:00", "2027-03-14T10:00"),
            ("America/Los_Angeles", "2027-11-07T01:30", "2027-11-07T08:30"),
            ("Australia/Lord_Howe", "2027-04-04T01:45", "2027-04-03T14:45"),
            ("Europe/Dublin", "2027-10-31T01:30", "2027-10-31T00:30"),
        ] {
            let (local, expected) = (parse_time(local).naive_utc(), parse_time(expected));
            assert_eq!(get_zone(zone).to_utc(local), Ok(expected), "{zone}");
            assert_eq!(get_zone(zone).to_local(expected), local, "{zone}");
        }
    }

    #[test]
    fn skipped_local_time_reports_its_transition() {
        for (zone, local, expected) in [
            ("America/Los_Angeles", "2027-03-14T02:00", "2027-03-14T10:00"),
            ("America/Los_Angeles", "2027-03-14T02:59", "2027-03-14T10:00"),
            ("America/Los_Angeles", "2100-03-14T02:30", "2100-03-14T10:00"),
            ("Australia/Lord_Howe", "2027-10-03T02:15", "2027-10-02T15:30"),
            ("Europe/Dublin", "2027-03-28T01:30", "2027-03-28T01:00"),
            ("Pacific/Apia", "2011-12-30T12:00", "2011-12-30T10:00"),
        ] {
            let actual = get_zone(zone).to_utc(parse_time(local).naive_utc());
            assert_eq!(actual, Err(parse_time(expected)), "{zone} {local}");
        }
    }

    #[test]
    fn standard_offset_is_constant_across_daylight_saving_transitions() {
        for (zone, transition, expected_minutes) in [
            ("America/Los_Angeles", "2027-03-14T10:00", -480),
            ("Australia/Lord_Howe", "2027-10-02T15:30", 630),
            ("Australia/Lord_Howe", "2027-04-03T15:00", 630),
            ("Europe/Dublin", "2027-03-28T01:00", 0),
        ] {
            for seconds in [-1, 0, 1, 30 * 86_400] {
                let time = parse_time(transition) + TimeDelta::seconds(seconds);
                let actual = get_zone(zone).get_standard_offset(time).num_minutes();
                assert_eq!(actual, expected_minutes, "{zone} {time}");
            }
        }
    }

    #[test]
    fn abbreviation_follows_daylight_saving_time() {
        let zone = get_zone("America/Los_Angeles");
        assert_eq!(zone.get_abbreviation(parse_time("2027-01-06T00:00")), "PST");
        assert_eq!(zone.get_abbreviation(parse_time("2027-07-06T00:00")), "PDT");
    }

    #[test]
    fn extreme_times_do_not_panic() {
        let times =
            [DateTime::<Utc>::MIN_UTC, parse_time("9999-12-31T23:59"), DateTime::<Utc>::MAX_UTC];
        for (zone, time) in TimeZone::list_all().flat_map(|zone| times.map(|time| (zone, time))) {
            assert!((zone.to_local(time).and_utc() - time).abs() < TimeDelta::days(1));
            assert!((zone.to_utc(time.naive_utc()).unwrap() - time).abs() < TimeDelta::days(1));
            assert!(zone.get_standard_offset(time).abs() < TimeDelta::days(1));
            assert_ne!(zone.get_abbreviation(time), "");
        }
    }
}
