//! Splits a date range at the boundaries of calendar months or years.

use chrono::{Datelike, NaiveDate};

/// 200 years of months. A longer range is probably an error, such as 9999-12-31 for "no end".
const MAX_SUBRANGES: usize = 2400;

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum SplitInterval {
    Month,
    Year,
}

impl SplitInterval {
    /// Returns the first and last day of each subrange. All bounds are inclusive.
    pub fn split_range(
        self,
        first: NaiveDate,
        last: NaiveDate,
    ) -> Result<Vec<[NaiveDate; 2]>, String> {
        if first > last {
            return Err(format!("the end date {last} is before the start date {first}; swap them"));
        }
        let (mut subranges, mut next_start) = (Vec::new(), Some(first));
        while let Some(start) = next_start.filter(|&start| start <= last) {
            if subranges.len() == MAX_SUBRANGES {
                return Err(format!(
                    "{first} to {last} requires over {MAX_SUBRANGES} requests; shorten the range"
                ));
            }
            let interval_end = match self {
                Self::Month => start.with_day(start.num_days_in_month().into()),
                Self::Year => NaiveDate::from_ymd_opt(start.year(), 12, 31),
            };
            let end = interval_end.map_or(last, |end| end.min(last));
            subranges.push([start, end]);
            next_start = end.succ_opt();
        }
        Ok(subranges)
    }
}

#[cfg(test)]
mod tests {
    use super::{SplitInterval::*, *};

    fn split_range(
        interval: SplitInterval,
        first: &str,
        last: &str,
    ) -> Result<Vec<String>, String> {
        let subranges = interval.split_range(first.parse().unwrap(), last.parse().unwrap())?;
        Ok(subranges.iter().map(|[start, end]| format!("{start}/{end}")).collect())
    }

    #[test]
    fn range_is_split_at_calendar_boundaries() {
        assert_eq!(
            split_range(Month, "2024-01-31", "2024-03-01").unwrap(),
            ["2024-01-31/2024-01-31", "2024-02-01/2024-02-29", "2024-03-01/2024-03-01"]
        );
        assert_eq!(
            split_range(Year, "2023-12-15", "2024-12-31").unwrap(),
            ["2023-12-15/2023-12-31", "2024-01-01/2024-12-31"]
        );
        assert_eq!(Year.split_range(NaiveDate::MAX, NaiveDate::MAX), Ok(vec![[NaiveDate::MAX; 2]]));
    }

    #[test]
    fn reversed_range_is_rejected() {
        assert_eq!(
            split_range(Month, "2024-01-02", "2024-01-01").unwrap_err(),
            "the end date 2024-01-01 is before the start date 2024-01-02; swap them"
        );
    }

    #[test]
    fn subrange_count_is_bounded() {
        assert_eq!(split_range(Month, "1900-01-01", "2099-12-31").unwrap().len(), 2400);
        assert!(split_range(Month, "1900-01-01", "2100-01-01").unwrap_err().contains("over 2400"));
    }
}
