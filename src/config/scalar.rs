//! Parses scalar values: strings, enums, numbers, durations, periods, time zones and URLs.

use std::{fmt::Display, ops::RangeInclusive, str::FromStr, time::Duration};

use bytesize::ByteSize;
use http::{HeaderName, Uri, header};
use humantime::format_duration;
use strum::VariantArray;

use super::{ConfigError, Node, Result, Value, node::redact_text};
use crate::domain::{
    Micros, NumberError, NumberSyntax::Scientific, Period, TimeZone, Units, check_name,
    parse_duration, parse_number, suggest_name,
};

pub const MILLISECOND: Duration = Duration::from_millis(1);
pub const HOUR: Duration = Duration::from_hours(1);
/// The maximum for the window of a rate or rolling limit, and for a pause.
pub const MAX_WINDOW: Duration = Duration::from_hours(31 * 24);

impl Node {
    /// Returns the trimmed text of a string or a number.
    pub fn as_str(&self) -> Result<&str> {
        match &self.value {
            Value::String(text) | Value::Number(text) if !text.trim().is_empty() => Ok(text.trim()),
            Value::String(_) => Err(self.build_error("is empty; set a value, or remove it")),
            _ => Err(self.build_error("must be a number or a quoted string")),
        }
    }

    /// Returns an error that quotes the value, which therefore must not be a secret.
    pub fn reject_value(&self, problem: impl Display) -> ConfigError {
        let value = redact_text(self.as_str().unwrap_or_default());
        self.build_error(format!("is `{value}`, which {problem}"))
    }

    /// Returns an error that quotes the value unless `condition` holds.
    pub fn ensure_value(&self, condition: bool, problem: impl Display) -> Result<()> {
        if condition { Ok(()) } else { Err(self.reject_value(problem)) }
    }

    pub fn parse_string(&self) -> Result<String> {
        self.as_str().map(str::to_owned)
    }

    pub fn parse_name(&self) -> Result<String> {
        check_name(self.as_str()?).map_err(|rule| self.reject_value(rule))?;
        self.parse_string()
    }

    pub fn parse_bool(&self) -> Result<bool> {
        match self.value {
            Value::Boolean(boolean) => Ok(boolean),
            Value::String(_) => self.parse_choice(&[true, false]),
            _ => Err(self.build_error("must be `true` or `false`")),
        }
    }

    pub fn parse_enum<T: VariantArray + Clone + Display>(&self) -> Result<T> {
        self.parse_choice(T::VARIANTS)
    }

    /// Returns the item of `choices` that displays as this value, ignoring letter case.
    pub fn parse_choice<T: Clone + Display>(&self, choices: &[T]) -> Result<T> {
        let text = self.as_str()?;
        let choice = choices.iter().find(|choice| choice.to_string().eq_ignore_ascii_case(text));
        choice.cloned().ok_or_else(|| {
            let hint = suggest_name(text, choices.iter().map(T::to_string));
            self.reject_value(format!("is unknown; {hint}"))
        })
    }

    pub fn parse_integer<T>(&self, range: RangeInclusive<T>) -> Result<T>
    where
        T: FromStr + PartialOrd + Display,
    {
        let number = parse_number(self.as_str()?, Scientific).ok();
        let integer = number.and_then(|number| number.to_string().parse().ok());
        integer.filter(|integer| range.contains(integer)).ok_or_else(|| {
            let (min, max) = range.into_inner();
            self.reject_value(format!("must be an integer from {min} to {max}"))
        })
    }

    pub fn parse_money(&self) -> Result<Micros> {
        self.check_amount(Micros::parse(self.as_str()?, Scientific), Micros::MAX)
    }

    pub fn parse_units(&self, max: Units) -> Result<Units> {
        self.check_amount(Units::parse(self.as_str()?, Scientific), max)
    }

    fn check_amount<T>(&self, parsed: Result<T, NumberError>, max: T) -> Result<T>
    where
        T: PartialOrd + Default + Display,
    {
        let amount = parsed.map_err(|error| self.reject_value(error))?;
        self.ensure_value(amount >= T::default(), "is negative; use 0 or more")?;
        self.ensure_value(amount <= max, format!("is larger than {max}"))?;
        Ok(amount)
    }

    /// Parses a number of bytes, such as `512MiB`.
    pub fn parse_byte_size(&self) -> Result<u64> {
        let size = self.as_str()?.parse::<ByteSize>().ok().map(|size| size.as_u64());
        size.filter(|size| (1 << 10..=1 << 40).contains(size))
            .ok_or_else(|| self.reject_value("must be a size from 1KiB to 1TiB, like \"512MiB\""))
    }

    /// Parses `250ms`, `1.5 h`, `2 minutes` or `second` into a whole number of microseconds.
    pub fn parse_duration(&self, range: RangeInclusive<Duration>) -> Result<Duration> {
        let text = self.as_str()?;
        let mut units = text.split(|character: char| !character.is_alphabetic());
        let is_months = units.any(|unit| unit == "M" || unit.to_lowercase().starts_with("mo"));
        self.ensure_value(!is_months, "may mean months; write minutes as `1m` or days as `30d`")?;
        let mut text = text.to_lowercase().replace("millisecond", "msec").replace("msecs", "ms");
        if text.chars().all(char::is_alphabetic) {
            text.insert(0, '1');
        }
        let duration = parse_duration(&text).ok_or_else(|| {
            self.reject_value(
                "is not a duration; give a number and a unit, like \"250ms\" or \"7d\"",
            )
        })?;
        let min = format_duration(*range.start());
        // humantime would format 31 days as a month and some hours.
        let max = match range.end().as_secs() {
            seconds if seconds % 86_400 == 0 => format!("{}d", seconds / 86_400),
            _ => format_duration(*range.end()).to_string(),
        };
        self.ensure_value(range.contains(&duration), format!("must be from {min} to {max}"))?;
        self.ensure_value(duration.subsec_nanos() % 1000 == 0, "must be in whole microseconds")?;
        Ok(duration)
    }

    /// Parses a calendar period. `anchor_day` is the sibling key of that name, if it is present.
    pub fn parse_period(&self, anchor_day: Option<&Node>) -> Result<Period> {
        let text = self.as_str()?.to_lowercase();
        let name = text.strip_prefix('1').unwrap_or(&text).trim_start();
        match (Period::from_name(name), anchor_day) {
            (Some(period), None) => Ok(period),
            (Some(Period::Month { .. }), Some(_)) => parse_month(anchor_day),
            (Some(_), Some(day)) => Err(day.build_error("applies only to a month; remove it")),
            (None, _) => {
                let hint = suggest_name(&text, ["minute", "hour", "day", "week", "month", "ever"]);
                Err(self.reject_value(format!(
                    "is not a calendar period (only `rate` and `rolling` take a duration); {hint}"
                )))
            }
        }
    }

    pub fn parse_time_zone(&self) -> Result<TimeZone> {
        let text = self.as_str()?.replace(' ', "_");
        if let Some(zone) = TimeZone::from_name(&text) {
            let is_utc = ["Etc/UTC", "GMT", "Etc/GMT"].contains(&zone.name());
            return Ok(if is_utc { TimeZone::UTC } else { zone });
        }
        let similarity = |zone: &TimeZone| {
            let name = zone.name().to_lowercase();
            let score = |name| strsim::normalized_damerau_levenshtein(&text.to_lowercase(), name);
            score(&name).max(score(name.rsplit('/').next().unwrap_or_default()))
        };
        let closest = TimeZone::list_all().max_by(|a, b| similarity(a).total_cmp(&similarity(b)));
        Err(self.reject_value(match closest.filter(|zone| similarity(zone) > 0.7) {
            Some(zone) => format!("is not a time zone; did you mean `{zone}`?"),
            None => "is not a time zone; use an IANA name such as `America/Los_Angeles`".into(),
        }))
    }

    /// Parses an HTTP URL. Errors do not quote it, because it may contain an API key.
    pub fn parse_base_url(&self) -> Result<String> {
        let url = (url::Url::parse(self.as_str()?).ok())
            .filter(|url| ["http", "https"].contains(&url.scheme()))
            .filter(|url| url.as_str().parse::<Uri>().is_ok())
            .ok_or_else(|| {
                self.build_error("must be a URL that starts with https:// or http://")
            })?;
        let has_extra_parts = url.password().or(url.query()).or(url.fragment()).is_some();
        self.ensure(
            url.username().is_empty() && !has_extra_parts,
            "may contain only a scheme, host, port and path; put keys in environment variables",
        )?;
        Ok(url.as_str().trim_end_matches('/').to_owned())
    }

    /// Parses `name`, which is this node's key or value.
    pub fn parse_header_name(&self, name: &str) -> Result<HeaderName> {
        let framing = [header::CONTENT_LENGTH, header::TRANSFER_ENCODING, header::CONNECTION];
        (name.parse().ok().filter(|name| !framing.contains(name)))
            .ok_or_else(|| self.build_error("must name a request header, like \"X-Api-Version\""))
    }
}

/// Returns the monthly period that starts on `anchor_day`, which defaults to 1.
pub fn parse_month(anchor_day: Option<&Node>) -> Result<Period> {
    Ok(Period::Month { anchor_day: anchor_day.map_or(Ok(1), |day| day.parse_integer(1..=31))? })
}
